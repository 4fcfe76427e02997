"""Choosing a network and a recipe, from the training images and from what the user asked for."""

import dataclasses

import torch

from convserve.datasets import Dataset
from convserve.errors import DataError, ModelError
from convserve.model.card import ModelCard
from convserve.terminal import printable
from convserve_training.checkpoint import Checkpoint, weights_of
from convserve_training.config import TrainOptions
from convserve_training.data.preview import Preview
from convserve_training.data.splits import training_samples
from convserve_training.networks import family_of
from convserve_training.networks.timm_models import Pretrained
from convserve_training.recipe import Recipe

PHOTO_BACKBONE = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
FEWEST_STEPS, MOST_EPOCHS = 500, 60  # little data still needs some hundreds of steps


def plan(dataset: Dataset, options: TrainOptions, processes: int) -> Checkpoint:
    """A run that has not started."""
    samples, seed = training_samples(dataset), options.seed or 0
    labels, preview = sorted({sample.name for sample in samples}), Preview(samples)
    torch.manual_seed(seed)

    wants_photo_backbone = not preview.is_small if options.pretrained is None else options.pretrained
    default = PHOTO_BACKBONE if wants_photo_backbone else "medium"
    family = family_of(default if options.arch is None else options.arch, options.pretrained is not False)
    pretrained = isinstance(family, Pretrained)
    if options.pretrained and not pretrained:
        raise ModelError(f"{family.arch} has no pretrained weights; leave out --pretrained, or give a timm name")
    rule, mean, std = family.input(options.size, preview)
    if options.arch is None and rule.channels == 1:  # grey images hold less to learn
        family = family_of("small")
    network = family.build(rule, len(labels))

    usual = family.defaults
    batch_size = options.batch_size or max(2 * processes, min(usual.batch_size * processes, max(8, len(samples) // 16)))
    epochs = usual.epochs
    if epochs and not pretrained:
        epochs = max(epochs, min(MOST_EPOCHS, FEWEST_STEPS * batch_size // len(samples)))
    defaults = Recipe(
        arch=family.arch,
        pretrained=pretrained,
        size=(rule.width, rule.height),
        epochs=None if options.minutes else epochs,
        minutes=None,
        batch_size=batch_size,
        learning_rate=family.learning_rate(batch_size, (options.epochs or epochs) * len(samples) / batch_size),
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
    if recipe.epochs == 0 and not family.starts_from_features:
        raise DataError(f"--epochs is 0, but {family.arch} starts untrained and needs at least 1")
    settings = recipe.model_dump(include={"arch", "pretrained", "batch_size", "flip", "seed"})
    provenance = {"source": "convserve train", "data": printable(dataset.name), **settings}
    return Checkpoint(recipe, ModelCard(labels=labels, resize=rule, provenance=provenance), weights_of(network))
