"""Choosing a network and a recipe, from the training images and from what the user asked for."""

import dataclasses
from collections.abc import Sequence

import torch

from convserve.datasets import Dataset, label_names
from convserve.errors import DataError, ModelError
from convserve.model.card import ModelCard
from convserve.terminal import note, printable
from convserve_export.from_torch.timm import published_config
from convserve_export.spec import describe_view
from convserve_training.checkpoint import Checkpoint, weights_of
from convserve_training.config import TrainOptions
from convserve_training.data.preview import Preview
from convserve_training.data.splits import training_samples
from convserve_training.networks import family_of
from convserve_training.networks.timm_models import Pretrained
from convserve_training.recipe import Recipe

SMALL_BACKBONE = "timm/mobilenetv3_large_100.ra_in1k"
LARGE_BACKBONE = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
# With fewer images, fine-tuning ends below a head on fixed features, and cross-validation lets that learn from all.
FEWEST_TO_FINE_TUNE = 5000
FEWEST_STEPS, MOST_EPOCHS = 500, 60  # little data still needs some hundreds of steps


def plan(dataset: Dataset, options: TrainOptions, processes: int, first_labels: Sequence[str] = ()) -> Checkpoint:
    """A run that has not started. Its classes are `first_labels`, and then the others by name."""
    if options.prefer and (options.arch or options.pretrained is False):
        raise ModelError("--prefer chooses among pretrained networks; leave it out, or --arch and --from-scratch")
    samples, seed = training_samples(dataset), options.seed or 0
    labels, preview = [*dict.fromkeys([*first_labels, *label_names(samples)])], Preview(samples)
    torch.manual_seed(seed)

    wants_photo_backbone = (
        bool(options.prefer) or not preview.is_small if options.pretrained is None else options.pretrained
    )
    default = SMALL_BACKBONE if wants_photo_backbone else "medium"
    may_be_pretrained = options.pretrained is not False
    family = family_of(default if options.arch is None else options.arch, may_be_pretrained, depths=may_be_pretrained)
    pretrained = isinstance(family, Pretrained)
    if options.pretrained and not pretrained:
        raise ModelError(f"{family.arch} has no pretrained weights; leave out --pretrained, or give a timm name")
    rule, mean, std = family.input(options.size, options.resize or "stretch", preview)
    note(describe_view(rule, preview.typical_size))
    if options.arch is None and rule.channels == 1:  # grey images hold less to learn
        family = family_of("small")
    network = family.build(rule, len(labels))

    usual = family.defaults
    batch_size = options.batch_size or max(2 * processes, min(usual.batch_size * processes, max(8, len(samples) // 16)))
    epochs = usual.epochs
    if epochs and not pretrained:
        epochs = max(epochs, min(MOST_EPOCHS, FEWEST_STEPS * batch_size // len(samples)))
    if pretrained and len(samples) < FEWEST_TO_FINE_TUNE and not options.minutes and not options.epochs:
        epochs = 0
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
        resize=rule.mode,
        depths=pretrained,
        balance=True,
        prefer="speed" if pretrained and options.arch is None else None,
    )
    recipe = defaults.model_copy(update={k: v for k, v in dataclasses.asdict(options).items() if v is not None})
    if recipe.epochs == 0 and not family.starts_from_features:
        raise DataError(f"--epochs is 0, but {family.arch} starts untrained and needs at least 1")
    settings = recipe.model_dump(include={"arch", "pretrained", "batch_size", "flip", "seed"})
    provenance = {"source": "convserve train", "data": printable(dataset.name), **settings}
    card = ModelCard(labels=labels, resize=rule, provenance=provenance, multi_label=dataset.multi_label)
    return Checkpoint(recipe, card, weights_of(network))


def plan_second(first: Checkpoint) -> Checkpoint:
    """The larger network, on the same input as the first. Only its head is to be fitted."""
    family = Pretrained(LARGE_BACKBONE, depths=True)
    config = published_config(family.backbone)
    changes = {"arch": family.arch, "mean": list(config["mean"]), "std": list(config["std"]), "epochs": 0}
    card = first.card.model_copy(update={"provenance": first.card.provenance | {"arch": family.arch}})
    network = family.build(card.resize, len(card.labels))
    return Checkpoint(first.recipe.model_copy(update=changes), card, weights_of(network))
