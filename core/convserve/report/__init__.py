"""What an ONNX classifier costs, layer by layer, worked out from its graph."""

from convserve.report.layers import layer_report
from convserve.report.schema import Layer, LayerReport, Stage, Totals

__all__ = ["Layer", "LayerReport", "Stage", "Totals", "layer_report"]
