"""Finding the features that a network's head reads, and giving them as the `embedding` output."""

from collections.abc import Iterator

import numpy as np
import onnx

from convserve.features.graph import Branch
from convserve.model.card import EMBEDDING_NAME, INPUT_NAME
from convserve.model.subgraphs import downstream, extract
from convserve.runtime.session import open_session

_LAYERS = ("Conv", "Gemm", "MatMul")  # as parts of operators' names, which covers their integer and fused forms
# What may stand between the joining of several features and the head.
_FEATURE_WISE = {"Add", "Sub", "Mul", "Div", "BatchNormalization", "Cast", "Dropout", "Flatten", "Identity", "Reshape"}
_FEATURE_WISE |= {"QuantizeLinear", "DequantizeLinear"}


def add_embedding(model: onnx.ModelProto) -> int | None:
    """Give `model` the output, if it lacks it, and return its size. None, and no change, if there are no features.

    The features are what the last layer reads, pooled if they are still a map; in a cascade, the first stage's. Where
    the head reads several depths, they are the deepest, as the shallow ones blur what sets foreign images apart.
    """
    for value in model.graph.output:
        if value.name == EMBEDDING_NAME:
            return value.type.tensor_type.shape.dim[1].dim_value
    if not (names := list(dict.fromkeys(_Network(model).candidates()))):
        return None
    # Shape inference stops at other vendors' operators, and at shapes that the graph computes.
    images, *size = (dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim)
    images = images or 2  # an open batch
    session = open_session(extract(model, names).SerializeToString())
    tensors = session.run(None, {INPUT_NAME: np.zeros((images, *size), np.uint8)})
    for name, tensor in zip(names, tensors, strict=True):
        # In a graph of integer operators, the layer that reads the features has their scale and zero point.
        readers = (node for node in model.graph.node if node.op_type.startswith(("QLinear", "QGemm")))
        quantised = next((node.input[:3] for node in readers if node.input[0] == name), None)
        if (tensor.dtype.kind != "f" and not quantised) or tensor.shape[:1] != (images,):
            continue
        flat = tensor[0].size == max(tensor.shape[1:], default=1)
        axes = None if flat else {3: (1,), 4: (2, 3)}.get(tensor.ndim)  # tokens, or a convolution's input
        features = int((tensor.mean(axis=axes) if axes else tensor)[0].size)
        if features > 1:
            branch = Branch(model, EMBEDDING_NAME)
            if quantised:
                name = branch.node("DequantizeLinear", *quantised)
            elif tensor.dtype != np.float32:
                name = branch.node("Cast", name, to=onnx.TensorProto.FLOAT)
            name = branch.reduce("ReduceMean", name, axes) if axes else name
            name = name if axes or tensor.ndim == 2 else branch.node("Flatten", name)
            length = branch.reduce("ReduceL2", name, [1], keepdims=True)
            branch.node("Div", name, branch.node("Add", length, branch.constant("epsilon", 1e-6)))
            branch.finish(features)
            return features
    return None


class _Network:
    """The tensors that depend on the image, and how many layers lie before each."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._varying = downstream(model, INPUT_NAME)
        self._nodes = [node for node in model.graph.node if self._varying.intersection(node.output)]
        self._producer = {name: node for node in self._nodes for name in node.output}
        self._depth = {INPUT_NAME: 0}
        for node in self._nodes:
            before = max((self._depth[name] for name in self._reads(node)), default=0)
            self._depth |= dict.fromkeys(node.output, before + any(layer in node.op_type for layer in _LAYERS))
        self._answer = model.graph.output[0].name

    def candidates(self) -> Iterator[str]:
        """Best first: the tensors, one layer before the answer, that every way from the image leads through."""
        frontier, wanted = {self._answer}, self._depth.get(self._answer, 0) - 1
        for node in reversed(self._nodes):
            if frontier.isdisjoint(node.output):
                continue
            frontier = frontier.difference(node.output).union(self._reads(node))
            if len(frontier) == 1:
                (name,) = frontier
                if self._depth[name] == wanted > 0:
                    yield self._deepest_part(name)
                    yield name

    def _deepest_part(self, name: str) -> str:
        node = self._producer[name]
        while node.op_type in _FEATURE_WISE and len(reads := self._reads(node)) == 1:
            node = self._producer[reads[0]]
        parts = self._reads(node) if node.op_type == "Concat" else []
        several_depths = len({self._depth[part] for part in parts}) > 1
        return max(reversed(parts), key=self._depth.__getitem__) if several_depths else name

    def _reads(self, node: onnx.NodeProto) -> list[str]:
        if node.op_type == "If":  # a cascade's, whose other branch hands on the first stage's answer
            (sure,) = (attribute.g for attribute in node.attribute if attribute.name == "else_branch")
            return [name for inner in sure.node for name in inner.input if name in self._varying]
        return [name for name in node.input if name in self._varying]
