"""Rewrites for transformers, which work on a list of tokens: one for each patch of the image, after a class token."""

import math

import numpy as np
import onnx_ir as ir
from PIL import Image

from convserve.model import tokens
from convserve_export.graph_edits import (
    Floats,
    add_constant,
    add_node,
    constant,
    input_shape,
    name_of,
    only_reader,
    tidy,
)
from convserve_export.optimize.passes.weight_layers import Projection, layers_of

_MOST_EXTRA_TOKENS = 8  # class, distillation and register tokens


def drop_unread_tokens(model: ir.Model) -> ir.Model | None:
    """As `convserve.model.tokens.drop_unread_tokens`, on a copy. None if there are none to drop."""
    proto = ir.to_proto(model)
    return tidy(ir.from_proto(proto)) if tokens.drop_unread_tokens(proto) else None


def split_attention(model: ir.Model) -> ir.Model | None:
    """Give queries, keys and values a product each, and move the scaling of the scores into the queries' weights.

    timm makes all three in one product, and then reorders, cuts and scales its result, in float. Apart, each needs one
    Transpose, which engines fold into the attention. Exact. None if there is no attention of that form.
    """
    model = model.clone()
    graph, changed = model.graph, False
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        scores = _made_by(softmax.inputs[0], "MatMul")
        mix = only_reader(softmax.outputs[0], "MatMul")
        if not (scores and mix and (found := _joint_projection(mix.inputs[1]))):
            continue
        joint, heads = found
        scalings = [_made_by(value, "Mul") for value in scores.inputs]
        factors = [constant(node.inputs[1]) for node in scalings if node]
        if any(factor is None or factor.size != 1 for factor in factors):
            continue
        scale = math.prod(float(factor.item()) for factor in factors if factor is not None)
        targets = (
            (scores, 0, "q", scale, [0, 2, 1, 3]),
            (scores, 1, "k", 1, [0, 2, 3, 1]),
            (mix, 1, "v", 1, [0, 2, 1, 3]),
        )
        for weight, bias, (reader, position, role, factor, order) in zip(
            np.split(joint.weight, 3), np.split(joint.bias, 3), targets, strict=True
        ):
            value = add_node(graph, "MatMul", joint.input, weight.T * factor, name=f"{joint.name}.{role}")
            value = add_node(graph, "Reshape", add_node(graph, "Add", value, bias * factor), [0, 0, heads, -1])
            reader.replace_input_with(position, add_node(graph, "Transpose", value, perm=order))
        changed = True
    return tidy(model) if changed else None


def patch_size(model: ir.Model) -> tuple[int, int]:
    """The height and width of the patches that the first layer cuts the image into, or 1 and 1."""
    if blocks := _block_reshapes(model):
        _, _, down, _, row = np.asarray(constant(blocks[0].inputs[1])).tolist()
        return down, row // input_shape(model)[2]
    for stem in layers_of(model)[:1]:
        if stem.node.op_type == "Conv" and stem.window == stem.strides:
            return stem.strides[0], stem.strides[1]
    return 1, 1


def at_resolution(model: ir.Model, size: tuple[int, int]) -> ir.Model:
    """The same network for images of another height and width, with its position embedding resampled if it has one.

    Whether the result runs is for the caller to find out.
    """
    model = model.clone()
    graph, patch = model.graph, np.array(patch_size(model))
    old, new = (tuple((np.array(sides) // patch).tolist()) for sides in (input_shape(model)[:2], size))
    graph.inputs[0].shape = ir.Shape(["N", *size, input_shape(model)[2]])
    blocks = _block_reshapes(model)
    counts: dict[int, int] = {}
    for node in [node for node in graph if node.op_type == "Add" and patch.prod() > 1]:
        for position, value in enumerate(node.inputs):
            table = constant(value)
            if table is not None and table.ndim == 3 and 0 <= table.shape[1] - math.prod(old) <= _MOST_EXTRA_TOKENS:
                node.replace_input_with(position, add_constant(graph, name_of(value), _resampled(table, old, new)))
                counts = {math.prod(old) + extra: math.prod(new) + extra for extra in range(_MOST_EXTRA_TOKENS + 1)}
    for node in [node for node in graph if node.op_type == "Reshape" and counts and node not in blocks]:
        joined = _made_by(node.inputs[1], "Concat")  # a shape that follows the batch size is put together from pieces
        for position in range(len(joined.inputs)) if joined else [1]:
            if (sizes := constant((joined or node).inputs[position])) is not None:
                changed = np.array([counts.get(each, each) for each in sizes.tolist()], np.int64)
                (joined or node).replace_input_with(position, add_constant(graph, "shape", changed))
    for node, places in zip(blocks, ([1, 3], [1, 2]), strict=False):
        shape = np.array(constant(node.inputs[1]))
        shape[places] = new
        node.replace_input_with(1, add_constant(graph, "shape", shape))
    return tidy(model)


def _block_reshapes(model: ir.Model) -> list[ir.Node]:
    """The two with which a space-to-depth stem starts, if the model has been given one."""
    cut = next((node for node in model.graph.inputs[0].consumers() if node.op_type == "Reshape"), None)
    turn = cut and only_reader(cut.outputs[0], "Transpose")
    if not (cut and turn) or list(turn.attributes.get_ints("perm", [])) != [0, 1, 3, 2, 4]:
        return []
    merge = only_reader(turn.outputs[0], "Reshape")
    return [cut, merge] if merge and all(constant(node.inputs[1]) is not None for node in (cut, merge)) else []


def _made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in ops else None


def _joint_projection(values: ir.Value | None) -> tuple[Projection, int] | None:
    """The product whose result is reshaped to [N, tokens, 3, heads, features] to give `values`, and the heads."""
    while node := _made_by(values, "Squeeze", "Slice", "Split", "Gather", "Transpose"):
        values = node.inputs[0]
    reshape = _made_by(values, "Reshape")
    if not reshape or (shape := constant(reshape.inputs[1])) is None or len(shape) != 5 or shape[2] != 3:
        return None
    biased = _made_by(reshape.inputs[0], "Add")
    joint = Projection.of(_made_by((biased or reshape).inputs[0], "MatMul"))
    return (joint, int(shape[3])) if joint else None


def _resampled(table: Floats, old: tuple[int, ...], new: tuple[int, ...]) -> Floats:
    """[1, tokens, features], of which the last tokens are a grid of `old`, with a grid of `new` in their place."""
    extra = table.shape[1] - math.prod(old)
    planes = table[0, extra:].T.reshape(-1, *old).astype(np.float32)
    scaled = np.array([Image.fromarray(plane).resize((new[1], new[0]), Image.Resampling.BICUBIC) for plane in planes])
    return np.concatenate([table[:, :extra], scaled.reshape(len(planes), -1).T[None].astype(table.dtype)], axis=1)
