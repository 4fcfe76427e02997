"""Running a graph as a loaded server does: on the CPU in one thread for each core, on a GPU in one thread."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.cpus import cpu_budget
from convserve.errors import DeviceError, ModelError, one_line
from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME
from convserve.runtime.devices import Device, Engine
from convserve.runtime.engines import Networks, seconds_per_image
from convserve.runtime.openvino_session import GROUP, OpenVinoSession
from convserve.runtime.outputs import Outputs, Want
from convserve.runtime.parallel import map_in_order
from convserve.runtime.session import InferenceSession, OnnxRuntimeSession, Session, open_session
from convserve_export.graph_edits import serialised

T = TypeVar("T")
R = TypeVar("R")

Engines = tuple[Engine, ...]

BATCH = 4  # the middle of what a server's lane takes
GPU_BATCH = 16
_TIMING_S = 0.1  # for each model and engine
# CPU time, so that other programs do not decide which variant wins. Windows counts it only in steps of 16 ms.
_CLOCK = time.perf_counter if sys.platform == "win32" else time.process_time
_MOST_THREADS = 8  # each holds a batch's activations


def session_for(model: ir.Model, device: Device = "cpu") -> InferenceSession:
    """A session of one thread, as in a server's lane."""
    return open_session(serialised(model), device)


def in_parallel(work: Callable[[T], R], items: Sequence[T], device: Device = "cpu") -> Iterator[R]:
    """`work` on every item, in order."""
    return map_in_order(work, items, _threads() if device == "cpu" else 1)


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
    """The model's output for any number of images, on onnxruntime."""
    return predict_with(_on_onnxruntime(serialised(model), device), pixels, device)


def predict_with(session: Session, pixels: Pixels, device: Device = "cpu") -> NDArray[Any]:
    return np.concatenate(list(in_parallel(session.run, batches_for(pixels, device), device)))[: len(pixels)]


def predict_on(engine: Engine, model: ir.Model, pixels: Pixels) -> NDArray[Any]:
    """The first output of any graph, from an engine on the CPU whose answers are taken on trust."""
    if engine != "openvino":
        return predict(model, pixels)
    session = OpenVinoSession(serialised(model), _threads())
    return np.concatenate(list(in_parallel(session.run, batches(pixels, GROUP - 1))))  # groups would be compared


def sessions_for(
    model: ir.Model, engines: Engines, pixels: Pixels, device: Device = "cpu", is_cascade: bool = False
) -> dict[Engine, Session]:
    """The model on each engine that a server could take for it: OpenVINO must agree on the first of `pixels`."""
    content = serialised(model)
    sessions: dict[Engine, Session] = {"onnxruntime": _on_onnxruntime(content, device)}
    if "openvino" in engines:
        with contextlib.suppress(DeviceError, ModelError):
            networks = Networks.of(content, is_cascade)
            pairs = networks.on_openvino(sessions["onnxruntime"], pixels[: GROUP - 1], _threads())
            for _, session in pairs:
                session.add_all_streams(pixels)
            sessions["openvino"] = networks.joined([session for _, session in pairs])
    return sessions


def time_models(models: Sequence[ir.Model], engines: Engines, pixels: Pixels) -> NDArray[np.float64]:
    """Seconds an image on one core, as [models, engines]. A server falls back on onnxruntime, and so does this."""
    sessions: list[Session] = []
    for model in models:
        content = serialised(model)
        reference = _on_onnxruntime(content)
        sessions.append(reference)
        if "openvino" in engines:
            try:
                sessions.append(OpenVinoSession(content))
            except ModelError:
                sessions.append(reference)
    for session in sessions:  # a first run sets up memory
        session.run(pixels[:1])
    batch = pixels[: GROUP - 1]  # more would have OpenVINO compile for groups while it is being timed
    return np.reshape(seconds_per_image(sessions, batch, _TIMING_S, _CLOCK), (len(models), len(engines)))


class _GpuSession(Session):
    precision = "as stored"

    def __init__(self, model: bytes, device: Device) -> None:
        self._session = open_session(model, device)

    def infer(self, pixels: Pixels, want: Want = Want.ANSWER) -> Outputs:
        return Outputs(run(self._session, pixels)[0])


def _on_onnxruntime(model: bytes, device: Device = "cpu") -> Session:
    return OnnxRuntimeSession(model) if device == "cpu" else _GpuSession(model, device)


def _threads() -> int:
    return min(cpu_budget(), _MOST_THREADS)
