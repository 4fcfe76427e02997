"""What `make bench-width` runs: convserve alone, by each way in, on each kind of input."""

import io
import itertools
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import orjson
import pillow_heif
import typer
from PIL import Image

from benchmarks.serving.measures import Request, closed_loop_of
from benchmarks.serving.model_files import ModelFiles
from benchmarks.serving.servers import Entrant, running
from convserve.datasets import image_files
from convserve.imaging.decode import read_image
from convserve.runtime.classifier import Classifier
from convserve_loadtests.protocols import BINARY, Protocol, encode

WORK = Path(__file__).parents[3] / ".work"
FORMATS = {
    "JPEG": {"format": "JPEG", "quality": 90},
    "progressive JPEG": {"format": "JPEG", "quality": 90, "progressive": True},
    "PNG": {"format": "PNG", "compress_level": 1},
    "WebP": {"format": "WEBP", "method": 0},
    "AVIF": {"format": "AVIF", "speed": 10},
    "HEIC": {"format": "HEIF", "quality": 50, "enc_params": {"preset": "ultrafast"}},
}
PROTOCOLS: tuple[Protocol, ...] = ("raw", "multipart", "json", "v2")


def main(data: Annotated[Path, typer.Option(help="As for the race.")] = WORK / "data") -> None:
    """Print a table of timings."""
    models = ModelFiles(WORK / "bench", data)
    for rows in (_formats, _protocols, _commands):
        for name, figure in rows(models, data):
            print(f"| {name} | {figure} |", flush=True)


def _formats(models: ModelFiles, data: Path) -> Iterator[tuple[str, str]]:
    pillow_heif.register_heif_opener()
    web = [file.read_bytes() for file in image_files(data / "imagenet-full")]
    photo = max((read_image(file.read_bytes()) for file in image_files(data / "photos")), key=lambda each: each.width)
    with running(_entrant(models, "resnet18-int8"), Path(), web[0]) as server:
        for name, options in FORMATS.items():
            files = [_saved(photo.reduce(factor), options) for factor in (8, 1)]
            small, large = (_median_s(_post, server.url, encode("raw", file)) for file in files)
            yield (
                f"{name}, {photo.width}x{photo.height} and an eighth of that",
                f"{1000 * large:.0f} and {1000 * small:.1f} ms",
            )
        images = [
            orjson.loads(encode("json", file)[0])["image"] for file in itertools.islice(itertools.cycle(web), 256)
        ]
        for count in (1, 256):
            seconds = _median_s(_post, f"{server.url}/batch", (orjson.dumps({"images": images[:count]}), {}))
            yield f"/predict/batch, {count} web JPEGs in base64", f"{1000 * seconds:.1f} ms"


def _protocols(models: ModelFiles, data: Path) -> Iterator[tuple[str, str]]:
    files = [file.read_bytes() for file in list(image_files(data / "cifar10/test"))[::5]]
    infer = "/v2/models/tiny/infer"
    requests: dict[str, tuple[str, list[Request]]] = {
        way: (infer if way == "v2" else "/predict", [encode(way, file) for file in files]) for way in PROTOCOLS
    }
    requests["v2, binary pixels both ways"] = infer, [_as_pixels(file) for file in files]
    rates: dict[str, list[float]] = {way: [] for way in requests}
    with running(_entrant(models, "tiny"), Path(), files[0]) as server:
        for way in [*requests] * 3:
            path, bodies = requests[way]
            rates[way].append(closed_loop_of(server.url.replace("/predict", path), bodies, 64, 2).good_per_s)
    for way, values in rates.items():
        rate = statistics.median(values)
        yield f"tiny, {way}", f"{rate:,.0f}/s ({rate / statistics.median(rates['raw']):.0%})"


def _commands(models: ModelFiles, data: Path) -> Iterator[tuple[str, str]]:
    yield "`--help`", f"{_median_s(_convserve, '--help'):.2f} s"
    for model, folder in (("tiny", "cifar10/test"), ("resnet18-int8", "imagenet-val")):
        files = list(image_files(data / folder))
        start_up = _median_s(_convserve, "predict", models.ours(model), files[0])
        for command in ("predict", "eval"):
            seconds = _median_s(_convserve, command, models.ours(model), data / folder, "--json")
            rate = len(files) / (seconds - start_up)
            yield f"`{command}`, {model}, {len(files):,} files", f"{seconds:.2f} s; {rate:,.0f}/s after start-up"


def _entrant(models: ModelFiles, name: str) -> Entrant:
    return Entrant("convserve", models.ours(name), False, Classifier(models.ours(name), "cpu").card.resize, {})


def _saved(image: Image.Image, options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, **options)  # type: ignore[arg-type]
    return file.getvalue()


def _as_pixels(file: bytes) -> Request:
    pixels = np.asarray(read_image(file))[None]
    tensor = {"name": "image", "datatype": "UINT8", "shape": pixels.shape}
    inputs = [tensor | {"parameters": {"binary_data_size": pixels.size}}]
    header = orjson.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    return header + pixels.tobytes(), {"Content-Type": BINARY, "Inference-Header-Content-Length": str(len(header))}


def _post(url: str, request: Request) -> None:
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(urllib.request.Request(url, *request)).close()


def _convserve(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "convserve", *map(str, arguments)], check=True, capture_output=True)


def _median_s(call: Callable[..., None], *arguments: object) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


typer.run(main)
