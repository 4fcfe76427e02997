"""Two networks in one graph: the cheap one answers when it is sure, and the other images go on to the full one."""

import numpy as np
import onnx_ir as ir

from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME, OUTPUT_NAME
from convserve_export.graph_edits import add_node, input_shape, name_of, tidy
from convserve_export.optimize.inference import predict

HeightWidth = tuple[int, int]


def join(
    first: ir.Model,
    crop: HeightWidth,
    threshold: float,
    second: ir.Model,
    *,
    average: bool = False,
    multi_label: bool = False,
) -> ir.Model:
    """`first` sees the middle `crop` of each image. `second` runs, image by image, where the margin of `first` is
    under `threshold`, and not at all for a batch without such an image. It overrules `first`, unless they `average`.

    The input has the size that `second` takes, or `crop` where that is larger. The further outputs of `first` pass
    through, and those of `second` are dropped.
    """
    *sides, channels = input_shape(second)
    size = max(sides[0], crop[0]), max(sides[1], crop[1])
    model = _front(first, (*size, channels), crop)
    graph, image = model.graph, model.graph.inputs[0]
    guesses, *extras = _inline(first, "first", graph, graph.outputs.pop())
    is_unsure = add_node(graph, "Less", _margins(graph, guesses, multi_label), np.float32(threshold))
    rows = add_node(graph, "Transpose", add_node(graph, "NonZero", is_unsure))

    unsure, sure = ir.Graph([], [], nodes=[], name="unsure"), ir.Graph([], [], nodes=[], name="sure")
    picked = _resized(unsure, add_node(unsure, "GatherND", image, rows), size, input_shape(second)[:2])
    answers = _inline(second, "second", unsure, picked)[0]
    if average:
        answers = add_node(unsure, "Mean", add_node(unsure, "GatherND", guesses, rows), answers)
    unsure.outputs.append(add_node(unsure, "ScatterND", guesses, rows, answers))
    sure.outputs.append(add_node(sure, "Identity", guesses))
    any_unsure = add_node(graph, "Greater", add_node(graph, "Size", rows), np.int64(0))
    output = add_node(graph, "If", any_unsure, then_branch=unsure, else_branch=sure)
    graph.outputs.extend([output, *extras])
    for value in (output, *unsure.outputs, *sure.outputs):
        value.dtype, value.shape = ir.DataType.FLOAT, second.graph.outputs[0].shape
    output.name = OUTPUT_NAME
    for extra, source in zip(extras, first.graph.outputs[1:], strict=True):
        extra.name = source.name
    model.opset_imports.update(second.opset_imports)
    model.metadata_props.update(second.metadata_props)
    return tidy(model)


def seen_by(first: ir.Model, crop: HeightWidth, pixels: Pixels) -> Pixels:
    """What a stage gets to see of `pixels` inside a cascade."""
    if crop == pixels.shape[1:3] == input_shape(first)[:2]:
        return pixels
    return predict(tidy(_front(first, pixels.shape[1:], crop)), pixels)


def _margins(graph: ir.Graph, probabilities: ir.Value, multi_label: bool) -> ir.Value:
    """As `convserve.runtime.cascade.margins`."""
    if multi_label:
        leads = add_node(graph, "Sub", add_node(graph, "Add", probabilities, probabilities), np.float32(1))
        return add_node(graph, "ReduceMin", add_node(graph, "Abs", leads), [1], keepdims=0)
    best = ir.node("TopK", [probabilities, add_node(graph, "Constant", value_ints=[2])], num_outputs=2, graph=graph)
    return add_node(graph, "MatMul", best.outputs[0], np.array([1, -1], np.float32))


def _front(first: ir.Model, shape: tuple[int, ...], crop: HeightWidth) -> ir.Model:
    """A model from images of `shape` to the input of `first`."""
    image = ir.val(INPUT_NAME, ir.DataType.UINT8, ["N", *shape])
    graph = ir.Graph([image], [], nodes=[], opset_imports=dict(first.opset_imports), name="cascade")
    if crop != shape[:2]:
        start = (np.array(shape[:2]) - crop) // 2
        image = add_node(graph, "Slice", image, start, start + crop, [1, 2])
    graph.outputs.append(_resized(graph, image, crop, input_shape(first)[:2]))
    return ir.Model(graph, ir_version=first.ir_version, producer_name="convserve")


def _resized(graph: ir.Graph, image: ir.Value, old: HeightWidth, new: HeightWidth) -> ir.Value:
    if old == new:
        return image
    # In float and channels first, as CUDA's Resize knows no other layout, and truncates its weights in uint8.
    planes = add_node(graph, "Cast", add_node(graph, "Transpose", image, perm=[0, 3, 1, 2]), to=ir.DataType.FLOAT)
    scales = np.array([1, 1, *((np.array(new) + 0.01) / old)], np.float32)  # the output's size is rounded down
    planes = add_node(graph, "Resize", planes, None, scales, mode="linear")
    whole = add_node(graph, "Cast", add_node(graph, "Add", planes, np.float32(0.5)), to=ir.DataType.UINT8)
    return add_node(graph, "Transpose", whole, perm=[0, 2, 3, 1])


def _inline(stage: ir.Model, prefix: str, graph: ir.Graph, image: ir.Value) -> list[ir.Value]:
    """Move a copy of `stage` into `graph`, reading `image`, and return its outputs."""
    source = stage.graph.clone()
    source.inputs[0].replace_all_uses_with(image)
    outputs, nodes, weights = list(source.outputs), list(source), list(source.initializers.values())
    source.outputs.clear()
    source.initializers.clear()
    source.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = f"{prefix}/{name_of(value)}"
    for node in nodes:
        node.name = f"{prefix}/{node.name}"
    for weight in weights:
        graph.register_initializer(weight)
    graph.extend(nodes)
    return outputs
