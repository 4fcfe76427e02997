"""Two networks in one graph: the cheap one answers when it is sure, and the other images go on to the full one."""

import numpy as np
import onnx_ir as ir

from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME, OUTPUT_NAME
from convserve_export.graph_edits import add_node, input_shape, name_of, tidy
from convserve_export.optimize.inference import predict

HeightWidth = tuple[int, int]


def join(first: ir.Model, crop: HeightWidth, threshold: float, second: ir.Model) -> ir.Model:
    """`first` sees the middle `crop` of each image. `second` answers, image by image, where the margin of
    `first` is under `threshold`, and does not run at all for a batch without such an image.
    """
    model = _front(first, input_shape(second), crop)
    graph, image = model.graph, model.graph.inputs[0]
    guesses = _inline(first, "first", graph, graph.outputs.pop())
    best = ir.node("TopK", [guesses, add_node(graph, "Constant", value_ints=[2])], num_outputs=2, graph=graph)
    lead = add_node(graph, "MatMul", best.outputs[0], np.array([1, -1], np.float32))
    rows = add_node(
        graph, "Transpose", add_node(graph, "NonZero", add_node(graph, "Less", lead, np.float32(threshold)))
    )

    unsure, sure = ir.Graph([], [], nodes=[], name="unsure"), ir.Graph([], [], nodes=[], name="sure")
    answers = _inline(second, "second", unsure, add_node(unsure, "GatherND", image, rows))
    unsure.outputs.append(add_node(unsure, "ScatterND", guesses, rows, answers))
    sure.outputs.append(add_node(sure, "Identity", guesses))
    any_unsure = add_node(graph, "Greater", add_node(graph, "Size", rows), np.int64(0))
    output = add_node(graph, "If", any_unsure, then_branch=unsure, else_branch=sure)
    graph.outputs.append(output)
    for value in (output, *unsure.outputs, *sure.outputs):
        value.dtype, value.shape = ir.DataType.FLOAT, second.graph.outputs[0].shape
    output.name = OUTPUT_NAME
    model.opset_imports.update(second.opset_imports)
    model.metadata_props.update(second.metadata_props)
    return tidy(model)


def seen_by(first: ir.Model, crop: HeightWidth, pixels: Pixels) -> Pixels:
    """What `first` gets to see of `pixels` inside a cascade."""
    return predict(tidy(_front(first, pixels.shape[1:], crop)), pixels)


def _front(first: ir.Model, shape: tuple[int, ...], crop: HeightWidth) -> ir.Model:
    """A model from images of `shape` to the input of `first`."""
    image = ir.val(INPUT_NAME, ir.DataType.UINT8, ["N", *shape])
    graph = ir.Graph([image], [], nodes=[], opset_imports=dict(first.opset_imports), name="cascade")
    start = (np.array(shape[:2]) - crop) // 2
    image = add_node(graph, "Slice", image, start, start + crop, [1, 2])
    if crop != (size := input_shape(first)[:2]):
        # In float and channels first, as CUDA's Resize knows no other layout, and truncates its weights in uint8.
        planes = add_node(graph, "Cast", add_node(graph, "Transpose", image, perm=[0, 3, 1, 2]), to=ir.DataType.FLOAT)
        scales = np.array([1, 1, *((np.array(size) + 0.01) / crop)], np.float32)  # the output's size is rounded down
        planes = add_node(graph, "Resize", planes, None, scales, mode="linear")
        whole = add_node(graph, "Cast", add_node(graph, "Add", planes, np.float32(0.5)), to=ir.DataType.UINT8)
        image = add_node(graph, "Transpose", whole, perm=[0, 2, 3, 1])
    graph.outputs.append(image)
    return ir.Model(graph, ir_version=first.ir_version, producer_name="convserve")


def _inline(stage: ir.Model, prefix: str, graph: ir.Graph, image: ir.Value) -> ir.Value:
    """Move a copy of `stage` into `graph`, reading `image`, and return its output."""
    source = stage.graph.clone()
    source.inputs[0].replace_all_uses_with(image)
    output, nodes, weights = source.outputs.pop(), list(source), list(source.initializers.values())
    source.initializers.clear()
    source.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = f"{prefix}/{name_of(value)}"
    for node in nodes:
        node.name = f"{prefix}/{node.name}"
    for weight in weights:
        graph.register_initializer(weight)
    graph.extend(nodes)
    return output
