"""What is done to a graph before OpenVINO compiles it changes no answer. In float32, that shows to the last digits."""

import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from convserve.model.tokens import drop_unread_tokens
from convserve.runtime.openvino_library import core
from convserve.runtime.openvino_rewrites import fold_stem, transpose_weights, use_winograd
from convserve.runtime.session import open_session

RANDOM = np.random.default_rng(0)


def graph(shape, body, outputs="float[N] y", **weights):
    text = f'<ir_version: 10, opset_import: ["": 20]> g (uint8[N,{",".join(map(str, shape))}] image) => ({outputs})'
    model = onnx.parser.parse_model(f"{text} {{ {body} }}")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    for name, sizes in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(RANDOM.normal(size=sizes).astype(np.float32), name))
    return model, RANDOM.integers(0, 256, (3, *shape), np.uint8)


def convolution(shape, weight, settings, mean=None):
    body = f"""planes = Transpose<perm=[0,3,1,2]>(image)  floats = Cast<to=1>(planes)
               centred = Sub(floats, mean)  scaled = Mul(centred, scale)  y = Conv<{settings}>(scaled, weight, bias)"""
    return graph(shape, body, mean=mean or (1, shape[2], 1, 1), scale=(), weight=weight, bias=weight[:1])


def shapes_after(rewrite, model, pixels):
    """Of the weights of the dense layers and convolutions, once the answers are seen to be the same."""
    (expected,) = open_session(model.SerializeToString()).run(None, {"image": pixels})
    rewritten = core().read_model(model.SerializeToString())
    rewrite(rewritten)
    found = core().compile_model(rewritten, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(pixels)[0]
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
    layers = [node for node in rewritten.get_ops() if node.get_type_name() in ("Convolution", "MatMul")]
    return Counter(tuple(node.input_value(1).shape) for node in layers)


@pytest.mark.parametrize(
    ("shape", "kernel", "settings", "folded"),
    [
        ((20, 24, 3), (7, 7), "strides=[2,2], pads=[3,3,3,3]", (6, 7, 4)),
        ((21, 24, 1), (3, 3), "strides=[2,2], pads=[0,0,1,1]", (2, 3, 2)),
        ((20, 24, 3), (3, 3), 'strides=[2,2], auto_pad="SAME_UPPER"', (6, 3, 2)),
        ((20, 24, 3), (3, 3), 'strides=[2,2], auto_pad="SAME_LOWER"', (6, 3, 2)),
        ((20, 24, 3), (3, 5), "strides=[1,3], pads=[1,2,1,2]", (9, 3, 2)),
        ((16, 24, 3), (8, 8), "strides=[8,8]", (24, 8, 1)),
        ((20, 23, 3), (3, 3), "strides=[2,2]", (3, 3, 3)),
        ((20, 24, 3), (3, 3), "strides=[2,2], dilations=[2,2]", (3, 3, 3)),
    ],
)
def test_the_stem_is_folded_where_its_stride_divides_the_width(shape, kernel, settings, folded):
    assert shapes_after(fold_stem, *convolution(shape, (8, shape[2], *kernel), settings)) == {(8, *folded): 1}


@pytest.mark.parametrize(("channels", "mean"), [(3, (1, 3, 8, 8)), (1, (1, 3, 1, 1))])
def test_a_mean_for_each_pixel_or_for_more_channels_keeps_the_stem_as_it_is(channels, mean):
    model = convolution((8, 8, channels), (4, 3, 2, 2), "strides=[2,2]", mean=mean)
    assert shapes_after(fold_stem, *model) == {(4, 3, 2, 2): 1}


@pytest.mark.parametrize(
    ("sides", "settings", "taken"),
    [
        ((14, 18), "pads=[1,1,1,1]", True),
        ((14, 18), 'auto_pad="SAME_UPPER"', True),
        ((15, 18), "pads=[1,1,1,1]", False),
        ((14, 18), "pads=[0,0,0,0]", False),
        ((14, 18), "pads=[1,1,1,1], strides=[2,2]", False),
        ((8, 8), "pads=[1,1,1,1]", False),
    ],
)
def test_winograd_takes_the_convolutions_that_it_tiles(sides, settings, taken):
    found = shapes_after(use_winograd, *convolution((*sides, 64), (80, 64, 3, 3), settings))
    assert found == ({(80, 64, 1, 1): 16} if taken else {(80, 64, 3, 3): 1})


def test_dense_weights_are_transposed():
    model = graph((2, 5, 3), "floats = Cast<to=1>(image)  y = MatMul(floats, weight)", weight=(3, 7))
    assert shapes_after(transpose_weights, *model) == {(7, 3): 1}


def transformer(index="0", outputs="float[N] y"):
    body = f"""floats = Cast<to=1>(image)  shape = Constant<value=int64[3] {{0,-1,3}}>()
               tokens = Reshape(floats, shape)
               normal = LayerNormalization(tokens, gain)  wide = MatMul(normal, up)  bent = Gelu(wide)
               narrow = MatMul(bent, down)  sum = Add(tokens, narrow)  index = Constant<value=int64 {{{index}}}>()
               token = Gather<axis=1>(sum, index)  y = MatMul(token, head)"""
    return graph((2, 4, 3), body, outputs, gain=(3,), up=(3, 6), down=(6, 3), head=(3, 5))


def test_only_the_token_that_the_head_reads_is_computed():
    model, pixels = transformer()
    (expected,) = open_session(model.SerializeToString()).run(None, {"image": pixels})
    assert drop_unread_tokens(model)
    assert not drop_unread_tokens(model)
    model.graph.output.add(name="wide")
    found, wide = open_session(model.SerializeToString()).run(None, {"image": pixels})
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert wide.shape == (3, 1, 6)


@pytest.mark.parametrize("model", [transformer(index="2"), transformer(outputs="float[N] y, float[N] sum")])
def test_tokens_stay_if_another_is_read(model):
    assert not drop_unread_tokens(model[0])


def test_the_protobuf_classes_load_without_onnx_and_are_the_same_as_its_own():
    program = """
import sys, convserve.runtime.classifier
from convserve.model import protos
assert "onnx" not in sys.modules
import onnx
onnx.checker.check_tensor(protos.onnx.TensorProto(name="one", data_type=1, float_data=[1]))
assert onnx.ModelProto is protos.onnx.ModelProto
"""
    subprocess.run([sys.executable, "-c", program], check=True)
