"""One training run, from the data to a scored model file."""

import contextlib
import dataclasses
import time
from pathlib import Path

from convserve.datasets import Dataset, read_dataset
from convserve.errors import DataError
from convserve.report import formatting, layer_report
from convserve.terminal import note
from convserve_export.from_torch.exporter import export
from convserve_export.from_torch.source import TorchSource
from convserve_training import loop
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import TrainOptions
from convserve_training.data.splits import TrainingSplits, prepare
from convserve_training.device_model import DeviceModel
from convserve_training.distributed import Distributed, TorchDevice
from convserve_training.networks import family, head_of, layer_lists
from convserve_training.optim.muon import muon_rate
from convserve_training.planning import plan
from convserve_training.results import publish
from convserve_training.run_folder import MODEL, SCRATCH, IfExists, claim
from convserve_training.time_budget import time_budget


def train(
    data: Path,
    run: Path,
    options: TrainOptions,
    if_exists: IfExists = "refuse",
    device: TorchDevice = "auto",
    started: float | None = None,
) -> Path | None:
    """Fill the folder `run`, and return the model file's path; under torchrun, only in the first process.

    `options.minutes` counts from `started`, a reading of time.monotonic, or else from now.
    """
    started = started or time.monotonic()
    with (
        Distributed.join(device) as distributed,
        claim(run, if_exists) if distributed.is_main else contextlib.nullcontext(False) as resuming,
    ):
        with distributed.main_first():
            dataset = read_dataset(data)
        state = _shared_state(dataset, run, options, resuming, distributed)
        with distributed.main_first():
            splits = prepare(dataset, state.card, state.recipe.seed, run / SCRATCH)
        _check_data(state, splits, run, distributed)
        device_model = DeviceModel(state, distributed)
        _announce(state, splits, distributed)

        if not state.history:
            loop.start(state, splits, device_model)
            if state.recipe.minutes and state.progress < 1:
                state.recipe.training_s, steps = distributed.broadcast(
                    time_budget(state, splits, device_model, 60 * state.recipe.minutes, started)
                )
                if family(state.recipe.arch) == "whitened" and not (options.learning_rate or options.epochs):
                    state.recipe.learning_rate = muon_rate(state.recipe.arch, steps)
            if state.history and distributed.is_main:
                state.save(run)
        if state.progress < 1:
            for _ in loop.epochs(state, splits, device_model):
                if distributed.is_main:
                    state.save(run)
        if not distributed.is_main:
            return None
        publish(state, splits, run, distributed)
    return run / MODEL


def _shared_state(
    dataset: Dataset, run: Path, options: TrainOptions, resuming: bool, distributed: Distributed
) -> Checkpoint:
    """The main process plans or loads the run, so the other machines need neither its files nor the model hub."""
    if not distributed.is_main:
        return Checkpoint.of(distributed.broadcast({}))
    state = _load(run, options) if resuming else plan(dataset, options, distributed.size)
    if not resuming and layer_lists.is_list(state.recipe.arch):
        _print_layers(state, run / SCRATCH / MODEL)
    distributed.broadcast(state.contents())
    return state


def _load(run: Path, options: TrainOptions) -> Checkpoint:
    state = Checkpoint.load(run)
    for name, asked in dataclasses.asdict(options).items():
        if asked is not None and asked != (stored := getattr(state.recipe, name)):
            option = name.replace("_", "-")
            raise DataError(f"--{option} is {asked}, but {run} was started with {stored}; leave it out to resume")
    note(f"Resuming {run} after epoch {state.epochs_done}")
    return state


def _check_data(state: Checkpoint, splits: TrainingSplits, run: Path, distributed: Distributed) -> None:
    recipe, fingerprint = state.recipe, splits.fingerprint()
    recipe.data_fingerprint = recipe.data_fingerprint or fingerprint
    if fingerprint != recipe.data_fingerprint:
        raise DataError(f"the training or validation images are not those that {run} began with; start a new run")
    if len(set(distributed.gather(fingerprint))) > 1:
        raise DataError("the machines of this run have different images; give each the same data")
    if (batch := min(recipe.batch_size, len(splits.train))) < 2 * distributed.size:
        raise DataError(
            f"a batch has {batch} images, and each of {distributed.size} processes needs 2; see --batch-size"
        )
    state.card.provenance["training_images"] = len(splits.train)


def _announce(state: Checkpoint, splits: TrainingSplits, distributed: Distributed) -> None:
    recipe, rule = state.recipe, state.card.resize
    weights = sum(weight.numel() for weight in state.network.parameters())
    note(
        f"{len(state.card.labels):,} classes, {len(splits.train):,} images to train on, {len(splits.val):,} to "
        f"validate on. Scored at the end: {splits.scored_name}"
    )
    note(
        f"Network: {recipe.arch}, {'pretrained' if recipe.pretrained else 'from scratch'}, {weights:,} parameters, "
        f"{head_of(state.network).in_features:,} features, {rule.width}x{rule.height} "
        f"{'grey' if rule.channels == 1 else 'RGB'} input"
    )
    number_type = str(distributed.number_type(recipe.precision)).removeprefix("torch.")
    processes = f", {distributed.size} processes" if distributed.size > 1 else ""
    note(
        f"On {distributed.device.type} in {number_type}{processes}, batches of {recipe.batch_size}, seed {recipe.seed}"
    )


def _print_layers(state: Checkpoint, draft: Path) -> None:
    """The report of the file that will be served, which also shows before training that the network exports."""
    export(TorchSource(state.network, state.recipe.mean, state.recipe.std, state.card), draft)
    for line in formatting.table(layer_report(draft), width=100):
        note(line)
