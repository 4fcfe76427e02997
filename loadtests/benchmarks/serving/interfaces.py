"""What `make bench-width` runs: convserve alone, by each way in, on each kind of input."""

import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import orjson
import pillow_heif
import typer

from benchmarks.serving.decoding import FORMATS, saved, widest_photo
from benchmarks.serving.markdown import rewrite, table
from benchmarks.serving.measures import Request, closed_loop_of
from benchmarks.serving.model_files import ModelFiles
from benchmarks.serving.servers import Entrant, fetch, running
from convserve.datasets import image_files
from convserve.imaging.decode import read_image
from convserve_loadtests.protocols import BINARY, Protocol, encode

ROOT = Path(__file__).parents[3]
WORK = ROOT / ".work"
ALL_FORMATS = FORMATS | {
    "AVIF": {"format": "AVIF", "speed": 10},
    "HEIC": {"format": "HEIF", "quality": 50, "enc_params": {"preset": "ultrafast"}},
}
PROTOCOLS: tuple[Protocol, ...] = ("raw", "multipart", "json", "v2")


def main(data: Annotated[Path, typer.Option(help="As for the race.")] = WORK / "data") -> None:
    """Time each, and rewrite their table in docs/performance.md."""
    models, rows = ModelFiles(WORK / "bench", data), []
    for timings in (_formats, _protocols, _commands):
        for row in timings(models, data):
            print(*row, sep=": ", flush=True)
            rows.append(row)
    rewrite(ROOT / "docs" / "performance.md", {"interfaces": table(("What", "Time or rate"), rows)})


def _formats(models: ModelFiles, data: Path) -> Iterator[tuple[str, str]]:
    pillow_heif.register_heif_opener()
    web = [file.read_bytes() for file in image_files(data / "imagenet-full")]
    photo = widest_photo(data)
    with running(Entrant("convserve", models.ours("resnet18", optimised=True), {}), Path(), web[0]) as server:
        for name, options in ALL_FORMATS.items():
            files = [saved(photo.reduce(factor), options) for factor in (8, 1)]
            small, large = (_median_s(fetch, server.url, *encode("raw", file)) for file in files)
            yield (
                f"{name}, {photo.width}x{photo.height} and an eighth of that",
                f"{1000 * large:.0f} and {1000 * small:.1f} ms",
            )
        images = [
            orjson.loads(encode("json", file)[0])["image"] for file in itertools.islice(itertools.cycle(web), 256)
        ]
        for count in (1, 256):
            seconds = _median_s(fetch, f"{server.url}/batch", orjson.dumps({"images": images[:count]}))
            yield f"/predict/batch, {count} web JPEGs in base64", f"{1000 * seconds:.1f} ms"


def _protocols(models: ModelFiles, data: Path) -> Iterator[tuple[str, str]]:
    files = [file.read_bytes() for file in list(image_files(data / "cifar10/test"))[::5]]
    infer = "/v2/models/tiny/infer"
    requests: dict[str, tuple[str, list[Request]]] = {
        way: (infer if way == "v2" else "/predict", [encode(way, file) for file in files]) for way in PROTOCOLS
    }
    requests["v2, binary pixels both ways"] = infer, [_as_pixels(file) for file in files]
    rates: dict[str, list[float]] = {way: [] for way in requests}
    with running(Entrant("convserve", models.ours("tiny"), {}), Path(), files[0]) as server:
        for way in [*requests] * 3:
            path, bodies = requests[way]
            rates[way].append(closed_loop_of(server.url.replace("/predict", path), bodies, 64, 2).good_per_s)
    for way, values in rates.items():
        rate = statistics.median(values)
        yield f"tiny, {way}", f"{rate:,.0f}/s ({rate / statistics.median(rates['raw']):.0%})"


def _commands(models: ModelFiles, data: Path) -> Iterator[tuple[str, str]]:
    yield "`--help`", f"{_median_s(_convserve, '--help'):.2f} s"
    for model, folder in (
        (models.ours("tiny"), "cifar10/test"),
        (models.ours("resnet18", optimised=True), "imagenet-val"),
    ):
        files = list(image_files(data / folder))
        start_up = _median_s(_convserve, "predict", model, files[0])
        for command in ("predict", "eval"):
            seconds = _median_s(_convserve, command, model, data / folder, "--json")
            rate = len(files) / (seconds - start_up)
            yield f"`{command}`, {model.stem}, {len(files):,} files", f"{seconds:.2f} s; {rate:,.0f}/s after start-up"


def _as_pixels(file: bytes) -> Request:
    pixels = np.asarray(read_image(file))[None]
    tensor = {"name": "image", "datatype": "UINT8", "shape": pixels.shape}
    inputs = [tensor | {"parameters": {"binary_data_size": pixels.size}}]
    header = orjson.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    return header + pixels.tobytes(), {"Content-Type": BINARY, "Inference-Header-Content-Length": str(len(header))}


def _convserve(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "convserve", *map(str, arguments)], check=True, capture_output=True)


def _median_s(call: Callable[..., object], *arguments: object) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


typer.run(main)
