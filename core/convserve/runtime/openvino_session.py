"""OpenVINO sessions. This is the only module that imports OpenVINO, and it keeps its telemetry from loading."""

import contextlib
import copy
import functools
import importlib
import itertools
import os
import sys
import threading
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np

from convserve.errors import ModelError, one_line
from convserve.imaging.decode import Pixels
from convserve.runtime.memory import release_freed_memory
from convserve.runtime.session import ModelSource, Probabilities

_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()
_PRECISIONS = {"f32": "fp32", "f16": "fp16"}


class OpenVinoSession:
    """Up to `streams` runs at once, on `threads` cores each, at the precision that OpenVINO prefers for this CPU.

    The graph is compiled for one image. That is 5 to 25% faster than an open batch size, and larger fixed batches
    gain little more. Each stream is a compiled copy that runs on its caller's thread, as handing every image to
    OpenVINO's own threads costs a tenth of a light model's rate. A copy is added whenever a run has to wait for one.
    """

    def __init__(self, model: ModelSource, streams: int = 1, threads: int = 1) -> None:
        with _importing:
            self._core = _core()
        try:
            self._graph = self._core.read_model(model if isinstance(model, bytes) else os.fspath(model))
            self._graph.reshape([1, *(side.get_length() for side in list(self._graph.input().partial_shape)[1:])])
        except RuntimeError as error:
            raise ModelError(_cause(error)) from None
        number_type = self._start(streams, threads).get_property("INFERENCE_PRECISION_HINT").get_type_name()
        quantised = any(node.get_type_name() == "FakeQuantize" for node in self._graph.get_ops())
        self.precision: str = "int8" if quantised else _PRECISIONS.get(number_type, number_type)

    def with_threads(self, threads: int) -> Self:
        """One stream of the same graph, on more cores."""
        other = copy.copy(self)
        other._start(1, threads)
        return other

    def add_streams(self, most: int | None = None) -> None:
        """Compile those that are still missing, or only so many."""
        for _ in itertools.islice(iter(lambda: self._missing.acquire(blocking=False), False), most):
            with contextlib.suppress(ModelError, MemoryError):  # the streams that there are go on serving
                self._add_stream()
            release_freed_memory()

    def run(self, pixels: Pixels) -> Probabilities:
        try:
            request = self._idle.get_nowait()
        except Empty:
            threading.Thread(target=self.add_streams, args=(1,), name="openvino-stream").start()
            request = self._idle.get()
        try:
            image, rows = request.get_input_tensor().data, []
            if pixels.shape[1:] != image.shape[1:] or pixels.dtype != image.dtype:
                raise ModelError(f"it takes uint8 {list(image.shape[1:])}, not {pixels.dtype} {list(pixels.shape[1:])}")
            for one in pixels:
                image[0] = one
                rows.append(request.infer()[0])
        except RuntimeError as error:
            raise ModelError(_cause(error)) from None
        finally:
            self._idle.put(request)
        return np.concatenate(rows)

    def _start(self, streams: int, threads: int) -> Any:
        self._threads, self._missing = threads, threading.Semaphore(streams - 1)
        self._idle: SimpleQueue[Any] = SimpleQueue()
        return self._add_stream()

    def _add_stream(self) -> Any:
        # Pinning would put every server on a host onto the same cores. Hyper-threads count as cores in a quota.
        settings = {"NUM_STREAMS": 1, "INFERENCE_NUM_THREADS": self._threads}
        settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
        try:
            compiled = self._core.compile_model(self._graph, "CPU", settings)
            self._idle.put(compiled.create_infer_request())
        except RuntimeError as error:
            raise ModelError(_cause(error)) from None
        return compiled


@functools.cache
def _core() -> Any:
    """Importing OpenVINO imports its model converter, which reports each use to Intel unless it is kept out."""
    if "openvino" not in sys.modules:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
        try:
            module = importlib.import_module("openvino")
        finally:
            del sys.modules[_CONVERTER]

        def on_demand(name: str) -> Any:  # the program around us may want the converter for itself
            if name != "convert_model":
                raise AttributeError(f"module 'openvino' has no attribute {name!r}")
            return importlib.import_module(_CONVERTER).convert_model

        vars(module)["__getattr__"] = on_demand
    return importlib.import_module("openvino").Core()


def _cause(error: RuntimeError) -> str:
    """Its messages begin with the places in its source that they passed through."""
    lines = [line for line in str(error).splitlines() if not line.startswith("Exception from")]
    return one_line(RuntimeError(" ".join(lines)))[:300]
