"""float16 for GPUs. The normalisation, the softmax and every tensor that comes near 65,504 stay in float32."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from convserve.imaging.decode import Pixels
from convserve_export.graph_edits import add_constant, add_node, constant, name_of, tidy
from convserve_export.optimize.inference import batches, in_parallel, run, session_for

LIMIT = 65504 / 8  # other images give larger activations than the calibration images do
# These sum many values, which a GPU may do in float16 too.
SUMMING = (
    *("GlobalAveragePool", "AveragePool", "ReduceMean", "ReduceSum", "ReduceL2", "Softmax", "LRN"),
    *("BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization"),
)
_PRODUCTS = ("Conv", "Gemm", "MatMul")


class Fp16Converter:
    """Watches a float32 model on calibration images once, and then builds float16 models."""

    def __init__(self, model: ir.Model, pixels: Pixels) -> None:
        self._model = model
        typed = ShapeInferencePass(check_type=False, strict_mode=False)(model.clone()).model
        nodes = list(typed.graph)
        products = [at for at, node in enumerate(nodes) if node.op_type in _PRODUCTS]
        end = max((at for at, node in enumerate(nodes) if node.op_type == "Softmax"), default=0)
        self.last_layer = nodes[products[-1]].name if products else None
        inner = nodes[products[0] : end if end > products[-1] else products[-1]] if products else []
        plans = {node: inputs for node in inner if (inputs := _halvable_inputs(node, typed.opset_imports[""]))}

        touched = {node: [*(node.inputs[at] for at in inputs), *node.outputs] for node, inputs in plans.items()}
        peaks = _peaks(typed, {value for values in touched.values() for value in values if _is_float(value)}, pixels)
        large = [node for node, values in touched.items() if any(peaks.get(value, 0) > LIMIT for value in values)]
        self.too_large = [str(node.name) for node in large]
        self._plans = {
            node.name: (inputs, [at for at, value in enumerate(node.outputs) if _is_float(value)])
            for node, inputs in plans.items()
            if node not in large
        }

    @property
    def has_work(self) -> bool:
        return any(node.op_type in _PRODUCTS and node.name in self._plans for node in self._model.graph)

    def build(self, in_float: Collection[str | None] = ()) -> ir.Model:
        """`in_float` names further nodes, or operators, that stay as they are."""
        model = self._model.clone()
        graph = model.graph
        halves: dict[ir.Value, ir.Value] = {}

        def halved(value: ir.Value) -> ir.Value:
            if value not in halves:
                stored = constant(value)
                halves[value] = (
                    add_node(graph, "Cast", value, to=ir.DataType.FLOAT16)
                    if stored is None
                    else add_constant(graph, name_of(value), stored.astype(np.float16))
                )
            return halves[value]

        for node in list(graph):
            if node.name not in self._plans or node.name in in_float or node.op_type in in_float:
                continue
            inputs, outputs = self._plans[node.name]
            for at, value in enumerate(node.inputs):
                if at in inputs and value is not None:
                    node.replace_input_with(at, halved(value))
            for value in (node.outputs[at] for at in outputs):
                # Every reader gets float32 back. Those that are halved in their turn skip the cast, which `tidy` drops.
                uses, restored = value.uses(), add_node(graph, "Cast", value, to=ir.DataType.FLOAT)
                halves[restored] = value
                for reader, at in uses:
                    reader.replace_input_with(at, restored)
        return tidy(model)


def _halvable_inputs(node: ir.Node, opset: int) -> list[int]:
    """The positions of the float32 inputs that decide the type of the node's output, if float16 is allowed there."""
    if node.domain or not _is_float(node.outputs[0]) or "Quantize" in node.op_type:
        return []
    schema = onnx.defs.get_schema(node.op_type, opset)
    has_subgraph = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
    if has_subgraph or "tensor(float16)" not in schema.outputs[0].types:
        return []
    # BatchNormalization's statistics have a type of their own, but GPU kernels want one type for all.
    formal = [schema.inputs[min(at, len(schema.inputs) - 1)] for at in range(len(node.inputs))]
    same = [
        at
        for at, each in enumerate(formal)
        if each.type_str == schema.outputs[0].type_str or node.op_type == "BatchNormalization"
    ]
    return [at for at in same if node.inputs[at] is not None]


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def _peaks(model: ir.Model, values: Collection[ir.Value | None], pixels: Pixels) -> dict[ir.Value | None, float]:
    """The largest magnitude in each of `values`, found on the CPU. This edits `model`."""
    peaks = {value: float(np.abs(stored).max(initial=0)) for value in values if (stored := constant(value)) is not None}
    if computed := [value for value in values if value not in peaks]:
        graph = model.graph
        graph.outputs[:] = [add_node(graph, "ReduceMax", add_node(graph, "Abs", each), keepdims=0) for each in computed]
        session = session_for(tidy(model.clone()))
        found = list(in_parallel(lambda batch: run(session, batch), batches(pixels)))
        peaks.update(zip(computed, np.max(found, axis=0).tolist(), strict=True))
    return peaks
