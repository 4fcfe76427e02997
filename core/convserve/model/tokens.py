"""Sparing a transformer the tokens that nothing reads. `optimize` stores the result, and OpenVINO gets it at load."""

from collections import defaultdict

from convserve.model.protos import onnx
from convserve.model.subgraphs import subgraph_reads

_ELEMENT_WISE = ("Add", "Sub", "Mul", "Div", "Gelu", "Erf", "Tanh", "Sigmoid", "Relu")
_SLICE_BOUNDS = {"first_token/start": 0, "first_token/end": 1, "first_token/axis": 1}
_SLICE_OPSET = 10  # from which Slice takes its bounds as inputs


def drop_unread_tokens(model: onnx.ModelProto) -> bool:
    """Where the head reads only the class token, the layers after the last attention need compute no other.

    Exact. It edits `model`, and returns False if the graph does not end that way or has been edited so already.
    """
    graph, nodes = model.graph, list(model.graph.node)
    constants = {weight.name: weight for weight in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}
    readers = defaultdict[str, set[int]](set, {output.name: {-1} for output in graph.output})
    for position, node in enumerate(nodes):
        for name in (*node.input, *subgraph_reads(node)):
            readers[name].add(position)
    # With no layer after it, a Gather picks a class or a feature, not a token.
    last_layer = max((at for at, node in enumerate(nodes) if node.op_type in ("Gemm", "MatMul")), default=0)
    region = {at for at, node in enumerate(nodes[:last_layer]) if _picks_first_token(node, constants)}
    picks = set(region)
    for position, node in reversed(list(enumerate(nodes))):
        read_by = set().union(*(readers[name] for name in node.output))
        if read_by and read_by <= region and _keeps_tokens_apart(node, constants):
            region.add(position)
    opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
    if opset < _SLICE_OPSET or _SLICE_BOUNDS.keys() & constants or all(nodes[at].op_type != "MatMul" for at in region):
        return False

    narrow = {name for position in region - picks for name in nodes[position].output}
    for position in sorted(region, reverse=True):  # from the end, so that an insertion moves none of those to come
        for index, name in enumerate(nodes[position].input):
            if name and name not in constants and name not in narrow:
                nodes[position].input[index] = sliced = f"{name}/first_token_{position}_{index}"
                cut = onnx.NodeProto(op_type="Slice", name=sliced, input=[name, *_SLICE_BOUNDS], output=[sliced])
                graph.node.insert(position, cut)
    for name, value in _SLICE_BOUNDS.items():
        graph.initializer.add(name=name, data_type=onnx.TensorProto.INT64, dims=[1], int64_data=[value])
    for value_info in graph.value_info:
        if value_info.name in narrow:
            value_info.type.tensor_type.ClearField("shape")
    return True


def _picks_first_token(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> bool:
    if node.op_type != "Gather" or _axis(node, 0) != 1 or (index := constants.get(node.input[1])) is None:
        return False
    values = [*index.raw_data, *index.int64_data, *index.int32_data]
    return not index.dims and bool(values) and not any(values)


def _keeps_tokens_apart(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> bool:
    ranks = [len(constants[name].dims) if name in constants else None for name in node.input]
    if node.op_type == "MatMul":
        return ranks == [None, 2]
    is_local = node.op_type in _ELEMENT_WISE or (node.op_type == "LayerNormalization" and _axis(node, -1) == -1)
    return is_local and ranks.count(None) > 0 and all(rank is None or rank < 2 for rank in ranks)


def _axis(node: onnx.NodeProto, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == "axis"), default)
