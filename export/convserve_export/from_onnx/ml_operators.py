"""ONNX-ML, in which Azure Custom Vision, Core ML and scikit-learn write their classifiers' endings."""

import onnx


def drop_zip_maps(model: onnx.ModelProto) -> None:
    """An output that maps class names to scores becomes those scores, under the same name."""
    maps: set[str] = set()
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            maps.add(node.output[0])
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
    for value in (*model.graph.output, *model.graph.value_info):
        if value.name in maps:
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
