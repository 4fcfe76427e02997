"""Choosing a network and a recipe, from the training images and from what the user asked for."""

import dataclasses
import math
import random
import statistics
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from convserve.datasets import Dataset, Sample
from convserve.errors import DataError, ImageError, ModelError
from convserve.imaging.decode import read_image
from convserve.model.card import ModelCard, ResizeRule
from convserve.terminal import printable
from convserve_export.from_torch.timm import create_pretrained, published_config, resize_rule
from convserve_training import networks
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import Size, TrainOptions
from convserve_training.data.cache import decoded
from convserve_training.data.splits import training_samples
from convserve_training.networks import family, hog
from convserve_training.optim.muon import muon_rate
from convserve_training.recipe import Recipe

PHOTO_BACKBONE = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
SMALL_IMAGE_PX = 64
MIN_SIDE_PX = 16  # `small` halves its input three times
MAX_HOG_PX = 320
FEWEST_STEPS, MOST_EPOCHS = 500, 60  # little data still needs some hundreds of steps


class _Defaults(NamedTuple):
    epochs: int
    batch_size: int
    learning_rate: float | None  # at that batch size; None for Muon, whose rate follows the number of steps
    shift: float
    zoom: float = 1.0
    lighting: float = 0.0
    erase: float = 0.0


_DEFAULTS = {
    "small": _Defaults(5, 256, None, 1 / 32, erase=0.3),
    "medium": _Defaults(50, 256, None, 1 / 12, zoom=1.3, lighting=0.2, erase=0.3),
    "linear": _Defaults(10, 256, 1e-3, 0),  # without convolution, a shifted image is a different one
    "mlp": _Defaults(10, 256, 1e-3, 0),
    "hog": _Defaults(0, 256, 1e-3, 0),
    "alexnet": _Defaults(10, 256, 5e-4, 1 / 16),
    "layers": _Defaults(10, 128, 3e-3, 1 / 16),
    "timm": _Defaults(30, 64, 1e-3, 1 / 16, zoom=1.3),
    "fine-tuning": _Defaults(4, 32, 2e-4, 1 / 16, zoom=1.3),
}


