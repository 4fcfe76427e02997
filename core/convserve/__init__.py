"""convserve's Python API: classify images, read them as a person sees them, and report on a model's layers."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# onnxruntime reads this when it is imported. Every convserve package imports this one first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from convserve.errors import ConvserveError
    from convserve.imaging.decode import read_image
    from convserve.report import layer_report
    from convserve.runtime.answer import Answer, Prediction
    from convserve.runtime.classifier import Classifier

__all__ = ["Answer", "Classifier", "ConvserveError", "Prediction", "layer_report", "read_image"]

# Imported on first use, so that `convserve --help` does not wait for numpy and onnxruntime.
_HOMES = {
    "Classifier": "runtime.classifier",
    "Answer": "runtime.answer",
    "Prediction": "runtime.answer",
    "ConvserveError": "errors",
    "read_image": "imaging.decode",
    "layer_report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'convserve' has no attribute {name!r}")
    return getattr(importlib.import_module(f"convserve.{_HOMES[name]}"), name)
