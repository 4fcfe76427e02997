"""One training run, from the data to a scored model file."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from convserve.datasets import Dataset, merged, read_dataset
from convserve.datasets.samples import split_called
from convserve.errors import DataError
from convserve.model import fingerprints
from convserve.report import formatting, layer_report
from convserve.terminal import note
from convserve_export.from_torch.exporter import export
from convserve_export.from_torch.source import TorchSource
from convserve_export.size import format_size
from convserve_training import loop
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import TorchDevice, TrainOptions
from convserve_training.data.cache import CachedImages
from convserve_training.data.findings import describe_classes
from convserve_training.data.near_duplicates import groups_of
from convserve_training.data.splits import TrainingSplits, decode, divide, training_samples
from convserve_training.device_model import DeviceModel
from convserve_training.distributed import Distributed
from convserve_training.features import Features
from convserve_training.memo import Memo
from convserve_training.planning import FEWEST_TO_FINE_TUNE, plan
from convserve_training.report import describe_images
from convserve_training.results import publish
from convserve_training.retraining import load_earlier, plan_from
from convserve_training.run_folder import MEMO, MODEL, SCRATCH, IfExists, claim
from convserve_training.stages import after_epochs, fit_head, note_leak, second_stage
from convserve_training.time_budget import fit_to_clock


def train(
    data: Sequence[Path],
    run: Path,
    options: TrainOptions,
    if_exists: IfExists = "refuse",
    device: TorchDevice = "auto",
    started: float | None = None,
    class_depth: int | None = None,
    multi_label: bool | None = None,
    from_run: Path | None = None,
) -> Path | None:
    """Fill the folder `run`, and return the model file's path; under torchrun, only in the first process.

    `options.minutes` counts from `started`, a reading of time.monotonic, or else from now.
    """
    started = started or time.monotonic()
    with (
        Distributed.join(device) as distributed,
        claim(run, if_exists) if distributed.is_main else contextlib.nullcontext(False) as resuming,
    ):
        earlier = None
        if distributed.is_main:
            earlier = _load(run, options) if resuming else load_earlier(from_run) if from_run else None
        card = distributed.broadcast(earlier.card if earlier else None)
        if multi_label is None and card:
            multi_label = card.multi_label or None
        with distributed.main_first():
            sources = [_read(source, class_depth, multi_label) for source in data]
        dataset = merged(sources, card.labels if card else ())
        note(describe_classes(training_samples(dataset)))
        checkpoint = _shared_start(dataset, run, options, earlier, resuming, distributed)
        # Several processes share the work on each image, so they must agree on which are known.
        memo = Memo.load(from_run / MEMO) if from_run and distributed.size == 1 else Memo()
        with distributed.main_first():
            parts = decode(dataset, checkpoint.card, run / SCRATCH)
        model = DeviceModel(checkpoint.network(), checkpoint.recipe, distributed)
        features = Features(model, checkpoint.recipe, memo)
        checkpoint, splits = _divided(dataset, parts, checkpoint, features, run, distributed)
        _announce(checkpoint, splits, model)

        if splits.folds is None:
            checkpoint = _run_epochs(checkpoint, splits, model, features, options, started, run)
            first = after_epochs(checkpoint, splits, model, memo)
        else:
            first = fit_head(checkpoint, splits, model, features)
        if not distributed.is_main:
            return None
        first.checkpoint.save(run)
        model.distributed = Distributed(distributed.device)  # the other processes have left
        note_leak(first, splits)
        publish([first, *second_stage(first, splits, model.distributed, memo)], splits, model, memo, run)
    return run / MODEL


def _read(source: Path, class_depth: int | None, multi_label: bool | None) -> Dataset:
    """A name such as `train` says little, so it gets that of its folder: waste/train."""
    dataset = read_dataset(source, class_depth=class_depth, multi_label=multi_label)
    if split_called(source.resolve().stem):
        return dataset._replace(name=f"{source.resolve().parent.name}/{dataset.name}")
    return dataset


def _run_epochs(
    checkpoint: Checkpoint,
    splits: TrainingSplits,
    model: DeviceModel,
    features: Features,
    options: TrainOptions,
    started: float,
    run: Path,
) -> Checkpoint:
    distributed = model.distributed
    if not checkpoint.history:
        checkpoint = loop.start(checkpoint, splits, model, features)
        if checkpoint.recipe.minutes and checkpoint.progress < 1:
            recipe = distributed.broadcast(fit_to_clock(checkpoint, splits, model, options, started))
            checkpoint = dataclasses.replace(checkpoint, recipe=recipe)
        if checkpoint.history and distributed.is_main:
            checkpoint.save(run)
    if checkpoint.progress < 1:
        for checkpoint in loop.epochs(checkpoint, splits, model):  # noqa: B020 - each follows from the last
            if distributed.is_main:
                checkpoint.save(run)
    if checkpoint.history[checkpoint.kept].number:
        features.memo.forget_trained()
    return checkpoint


def _divided(
    dataset: Dataset,
    parts: dict[str, CachedImages],
    checkpoint: Checkpoint,
    features: Features,
    run: Path,
    distributed: Distributed,
) -> tuple[Checkpoint, TrainingSplits]:
    """The groups are kept in the checkpoint, as a network that has been trained further would find others."""
    recipe, train, from_features = checkpoint.recipe, parts["train"], checkpoint.family.starts_from_features

    def grouping(images: CachedImages) -> list[int]:
        by_features = recipe.pretrained and len(images) <= features.most_images
        return distributed.broadcast(groups_of(images, features.of(images) if by_features else None))

    if not checkpoint.history:
        checkpoint = dataclasses.replace(checkpoint, groups=grouping(train))
    groups, is_current = checkpoint.groups or train.digests, checkpoint.groups is not None  # format 1 knew only copies
    if len(groups) != len(train):
        raise _other_images(run)
    is_small = len(train) < min(FEWEST_TO_FINE_TUNE, features.most_images)
    splits = divide(
        dataset,
        parts,
        groups,
        grouping,
        recipe.seed,
        cross_validate=is_current and from_features and recipe.epochs == 0 and is_small and not recipe.warm,
        picks_an_epoch=is_current and from_features and recipe.epochs != 0,
        earlier=checkpoint.earlier_roles,
        warm=recipe.warm,
    )
    return _with_data(checkpoint, splits, run, distributed), splits


def _other_images(run: Path) -> DataError:
    return DataError(f"the training or validation images are not those that {run} began with; start a new run")


def _shared_start(
    dataset: Dataset,
    run: Path,
    options: TrainOptions,
    earlier: Checkpoint | None,
    resuming: bool,
    distributed: Distributed,
) -> Checkpoint:
    """The main process plans or loads the run, so the other machines need neither its files nor the model hub."""
    if not distributed.is_main:
        return Checkpoint.of(distributed.broadcast({}))
    if earlier:
        checkpoint = earlier if resuming else plan_from(earlier, dataset, options, distributed.size)
    else:
        checkpoint = plan(dataset, options, distributed.size)
    if not resuming and checkpoint.family.prints_layers:
        _print_layers(checkpoint, run / SCRATCH / MODEL)
    distributed.broadcast(checkpoint.contents())
    return checkpoint


def _load(run: Path, options: TrainOptions) -> Checkpoint:
    checkpoint = Checkpoint.load(run)
    for name, asked in dataclasses.asdict(options).items():
        if asked is not None and asked != (stored := getattr(checkpoint.recipe, name)):
            option = name.replace("_", "-")
            asked, stored = map(format_size, (asked, stored)) if name == "size" else (asked, stored)
            raise DataError(f"--{option} is {asked}, but {run} was started with {stored}; leave it out to resume")
    note(f"Resuming {run} after epoch {checkpoint.epochs_done}")
    return checkpoint


def _with_data(checkpoint: Checkpoint, splits: TrainingSplits, run: Path, distributed: Distributed) -> Checkpoint:
    """Check the images against the run, and record them in its recipe and card."""
    recipe, fingerprint = checkpoint.recipe, splits.fingerprint()
    if recipe.data_fingerprint not in ("", fingerprint) and not _only_decoded_differently(checkpoint, splits):
        raise _other_images(run)
    if len(set(distributed.gather(fingerprint))) > 1:
        raise DataError("the machines of this run have different images; give each the same data")
    if (batch := min(recipe.batch_size, len(splits.train))) < 2 * distributed.size:
        raise DataError(
            f"a batch has {batch} images, and each of {distributed.size} processes needs 2; see --batch-size"
        )
    provenance = checkpoint.card.provenance | {"training_images": len(splits.train)}
    trained_on = [fingerprints.pack(splits.trained_on)]
    return dataclasses.replace(
        checkpoint,
        roles=splits.roles,
        recipe=recipe.model_copy(update={"data_fingerprint": fingerprint}),
        card=checkpoint.card.model_copy(update={"provenance": provenance, "trained_on": trained_on}),
    )


def _only_decoded_differently(checkpoint: Checkpoint, splits: TrainingSplits) -> bool:
    """A run of release 0.1.0 knows its images by pixels that some formats no longer give. Only their count can tell."""
    card, samples = checkpoint.card, splits.train.samples + splits.val.samples
    changed = any(sample.path.suffix.lower() in (".webp", ".heic", ".heif", ".hif", ".avif") for sample in samples)
    return changed and not card.trained_on and card.provenance.get("training_images") == len(splits.train)


def _announce(checkpoint: Checkpoint, splits: TrainingSplits, model: DeviceModel) -> None:
    recipe, rule, distributed = checkpoint.recipe, checkpoint.card.resize, model.distributed
    weights = sum(weight.numel() for weight in model.network.parameters())
    note(f"{describe_images(splits)}. Scored at the end: {splits.scored_name}")
    note(
        f"Network: {recipe.arch}, {'pretrained' if recipe.pretrained else 'from scratch'}, {weights:,} parameters, "
        f"{model.head.in_features:,} features, {format_size(recipe.size)} "
        f"{'grey' if rule.channels == 1 else 'RGB'} input"
    )
    number_type = str(distributed.number_type(recipe.precision)).removeprefix("torch.")
    processes = f", {distributed.size} processes" if distributed.size > 1 else ""
    note(
        f"On {distributed.device.type} in {number_type}{processes}, batches of {recipe.batch_size}, seed {recipe.seed}"
    )


def _print_layers(checkpoint: Checkpoint, draft: Path) -> None:
    """The report of the file that will be served, which also shows before training that the network exports."""
    export(TorchSource(checkpoint.network(), checkpoint.recipe.mean, checkpoint.recipe.std, checkpoint.card), draft)
    for line in formatting.table(layer_report(draft), width=100):
        note(line)
