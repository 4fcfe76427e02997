"""Quantised operators, read as the float operators that they stand for."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import helper

# These change how a tensor is stored, and are no layers.
CONVERSIONS = {"QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"}

# Operator -> (the float operator, the positions of its inputs). The other inputs are scales and zero points.
_FLOAT_FORMS: dict[str, tuple[str, Iterable[int]]] = {
    "QLinearConv": ("Conv", (0, 3, 8)),
    "QLinearMatMul": ("MatMul", (0, 3)),
    "QGemm": ("Gemm", (0, 3, 6)),
    "QLinearAdd": ("Add", (0, 3)),
    "QLinearMul": ("Mul", (0, 3)),
    "QLinearWhere": ("Where", (0, 1, 4)),
    "QLinearConcat": ("Concat", range(2, 10_000, 3)),
    "ConvInteger": ("Conv", (0, 1)),
    "MatMulInteger": ("MatMul", (0, 1)),
    **{f"QLinear{op}": (op, (0,)) for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")},
}


def float_forms(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """`nodes`, one for one, with each quantised operator replaced by its float form under its source's name."""
    unscaled: set[str] = set()  # the sums of ConvInteger and MatMulInteger, which a Cast and a Mul turn into floats
    for node in nodes:
        sums = [name for name in node.input if name in unscaled]
        channels_last = any(attribute.name == "channels_last" and attribute.i for attribute in node.attribute)
        if node.op_type in _FLOAT_FORMS and node.domain in ("", "com.microsoft") and not channels_last:
            op, positions = _FLOAT_FORMS[node.op_type]
            inputs = [name for position, name in enumerate(node.input) if position in positions]
            plain = helper.make_node(op, inputs, node.output, node.name.removesuffix("_quant"))
            plain.attribute.extend(node.attribute)
            if node.op_type.endswith("Integer"):
                unscaled.update(node.output)
            yield plain
        elif sums and node.op_type in ("Cast", "Mul"):
            if node.op_type == "Cast":
                unscaled.update(node.output)
            yield helper.make_node("DequantizeLinear", sums[:1], node.output)
        else:
            yield node
