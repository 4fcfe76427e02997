"""ONNX's protobuf classes, without the 0.4 s that importing all of the `onnx` package would add to a start-up."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from convserve.errors import ModelError

_MODULE = "onnx.onnx_ml_pb2"


def _generated_module() -> Any:
    """It needs only protobuf. Under its own name, it is the one that a later `import onnx` uses too."""
    if _MODULE not in sys.modules:
        package: Any = importlib.util.find_spec("onnx")
        spec: Any = importlib.machinery.PathFinder.find_spec(_MODULE, package.submodule_search_locations)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules.setdefault(_MODULE, module)
    return sys.modules[_MODULE]


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as onnx
else:
    onnx = _generated_module()

__all__ = ["onnx", "parse"]


def parse(model: str | os.PathLike[str] | bytes) -> onnx.ModelProto:
    """For a file that onnxruntime has opened. `file.read_model` is for one that may be anything."""
    try:
        return onnx.ModelProto.FromString(model if isinstance(model, bytes) else Path(model).read_bytes())
    except (OSError, DecodeError) as error:
        raise ModelError(f"the file changed while it was being loaded: {error}") from None
