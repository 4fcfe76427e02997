"""OpenVINO sessions."""

import contextlib
import copy
import os
import platform
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, Self

import numpy as np

from convserve.cpus import has_amx
from convserve.errors import DeviceError, ModelError
from convserve.imaging.decode import Pixels
from convserve.model.protos import parse
from convserve.model.tokens import drop_unread_tokens
from convserve.runtime.agreement import check_agreement
from convserve.runtime.memory import release_freed_memory
from convserve.runtime.openvino_library import core
from convserve.runtime.openvino_rewrites import fold_stem, transpose_weights, use_winograd
from convserve.runtime.outputs import EVERYTHING, WANTS, Outputs, Want
from convserve.runtime.session import ModelSource, Session, raise_if_out_of_memory

_Example = tuple[Pixels, Outputs]

GROUP = 4
_PRECISIONS = {"f32": "fp32", "f16": "fp16"}


class OpenVinoSession(Session):
    """Up to `streams` runs at once, on one core each, at the precision that OpenVINO prefers for this CPU.

    Fixed shapes are 5 to 25% faster than an open batch size, so the graph is compiled for one image, and for a group
    of four, which saves up to a quarter more. It starts with one stream for one image, and adds the others in the
    background as runs could use them.
    """

    group = GROUP

    def __init__(self, model: ModelSource, streams: int = 1) -> None:
        with _as_model_error():
            self._graph = core().read_model(_without_unread_tokens(model))
            fold_stem(self._graph)
            transpose_weights(self._graph)
        self._streams = streams
        self._singles, self._groups = _Streams(self._graph, 1, streams), _Streams(self._graph, GROUP, streams)
        self._singles.add()
        quantised = any(node.get_type_name() == "FakeQuantize" for node in self._graph.get_ops())
        self.precision = "int8" if quantised else self._singles.precision

    def with_threads(self, threads: int) -> Self:
        """One stream of the same graph, on more cores.

        Until runs overlap, it stands in for this session's own, so that an idle server holds one compiled copy.
        """
        other = copy.copy(self)
        other._singles, other._groups = _Streams(self._graph, 1, 1, threads), _Streams(self._graph, GROUP, 0)
        other._singles.add()
        if not self._singles.was_short:
            self._singles = _Streams(self._graph, 1, self._streams, stand_in=other._singles)
        return other

    def add_all_streams(self, pixels: Pixels) -> None:
        """Now, for a caller that will time it."""
        group = np.resize(pixels, (GROUP, *pixels.shape[1:]))
        while self._singles.try_adding() or self._groups.try_adding((group, self._singles.infer(group, EVERYTHING))):
            pass

    def infer(self, pixels: Pixels, want: Want = Want.ANSWER) -> Outputs:
        grouped = len(pixels) // GROUP * GROUP
        if grouped and self._groups.has_idle():
            parts = (self._groups, pixels[:grouped]), (self._singles, pixels[grouped:])
            return Outputs.concatenate([streams.infer(part, want) for streams, part in parts if len(part)])
        if not self._singles.has_idle():
            self._singles.add_later()
        outputs = self._singles.infer(pixels, want)
        if grouped:
            self._groups.add_later((pixels[:GROUP].copy(), copy.deepcopy(outputs.rows(0, GROUP))))
        return outputs


class _Streams:
    """Up to `most` compiled copies of a graph, for one batch size.

    Each runs on its caller's thread. Handing every image to OpenVINO's own threads costs a tenth of a light model's
    rate, and callers that share one copy may be dealt the same stream, and queue.
    """

    def __init__(self, graph: Any, batch: int, most: int, threads: int = 1, stand_in: "_Streams | None" = None) -> None:
        """`stand_in` takes the runs until the first copy is ready."""
        self._stand_in, self.was_short = stand_in, False
        self._graph, self._batch, self._missing, self._threads = graph, batch, most, threads
        self._idle: SimpleQueue[Any] = SimpleQueue()
        self._adding = threading.Lock()
        offered = {name for output in graph.outputs[1:] for name in output.names}
        self._extras = {want: want.extras(offered) for want in WANTS}
        self.precision = ""

    def has_idle(self) -> bool:
        return not self._idle.empty()

    def infer(self, pixels: Pixels, want: Want) -> Outputs:
        if stand_in := self._stand_in:
            return stand_in.infer(pixels, want)
        request = self._idle.get()
        try:
            return _infer(request, pixels, self._extras[want])
        finally:
            self._idle.put(request)

    def add(self, example: _Example | None = None) -> None:
        """Compile one more. Raises if that fails, or if it does not give the `example`'s output."""
        self._missing -= 1
        # Pinning would put every server on a host onto the same cores. Hyper-threads count as cores in a quota.
        settings = {"NUM_STREAMS": 1, "INFERENCE_NUM_THREADS": self._threads}
        settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
        with _as_model_error():
            graph = self._graph.clone()  # it shares the weights
            if self._batch > 1 and _arithmetic_is_dear():  # for one image, its many small steps cost what it saves
                use_winograd(graph)
            graph.reshape([self._batch, *(side.get_length() for side in list(graph.input().partial_shape)[1:])])
            compiled = core().compile_model(graph, "CPU", settings)
            request = compiled.create_infer_request()
        if example:
            check_agreement(_infer(request, example[0], self._extras[EVERYTHING]), example[1])
        number_type = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.precision = _PRECISIONS.get(number_type, number_type)
        self._idle.put(request)
        self._stand_in = None

    def try_adding(self, example: _Example | None = None) -> bool:
        """False if none is missing. After a failure none is, and those that there are go on serving."""
        with self._adding:
            if not self._missing:
                return False
            try:
                self.add(example)
            except (ModelError, DeviceError, MemoryError):
                self._missing = 0
        release_freed_memory()
        return True

    def add_later(self, example: _Example | None = None) -> None:
        self.was_short = True
        if self._missing and not self._adding.locked():
            threading.Thread(target=self.try_adding, args=(example,), name="openvino-stream").start()


def _arithmetic_is_dear() -> bool:
    """On x86 vector units it is. Matrix units wait for memory instead, and on Arm OpenVINO has kernels of this kind."""
    return platform.machine() == "x86_64" and not has_amx()


def _without_unread_tokens(model: ModelSource) -> str | bytes:
    if drop_unread_tokens(parsed := parse(model)):
        return bytes(parsed.SerializeToString())
    return model if isinstance(model, bytes) else os.fspath(model)


def _infer(request: Any, pixels: Pixels, extras: list[str]) -> Outputs:
    batch, parts = request.get_input_tensor().data, []
    if pixels.shape[1:] != batch.shape[1:] or pixels.dtype != batch.dtype:
        raise ModelError(f"it takes uint8 {list(batch.shape[1:])}, not {pixels.dtype} {list(pixels.shape[1:])}")
    with _as_model_error():
        for start in range(0, len(pixels), len(batch)):
            batch[:] = pixels[start : start + len(batch)]
            results = request.infer(share_outputs=True)
            parts.append(Outputs.named(extras, [results[key].copy() for key in (0, *extras)]))
    return Outputs.concatenate(parts)


@contextlib.contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # its messages begin with the places in its source that they passed through
        raise_if_out_of_memory(error)
        lines = [line.strip() for line in str(error).splitlines() if not line.startswith("Exception from")]
        raise ModelError(" ".join(filter(None, lines))[:300]) from None
