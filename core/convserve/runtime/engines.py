"""Choosing the device and the engine for a model. Nothing but the reference is trusted before it is compared."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from convserve.errors import DeviceError, ModelError
from convserve.model.card import ModelCard
from convserve.runtime.agreement import check_agreement, sample_pixels
from convserve.runtime.devices import Device, Engine, cuda_gpus
from convserve.runtime.gpus import Gpus
from convserve.runtime.session import OnnxRuntimeSession, Session, has_cuda_support, open_session


@dataclass(frozen=True)
class Backend:
    device: Device
    engine: Engine
    session: Session  # on the CPU, a run uses one core
    with_threads: Callable[[int], Session] | None = None  # opens one whose runs use several
    notes: tuple[str, ...] = ()  # what a user should know about the choice


def choose_backend(
    path: Path, card: ModelCard, reference: OnnxRuntimeSession, device: Device, engine: Engine
) -> Backend:
    """What is asked for by name raises DeviceError if it cannot be had. `auto` falls back, and notes why."""
    for kind, asked, known in (("device", device, get_args(Device)), ("engine", engine, get_args(Engine))):
        if asked not in known:
            raise DeviceError(f"the {kind} is {asked!r}; choose one of {', '.join(known)}")
    gpu, why_not = (device, None) if device != "auto" else _suitable_device(card, reference)
    if gpu != "cpu":
        try:
            return Backend(gpu, "onnxruntime", _checked_gpus(path, card, reference, gpu))
        except (DeviceError, ModelError, ModuleNotFoundError) as error:
            if device == "auto":
                why_not = f"it cannot run on {gpu}: {error}"
            elif isinstance(error, ModuleNotFoundError):  # the command names the extra
                raise
            else:
                raise DeviceError(f"device {device} was asked for, but {path} cannot run on it: {error}") from None
    backend = Backend("cpu", "onnxruntime", reference, lambda threads: OnnxRuntimeSession(path, threads))
    if why_not and (gpu == "webgpu" or cuda_gpus()):
        return replace(backend, notes=(f"{path.name} runs on the CPU, because {why_not}.", *backend.notes))
    return backend


def _suitable_device(card: ModelCard, reference: OnnxRuntimeSession) -> tuple[Device, str | None]:
    """The device that `auto` tries, and the reason if the file keeps it off a GPU."""
    if card.optimization and card.optimization.device == "cpu":
        return "cpu", "it was optimised for the CPU; for a GPU, run `convserve optimize` there on its source"
    if card.optimization and card.optimization.device == "webgpu":
        return "webgpu", None
    if reference.precision == "int8":
        return "cpu", "CUDA would compute its int8 layers in float, with many copies"
    return "cuda" if has_cuda_support() or cuda_gpus() else "cpu", None


def _checked_gpus(path: Path, card: ModelCard, reference: OnnxRuntimeSession, device: Device) -> Gpus:
    """Every GPU, once it has run the model correctly. Missing kernels and libraries only show at a first run."""
    count = max(1, cuda_gpus()) if device == "cuda" else 1  # WebGPU drives one adapter in a process
    sessions = [open_session(path, device, gpu=gpu) for gpu in range(count)]
    shape, pixels = card.resize.shape, sample_pixels(card.resize)
    expected = reference.run(pixels)
    if len(card.stages or ()) > 1:
        # Whichever stage answers hides the other, and a margin near the threshold may fall on either side.
        from convserve.model.subgraphs import serialised, split_cascade  # onnx is slow to import

        first, _, second = split_cascade(path)
        for stage in map(serialised, (first, second)):
            check_agreement(
                Gpus([open_session(stage, device)], shape).run, pixels, OnnxRuntimeSession(stage).run(pixels)
            )
        expected = Gpus(sessions[:1], shape).run(pixels)
    for session in sessions:
        check_agreement(Gpus([session], shape).run, pixels, expected)
    halved = card.optimization is not None and card.optimization.chosen.startswith("fp16")
    return Gpus(sessions, shape, "fp16" if halved else "fp32")
