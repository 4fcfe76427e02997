"""Values that can be worked out by hand."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from pydantic import TypeAdapter

from convserve import layer_report
from convserve.errors import ModelError
from convserve.report import LayerReport


def test_ten_filters_with_padding(graph):
    layer = graph(3, 32, 32).add("Conv", (10, 3, 5, 5), (10,), pads=[2] * 4, name="conv1").layer()
    assert layer == {
        "name": "conv1",
        "module": None,
        "op": "Conv",
        "input_shape": [3, 32, 32],
        "output_shape": [10, 32, 32],
        "parameters": 760,
        "macs": 768_000,
        "flops": 1_536_000,
        "elementwise": 10_240,
        "weight_bytes": 3040,
        "activation_bytes": 40_960,
        "receptive_field": [5, 5],
        "cumulative_stride": [1, 1],
        "spatial_axes": [1, 2],
        "receptive_field_start": [-2, -2],
        "inputs": ["x"],
        "notes": [],
        "kernel": [5, 5],
        "stride": [1, 1],
        "padding": [[2, 2], [2, 2]],
        "dilation": [1, 1],
        "formula": ["(32 - 5 + 2*2) / 1 + 1 = 32"] * 2,
        "groups": 1,
        "dense_parameters": 3073 * 10_240,
        "unshared_parameters": 76 * 10_240,
    }


def test_sixteen_filters_against_a_dense_layer(graph):
    layer = graph(3, 32, 32).add("Conv", (16, 3, 5, 5), (16,), pads=[2] * 4).layer()
    assert (layer["parameters"], layer["dense_parameters"]) == (1216, 50_348_032)


def test_alexnets_first_layer_without_sharing(graph):
    layer = graph(3, 227, 227).add("Conv", (96, 3, 11, 11), (96,), strides=[4, 4]).layer()
    assert (np.prod(layer["output_shape"]), layer["unshared_parameters"]) == (290_400, 105_705_600)


@pytest.mark.parametrize(
    ("image", "filters", "stride", "output"),
    [
        ((3, 32, 32), (6, 3, 5, 5), 1, [6, 28, 28]),
        ((1, 7, 7), (1, 1, 3, 3), 1, [1, 5, 5]),
        ((1, 7, 7), (1, 1, 3, 3), 2, [1, 3, 3]),
    ],
)
def test_sizes_without_padding(graph, image, filters, stride, output):
    layer = graph(*image).add("Conv", filters, strides=[stride] * 2).layer()
    assert (layer["output_shape"], layer["notes"]) == (output, [])


def test_pooling_halves_and_learns_nothing(graph):
    layer = graph(64, 224, 224).add("MaxPool", kernel_shape=[2, 2], strides=[2, 2]).layer()
    assert (layer["output_shape"], layer["parameters"], layer["macs"]) == ([64, 112, 112], 0, 0)
    assert layer["elementwise"] == 64 * 224 * 224


@pytest.mark.parametrize("kernel", [3, 5, 7])
def test_stacked_layers_see_more(graph, kernel):
    net = graph(1, 64, 64)
    for _ in range(4):
        net.add("Conv", (1, 1, kernel, kernel))
    fields = [layer["receptive_field"] for layer in net.report()["layers"]]
    assert fields == [[1 + depth * (kernel - 1)] * 2 for depth in (1, 2, 3, 4)]


def test_a_stride_that_does_not_fit_is_noted(graph):
    layer = graph(1, 7, 9).add("Conv", (1, 1, 3, 3), strides=[3, 3]).layer()
    assert layer["formula"] == ["floor((7 - 3 + 2*0) / 3) + 1 = 2", "(9 - 3 + 2*0) / 3 + 1 = 3"]
    assert layer["notes"] == ["the stride leaves the last 1 of 7 rows unused"]


@pytest.mark.parametrize(("size", "kernel", "stride", "pad", "output"), [(12, 1, 2, 0, 6), (9, 4, 4, 2, 3)])
def test_ceil_mode_drops_a_window_beyond_the_input(graph, size, kernel, stride, pad, output):
    net = graph(1, size).add("MaxPool", kernel_shape=[kernel], strides=[stride], pads=[pad, pad], ceil_mode=1)
    assert net.layer()["output_shape"] == [1, output]


def test_depthwise_filters_read_one_channel(graph):
    assert graph(32, 112, 112).add("Conv", (32, 1, 3, 3), group=32, pads=[1] * 4).layer()["macs"] == 3_612_672


def test_a_fixed_batch_is_divided_out(residual):
    one = residual.report()
    residual.shape[0] = 4
    assert residual.report() == one


def test_running_statistics_are_stored_but_not_learned(graph):
    layer = graph(8, 5, 5).add("BatchNormalization", (8,), (8,), (8,), (8,)).layer()
    assert (layer["parameters"], layer["weight_bytes"]) == (16, 128)


def test_normalising_the_image_learns_nothing_but_a_later_bias_does(graph):
    net = graph(3, 8, 8).add("Sub", (3, 1, 1)).add("Div", (3, 1, 1)).add("Conv", (3, 3, 1, 1)).add("Add", (3, 1, 1))
    assert [layer["parameters"] for layer in net.report()["layers"]] == [0, 0, 9, 3]


def test_shared_weights_count_once(graph):
    net = graph(2, 8, 8)
    weights = net.operand((2, 2, 1, 1))
    report = net.add("Conv", weights, name="first").add("Conv", weights).report()
    assert (report["totals"]["parameters"], report["totals"]["macs"]) == (4, 2 * 256)
    assert report["layers"][1]["notes"] == ["shares 4 parameters with first"]


def test_peak_memory_keeps_the_skip_connection_alive(residual):
    assert residual.report()["totals"]["peak_activation_bytes"] == 3 * 8 * 16 * 16 * 4


def test_a_squeeze_and_excite_gate_sees_the_whole_image(graph):
    net = graph(3, 20, 30).add("Conv", (4, 3, 3, 3), strides=[2, 2], name="conv").add("GlobalAveragePool")
    layer = net.add("Conv", (4, 4, 1, 1)).add("Mul", "conv").add("Conv", (4, 4, 3, 3), strides=[2, 2]).layer()
    assert (layer["receptive_field"], layer["cumulative_stride"]) == ([20, 30], [4, 4])


def test_channels_last(graph):
    net = graph(20, 30, 3).add("Transpose", perm=[0, 3, 1, 2]).add("Conv", (8, 3, 3, 5))
    net.add("Transpose", perm=[0, 2, 3, 1]).add("LayerNormalization", (8,), (8,)).add("MatMul", (8, 16))
    layer = net.layer()
    assert (layer["receptive_field"], layer["macs"]) == ([3, 5], 18 * 26 * 8 * 16)
    assert net.report("3x10x12") == net.report((10, 12, 3))
    assert net.report("3x10x12")["layers"][-1]["output_shape"] == [8, 8, 16]


def test_attention_costs_the_same_however_it_is_written(graph):
    def tokens():  # 16 patches of 12 features
        net = graph(3, 16, 16, opset=23).add("Conv", (12, 3, 4, 4), strides=[4, 4]).add("Reshape", [0, 12, -1])
        return net.add("Transpose", perm=[0, 2, 1], name="t")

    products = tokens().add("Unsqueeze", [0]).add("Gather", 0).add("Transpose", perm=[0, 2, 1], name="keys")
    products.add("MatMul", "keys", source="t")
    einsums = tokens().add("Einsum", "t", equation="...qd,...kd->...qk")
    for net in (
        products.add("Softmax").add("MatMul", "t"),
        einsums.add("Softmax").add("Einsum", "t", equation="bqk, bkd -> bqd"),
        tokens().add("Attention", "t", "t", q_num_heads=3, kv_num_heads=3),
    ):
        report = net.report()
        assert report["totals"]["macs"] == 16 * 12 * 48 + 2 * 16 * 16 * 12
        assert [report["layers"][at]["receptive_field"] for at in (2, -1)] == [[4, 4], [16, 16]]


def test_shapes_computed_in_the_graph_are_followed_and_are_no_layers(graph):
    net = graph(3, 8, 8).add("Shape").add("Gather", [0]).add("Concat", [-1], axis=0, name="target")
    report = net.add("Reshape", "target", source="x").report("3x5x5")
    assert [(layer["op"], layer["output_shape"]) for layer in report["layers"]] == [("Reshape", [75])]


def test_the_branch_of_an_if_that_is_taken_is_counted(graph):
    def branch(op, *inputs):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op, inputs, [op])], op, [], [result])

    net = graph(6)
    branches = {"then_branch": branch("MatMul", "x", net.operand((6, 2))), "else_branch": branch("Relu", "x")}
    assert net.add("If", source=net.operand(True), **branches).report()["totals"]["macs"] == 12


def test_an_unknown_operator_is_never_counted_as_zero(graph):
    net = graph(3, 8, 8).add("Conv", (4, 3, 1, 1)).add("Mystery", (7,), domain="example", name="odd")
    report = net.add("Conv", (4, 4, 1, 1), name="after").report()
    assert [layer["macs"] for layer in report["layers"]] == [768, None, None]
    assert report["unknown"] == ["odd", "after"]
    assert report["totals"]["parameters"] == 12 + 7 + 16
    assert "example.Mystery" in report["notes"][0]
    assert "lower bounds" in report["notes"][1]


def test_shapes_go_on_past_an_operator_that_only_onnxruntime_knows(graph):
    net = graph(3, 8, 8).add("QuickGelu", domain="com.microsoft", name="gelu").add("Conv", (4, 3, 1, 1))
    report = net.report()
    assert (report["unknown"], report["totals"]["macs"]) == (["gelu"], 768)


def test_module_names_from_pytorchs_two_exporters(graph):
    net = graph(3, 8, 8).add("Relu", name="/layer1/layer1.0/relu/Relu").add("Relu")
    net.nodes[-1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'head', 'head.act', 'relu_1']")
    assert [layer["module"] for layer in net.report()["layers"]] == ["layer1.0.relu", "head.act"]


def test_another_input_size(residual):
    report = residual.report("3x32x64")
    assert report["input_shape"] == [3, 32, 64]
    assert report["totals"]["macs"] == 32 * 64 * 8 * 9 * (3 + 8) + 40


@pytest.mark.parametrize(
    ("flatten", "size", "message"),
    [
        (["Flatten"], "3x10x10", "'fc'.*256.*144"),
        (["Reshape", [1, 144]], "3x10x10", "'flat'.*4x8x8"),
        (["Reshape", [-1, 144]], "3x10x10", "'flat'.*4x8x8"),
        (["Reshape", [-1, 144]], "3x14x14", "'flat'.*split the image into 4x144"),
        (["Flatten"], "1x8x8", "'conv'.*3 channels"),
        (["Flatten"], "3x2x2", "'conv'.*3x2x2"),
        (["Flatten"], "8x8", "this model takes 3x8x8"),
        (["Flatten"], "3x0x8", "as in 3x64x64"),
        (["Flatten"], "large", "as in 3x64x64"),
        (["Flatten"], (3, -8, 8), "as in 3x64x64"),
        (["Flatten"], "3x999999999x999999999", "the limit is"),
    ],
)
def test_a_size_that_cannot_work_says_why(graph, flatten, size, message):
    net = graph(3, 8, 8).add("Conv", (4, 3, 3, 3), name="conv").add(*flatten, name="flat")
    with pytest.raises(ModelError, match=message):
        net.add("Gemm", (144, 10), name="fc").report(size)


def test_an_open_input_size_must_be_given(graph):
    net = graph(3, "height", "width").add("Conv", (4, 3, 3, 3))
    with pytest.raises(ModelError, match="--input"):
        net.report()
    assert net.report([3, 9, 9])["layers"][0]["output_shape"] == [4, 7, 7]


def test_a_path_bytes_and_external_weights_give_one_report_that_fits_the_schema(residual, tmp_path):
    onnx.save(residual.model(), tmp_path / "split.onnx", save_as_external_data=True, size_threshold=0)
    report = residual.report()
    assert layer_report(residual.save(tmp_path / "whole.onnx")) == layer_report(tmp_path / "split.onnx") == report
    assert TypeAdapter(LayerReport).validate_python(report, strict=True) == report


@pytest.mark.parametrize("content", [b"", b"not a model", b"\x08\x07"])
def test_other_files_are_refused(content):
    with pytest.raises(ModelError, match="not an ONNX model"):
        layer_report(content)


def test_a_damaged_file_gives_a_report_or_a_model_error(graph):
    net = graph(1, 6, 6).add("Conv", (1, 1, 2, 2), strides=[2, 2], pads=[1] * 4).add("Transpose", perm=[0, 1, 3, 2])
    net.add("MaxPool", kernel_shape=[2, 2]).add("ReduceMean", [2]).add("Reshape", [-1, 3]).add("Gemm", (3, 1))
    whole, random, refused = net.model().SerializeToString(), np.random.default_rng(0), 0
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.choice([0, 1, 2, 3, 8, 127, 255])
        try:
            json.dumps(layer_report(bytes(damaged)))
        except ModelError:
            refused += 1
    assert 0 < refused < 500
