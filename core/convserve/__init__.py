"""convserve's Python API: classify images, and train, export, optimize, evaluate and compare models."""

import importlib
import os
from typing import Any

# onnxruntime reads this when it is imported. Every convserve package imports this one first.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Imported on first use, so that `import convserve` waits for nothing. __init__.pyi tells type checkers the same.
_HOMES = {
    "Answer": "convserve.runtime.answer",
    "Answers": "convserve.runtime.answer",
    "Classifier": "convserve.runtime.classifier",
    "ConvserveError": "convserve.errors",
    "Prediction": "convserve.runtime.answer",
    "compare": "convserve.comparison.api",
    "evaluate": "convserve.evaluation.api",
    "export": "convserve_export.api",
    "layer_report": "convserve.report",
    "optimize": "convserve_export.optimize.pipeline",
    "read_image": "convserve.imaging.decode",
    "train": "convserve_training.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'convserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
