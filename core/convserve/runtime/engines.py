"""Choosing the device and the engine for a model. Nothing but the reference is trusted before it is compared."""

import importlib.util
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np

from convserve.cpus import has_bf16
from convserve.errors import DeviceError, ModelError
from convserve.imaging.decode import Pixels
from convserve.model.card import ModelCard
from convserve.model.protos import parse
from convserve.model.subgraphs import CascadeRule, split_cascade
from convserve.runtime.agreement import check_agreement, sample_pixels
from convserve.runtime.cascade import CascadeSession
from convserve.runtime.devices import Device, Engine, cuda_gpus
from convserve.runtime.gpus import Gpus
from convserve.runtime.openvino_session import OpenVinoSession
from convserve.runtime.outputs import EVERYTHING
from convserve.runtime.session import ModelSource, OnnxRuntimeSession, Session, has_cuda_support, open_session

# Under this cost for one image, batches on onnxruntime leave too little to gain to be worth OpenVINO's memory.
WORTH_OPENVINO_S = 0.001
CLEARLY_FASTER = 0.98  # a smaller gain is lost in the timing noise
FAR_FASTER = 0.9  # a short timing shows this much, so start-up is spared a longer one
TIMING_S = 0.05  # for each network and engine


@dataclass(frozen=True)
class Backend:
    device: Device
    engine: Engine
    session: Session  # on the CPU, a run uses one core
    with_threads: Callable[[int], Session] | None = None  # opens one whose runs use several
    notes: tuple[str, ...] = ()  # what a user should know about the choice


class Networks(NamedTuple):
    """A model's one network, or a cascade's two. Those are checked apart, as whichever answers hides the other."""

    graphs: Sequence[ModelSource]
    rule: CascadeRule | None = None

    @classmethod
    def of(cls, model: ModelSource, is_cascade: bool) -> "Networks":
        if not is_cascade:
            return cls([model])
        first, rule, second = split_cascade(parse(model))
        return cls([first.SerializeToString(), second.SerializeToString()], rule)

    def on_openvino(self, reference: Session, pixels: Pixels, streams: int) -> list[tuple[Session, OpenVinoSession]]:
        """Each network on onnxruntime and on OpenVINO. `reference` is the whole model's. Raises if they disagree."""
        with ThreadPoolExecutor(len(self.graphs)) as meanwhile:
            compiling = meanwhile.map(lambda graph: OpenVinoSession(graph, streams), self.graphs)
            references = [reference] if self.rule is None else list(map(OnnxRuntimeSession, self.graphs))
            expected = [each.infer(pixels, EVERYTHING) for each in references]
        pairs = list(zip(references, compiling, strict=True))
        for (_, session), output in zip(pairs, expected, strict=True):
            check_agreement(session.infer(pixels, EVERYTHING), output)
        return pairs

    def joined(self, sessions: Sequence[Session]) -> Session:
        return sessions[0] if self.rule is None else CascadeSession(sessions[0], self.rule, sessions[1])


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None


def choose_backend(
    path: Path, card: ModelCard, reference: OnnxRuntimeSession, device: Device, engine: Engine, cores: int
) -> Backend:
    """What is asked for by name raises DeviceError if it cannot be had. `auto` falls back, and notes why."""
    check_choice(device, engine)
    gpu, why_not = _suitable_device(card, reference) if device == "auto" else (device, None)
    if gpu != "cpu" and engine != "openvino":
        try:
            return Backend(gpu, "onnxruntime", _checked_gpus(path, card, reference, gpu))
        except (DeviceError, ModelError, ModuleNotFoundError) as error:
            if device == "auto":
                why_not = f"it cannot run on {gpu}: {error}"
            elif isinstance(error, ModuleNotFoundError):  # the command names the extra
                raise
            else:
                raise DeviceError(f"device {device} was asked for, but {path} cannot run on it: {error}") from None
    backend = _on_cpu(path, card, reference, engine, cores)
    if why_not and (gpu == "webgpu" or cuda_gpus()):
        return replace(backend, notes=(f"{path.name} runs on the CPU, because {why_not}.", *backend.notes))
    return backend


