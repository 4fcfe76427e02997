"""Running a graph as a loaded server does: on the CPU in one thread for each core, on a GPU in one thread."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.cpus import cpu_budget
from convserve.errors import ModelError, one_line
from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME
from convserve.model.subgraphs import serialised
from convserve.runtime.devices import Device
from convserve.runtime.parallel import map_in_order
from convserve.runtime.session import InferenceSession, open_session

T = TypeVar("T")
R = TypeVar("R")

BATCH = 4  # the middle of what a server's lane takes
GPU_BATCH = 16
_MOST_THREADS = 8  # each holds a batch's activations


def session_for(model: ir.Model, device: Device = "cpu") -> InferenceSession:
    """A session of one thread, as in a server's lane."""
    return open_session(serialised(model), device)


def in_parallel(work: Callable[[T], R], items: Sequence[T], device: Device = "cpu") -> Iterator[R]:
    """`work` on every item, in order."""
    return map_in_order(work, items, min(cpu_budget(), _MOST_THREADS) if device == "cpu" else 1)


def batches(pixels: Pixels, size: int = BATCH) -> list[Pixels]:
    return [pixels[start : start + size] for start in range(0, len(pixels), size)]


def full_batches(pixels: Pixels, size: int) -> list[Pixels]:
    """All of one size: the last is filled up with repeats."""
    return [np.resize(batch, (size, *batch.shape[1:])) for batch in batches(pixels, size)]


def batches_for(pixels: Pixels, device: Device) -> list[Pixels]:
    """A GPU plans its convolutions anew for each batch size, so it gets only one."""
    return batches(pixels) if device == "cpu" else full_batches(pixels, GPU_BATCH)


def run(session: InferenceSession, pixels: Pixels) -> list[NDArray[Any]]:
    try:
        return list(session.run(None, {INPUT_NAME: pixels}))
    except Exception as error:  # onnxruntime's errors share no base class
        raise ModelError(f"the model failed to run: {one_line(error)}") from None


def predict(model: ir.Model, pixels: Pixels, device: Device = "cpu") -> NDArray[Any]:
    """The model's output for any number of images."""
    session = session_for(model, device)
    outputs = in_parallel(lambda batch: run(session, batch)[0], batches_for(pixels, device), device)
    return np.concatenate(list(outputs))[: len(pixels)]
