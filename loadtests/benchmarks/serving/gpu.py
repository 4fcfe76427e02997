"""`python -m benchmarks.serving.gpu`, which `make bench-gpu` runs: is a GPU right, and how fast is it?"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks.serving.measures import closed_loop
from benchmarks.serving.model_files import NETWORKS, ModelFiles
from benchmarks.serving.rows import PLAIN_INSTALL
from benchmarks.serving.servers import Entrant, running
from convserve.datasets import image_files
from convserve.imaging.preprocess import to_pixels
from convserve.runtime.classifier import Classifier
from convserve.runtime.devices import Device
from convserve_export.from_torch.source import Normalise
from convserve_export.from_torch.timm import load_timm

WORK = Path(__file__).parents[3] / ".work"
NETWORK = "resnet18"
# On probabilities. CUDA convolves in TF32, which keeps 10 bits of each value.
TOLERANCE = 0.02


def main(
    images: Annotated[Path, typer.Argument(help="A folder of JPEGs.")],
    device: Device = "cuda",
    connections: Annotated[int, typer.Option(min=1)] = 64,
    seconds: Annotated[int, typer.Option(min=1, max=600, help="Length of each timing.")] = 6,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each server.")] = 3,
) -> None:
    """Check ResNet-18 on a GPU against PyTorch on the CPU, then time it beside eager PyTorch and plain FastAPI."""
    models, files = ModelFiles(WORK / "bench", WORK / "data"), [file.read_bytes() for file in image_files(images)]
    classifier, source = (
        Classifier(models.ours(NETWORK), device, engine="onnxruntime"),
        load_timm(NETWORKS[NETWORK].timm_name),
    )
    classifier.warm_up()
    rule = classifier.card.resize
    pixels = np.array([to_pixels(file, rule) for file in files[:64]])
    network = torch.nn.Sequential(Normalise(source.mean, source.std), source.network, torch.nn.Softmax(dim=1)).eval()
    torch.set_grad_enabled(False)
    difference = float(np.abs(classifier.run(pixels) - network(torch.from_numpy(pixels)).numpy()).max())

    torch_device = "cuda" if torch.cuda.is_available() else "cpu"
    network.to(torch_device)
    runs: dict[str, Callable[[np.ndarray], object]] = {
        f"convserve on {device}": classifier.run,
        f"eager PyTorch on {torch_device}": lambda batch: network(torch.from_numpy(batch).to(torch_device)).cpu(),
    }
    batches = [np.resize(pixels, (size, *rule.shape)) for size in (1, 32)]
    in_process = {name: {len(batch): _rate(run, batch, seconds) for batch in batches} for name, run in runs.items()}

    entrants = [
        Entrant("convserve", models.ours(NETWORK), PLAIN_INSTALL | {"device": device}),
        Entrant("fastapi", models.plain(NETWORK), models.preprocessing(NETWORK) | {"WORKERS": 1, "DEVICE": device}),
    ]
    rates: dict[str, list[float]] = {entrant.server: [] for entrant in entrants}
    for entrant in entrants * rounds:
        with running(entrant, Path(sys.prefix), files[0]) as server:
            rates[entrant.server].append(closed_loop(server, files, connections, seconds).good_per_s)
    served = {name: statistics.median(values) for name, values in rates.items()}

    found = {
        "largest_difference_in_a_probability": difference,
        "images_per_s_by_batch_size": in_process,
        "answers_per_s": served,
        "ratio": served["convserve"] / served["fastapi"] if served["fastapi"] else None,
    }
    print(json.dumps(found, indent=1))
    if not difference <= TOLERANCE:
        sys.exit(f"error: {device} differs from PyTorch by {difference:.3g}; the limit is {TOLERANCE}")


def _rate(run: Callable[[np.ndarray], object], batch: np.ndarray, seconds: float) -> float:
    run(batch)
    started, images = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        run(batch)
        images += len(batch)
    return images / elapsed


typer.run(main)
