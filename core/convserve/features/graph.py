"""Appending an output to a model file's graph, and taking the optional outputs off again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from convserve.model.card import OUTPUT_NAME
from convserve.model.subgraphs import extract


class Branch:
    """Nodes that lead to one more output. Their names, and those of their tensors, start with its name and a slash."""

    def __init__(self, model: onnx.ModelProto, output: str) -> None:
        self._graph, self._output = model.graph, output
        self._opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))

    def constant(self, name: str, values: ArrayLike, dtype: type = np.float32) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), f"{self._output}/{name}"))
        return self._graph.initializer[-1].name

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._output}/{op}.{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def reduce(self, op: str, tensor: str, axes: Sequence[int], keepdims: bool = False) -> str:
        if self._opset < 18:
            return self.node(op, tensor, axes=axes, keepdims=int(keepdims))
        return self.node(op, tensor, self.constant(f"{op}.axes", axes, np.int64), keepdims=int(keepdims))

    def finish(self, *shape: int) -> None:
        """Make the last node's result the output, which has `shape` for each image."""
        _rename(self._graph, self._output, f"{self._output}/source")  # another tool may have used the name
        self._graph.node[-1].output[0] = self._output
        batch = self._graph.input[0].type.tensor_type.shape.dim[0]
        dims = [batch.dim_value or batch.dim_param or None, *shape]
        self._graph.output.append(helper.make_tensor_value_info(self._output, onnx.TensorProto.FLOAT, dims))


def keep_outputs(model: onnx.ModelProto, names: Sequence[str] = (OUTPUT_NAME,)) -> None:
    """Remove the other outputs from `model`, with all that only they need."""
    outputs = [value for value in model.graph.output if value.name in names]
    if len(outputs) < len(model.graph.output):
        part = extract(model, [value.name for value in outputs]).graph
        tensors = {name for node in part.node for name in node.output}
        part.name = model.graph.name
        part.value_info.extend(value for value in model.graph.value_info if value.name in tensors)
        del part.output[:]
        part.output.extend(outputs)
        model.graph.CopyFrom(part)


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    values: list[onnx.TensorProto | onnx.ValueInfoProto] = [*graph.initializer, *graph.value_info]
    for value in values:
        if value.name == old:
            value.name = new
    for node in graph.node:
        for names in (node.input, node.output):
            if old in names:
                names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, old, new)
