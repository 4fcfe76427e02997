"""OpenVINO sessions. This is the only module that imports OpenVINO, and it keeps its telemetry from loading."""

import functools
import importlib
import os
import sys
import threading
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from convserve.errors import ModelError, one_line
from convserve.imaging.decode import Pixels
from convserve.runtime.session import ModelSource, Probabilities

_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()
_PRECISIONS = {"f32": "fp32", "f16": "fp16"}


class OpenVinoSession:
    """Up to `streams` runs at once, on `threads` cores each, at the precision that OpenVINO prefers for this CPU.

    The graph is compiled for one image. That is 5 to 25% faster than an open batch size, and larger fixed batches
    gain little more.
    """

    def __init__(self, model: ModelSource, streams: int = 1, threads: int = 1) -> None:
        with _importing:
            core = _core()
        # Pinning would put every server on a host onto the same cores. Hyper-threads count as cores in a quota.
        settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": streams * threads}
        settings |= {"ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
        try:
            graph = core.read_model(model if isinstance(model, bytes) else os.fspath(model))
            graph.reshape([1, *(side.get_length() for side in list(graph.input().partial_shape)[1:])])
            self._compiled = core.compile_model(graph, "CPU", settings)
        except RuntimeError as error:
            raise ModelError(_cause(error)) from None
        number_type = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        quantised = any(node.get_type_name() == "FakeQuantize" for node in graph.get_ops())
        self.precision: str = "int8" if quantised else _PRECISIONS.get(number_type, number_type)
        self._idle: SimpleQueue[Any] = SimpleQueue()

    def run(self, pixels: Pixels) -> Probabilities:
        try:
            request = self._idle.get_nowait()
        except Empty:
            request = self._compiled.create_infer_request()
        try:
            image, rows = request.get_input_tensor().data, []
            if pixels.shape[1:] != image.shape[1:] or pixels.dtype != image.dtype:
                raise ModelError(f"it takes uint8 {list(image.shape[1:])}, not {pixels.dtype} {list(pixels.shape[1:])}")
            for one in pixels:
                image[0] = one
                # On a stream's own thread. Callers that ran it on theirs could be dealt the same stream, and queue.
                request.start_async()
                request.wait()
                rows.append(request.get_output_tensor(0).data.copy())
        except RuntimeError as error:
            raise ModelError(_cause(error)) from None
        self._idle.put(request)
        return np.concatenate(rows)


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
