"""The arithmetic that each operator does, and which of its constants are learned."""

import math

from convserve.report.graph import Buffer, Step
from convserve.report.windows import CONVOLUTIONS, POOLS, windows

PRODUCTS = CONVOLUTIONS | {"Gemm", "MatMul", "Einsum", "Attention"}
ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Sum", "Mean", "Min", "Max"}
# ONNX withdrew these, and has no rule for their shapes. Older files hold them, and onnxruntime still runs them.
WITHDRAWN = {"ImageScaler", "Affine", "Scale", "ScaledTanh", "ParametricSoftplus"}
POINTWISE = ARITHMETIC | {
    *WITHDRAWN,
    *("Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Elu", "Celu", "Selu", "Gelu", "Mish", "Swish", "Clip"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Softplus", "Softsign", "Erf", "Exp", "Log", "Sin", "Cos"),
    *("Abs", "Neg", "Sign", "Sqrt", "Pow", "Reciprocal", "Floor", "Ceil", "Round", "Mod", "Cast", "CastLike"),
    *("Where", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "IsNaN"),
}
GLOBAL_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"}
REDUCTIONS = {"ArgMax", "ArgMin"} | {
    f"Reduce{kind}" for kind in ("Mean", "Sum", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
}
RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
MOVES = RESHAPES | {
    *("Transpose", "Concat", "Split", "Slice", "Gather", "GatherND", "GatherElements", "Pad", "Expand", "Tile"),
    *("Dropout", "SpaceToDepth", "DepthToSpace", "Crop"),
}
# Operations for each element. Softmax is exp, sum and divide. A normalisation sums, subtracts, squares, sums and
# divides, then scales and shifts; batch normalisation has its statistics ready.
NORMALISATIONS = {
    "Softmax": 3,
    "LogSoftmax": 3,
    "LpNormalization": 3,
    "BatchNormalization": 2,
    "RMSNormalization": 4,
    "LayerNormalization": 7,
    "InstanceNormalization": 7,
    "GroupNormalization": 7,
}
KNOWN = {
    *PRODUCTS,
    *POINTWISE,
    *POOLS,
    *GLOBAL_POOLS,
    *REDUCTIONS,
    *MOVES,
    *NORMALISATIONS,
    "LRN",
    "Resize",
    "Upsample",
}


def macs(step: Step) -> int | None:
    """Multiply-accumulates in convolutions and matrix products, without bias. None if they cannot be counted."""
    if step.op not in PRODUCTS:
        return 0 if step.op in KNOWN else None
    if not step.has_shapes:
        return None
    first, output = step.inputs[0], step.outputs[0]
    match step.op:
        case "Conv":
            return output.size * math.prod(step.inputs[1].dims[1:])
        case "ConvTranspose":
            return first.size * math.prod(step.inputs[1].dims[1:])
        case "Gemm":
            return first.size * output.dims[1]
        case "MatMul":
            return output.size * first.dims[-1]
        case "Attention":  # each query meets each key, and each output each value
            return (first.size + output.size) * _keys(step)
    return _einsum_macs(step)


def elementwise(step: Step) -> int | None:
    """All other arithmetic. A function of one element, such as ReLU or exp, counts as one operation."""
    if step.op in MOVES:
        return 0
    if step.op not in KNOWN or not step.has_shapes:
        return None
    outputs = step.outputs[0].size
    if step.op in POOLS:
        return outputs * math.prod(window.kernel for window in windows(step))
    if step.op in GLOBAL_POOLS | REDUCTIONS:
        return step.inputs[0].size
    if step.op == "Attention":
        query = step.inputs[0].dims
        queries = math.prod(query[:-1]) * (int(step.setting("q_num_heads")) if len(query) == 3 else 1)
        return queries * _keys(step) * (1 + NORMALISATIONS["Softmax"])
    if step.op in PRODUCTS:
        return outputs if has_bias(step) else 0
    if step.op in ARITHMETIC:
        return outputs * (len(step.inputs) - 1)
    if step.op == "LRN":
        return outputs * (int(step.setting("size")) + 3)
    return outputs * NORMALISATIONS.get(step.op, 1)


def has_bias(step: Step) -> bool:
    return step.op in CONVOLUTIONS | {"Gemm"} and 2 in step.inputs


def weights(step: Step) -> dict[Buffer, bool]:
    """The stored tensors that a layer uses, and whether each is learned. Settings, like Clip's limits, are neither."""
    stored = [(at, buffer) for at, tensor in step.inputs.items() if not tensor.varies for buffer in tensor.buffers]
    if step.op in {*PRODUCTS, *NORMALISATIONS, "PRelu"}:
        # Batch normalisation's last two inputs are its running statistics.
        learned = {buffer for at, buffer in stored if step.op != "BatchNormalization" or at < 3}
        return {buffer: buffer in learned for _, buffer in stored}
    if step.op in ARITHMETIC | {"Concat"} or step.op not in KNOWN:
        return {buffer: True for _, buffer in stored if buffer.elements > 1}
    return {}


def _keys(step: Step) -> int:
    """The number of keys of an Attention, with the cached ones."""
    return sum(step.inputs[position].dims[-2] for position in (1, 4) if position in step.inputs)


def _einsum_macs(step: Step) -> int | None:
    terms = step.setting("equation").replace(" ", "").split("->")[0].split(",")
    if len(terms) != 2:  # with more, the cost depends on the order of the products
        return None
    lengths: dict[str | int, int] = {}
    for term, tensor in zip(terms, step.inputs.values(), strict=True):
        head, _, tail = term.partition("...")
        axes: list[str | int] = [*head, *range(len(head + tail) - len(tensor.dims), 0), *tail]
        for axis, length in zip(axes, tensor.dims, strict=True):
            lengths[axis] = max(length, lengths.get(axis, 1))
    return math.prod(lengths.values())
