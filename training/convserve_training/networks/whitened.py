"""A CNN for small images that learns in few steps. Its methods are those of Keller Jordan's airbench."""

import math
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from convserve.model.card import ResizeRule
from convserve_training.data.augmentation import augment, erase, relight
from convserve_training.networks.family import Defaults, Family
from convserve_training.optim.muon import Muon
from convserve_training.optim.optimisers import learned
from convserve_training.recipe import Recipe

Layers = dict[str, nn.Module]

WIDTHS = {"small": (32, 64, 128), "medium": (64, 96, 128)}
# The rates are for a run of one step. Larger steps also keep the larger network from learning by heart.
_DEFAULTS = {
    "small": Defaults(5, 256, 0.5, 1 / 32, erase=0.3),
    "medium": Defaults(50, 256, 0.85, 1 / 12, zoom=1.3, lighting=0.2, erase=0.3),
}
# Distortions guard against learning images by heart, which takes some epochs. The end is spent on true images.
EPOCHS_BEFORE_DISTORTING, DISTORTING_UNTIL = 6, 0.9
SHORT_RUN_EPOCHS = 16  # a shorter run loses more by them than it gains
WHITENING_PIXELS = 1_000_000
PATCH_PX = 3
MOST_COMPONENTS = 16  # the further ones of a colour patch are mostly noise


class Whitened(Family):
    warm_up, label_smoothing = 0.0, 0.2  # Muon's steps have a fixed size, so it needs no warm-up

    def __init__(self, arch: str) -> None:
        super().__init__(arch)
        self.defaults = _DEFAULTS[arch]

    def build(self, rule: ResizeRule, classes: int) -> nn.Sequential:
        """A fixed stem that `initialise` fills, then three stages, each on a grid half as fine."""
        components, widths = 2 * min(MOST_COMPONENTS, rule.channels * PATCH_PX**2), WIDTHS[self.arch]
        stem = nn.Conv2d(rule.channels, components, PATCH_PX, padding=1, bias=False).requires_grad_(False)
        stages = (_small if self.arch == "small" else _medium)((components, *widths))
        head = nn.Linear(widths[-1], classes)
        head.weight.data *= 0.3  # the features are large, and the first logits should not be
        return nn.Sequential(OrderedDict(stem=stem, **stages, head=head))

    def learning_rate(self, batch_size: int, steps: float) -> float:
        """Each of Muon's steps turns the weights by this much, whatever the batch."""
        return min(0.1, self.defaults.learning_rate / math.cbrt(max(1, steps)))

    @torch.no_grad()
    def initialise(self, network: nn.Sequential, sample: Callable[[int], Tensor]) -> None:
        """Set the stem to the principal components of the images' patches, each at unit variance.

        Neighbouring pixels are nearly equal, so without this the first layers spend many steps on finding edges.
        Each component comes with its negative, so that the ReLU loses nothing.
        """
        patches = unfold(sample(WHITENING_PIXELS), PATCH_PX, stride=2).transpose(1, 2).flatten(0, 1)
        patches = patches.cpu().double()  # Apple's GPUs have no float64
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + 5e-4).sqrt()).T.flip(0)[:MOST_COMPONENTS]
        weight = network.get_parameter("stem.weight")
        weight.copy_(torch.cat([filters, -filters]).float().view(weight.shape))

    def optimisers(
        self, network: nn.Sequential, rate: float, dtype: torch.dtype, images: int
    ) -> list[torch.optim.Optimizer]:
        groups = [{"params": learned(network, 1), "lr": 0.01}, {"params": learned(network[-1], 2), "lr": 0.003}]
        muon = Muon(learned(network, 4), rate, 0.85, dtype if dtype == torch.bfloat16 else torch.float32)
        return [muon, torch.optim.AdamW(groups, betas=(0.85, 0.95), weight_decay=0.01, fused=True)]

    def augment(self, images: Tensor, mirrored: Tensor, recipe: Recipe, epochs_done: float, progress: float) -> Tensor:
        is_short = epochs_done < SHORT_RUN_EPOCHS * progress  # the clock may set the length
        if is_short or epochs_done < EPOCHS_BEFORE_DISTORTING or progress >= DISTORTING_UNTIL:
            return augment(images, mirrored, recipe.shift, zoom=1)
        return erase(relight(augment(images, mirrored, recipe.shift, recipe.zoom), recipe.lighting), recipe.erase)


class _GlobalMax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.amax(dim=(2, 3))


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = super().forward(x)  # type: ignore[no-untyped-call]
        return x + change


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