def check_choice(device: Device, engine: Engine) -> None:
    for kind, asked, known in (("device", device, get_args(Device)), ("engine", engine, get_args(Engine))):
        if asked not in known:
            raise DeviceError(f"the {kind} is {asked!r}; choose one of {', '.join(known)}")
    if engine == "openvino" and device not in ("auto", "cpu"):
        raise DeviceError(f"engine openvino is for the CPU, not for {device}; leave out --engine or --device")


def seconds_per_image(
    sessions: Sequence[Session],
    pixels: Pixels,
    seconds: float = TIMING_S,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Each session's best time, with about `seconds` spent on each. They take turns, so that other work hits all."""
    rounds: list[list[float]] = []
    while not rounds or (len(rounds) < 20 and sum(map(sum, rounds)) < seconds * len(sessions)):
        rounds.append([])
        for session in sessions:
            start = clock()
            session.run(pixels)
            rounds[-1].append(clock() - start)
    return [min(times) / len(pixels) for times in zip(*rounds, strict=True)]


def _on_cpu(path: Path, card: ModelCard, reference: OnnxRuntimeSession, engine: Engine, cores: int) -> Backend:
    plain = Backend("cpu", "onnxruntime", reference, lambda threads: OnnxRuntimeSession(path, threads))
    pixels = sample_pixels(card.resize)
    if engine == "onnxruntime":
        return plain
    (cost_s,) = seconds_per_image([reference], pixels[:1], WORTH_OPENVINO_S * 10)
    if engine == "auto" and cost_s < WORTH_OPENVINO_S:
        return plain
    if engine == "auto" and card.optimization and card.optimization.fell_short_on("openvino"):
        return replace(plain, notes=(f"{path.name} runs on onnxruntime: on OpenVINO it was not accurate enough.",))
    if engine == "auto" and not has_openvino():
        advice = f"This CPU has bf16, so {path.name} may run up to twice as fast with: pip install '.[openvino]'"
        return replace(plain, notes=(advice,)) if has_bf16() else plain
    try:
        networks = Networks.of(path, card.is_cascade)
        pairs = networks.on_openvino(reference, pixels, cores)
    except (DeviceError, ModelError, MemoryError) as error:
        if engine == "openvino" and isinstance(error, MemoryError):
            raise
        if engine == "openvino":
            raise DeviceError(f"engine openvino was asked for, but {path} cannot run on it: {error}") from None
        return replace(plain, notes=(f"{path.name} runs on onnxruntime, because OpenVINO cannot run it: {error}.",))
    if engine == "auto" and not _is_faster(pairs, [stage.share for stage in card.stages or ()] or [1.0], pixels[:1]):
        return plain

    sessions, join = [session for _, session in pairs], networks._replace(graphs=()).joined  # graphs hold weights
    return Backend("cpu", "openvino", join(sessions), lambda cores: join([one.with_threads(cores) for one in sessions]))


def _is_faster(pairs: Sequence[Sequence[Session]], shares: Sequence[float], pixels: Pixels) -> bool:
    """Whether the second of each pair takes less time in all, if each pair runs for its share of the images."""

    def ratio(seconds: float) -> float:
        before, after = np.dot(shares, [seconds_per_image(pair, pixels, seconds) for pair in pairs])
        return float(after / before)

    return ratio(TIMING_S / 3) <= FAR_FASTER or ratio(TIMING_S) <= CLEARLY_FASTER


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
    shape, pixels = card.resize.shape, sample_pixels(card.resize)
    count = max(1, cuda_gpus()) if device == "cuda" else 1  # WebGPU drives one adapter in a process
    sessions = [open_session(path, device, gpu=gpu) for gpu in range(count)]
    if card.is_cascade:
        for graph in Networks.of(path, is_cascade=True).graphs:
            stage = Gpus([open_session(graph, device)], shape)
            check_agreement(stage.infer(pixels, EVERYTHING), OnnxRuntimeSession(graph).infer(pixels, EVERYTHING))
        # With a margin near the threshold either stage may answer, so the other GPUs are held to the first.
        expected = Gpus(sessions[:1], shape).infer(pixels, EVERYTHING)
    else:
        expected = reference.infer(pixels, EVERYTHING)
    for session in sessions:
        check_agreement(Gpus([session], shape).infer(pixels, EVERYTHING), expected)
    halved = card.optimization is not None and card.optimization.chosen.startswith("fp16")
    return Gpus(sessions, shape, "fp16" if halved else "fp32")
