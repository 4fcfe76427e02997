"""What a graph gives, and the nodes that make float32 probabilities out of it. Traced networks get them too."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.errors import ModelError
from convserve.imaging.decode import Pixels
from convserve.model.card import DISTANCE_NAME, EMBEDDING_NAME, OUTPUT_NAME, ModelCard
from convserve_export.graph_edits import add_node, constant
from convserve_export.probabilities import CONVERSIONS, RESHAPES, Ending, ends_in_sigmoid, trail
from convserve_export.verify import Reference


@dataclass(frozen=True)
class OutputAdapter:
    heads: dict[int, NDArray[Any]]  # by position among the graph's outputs: real numbers, [images, width]
    are_matrices: bool  # the graph gives each as [N, width] already
    ending: Ending
    rounded: bool  # the graph quantises the result of its softmax
    has_sigmoid: bool

    @classmethod
    def of(
        cls,
        graph: ir.Graph,
        positions: list[int],
        runs: list[list[Any]],
        card: ModelCard,
        batch: int = 1,
        ending: Ending | None = None,
    ) -> Self:
        """`runs` has every output for each of several images, which each filled a batch of `batch`."""
        heads, values = {}, [graph.outputs[position] for position in positions]
        for position, value in zip(positions, values, strict=True):
            heads[position] = np.array([run[position].reshape(batch, -1)[0] for run in runs])
            if quant_params := _quant_params(value):
                scale, zero = map(constant, quant_params)
                heads[position] = (heads[position].astype(np.float32) - (0 if zero is None else zero)) * scale
        scores = np.hstack(list(heads.values()))
        ending = ending or Ending.of(values, scores, card.multi_label)
        ending.check_labels(scores.shape[1], len(card.labels))
        nodes = trail(values[0], RESHAPES + CONVERSIONS)
        rounded = "Softmax" in nodes[-1].op_type and any("Linear" in node.op_type for node in nodes)
        are_matrices = all(runs[0][position].shape == (batch, head.shape[1]) for position, head in heads.items())
        has_sigmoid = ending.multi_label or ends_in_sigmoid(values[0])
        return cls(heads, are_matrices, ending, rounded and not ending.multi_label, has_sigmoid)

    @property
    def scores(self) -> NDArray[Any]:
        return np.hstack(list(self.heads.values()))

    def describe(self) -> str:
        joined = f" Its {len(self.heads)} outputs were joined in order." if len(self.heads) > 1 else ""
        return self.ending.describe(self.scores.shape[1]) + joined

    def reference(self, name: str, pixels: Pixels) -> Reference:
        probabilities = self.ending.apply(self.scores)
        if self.has_sigmoid:  # onnxruntime's is right to about 1e-7, however small its result
            return Reference(name, pixels, probabilities, floor=1e-4)
        return Reference(name, pixels, probabilities)

    def attach(self, graph: ir.Graph, unround: bool = False) -> None:
        """Replace the graph's outputs by the probabilities. `unround` takes them before they are rounded to 8 bits."""

        def step(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
            return add_node(graph, op, *inputs, name=f"output/{op}", **attributes)

        already, width, heads = self.ending.gives_probabilities, self.scores.shape[1], []
        for position, scores in self.heads.items():
            value = graph.outputs[position]
            if unround:
                softmax = trail(value, RESHAPES + CONVERSIONS)[-1]
                already = softmax.op_type == "Softmax"
                value = softmax.outputs[0] if already else step("DequantizeLinear", *softmax.inputs[:3])
            elif quant_params := _quant_params(value):
                value = step("DequantizeLinear", value, *quant_params)
            if scores.dtype != np.float32:
                value = step("Cast", value, to=ir.DataType.FLOAT)
            heads.append(step("Reshape", value, [-1, scores.shape[1]]) if unround or not self.are_matrices else value)
        value = step("Concat", *heads, axis=1) if len(heads) > 1 else heads[0]
        if width == 1 and not self.ending.multi_label:
            other = step("Sub", np.float32(1), value) if already else step("Mul", value, np.float32(0))
            value, width = step("Concat", other, value, axis=1), 2
        if not already:
            value = step("Sigmoid", value) if self.ending.multi_label else step("Softmax", value, axis=1)

        for inner in ir.convenience.create_value_mapping(graph).values():
            if inner.name in (OUTPUT_NAME, EMBEDDING_NAME, DISTANCE_NAME):
                inner.name = f"source/{inner.name}"
        for old in graph.outputs:
            old.shape = old.type = None
        graph.outputs[:] = [value]
        value.name, value.dtype, value.shape = OUTPUT_NAME, ir.DataType.FLOAT, ir.Shape(["N", width])


def score_widths(graph: ir.Graph, results: list[Any], batch: int = 1) -> dict[int, int]:
    """How many values each image has in the outputs that could hold scores, by their position."""
    return {
        position: result.size // batch
        for position, (value, result) in enumerate(zip(graph.outputs, results, strict=True))
        if isinstance(result, np.ndarray) and (result.dtype.kind == "f" or _quant_params(value))
    }


def separate_heads(graph: ir.Graph, widths: dict[int, int], card: ModelCard) -> list[int]:
    """The positions of a multi-label network's outputs if it has one for each label or group of labels."""
    sigmoids = [position for position in widths if ends_in_sigmoid(graph.outputs[position])]
    for heads in (sigmoids, list(widths) if card.multi_label else []):
        if len(heads) > 1 and sum(widths[position] for position in heads) == len(card.labels):
            return heads
    return []


def choose_outputs(graph: ir.Graph, widths: dict[int, int], card: ModelCard, asked: str | None) -> list[int]:
    """The positions of the outputs with the class scores. Others hold features, or the winning class."""
    names, classes = [value.name for value in graph.outputs], len(card.labels)
    if asked is not None and asked not in names:
        raise ModelError(f"it has no output called {asked!r}, only {', '.join(map(repr, names))}")
    widths = {position: width for position, width in widths.items() if asked in (None, names[position])}
    if not widths:
        raise ModelError(f"it gives no scores in {asked or ', '.join(map(repr, names))}; export it with its logits")
    fitting = [position for position, width in widths.items() if width == classes]
    if not fitting and (heads := separate_heads(graph, widths, card)):
        return heads
    if len(fitting or widths) > 1:
        listed = ", ".join(f"{names[position]!r} with {width} values" for position, width in widths.items())
        joined = ", or add --multi-label to join them" if sum(widths.values()) == classes else ""
        raise ModelError(
            f"it has several outputs ({listed}); name the one with the {classes} scores with --output{joined}"
        )
    return fitting or list(widths)


def _quant_params(value: ir.Value) -> list[ir.Value | None] | None:
    """The scale and zero point of a quantised output."""
    if value.dtype not in (ir.DataType.UINT8, ir.DataType.INT8):
        return None
    node = trail(value, RESHAPES)[-1]
    if node.op_type == "QuantizeLinear":
        return [*node.inputs, None][1:3]
    if node.op_type.startswith(("QLinear", "QGemm")):
        return list(node.inputs[6:8] if node.op_type == "QLinearConv" else node.inputs[-2:])
    return None
