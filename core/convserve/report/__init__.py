"""What an ONNX classifier costs, layer by layer, worked out from its graph."""

import os
from collections.abc import Sequence

from convserve.report.schema import Layer, LayerReport, StageSummary, Totals

__all__ = ["Layer", "LayerReport", "StageSummary", "Totals", "layer_report"]


def layer_report(path: str | os.PathLike[str] | bytes, input_shape: str | Sequence[int] | None = None) -> LayerReport:
    """Each layer's shapes and costs for one image, for an ONNX file or its bytes.

    `input_shape` asks for another input size, channels first: "3x64x64" or (3, 64, 64). ModelError names the layer
    that forbids it.
    """
    # Not at the top: every server imports the schema, and onnx would slow its start and hold memory.
    from convserve.report.layers import report_of

    return report_of(path, input_shape)
