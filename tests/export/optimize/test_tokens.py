"""The passes for transformers and gated CNNs, on small timm networks with random weights."""

import numpy as np
import onnx
import pytest
import timm
import torch

from convserve.model.card import ModelCard, ResizeRule
from convserve.report import layer_report
from convserve.runtime import openvino_library
from convserve.runtime.agreement import divergences
from convserve_export.from_torch.exporter import export
from convserve_export.from_torch.source import TorchSource
from convserve_export.graph_edits import editable, serialised, up_to
from convserve_export.optimize.cascade import lower_resolutions
from convserve_export.optimize.inference import predict
from convserve_export.optimize.passes.channels import smooth
from convserve_export.optimize.passes.int8 import Quantiser
from convserve_export.optimize.passes.stem import fold_stem
from convserve_export.optimize.passes.tokens import at_resolution, drop_unread_tokens, split_attention
from convserve_export.optimize.variants import Network, variants_of

SIDE = 96


def exported(network, path):
    card = ModelCard(labels=list("abcd"), resize=ResizeRule(height=SIDE, width=SIDE))
    export(TorchSource(network.eval(), [0.5] * 3, [0.5] * 3, card), path)
    return editable(onnx.load(path))


def transformer(**options):
    torch.manual_seed(0)
    network = timm.models.VisionTransformer(SIDE, 16, num_classes=4, embed_dim=32, depth=2, num_heads=2, **options)
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    network.patch_embed.proj.bias.data *= 30
    return network


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return exported(transformer(), tmp_path_factory.mktemp("vit") / "vit.onnx")


@pytest.fixture(scope="module")
def pixels(pictures):
    return pictures(16, shape=(SIDE, SIDE, 3))


def macs(model):
    return layer_report(serialised(model))["totals"]["macs"]


@pytest.mark.parametrize("rewrite", [drop_unread_tokens, split_attention, lambda model: fold_stem(model, blocks=True)])
def test_the_rewrites_are_exact(vit, pixels, rewrite):
    np.testing.assert_allclose(predict(rewrite(vit), pixels), predict(vit, pixels), atol=1e-4)


def test_the_last_block_works_on_the_class_token_alone(vit, network):
    assert macs(vit) - macs(drop_unread_tokens(vit)) == 36 * (32 * 32 + 2 * 32 * 128)
    assert drop_unread_tokens(network()) is split_attention(network()) is None


def test_an_attention_that_only_looks_like_timms_is_left_alone(pixels, tmp_path):
    model = exported(transformer(qk_norm=True), tmp_path / "vit.onnx")
    expected = predict(model, pixels)
    assert np.abs(expected - predict(split_attention(model), pixels)).max() > 1e-3
    rewritten = variants_of(Network(model, pixels, expected), None, exact_only=True)[-1]
    assert "attention split" not in rewritten.recipe
    np.testing.assert_allclose(predict(rewritten.model, pixels), expected, atol=1e-4)


def test_a_lower_resolution_resamples_the_position_embedding(vit, pixels):
    network, small = transformer().eval(), np.ascontiguousarray(pixels[:, :64, :48])
    network.set_input_size(img_size=(64, 48))
    with torch.no_grad():
        expected = network(torch.from_numpy(small).permute(0, 3, 1, 2) / 127.5 - 1).softmax(dim=1).numpy()
    np.testing.assert_allclose(predict(at_resolution(vit, (64, 48)), small), expected, atol=1e-4)
    assert [first.name for first in lower_resolutions("vit", vit)] == [f"vit at {side} px" for side in (48, 64, 80)]


@pytest.mark.parametrize("stem", [lambda model: model, fold_stem, lambda model: fold_stem(model, blocks=True)])
def test_openvino_gets_an_int8_transformers_tokens_right_with_an_open_batch_too(vit, pixels, stem):
    int8 = Quantiser(stem(vit), pixels).build()
    tokens = up_to(int8, [next(n for n in int8.graph if n.op_type == "LayerNormalization").inputs[0].name])
    core = openvino_library.core()
    compiled = core.compile_model(core.read_model(serialised(tokens)), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    expected = predict(tokens, pixels)
    assert np.linalg.norm(compiled(pixels)[0] - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("gate", [torch.nn.SiLU, torch.nn.Hardswish])
def test_smoothing_is_exact_and_saves_weak_channels_behind_a_gate(pixels, tmp_path, gate):
    torch.manual_seed(0)
    wide, narrow = torch.nn.Conv2d(3, 16, 3, 4), torch.nn.Conv2d(16, 16, 1)
    wide.weight.data[0] *= 200
    narrow.weight.data[:, 0] /= 200
    narrow.weight.data *= 10
    pool = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = exported(
        torch.nn.Sequential(wide, gate(), narrow, gate(), *pool, torch.nn.Linear(16, 4)), tmp_path / "m.onnx"
    )
    expected, smoothed = predict(model, pixels), smooth(model, pixels)
    np.testing.assert_allclose(predict(smoothed, pixels), expected, atol=1e-5)
    before, after = (
        divergences(expected, predict(Quantiser(each, pixels).build(), pixels)) for each in (model, smoothed)
    )
    assert after.mean() < before.mean() / 10
