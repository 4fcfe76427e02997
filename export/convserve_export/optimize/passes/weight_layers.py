"""The layers that hold weights: 2-D convolutions and fully connected layers, behind one interface."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from convserve_export.graph_edits import Floats, add_constant, constant, only_reader, upstream


@dataclass
class WeightLayer:
    """A Conv or Gemm node with constant float32 weights. Both look like [outputs, inputs of a group, ...]."""

    node: ir.Node
    weight: Floats
    bias: Floats

    @classmethod
    def of(cls, node: ir.Node | None) -> Self | None:
        if node is None or node.op_type not in ("Conv", "Gemm"):
            return None
        weight, get = constant(node.inputs[1]), node.attributes
        if weight is None or weight.dtype != np.float32 or weight.ndim != (4 if node.op_type == "Conv" else 2):
            return None
        if node.op_type == "Gemm":
            if (get.get_float("alpha", 1.0), get.get_float("beta", 1.0), get.get_int("transA", 0)) != (1, 1, 0):
                return None
            weight = weight if get.get_int("transB", 0) else weight.T
        bias = constant(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(len(weight), np.float32)
        return cls(node, weight, bias.ravel()) if bias is not None and bias.size == len(weight) else None

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def input(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def strides(self) -> list[int]:
        return list(self.node.attributes.get_ints("strides", [1, 1]))

    @property
    def dilations(self) -> list[int]:
        return list(self.node.attributes.get_ints("dilations", [1, 1]))

    @property
    def window(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.weight.shape[2:], self.dilations, strict=True)]

    def pads(self, height: int, width: int) -> list[int]:
        """Top, left, bottom and right, for an input of this size."""
        mode = self.node.attributes.get_string("auto_pad", "NOTSET")
        if not mode.startswith("SAME"):
            return list(self.node.attributes.get_ints("pads", [0] * 4))
        total = np.maximum(0, np.array(self.window) - 1 - np.array([height - 1, width - 1]) % self.strides)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return [*before.tolist(), *(total - before).tolist()]

    def patches(self, inputs: Floats, count: int, random: np.random.Generator) -> Floats:
        """What the filters see at up to `count` places: [places, channels * taps]."""
        if self.node.op_type == "Gemm":
            return inputs
        top, left, bottom, right = pads = self.pads(*inputs.shape[2:])
        padded = np.pad(inputs, [(0, 0), (0, 0), (top, bottom), (left, right)]) if any(pads) else inputs
        (down, across), (tall, wide) = self.strides, self.dilations
        windows = sliding_window_view(padded, self.window, (2, 3))[:, :, ::down, ::across, ::tall, ::wide]
        images, _, rows, columns = windows.shape[:4]
        places = np.sort(random.permutation(images * rows * columns)[:count])
        image, row, column = np.unravel_index(places, (images, rows, columns))
        return windows[image, :, row, column].reshape(len(places), -1)

    def connect(self, weight: ir.Value, bias: ir.Value) -> None:
        self.node.resize_inputs(3)
        self.node.replace_input_with(1, weight)
        self.node.replace_input_with(2, bias)
        if self.node.op_type == "Gemm":
            self.node.attributes.add(ir.AttrInt64("transB", 1))

    def store(self, weight: Floats, bias: Floats) -> None:
        """Give the node its own new weights, so that another node which shared the old ones keeps them."""
        graph = self.node.graph
        assert graph is not None
        self.weight, self.bias = weight.astype(np.float32), bias.astype(np.float32)
        self.connect(
            add_constant(graph, f"{self.name}.weight", self.weight), add_constant(graph, f"{self.name}.bias", self.bias)
        )


class Projection(WeightLayer):
    """A MatMul by a constant matrix: a dense layer that is applied at every token or place, as in a transformer."""

    @classmethod
    def of(cls, node: ir.Node | None) -> Self | None:
        weight = constant(node.inputs[1]) if node is not None and node.op_type == "MatMul" else None
        if node is None or weight is None or weight.dtype != np.float32 or weight.ndim != 2:
            return None
        layer = cls(node, weight.T, np.zeros(weight.shape[1], np.float32))
        if found := layer._bias_input():
            layer.bias = np.asarray(constant(found[0].inputs[found[1]]))
        return layer

    def patches(self, inputs: Floats, count: int, random: np.random.Generator) -> Floats:
        rows = inputs.reshape(-1, inputs.shape[-1])
        return rows[np.sort(random.permutation(len(rows))[:count])]

    def connect(self, weight: ir.Value, bias: ir.Value) -> None:
        """`weight` is [inputs, outputs]. Without an Add of its own, the layer goes without `bias`."""
        self.node.replace_input_with(1, weight)
        if found := self._bias_input():
            found[0].replace_input_with(found[1], bias)

    def _bias_input(self) -> tuple[ir.Node, int] | None:
        """The Add that follows, and which of its inputs has a constant for each output."""
        add = only_reader(self.node.outputs[0], "Add")
        for position, value in enumerate(add.inputs if add else ()):
            if add and (bias := constant(value)) is not None and bias.shape == self.bias.shape:
                return add, position
        return None


def answering_layers(model: ir.Model) -> list[WeightLayer]:
    """The layers and projections on the way to the first output, in order. The last gives the logits."""
    nodes = upstream(model.graph.outputs[0])
    return [layer for node in model.graph if node in nodes and (layer := WeightLayer.of(node) or Projection.of(node))]


def layers_of(model: ir.Model) -> list[WeightLayer]:
    return [layer for node in model.graph if (layer := WeightLayer.of(node))]
