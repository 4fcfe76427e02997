"""The views against the same things computed in PyTorch, and against images whose answer is known."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from convserve import Classifier, layer_report
from convserve.errors import UnavailableViewError, UnknownLayerError
from convserve.explain.inspector import Inspector
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ModelCard, ResizeRule
from convserve.model.file import save_model
from convserve_export.from_torch.source import Normalise
from convserve_service.api.web_page import SAMPLES
from kit import colour_model, token_model


def picture(seed=0):
    """24x32 pixels in blocks of random colours."""
    return np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8).repeat(4, axis=0).repeat(4, axis=1)


def normalised(source, pixels):
    return Normalise(source.mean, source.std)(torch.tensor(pixels[None]))


def scaled(heat):
    heat = heat.detach().numpy()
    return (heat - heat.min()) / np.ptp(heat)


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


FLOATS = Apply(lambda image: image.float() / 255)
PLANES = Apply(lambda image: image.permute(0, 3, 1, 2).float() / 255)


def traced(path, *modules, channels=3, multi_label=False):
    """A model file of `modules` in a row, from the TorchScript exporter, whose graphs differ from ours."""
    network = nn.Sequential(*modules, nn.Identity() if multi_label else nn.Softmax(dim=1)).eval()
    example = torch.zeros(2, 24, 32, channels, dtype=torch.uint8)
    names = {"input_names": ["image"], "output_names": ["probabilities"], "dynamic_axes": {"image": [0]}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (example,), path, dynamo=False, **names)
    labels = list(map(str, range(network(example).shape[1])))
    card = ModelCard(labels=labels, resize=ResizeRule(height=24, width=32, channels=channels), multi_label=multi_label)
    save_model(onnx.load(path), card, path)
    return Classifier(path)


@pytest.fixture(scope="module")
def inspector(exported):
    return Inspector(Classifier(exported[1]))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("index", range(4))
def test_a_linear_head_gives_the_class_activation_map(exported, inspector, index):
    source, _ = exported
    features = source.network[:5](normalised(source, picture(index)))[0]
    method, heat = inspector.heat_map(picture(index), index)
    assert (method, heat.shape) == ("class_activation", (6, 8))
    np.testing.assert_allclose(
        heat, scaled(torch.einsum("c,chw", source.network.fc.weight[index], features)), atol=1e-3
    )


@pytest.mark.real_data
def test_resnet18s_class_activation_map(resnet18):
    import timm

    network, classifier = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), Classifier(resnet18)
    pixels = to_pixels(SAMPLES["cat.jpg"], classifier.card.resize)
    image = Normalise(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])(torch.tensor(pixels[None]))
    index = classifier.predict(pixels)[0].index
    expected = torch.einsum("c,chw", network.fc.weight[index], network.forward_features(image)[0])
    np.testing.assert_allclose(Inspector(classifier).heat_map(pixels, index)[1], scaled(expected), atol=1e-3)


@pytest.mark.parametrize("kind", ["adaptive pool", "fixed pool", "mean", "channels last"])
def test_a_curved_head_gives_grad_cam(tmp_path, kind):
    """The grid has 768 positions, so the head runs more than once."""
    last = kind == "channels last"
    body = nn.Sequential(FLOATS, nn.Linear(3, 8)) if last else nn.Sequential(PLANES, nn.Conv2d(3, 8, 3, padding=1))
    pool = {"adaptive pool": nn.AdaptiveAvgPool2d(1), "fixed pool": nn.AvgPool2d((24, 32))}.get(kind)
    pool = pool or Apply(lambda x: x.mean((1, 2) if last else (-1, -2)))
    head = nn.Sequential(pool, Apply(lambda x: x.view(x.size(0), -1)), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    method, heat = Inspector(traced(tmp_path / "m.onnx", body, head)).heat_map(picture(), 2)

    features = body(torch.tensor(picture()[None]))
    (gradient,) = torch.autograd.grad(head(features)[0, 2], features)
    assert method == "class_activation"
    np.testing.assert_allclose(heat, scaled((gradient * features)[0].sum(-1 if last else 0)), atol=0.01)


def test_a_head_that_reads_several_depths_gets_the_sum_of_their_maps(tmp_path):
    early, late, head = nn.Conv2d(3, 4, 4, stride=4), nn.Conv2d(4, 6, 2, stride=2), nn.Linear(10, 3)

    def depths(x, early, late):
        first = early(x)
        return first, late(first * first.mean((2, 3), keepdim=True).sigmoid())  # squeeze and excitation

    means = Apply(lambda *arguments: torch.cat([each.mean((2, 3)) for each in depths(*arguments)], 1), early, late)
    method, heat = Inspector(traced(tmp_path / "m.onnx", PLANES, means, head)).heat_map(picture(), 1)
    maps = zip(head.weight[1].split([4, 6]), depths(PLANES(torch.tensor(picture()[None])), early, late), strict=True)
    fine, coarse = (torch.einsum("c,nchw->nhw", weights, features)[None] for weights, features in maps)
    assert method == "class_activation"
    expected = fine + nn.functional.interpolate(coarse, (6, 8), mode="bilinear")
    np.testing.assert_allclose(heat, scaled(expected[0, 0]), atol=2e-3)


def test_maxima_beside_the_means_give_grad_cam(tmp_path):
    """The head that `train` fits."""
    body, head = nn.Sequential(PLANES, nn.Conv2d(3, 4, 4, stride=4)), nn.Linear(8, 3)
    pools = Apply(lambda x: torch.cat([x.mean((2, 3)), x.amax((2, 3))], 1))
    method, heat = Inspector(traced(tmp_path / "m.onnx", body, pools, head)).heat_map(picture(), 1)
    features = body(torch.tensor(picture()[None]))
    (gradient,) = torch.autograd.grad(head(pools(features))[0, 1], features)
    assert method == "class_activation"
    np.testing.assert_allclose(heat, scaled(torch.einsum("c,chw", gradient[0].mean((1, 2)), features[0])), atol=2e-3)


@pytest.mark.parametrize("joined", [False, True])
def test_a_sure_label_behind_a_sigmoid_has_its_map(tmp_path, joined):
    body, head = nn.Sequential(PLANES, nn.Conv2d(3, 4, 4, stride=4)), nn.Linear(4, 2)
    head.bias.data += 30  # the probability is 1 in float32
    ending = Apply(lambda x: torch.cat([x[:, :1].sigmoid(), x[:, 1:].sigmoid()], 1) if joined else x.sigmoid())
    classifier = traced(tmp_path / "m.onnx", body, Apply(lambda x: x.mean((2, 3))), head, ending, multi_label=True)
    method, heat = Inspector(classifier).heat_map(picture(), 1)
    expected = torch.einsum("c,chw", head.weight[1], body(torch.tensor(picture()[None]))[0])
    assert method == "class_activation"
    np.testing.assert_allclose(heat, scaled(expected), atol=5e-3)


def test_occlusion_of_one_label_takes_no_notice_of_the_others(tmp_path):
    colours = nn.Conv2d(3, 2, 4, stride=4, bias=False)
    colours.weight.data = torch.tensor([[1, -0.5, -0.5], [-0.5, 1, -0.5]]).view(2, 3, 1, 1).repeat(1, 1, 4, 4) / 4
    parts = PLANES, colours, nn.MaxPool2d((6, 8)), nn.Flatten(), nn.Sigmoid()
    pixels = planted(0, 0)
    pixels[20:, 28:] = 0, 255, 0
    heat = Inspector(traced(tmp_path / "m.onnx", *parts, multi_label=True)).heat_map(pixels, 0)[1]
    assert heat[0, 0] == 1
    assert heat[7, 7] == pytest.approx(heat[4, 4], abs=1e-3)


def red_spotter(path, gain):
    """Class 0 is for the redness of the reddest 4x4 block. No mean is taken over the image."""
    redness, logits = nn.Conv2d(3, 1, 4, stride=4, bias=False), nn.Linear(1, 2, bias=False)
    redness.weight.data = torch.tensor([1, -0.5, -0.5]).view(1, 3, 1, 1).repeat(1, 1, 4, 4) / 16
    logits.weight.data = torch.tensor([[gain], [0.0]])
    return traced(path, PLANES, redness, nn.MaxPool2d((6, 8)), nn.Flatten(), logits)


def planted(top, left, ground=(90, 90, 90)):
    pixels = np.full((24, 32, 3), ground, np.uint8)
    pixels[top : top + 4, left : left + 4] = 255, 0, 0
    return pixels


@pytest.mark.parametrize(("top", "left"), [(0, 0), (4, 24), (12, 8), (20, 28)])
@pytest.mark.parametrize(("gain", "ground"), [(4.0, (90, 90, 90)), (60.0, (200, 50, 50))], ids=["unsure", "sure"])
def test_occlusion_finds_a_planted_patch(tmp_path, top, left, gain, ground):
    """The sure model's probability is 1 in float32, with the patch and without it."""
    inspector = Inspector(red_spotter(tmp_path / "m.onnx", gain))
    method, heat = inspector.heat_map(planted(top, left, ground), 0)
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert (method, heat.shape) == ("occlusion", (8, 8))
    assert row in (top // 3, (top + 3) // 3)
    assert column == left // 4
    assert heat[(row + 4) % 8, (column + 4) % 8] < 0.01
    np.testing.assert_allclose(inspector.heat_map(planted(top, left, ground), 1)[1], 1 - heat, atol=1e-6)


def test_a_slow_model_is_occluded_more_coarsely(tmp_path):
    classifier = red_spotter(tmp_path / "m.onnx", 4.0)
    classifier.seconds_per_image = 3
    heat = Inspector(classifier).heat_map(planted(0, 28), 0)[1]
    assert (heat.shape, heat[0, 2], heat[2, 0]) == ((3, 3), 1, pytest.approx(0, abs=1e-6))


def test_a_mean_that_the_data_bypasses_is_not_the_heads(tmp_path):
    gated = Apply(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid())
    classifier = traced(tmp_path / "m.onnx", PLANES, gated, nn.Flatten(), nn.Linear(3 * 24 * 32, 2))
    assert Inspector(classifier).heat_map(picture(), 0)[0] == "occlusion"


def test_a_plain_image_has_no_heat(colours):
    assert not Inspector(Classifier(colours)).heat_map(np.full((8, 8, 3), 70, np.uint8), 0)[1].any()


def test_filters_are_pytorchs(exported, inspector):
    name, filters = inspector.filters()
    assert name == "stem"
    np.testing.assert_array_equal(filters, exported[0].network.stem.weight.detach().permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("name", "depth", "shape"),
    [("stem", 1, (8, 24, 32)), ("pool", 3, (8, 12, 16)), ("deep", 4, (16, 6, 8)), ("fc", 8, (1, 1, 4))],
)
def test_feature_maps_are_pytorchs(exported, inspector, name, depth, shape):
    source, _ = exported
    layer, maps = inspector.feature_maps(picture(), name)
    assert (layer["name"], maps.shape) == (name, shape)
    expected = source.network[:depth](normalised(source, picture())).detach()
    np.testing.assert_allclose(maps, expected.reshape(shape), atol=1e-5)


def test_every_layer_in_the_report_has_maps(exported, inspector):
    for layer in layer_report(exported[1])["layers"]:
        found, maps = inspector.feature_maps(picture(), layer["name"])
        assert (found, maps.ndim, maps.size) == (layer, 3, np.prod(layer["output_shape"]))
        assert maps.shape[2] > 1  # a vector is a row, whatever axes of length 1 it has


def test_maps_are_found_in_any_layout(tmp_path):
    mix, tokens = nn.Linear(3, 5), Apply(lambda x: x.flatten(1, 2))
    classifier = traced(tmp_path / "m.onnx", FLOATS, mix, nn.Tanh(), tokens, Apply(lambda x: x.amax(1)))
    names = {layer["op"]: layer["name"] for layer in layer_report(classifier.path)["layers"]}
    expected, inspector = mix(FLOATS(torch.tensor(picture()))).tanh().detach(), Inspector(classifier)
    np.testing.assert_allclose(
        inspector.feature_maps(picture(), names["Tanh"])[1], expected.permute(2, 0, 1), atol=1e-5
    )
    np.testing.assert_allclose(
        inspector.feature_maps(picture(), names["Reshape"])[1], expected.view(1, -1, 5), atol=1e-5
    )


def test_tokens_go_back_to_the_places_of_their_patches(tmp_path):
    inspector = Inspector(Classifier(token_model(tmp_path / "m.onnx"), engine="onnxruntime"))
    colours = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    pixels = colours.repeat(4, axis=0).repeat(4, axis=1)
    shown = {
        name: inspector.token_maps(*inspector.feature_maps(pixels, name))
        for name in ("listed", "dense", "keys", "scores", "pooled", "head")
    }
    for name in ("listed", "dense", "keys"):
        assert shown[name][0] == "tokens"
        np.testing.assert_array_equal(shown[name][1][:3], colours.transpose(2, 0, 1))
    layout, maps = shown["scores"]
    assert (layout, maps.shape) == ("attention", (14, 2, 3))
    np.testing.assert_array_equal(maps[:2], [7 * colours[..., :2].sum(-1), 7 * colours[..., 2]])  # the class token's
    assert shown["pooled"] is shown["head"] is None


def test_what_is_not_there_is_named(inspector, tmp_path):
    with pytest.raises(UnknownLayerError, match="no layer called 'stm'"):
        inspector.feature_maps(picture(), "stm")
    with pytest.raises(UnavailableViewError, match="no convolution"):
        Inspector(Classifier(colour_model(tmp_path / "m.onnx"))).filters()
