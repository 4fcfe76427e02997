"""A CNN for small images that learns in few steps. Its methods are those of Keller Jordan's airbench."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

Layers = dict[str, nn.Module]

WIDTHS = {"small": (32, 64, 128), "medium": (64, 96, 128)}
PATCH_PX = 3
MOST_COMPONENTS = 16  # the further ones of a colour patch are mostly noise


class _GlobalMax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(dim=(2, 3))


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = super().forward(x)  # type: ignore[no-untyped-call]
        return x + change


def build(arch: str, channels: int, classes: int) -> nn.Sequential:
    """A fixed stem that `whiten` fills, then three stages, each on a grid half as fine."""
    components = 2 * min(MOST_COMPONENTS, channels * PATCH_PX**2)
    stem = nn.Conv2d(channels, components, PATCH_PX, padding=1, bias=False).requires_grad_(False)
    stages = (_small if arch == "small" else _medium)((components, *WIDTHS[arch]))
    head = nn.Linear(WIDTHS[arch][-1], classes)
    head.weight.data *= 0.3  # the features are large, and the first logits should not be
    return nn.Sequential(OrderedDict(stem=stem, **stages, head=head))


def _small(widths: tuple[int, ...]) -> Layers:
    """Each stage pools first, so it is cheap."""
    layers: Layers = {}
    for number, (inputs, width) in enumerate(pairwise(widths), start=1):
        layers[f"pool{number}"] = _pool()
        if number == 1:
            layers["relu"] = nn.ReLU(inplace=True)
        layers[f"widen{number}"] = _block(inputs, width, nn.ReLU(inplace=True))
        layers[f"refine{number}"] = _block(width, width, nn.ReLU(inplace=True))
    return layers | {"pool": _GlobalMax()}


def _medium(widths: tuple[int, ...]) -> Layers:
    """Each stage widens before it pools, which is more accurate, at four times that layer's cost."""
    layers: Layers = {"relu": nn.ReLU(inplace=True)}
    for number, (inputs, width) in enumerate(pairwise(widths), start=1):
        layers[f"widen{number}"] = _block(inputs, width, nn.SiLU(), pools=True)
        refine = _block(width, width, nn.SiLU())
        layers[f"refine{number}"] = refine if number == 1 else _Residual(refine, _block(width, width, nn.SiLU()))
    return layers | {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}


def _pool() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)  # so that any size fits


def _block(inputs: int, outputs: int, activation: nn.Module, pools: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight.data[:inputs])  # it starts by passing its input on, so depth costs no early steps
    norm = nn.BatchNorm2d(outputs, momentum=0.2)
    norm.weight.requires_grad_(False)  # the next layer can scale as well
    pooling = {"pool": _pool()} if pools else {}
    return nn.Sequential(OrderedDict(conv=conv, **pooling, norm=norm, act=activation))


@torch.no_grad()
def whiten(network: nn.Sequential, images: Tensor) -> None:
    """Set the stem to the principal components of the patches of normalised [N, C, H, W], each at unit variance.

    Neighbouring pixels are nearly equal, so without this the first layers spend many steps on finding edges.
    Each component comes with its negative, so that the ReLU loses nothing.
    """
    patches = unfold(images, PATCH_PX, stride=2).transpose(1, 2).flatten(0, 1).double()
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances + 5e-4).sqrt()).T.flip(0)[:MOST_COMPONENTS]
    weight = network.get_parameter("stem.weight")
    weight.copy_(torch.cat([filters, -filters]).view(weight.shape))
