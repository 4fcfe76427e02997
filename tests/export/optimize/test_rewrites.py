"""Rewrites that must leave the output as it is."""

import numpy as np
import onnx_ir as ir
import pytest

from convserve_export.graph_edits import up_to
from convserve_export.optimize.inference import predict
from convserve_export.optimize.passes.channels import drop_dead_channels, equalise
from convserve_export.optimize.passes.stem import fold_stem
from convserve_export.optimize.passes.tokens import at_resolution
from convserve_export.optimize.passes.weight_layers import answering_layers, layers_of

STEMS = [
    {"kernel": 7, "strides": [2, 2], "pads": [3] * 4},
    {"kernel": 4, "strides": [4, 4]},
    {"kernel": 3, "strides": [2, 2]},
    {"kernel": 3, "strides": [2, 3], "pads": [0, 1, 2, 1], "shape": (20, 27, 3)},
    {"kernel": 3, "strides": [2, 2], "auto_pad": "SAME_UPPER", "shape": (24, 16, 1)},
    {"kernel": 5, "strides": [2, 2], "auto_pad": "SAME_LOWER"},
    {"kernel": 1, "strides": [2, 2]},
    {"kernel": 2, "strides": [4, 4], "pads": [1, 1, 0, 0]},
]


def assert_same_output(one, other, pixels):
    np.testing.assert_allclose(np.log(predict(one, pixels)), np.log(predict(other, pixels)), atol=2e-4)


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("stem", STEMS, ids=str)
def test_a_folded_stem_gives_the_same_activations(network, pictures, stem, blocks):
    model, pixels = network(**stem), pictures(3, shape=stem.get("shape", (24, 24, 3)))
    expected = predict(up_to(model, ["stem"]), pixels)
    folded = fold_stem(model, blocks)
    np.testing.assert_allclose(predict(up_to(folded, ["stem"]), pixels), expected, atol=1e-4)
    assert "Mul" not in {node.op_type for node in folded.graph}
    assert (answering_layers(folded)[0].strides == [1, 1]) == blocks


def test_a_stem_that_does_not_fit_is_left_alone(network):
    assert fold_stem(network(shape=(23, 24, 3)), blocks=True) is None
    assert fold_stem(network(strides=[1, 1]), blocks=True) is None
    assert fold_stem(network(dilations=[2, 2])) is None

    curved = network()
    stem = layers_of(curved)[0]
    stem.node.prepend(tanh := ir.node("Tanh", [stem.input]))
    stem.node.replace_input_with(0, tanh.outputs[0])
    assert fold_stem(curved) is None


def test_dead_channels_go_and_constant_ones_stay(network, pictures):
    def kill(weights):
        weights["inner.w"][:12] *= 1e-12
        weights["inner.b"][:12] = [-1] * 5 + [1] * 7  # the last seven are always 1
        weights["outer.w"][:, 20:23] = 0  # nothing reads these

    model = network(kill, width=32)
    pruned = drop_dead_channels(model)
    assert [len(layer.weight) for layer in layers_of(pruned)][:3] == [32, 24, 32]
    assert len(layers_of(model)[1].weight) == 32
    assert_same_output(pruned, model, pictures(8))


@pytest.mark.parametrize(("writers", "width"), [(["stem"], None), (["stem", "outer"], 8)])
def test_a_residual_channel_is_dead_only_if_no_branch_feeds_it(network, pictures, writers, width):
    def kill(weights):
        for name in writers:
            weights[f"{name}.w"][:8] = weights[f"{name}.b"][:8] = 0

    model = network(kill)
    pruned = drop_dead_channels(model)
    assert (pruned and len(layers_of(pruned)[0].weight)) == width
    assert_same_output(pruned or model, model, pictures(8))


def test_equalising_evens_out_channels_and_keeps_the_output(network, pictures):
    def skew(weights):
        weights["inner.w"][0] *= 100
        weights["outer.w"][:, 0] /= 100

    def spread(model):
        peaks = predict(up_to(model, ["relu1"]), pixels).max(axis=(0, 2, 3))
        return peaks.max() / np.median(peaks)

    model, pixels = network(skew), pictures(16)
    even = equalise(model, pixels)
    assert spread(even) < spread(model) / 5
    assert_same_output(even, model, pictures(8, seed=1))


def test_a_stem_in_blocks_runs_at_another_resolution(network, pictures):
    model, size = network(strides=[2, 3], pads=[2] * 4), (16, 12)
    small = at_resolution(fold_stem(model, blocks=True), size)
    assert_same_output(small, at_resolution(model, size), pictures(4, shape=(*size, 3)))
