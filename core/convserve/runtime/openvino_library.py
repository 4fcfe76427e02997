"""The only module that imports OpenVINO. It does so on first use, and keeps its telemetry from loading."""

import functools
import importlib
import sys
import threading
from typing import Any

_CONVERTER = "openvino.tools.ovc"
_importing = threading.Lock()


def core() -> Any:
    """The process's one `openvino.Core`."""
    with _importing:
        return _core()


def operators() -> Any:
    """The functions that make the nodes of a graph."""
    core()
    return importlib.import_module("openvino.opset13")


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
