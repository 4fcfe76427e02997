"""Edits that let a network's head show a small change of its input, which rounding or a sure answer would hide."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convserve.model.card import OUTPUT_NAME
from convserve.report.costs import RESHAPES
from convserve.report.quantised import CONVERSIONS

_AFTER_ENDING = {*RESHAPES, "Identity", "Cast", "Concat"}


def remove_ending(head: onnx.ModelProto) -> bool:
    """Make `head` give logits. False if it does not end in a softmax or in sigmoids."""
    makers = {name: node for node in head.graph.node for name in node.output}
    waiting, found = [OUTPUT_NAME], False
    while waiting:
        node = makers.pop(waiting.pop(), None)
        if node is not None and node.op_type in ("Softmax", "Sigmoid"):
            node.op_type, found = "Identity", True
            del node.attribute[:]
        elif node is not None and node.op_type in _AFTER_ENDING:
            waiting += node.input
    return found


def remove_rounding(head: onnx.ModelProto, varying: set[str]) -> bool:
    """Let the `varying` tensors stay between their integers. False unless they are quantised in plain QDQ form."""
    graph = head.graph
    stored = {weight.name: weight for weight in graph.initializer}
    for position, node in reversed(list(enumerate(graph.node))):
        if varying.isdisjoint(node.input) or not (node.op_type in CONVERSIONS or node.op_type.startswith("Q")):
            continue
        zero = numpy_helper.to_array(stored[node.input[-1]]) if node.input[-1] in stored else np.zeros(())
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or zero.ndim or zero.dtype.kind not in "iu":
            return False
        value, name, limits = node.input[0], node.output[0], np.iinfo(zero.dtype.name)
        for part, number in {"zero": zero, "low": limits.min, "high": limits.max}.items():
            graph.initializer.append(numpy_helper.from_array(np.array(number, np.float32), f"{name}/{part}"))
        # The limits stay, as a quantiser may have folded a ReLU into them.
        steps = [("Div", node.input[1]), ("Add", f"{name}/zero"), ("Max", f"{name}/low"), ("Min", f"{name}/high")]
        steps = steps if node.op_type == "QuantizeLinear" else [("Sub", f"{name}/zero"), ("Mul", node.input[1])]
        del graph.node[position]
        for offset, (op, operand) in enumerate(steps):
            output = name if op == steps[-1][0] else f"{name}/{op}"
            graph.node.insert(position + offset, helper.make_node(op, [value, operand], [output]))
            value = output
    return True
