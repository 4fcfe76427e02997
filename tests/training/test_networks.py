import math
import re

import pytest
import torch
from torch import nn

from convserve.errors import ModelError
from convserve.model.card import ResizeRule
from convserve_training.networks import family_of
from convserve_training.networks.hog import HogFeatures

CIFAR = ResizeRule(height=32, width=32)


def build(arch, rule, classes):
    return family_of(arch).build(rule, classes)


def parameters(network):
    return sum(weight.numel() for weight in network.parameters())


@pytest.mark.parametrize(
    ("arch", "rule", "classes", "count"),
    [
        ("linear", CIFAR, 10, 30_730),
        ("lenet", ResizeRule(height=32, width=32, channels=1), 10, 61_706),
        ("alexnet", ResizeRule(height=227, width=227), 1000, 60_965_224),
    ],
)
def test_the_classics_have_their_known_sizes(arch, rule, classes, count):
    with torch.device("meta"):
        assert parameters(build(arch, rule, classes)) == count


@pytest.mark.parametrize(
    "arch",
    [
        *("small", "medium", "mlp", "hog", "lenet", "alexnet", "test_vit", "test_convnext", "test_resnet", "dense"),
        "Conv 3x5x8 stride=2 padding 1, batch norm, ReLU; conv 3x3 dilation 2 groups 4 pad same -> max pool 3 stride 2",
        "conv(3x3x4), average pool 2x3 pad 1, flatten, dense 7, bn, dropout 0.1, dense 5",
    ],
)
def test_every_network_takes_an_image_that_is_not_square(arch):
    assert build(arch, ResizeRule(height=32, width=48), 5)(torch.rand(2, 3, 32, 48)).shape == (2, 5)


def test_relu_is_implied_unless_the_list_places_it():
    def kinds(arch):
        return [type(module) for module in build(arch, CIFAR, 10)][:-2]

    assert kinds("conv, batchnorm, pool, conv") == [
        nn.Conv2d,
        nn.BatchNorm2d,
        nn.ReLU,
        nn.MaxPool2d,
        nn.Conv2d,
        nn.ReLU,
    ]
    assert kinds("conv, avgpool, relu, conv") == [nn.Conv2d, nn.AvgPool2d, nn.ReLU, nn.Conv2d]


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        (
            "conv 5x5x16, pool, conv, pool, conv 7x7",
            "layer 5, 'conv 7x7', does not fit its 16x5x5 input: floor((5 - 7 + 2*0) / 1) + 1 = -1",
        ),
        ("conv 5x5x8 dilation 8", "floor((32 - (8*(5 - 1) + 1) + 2*0) / 1) + 1 = 0"),
        ("conv 3x3x8 groups 2", "2 groups must divide its 3 inputs and its 8 filters"),
        ("dense 9, pool", "layer 2, 'pool', needs a grid"),
        ("dense, dense", "needs a width"),
        ("conv 3x3x8 stride 0", "cannot have stride 0"),
        ("conv 3x3x8 strides 2", "has no setting 'strides'"),
        ("conv 3x3x8 pool", "is not understood"),
        ("pool 2 pad 2", "more than half"),
        ("conv, lstm", "layer 2, 'lstm', is of no known kind"),
        ("dense 999999", "3072 * 999999"),
        ("resnet19", "give one of small, medium"),
    ],
)
def test_a_layer_that_does_not_fit_is_named_with_its_arithmetic(arch, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        build(arch, CIFAR, 10)


def test_a_size_that_fits_only_when_swapped_says_so():
    with pytest.raises(ModelError, match=r"does not fit.*width by height, so give --size 32x4$"):
        build("conv 3x9x8, dense", ResizeRule(width=4, height=32), 10)


def test_a_320x240_image_has_10800_hog_values_and_a_colour_histogram():
    assert HogFeatures()(torch.rand(1, 3, 240, 320)).shape == (1, 10_800 + 24)


@pytest.mark.parametrize(("degrees", "bins"), [(0, [0]), (40, [2]), (220, [2]), (90, [4, 5]), (170, [0, 8])])
def test_hog_votes_for_the_bins_beside_a_gradient(degrees, bins):
    down, across = torch.meshgrid(torch.arange(24.0), torch.arange(24.0), indexing="ij")
    ramp = (across * math.cos(math.radians(degrees)) + down * math.sin(math.radians(degrees))) / 24
    cell = HogFeatures().gradients(ramp[None, None])[0, :, 1, 1]
    assert (cell > 0.1).nonzero().flatten().tolist() == bins
    assert cell[bins].tolist() == pytest.approx([cell.max().item()] * len(bins), abs=1e-3)


def test_the_stem_turns_smooth_images_into_uncorrelated_channels():
    torch.manual_seed(0)
    images, network = torch.randn(200, 3, 16, 16).cumsum(2).cumsum(3), build("small", CIFAR, 10)
    family_of("small").initialise(network, lambda _: images)
    channels = network.stem(images)[:, :16, 1:-1:2, 1:-1:2].transpose(0, 1).flatten(1)
    assert torch.allclose(channels @ channels.T / channels.shape[1], torch.eye(16), atol=0.01)
