"""Making a graph take any number of images at once."""

import numpy as np
import onnx_ir as ir

from convserve_export.graph_edits import add_constant, add_node, constant, tidy


def free_reshapes(graph: ir.Graph, batch: int) -> None:
    """Where a Reshape of the images spells out the batch size, let it follow its input. The caller checks this."""
    varying = set(graph.inputs)
    for node in graph:
        if node.op_type in ("Shape", "Size") or varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        target = constant(node.inputs[1]) if node.op_type == "Reshape" else None
        if target is not None and target.size and target[0] == batch:
            first = 0 if -1 in target else -1  # 0 copies the input's size, and only one size may be left open
            node.replace_input_with(1, add_constant(graph, "shape", np.array([first, *target[1:]], np.int64)))
            node.attributes.pop("allowzero", None)


def mixes_images(graph: ir.Graph) -> bool:
    """Dynamic quantisation takes its range from the whole batch. A check on a few images could miss that."""
    return any(node.op_type.startswith("DynamicQuantize") for node in graph.all_nodes())


def one_at_a_time(model: ir.Model, batch: int) -> ir.Model:
    """A model that loops over the images. `model` runs on `batch` copies of each, and its first answer counts."""
    body = model.graph.clone()
    inner_image, answers = body.inputs.pop(), list(body.outputs)
    body.outputs.clear()
    assert inner_image.shape is not None
    image = ir.val(inner_image.name, inner_image.dtype, ir.Shape(["N", *inner_image.shape[1:]]))
    graph = ir.Graph([image], [], nodes=[], opset_imports=dict(model.opset_imports), name="one at a time")

    # Before opset 11 a loop must carry a value from turn to turn, so it carries a second True.
    turn, flags = ir.val("turn", ir.DataType.INT64, []), [ir.val(name, ir.DataType.BOOL, []) for name in ("on", "idle")]
    body.inputs.extend([turn, *flags])
    for flag in flags:
        body.outputs.append(same := add_node(body, "Identity", flag))
        same.type, same.shape = flag.type, flag.shape
    rows = add_node(body, "Concat", *[add_node(body, "Reshape", turn, [1])] * batch, axis=0)
    inner_image.replace_all_uses_with(add_node(body, "Gather", image, rows))
    for value in answers:
        body.outputs.append(answer := add_node(body, "Gather", value, np.int64(0)))
        assert value.shape is not None
        answer.type, answer.shape = value.type, ir.Shape(value.shape[1:])

    count = add_node(graph, "Gather", add_node(graph, "Shape", image), np.int64(0))
    true = add_constant(graph, "true", np.True_)
    loop = ir.node("Loop", [count, true, true], {"body": body}, num_outputs=1 + len(answers), graph=graph)
    for output, value, answer in zip(loop.outputs[1:], answers, body.outputs[len(flags) :], strict=True):
        output.name, output.type, output.shape = value.name, value.type, ir.Shape(["N", *(answer.shape or ())])
        value.name, value.shape = f"{value.name} of one image", None
        graph.outputs.append(output)
    return tidy(ir.Model(graph, ir_version=model.ir_version, metadata_props=dict(model.metadata_props)))
