"""Small classifiers as other tools write them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper


def _foreign(path, shape=("batch", 3, 8, 12), layout="nchw", ending=(), classes=4, flatten=None, **options):
    """Conv, Relu, a flattening and a dense layer, then `ending`: operators, or (operator, attributes).

    `flatten` is the target of a Reshape, or "pool". Options: dtype, opset, gain, and names for the input and output.
    """
    dtype, opset, gain = options.get("dtype", np.float32), options.get("opset", 13), options.get("gain", 1)
    floats = dtype if np.issubdtype(dtype, np.floating) else np.float32
    first, last = options.get("names", ("input", "output"))
    sizes = {"c": 1} | dict(zip(layout, shape, strict=True))
    channels = sizes["c"] if isinstance(sizes["c"], int) else 3
    features = 6 if flatten == "pool" else 6 * (sizes["h"] - 2) * (sizes["w"] - 2)
    random, nodes = np.random.default_rng(0), []
    weights = {
        "filters": (gain * random.normal(0, 0.3, (6, channels, 3, 3))).astype(floats),
        "dense": random.normal(0, 2 / features**0.5, (features, classes)).astype(floats),
    }

    def node(op, *inputs, **attributes):
        source = nodes[-1].output[0] if nodes else first
        nodes.append(helper.make_node(op, [source, *inputs], [f"t{len(nodes)}"], **attributes))

    if floats != dtype:
        node("Cast", to=TensorProto.FLOAT)
    if layout == "nhwc":
        node("Transpose", perm=[0, 3, 1, 2])
    if layout == "nhw":
        weights["planes"] = np.array([-1, 1, *shape[1:]])
        node("Reshape", "planes")
    node("Conv", "filters")
    node("Relu")
    if flatten == "pool":
        node("GlobalAveragePool")
    if isinstance(flatten, list):
        weights["target"] = np.array(flatten)
        node("Reshape", "target")
    else:
        node("Flatten", axis=options.get("axis", 1))
    node("MatMul", "dense")
    for step in ending:
        node(step) if isinstance(step, str) else node(step[0], **step[1])
    nodes[-1].output[0] = last

    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    inputs = [helper.make_tensor_value_info(first, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)]
    if opset < 9:  # old files list their weights as inputs
        inputs += [helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in stored]
    graph = helper.make_graph(nodes, "foreign", inputs, [helper.make_empty_tensor_value_info(last)], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=3 if opset < 9 else 8)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


@pytest.fixture
def foreign(tmp_path):
    """The arguments of `_foreign` -> the path of such a file."""
    return lambda *arguments, name="other.onnx", **options: _foreign(tmp_path / name, *arguments, **options)
