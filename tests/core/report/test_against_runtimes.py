"""The report against what onnxruntime and PyTorch really do."""

import collections
import itertools
import random
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from convserve import layer_report
from convserve.model.card import ModelCard, ResizeRule
from convserve.runtime.session import open_session
from convserve_export.from_torch.exporter import export
from convserve_export.from_torch.source import TorchSource


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
@pytest.mark.parametrize("padding", [[0, 0], [1, 1], [0, 1], "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_sizes_over_a_grid_of_attributes(graph, op, padding):
    net = graph(1, 11, 12)
    options = {"auto_pad": padding} if isinstance(padding, str) else {"pads": np.repeat(padding, 2).tolist()}
    for kernel, stride, dilation, flag in itertools.product((2, 3, 4), (1, 2, 3, 5), (1, 2), (0, 1)):
        if "SAME" in padding and ((op == "Conv" and dilation > 1) or (op == "MaxPool" and stride > kernel)):
            continue  # onnxruntime refuses it
        weights = [(1, 1, kernel, kernel)] if "Conv" in op else []
        extra = {"Conv": {}, "ConvTranspose": {"output_padding": [flag * (stride > 1)] * 2}}.get(
            op, {"ceil_mode": flag}
        )
        geometry = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "dilations": [dilation] * 2}
        net.add(op, *weights, source="x", name=f"k{kernel}s{stride}d{dilation}f{flag}", **geometry, **options, **extra)
    layers = net.report()["layers"]
    assert {layer["name"]: layer["output_shape"] for layer in layers} == net.real_shapes()
    for layer in layers:
        for formula, size in zip(layer["formula"], layer["output_shape"][1:], strict=True):
            worked, result = formula.split(" = ")
            assert eval(worked, {"floor": np.floor, "ceil": np.ceil}) == int(result) == size


def test_same_padding_with_dilation_keeps_the_size(graph):
    layer = graph(1, 16, 16).add("Conv", (1, 1, 3, 3), dilations=[2, 2], auto_pad="SAME_UPPER").layer()
    assert (layer["output_shape"], layer["padding"]) == ([1, 16, 16], [[2, 2], [2, 2]])


def random_block(net, rank, choose, may_grow):
    """Add a random block of two channels to `net`, and return the same block in PyTorch, with weights of one."""

    def sizes(*choices):
        return [choose(choices) for _ in range(rank)]

    def torch_op(name, *arguments, **options):
        return lambda x: getattr(nn.functional, name.format(rank))(x, *arguments, **options)

    def convolution(kernel, stride, pad, dilation, transposed=False, **where):
        groups = choose([1, 2])
        shape = (2, 2 // groups, *kernel)
        op, function = ("ConvTranspose", "conv_transpose{}d") if transposed else ("Conv", "conv{}d")
        net.add(op, shape, strides=stride, pads=pad * 2, dilations=dilation, group=groups, **where)
        return torch_op(function, torch.ones(shape), stride=stride, padding=pad, dilation=dilation, groups=groups)

    match choose(["conv", "conv", "pool", "branches", "pad", *(["transposed", "upsample"] if may_grow else [])]):
        case "conv" | "transposed" as kind:
            return convolution(sizes(1, 2, 3), sizes(1, 2), sizes(0, 1), sizes(1, 2), kind == "transposed")
        case "pool":
            kernel, stride, pad, ceil = sizes(2, 3), sizes(1, 2), sizes(0, 1), choose([False, True])
            net.add("AveragePool", kernel_shape=kernel, strides=stride, pads=pad * 2, ceil_mode=ceil)
            return torch_op("avg_pool{}d", kernel, stride, pad, ceil)
        case "pad":
            net.add("Pad", [0, 0, *[2] * rank, 0, 0, *[1] * rank])
            return torch_op("pad", [2, 1] * rank)
        case "upsample":
            net.add("Resize", "", np.float32([1, 1, *[2] * rank]), mode="nearest")
            return torch_op("interpolate", scale_factor=2)
    # One branch looks only ahead and the other to both sides, so neither holds the whole field.
    start, ones, stride = net.last, [1] * rank, sizes(1, 2)
    both_sides, first = convolution([3] * rank, stride, ones, ones), net.last
    net.add("Pad", [0] * (rank + 4) + [2] * rank, source=start)
    ahead = convolution([3] * rank, stride, [0] * rank, ones)
    net.add("Add", first)
    return lambda x: both_sides(x) + ahead(nn.functional.pad(x, [0, 2] * rank))


@pytest.mark.parametrize("seed", range(60))
def test_random_networks(graph, seed):
    rank = (1, 1, 1, 2, 2, 3)[seed % 6]
    shape = [(200,), (72, 80), (26, 28, 30)][rank - 1]
    net, choose = graph(2, *shape), random.Random(seed).choice
    blocks = [random_block(net, rank, choose, may_grow=rank < 3 and at > 0) for at in range(5 - rank)]
    image = output = torch.ones(1, 2, *shape, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        for block in blocks:
            output = block(output)
    report = net.report()

    assert {layer["name"]: layer["output_shape"] for layer in report["layers"]} == net.real_shapes()
    assert report["layers"][-1]["output_shape"] == list(output.shape[1:])
    assert report["totals"]["flops"] == counter.get_total_flops()
    # After upsampling, neighbouring outputs see different numbers of pixels; the report gives the most.
    offsets = {1: range(-4, 4), 2: range(-2, 2), 3: [0]}[rank]
    widest = np.zeros(rank, int)
    for offset in itertools.product(offsets, repeat=rank):
        middle = np.array(output.shape[2:]) // 2 + offset
        pixels = torch.autograd.grad(output[(0, 0, *middle)], image, retain_graph=True)[0].nonzero()[:, 2:].numpy()
        if len(pixels):
            widest = np.maximum(widest, np.ptp(pixels, axis=0) + 1)
    assert report["layers"][-1]["receptive_field"] == widest.tolist()


@pytest.mark.parametrize("seed", range(30))
def test_a_field_lies_where_gradients_show_it(graph, seed):
    net, choose = graph(2, 90, 100), random.Random(seed).choice
    image = output = torch.ones(1, 2, 90, 100, requires_grad=True)
    for _ in range(3):
        output = random_block(net, 2, choose, may_grow=False)(output)
    layer = net.layer()
    assert layer["spatial_axes"] == [1, 2]
    for position in np.array(output.shape[2:]) // 2 + [[0, 0], [1, -1]]:
        pixels = torch.autograd.grad(output[(0, 0, *position)], image, retain_graph=True)[0].nonzero()[:, 2:].numpy()
        first = layer["receptive_field_start"] + position * layer["cumulative_stride"]
        assert pixels.min(axis=0).tolist() == first.tolist()
        assert pixels.max(axis=0).tolist() == (first + layer["receptive_field"] - 1).tolist()


def test_a_field_has_a_start_only_while_positions_are_alike(graph):
    net = graph(3, 8, 10).add("Conv", (4, 3, 3, 5), pads=[1, 2, 1, 2]).add("Transpose", perm=[0, 3, 2, 1])
    net.add("Resize", "", np.float32([1, 2, 2, 1]), mode="nearest").add("Flatten")
    found = [(layer.get("spatial_axes"), layer.get("receptive_field_start")) for layer in net.report()["layers"]]
    assert found == [([1, 2], [-1, -2]), ([1, 0], [-1, -2]), ([1, 0], None), (None, None)]


def exported(path, size, channels, **modules):
    """Export `modules` in a row, taking pixel values as they are, and return a function: (pixels, layer) -> output."""
    head = {"mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "one_more_class": nn.ZeroPad1d((0, 1))}
    network = nn.Sequential(collections.OrderedDict(**modules, **head))
    labels = list(map(str, range(network(torch.zeros(1, channels, size, size)).shape[1])))
    card = ModelCard(labels=labels, resize=ResizeRule(height=size, width=size, channels=channels))
    export(TorchSource(network, [0.0] * channels, [1 / 255] * channels, card), path)

    def output(pixels, layer):
        model = onnx.load(path)
        tensor = next(node.output[0] for node in model.graph.node if node.name == layer)
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(tensor))
        image = np.uint8(pixels).reshape(1, size, size, channels)
        return open_session(model.SerializeToString()).run([tensor], {"image": image})[0][0]

    return output


def test_a_filter_and_relu_through_export(tmp_path):
    conv = nn.Conv2d(1, 1, 2, bias=False)
    conv.weight.data = torch.tensor([[[[1.0, 0], [0, -1]]]])
    output = partial(exported(tmp_path / "m.onnx", 3, 1, conv=conv, relu=nn.ReLU()), [[1, 2, 0], [0, 1, 3], [2, 1, 0]])
    assert output("conv").tolist() == [[[0, -1], [-1, 1]]]
    assert output("relu").tolist() == [[[0, 0], [0, 1]]]


def test_max_pooling_through_export(tmp_path):
    output = exported(tmp_path / "m.onnx", 4, 1, pool=nn.MaxPool2d(2))
    assert output([[1, 1, 2, 4], [5, 6, 7, 8], [3, 2, 1, 0], [1, 2, 3, 4]], "pool").tolist() == [[[6, 8], [3, 4]]]


def test_an_exported_model_keeps_its_names_and_counts_and_shifts_with_its_input(tmp_path):
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 10, 5, padding=2)
    conv.weight.data /= 255
    output = exported(tmp_path / "m.onnx", 32, 3, conv1=conv, pool=nn.MaxPool2d(2))
    report = layer_report(tmp_path / "m.onnx")
    layers = {layer["name"]: layer for layer in report["layers"]}
    expected = {"parameters": 760, "source_parameters": 760, "macs": 768_000, "flops": 1_536_000}
    assert expected.items() <= report["totals"].items()
    assert (layers["conv1"]["module"], layers["conv1"]["input_shape"]) == ("conv1", [3, 32, 32])
    assert layer_report(tmp_path / "m.onnx", "3x64x64")["totals"]["macs"] == 4 * 768_000

    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3))
    shifted = np.roll(pixels, layers["pool"]["cumulative_stride"], axis=(0, 1))
    np.testing.assert_allclose(output(shifted, "pool")[:, 2:-1, 2:-1], output(pixels, "pool")[:, 1:-2, 1:-2], atol=1e-5)
