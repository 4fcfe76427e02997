"""What a foreign graph gives, and the nodes that make float32 probabilities out of it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.errors import ModelError
from convserve_export.graph_edits import add_node, constant
from convserve_export.probabilities import are_probabilities

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Dropout")
_CONVERSIONS = ("Cast", "QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class OutputAdapter:
    position: int  # among the graph's outputs
    scores: NDArray[Any]  # [images, outputs], as real numbers
    is_matrix: bool  # the graph gives [N, outputs] already
    gives_probabilities: bool
    rounded: bool  # the graph quantises the result of its softmax

    @classmethod
    def of(cls, graph: ir.Graph, runs: list[list[Any]], batch: int, classes: int, asked: str | None) -> Self:
        """`runs` has every output for each of several images, which each filled a batch of `batch`."""
        position = _choose(graph, runs[0], batch, classes, asked)
        value, first = graph.outputs[position], runs[0][position]
        scores = np.array([run[position].reshape(batch, -1)[0] for run in runs])
        if quant_params := _quant_params(value):
            scale, zero = map(constant, quant_params)
            scores = (scores.astype(np.float32) - (0 if zero is None else zero)) * scale
        *trail, last = _trail(value, _RESHAPES + _CONVERSIONS)
        already = are_probabilities(scores, last.op_type, classes)
        rounded = "Softmax" in last.op_type and any("Linear" in node.op_type for node in (*trail, last))
        return cls(position, scores, first.shape == (batch, scores.shape[1]), already, rounded)

    def build(self, graph: ir.Graph, value: ir.Value, unround: bool) -> ir.Value:
        """Append the nodes from the graph's output `value` to probabilities. `unround` takes them before rounding."""

        def step(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
            return add_node(graph, op, *inputs, name=f"output/{op}", **attributes)

        already, width = self.gives_probabilities, self.scores.shape[1]
        if unround:
            softmax = _trail(value, _RESHAPES + _CONVERSIONS)[-1]
            already = softmax.op_type == "Softmax"
            value = softmax.outputs[0] if already else step("DequantizeLinear", *softmax.inputs[:3])
        elif quant_params := _quant_params(value):
            value = step("DequantizeLinear", value, *quant_params)
        if self.scores.dtype != np.float32:
            value = step("Cast", value, to=ir.DataType.FLOAT)
        if unround or not self.is_matrix:
            value = step("Reshape", value, [-1, width])
        if width == 1:
            other = step("Sub", np.float32(1), value) if already else step("Mul", value, np.float32(0))
            value = step("Concat", other, value, axis=1)
        return value if already else step("Softmax", value, axis=1)


def _choose(graph: ir.Graph, results: list[Any], batch: int, classes: int, asked: str | None) -> int:
    """The position of the output with the class scores. Others hold features, or the winning class."""
    names = [value.name for value in graph.outputs]
    if asked is not None and asked not in names:
        raise ModelError(f"it has no output called {asked!r}, only {', '.join(map(repr, names))}")
    widths = {
        position: result.size // batch
        for position, (value, result) in enumerate(zip(graph.outputs, results, strict=True))
        if isinstance(result, np.ndarray)
        and (result.dtype.kind == "f" or _quant_params(value))
        and asked in (None, value.name)
    }
    if not widths:
        raise ModelError(f"it gives no scores in {asked or ', '.join(map(repr, names))}; export it with its logits")
    fitting = [position for position, width in widths.items() if width == classes] or list(widths)
    if len(fitting) > 1:
        listed = ", ".join(f"{names[position]!r} with {width} values" for position, width in widths.items())
        raise ModelError(f"it has several outputs ({listed}); name the one with the {classes} scores with --output")
    return fitting[0]


def _trail(value: ir.Value, through: tuple[str, ...]) -> list[ir.Node]:
    """The nodes that made `value`, last first, back to the first one that is not of the kinds `through`."""
    node = value.producer()
    if node is None:
        raise ModelError("its output is not computed from the image")
    source = node.inputs[0] if node.op_type in through else None
    return [node, *(_trail(source, through) if source is not None and source.producer() else ())]


def _quant_params(value: ir.Value) -> list[ir.Value | None] | None:
    """The scale and zero point of a quantised output."""
    if value.dtype not in (ir.DataType.UINT8, ir.DataType.INT8):
        return None
    node = _trail(value, _RESHAPES)[-1]
    if node.op_type == "QuantizeLinear":
        return [*node.inputs, None][1:3]
    if node.op_type.startswith(("QLinear", "QGemm")):
        return list(node.inputs[6:8] if node.op_type == "QLinearConv" else node.inputs[-2:])
    return None