def plan(dataset: Dataset, options: TrainOptions, processes: int) -> Checkpoint:
    """A run that has not started."""
    samples, seed = training_samples(dataset), options.seed or 0
    labels = sorted({sample.name for sample in samples})
    glance = random.Random(0).sample(samples, min(len(samples), 400))
    typical = _typical_size(glance)
    torch.manual_seed(seed)

    arch = options.arch
    if arch is None and (options.pretrained or (max(typical) > SMALL_IMAGE_PX and options.pretrained is None)):
        arch = PHOTO_BACKBONE
    pretrained = arch is not None and family(arch) == "timm" and options.pretrained is not False
    if options.pretrained and not pretrained:
        raise ModelError(f"{arch} has no pretrained weights; leave out --pretrained, or give a timm name")
    if arch is not None and family(arch) == "timm":
        network, rule, mean, std = _from_timm(arch, pretrained, options.size, len(labels))
    else:
        rule, mean, std = _own_input(arch, options.size or _own_size(arch, typical), glance)
        arch = arch or ("small" if rule.channels == 1 else "medium")  # grey images hold less to learn
        network = networks.build(arch, rule, len(labels))

    usual = _DEFAULTS["fine-tuning"] if pretrained else _DEFAULTS.get(arch) or _DEFAULTS[family(arch)]
    batch_size = options.batch_size or max(2 * processes, min(usual.batch_size * processes, max(8, len(samples) // 16)))
    epochs = usual.epochs
    if epochs and not pretrained:
        epochs = max(epochs, min(MOST_EPOCHS, FEWEST_STEPS * batch_size // len(samples)))
    steps = (options.epochs or epochs) * len(samples) / batch_size
    scale = math.sqrt(batch_size / usual.batch_size)
    rate = usual.learning_rate * scale if usual.learning_rate else muon_rate(arch, steps)
    defaults = Recipe(
        arch=arch,
        pretrained=pretrained,
        size=(rule.width, rule.height),
        epochs=None if options.minutes else epochs,
        minutes=None,
        batch_size=batch_size,
        learning_rate=rate,
        flip=True,
        precision="auto",
        seed=seed,
        mean=mean,
        std=std,
        shift=usual.shift,
        zoom=usual.zoom,
        lighting=usual.lighting,
        erase=usual.erase,
        early_stopping=pretrained and options.epochs is None and options.minutes is None,
    )
    recipe = defaults.model_copy(update={k: v for k, v in dataclasses.asdict(options).items() if v is not None})
    if recipe.epochs == 0 and not recipe.starts_from_features:
        raise DataError(f"--epochs is 0, but {arch} starts untrained and needs at least 1")
    settings = recipe.model_dump(include={"arch", "pretrained", "batch_size", "flip", "seed"})
    provenance = {"source": "convserve train", "data": printable(dataset.name), **settings}
    return Checkpoint(recipe, ModelCard(labels=labels, resize=rule, provenance=provenance), network)


def _from_timm(
    arch: str, pretrained: bool, size: Size | None, classes: int
) -> tuple[nn.Sequential, ResizeRule, list[float], list[float]]:
    """The network, and the preprocessing that it was published with."""
    backbone = create_pretrained(arch, num_classes=0) if pretrained else networks.timm_backbone(arch)
    config = published_config(backbone)
    rule = resize_rule(arch, config)
    rule = rule.model_copy(update={"width": size[0], "height": size[1]}) if size else rule
    return networks.with_head(backbone, arch, rule, classes), rule, list(config["mean"]), list(config["std"])


def _own_size(arch: str | None, typical: Size) -> Size:
    if arch in ("lenet", "alexnet"):
        return (227, 227) if arch == "alexnet" and max(typical) > SMALL_IMAGE_PX else (32, 32)
    shrink = max(1, max(typical) / (MAX_HOG_PX if arch == "hog" else SMALL_IMAGE_PX))
    least = 1 if arch and family(arch) == "layers" else MIN_SIDE_PX
    return max(least, round(typical[0] / shrink)), max(least, round(typical[1] / shrink))


def _own_input(arch: str | None, size: Size, glance: list[Sample]) -> tuple[ResizeRule, list[float], list[float]]:
    """One channel if the images are grey, and their own mean and deviation."""
    if min(size) < hog.CELL_PX and (arch is None or family(arch) != "layers"):
        raise ModelError(f"--size is {size[0]}x{size[1]}; this network needs at least {hog.CELL_PX} pixels a side")
    rule = ResizeRule(width=size[0], height=size[1])
    every = max(1, max(size) // SMALL_IMAGE_PX)
    seen = np.array([each[::every, ::every] for each in decoded(glance, rule) if not isinstance(each, ImageError)])
    if (seen == seen[..., :1]).all():
        seen, rule = seen[..., :1], rule.model_copy(update={"channels": 1})
    if arch == "hog":  # its colour histogram has fixed levels
        return rule, [0.0] * rule.channels, [1.0] * rule.channels
    mean, std = seen.mean(axis=(0, 1, 2)) / 255, seen.std(axis=(0, 1, 2)).clip(min=1) / 255
    return rule, mean.round(4).tolist(), std.round(4).tolist()


def _typical_size(glance: list[Sample]) -> Size:
    """The median width and height of the first few that can be read."""
    sizes: list[Size] = []
    for path, _, pixels in glance:
        try:
            sizes.append(read_image(path.read_bytes()).size if pixels is None else (pixels.shape[1], pixels.shape[0]))
        except (ImageError, OSError):
            continue  # it is named when the cache is filled
        if len(sizes) == 15:
            break
    if not sizes:
        raise DataError(f"{glance[0].path} and the {len(glance) - 1} other files that were tried are not images")
    widths, heights = zip(*sizes, strict=True)
    return statistics.median_low(widths), statistics.median_low(heights)
