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
from convserve_export.from_torch.source import Source
from convserve_training import loop
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import Choices
from convserve_training.data.splits import Splits, prepare
from convserve_training.device_model import Runner
from convserve_training.distributed import Team, TorchDevice
from convserve_training.networks import family, head_of, layer_lists
from convserve_training.optim.muon import muon_rate
from convserve_training.planning import plan
from convserve_training.results import publish
from convserve_training.run_folder import MODEL, SCRATCH, IfExists, claim
from convserve_training.time_budget import allot


def train(
    data: Path,
    run: Path,
    choices: Choices,
    if_exists: IfExists = "refuse",
    device: TorchDevice = "auto",
    started: float | None = None,
) -> Path | None:
    """Fill the folder `run`, and return the model file's path; under torchrun, only in the first process.

    `choices.minutes` counts from `started`, a reading of time.monotonic, or else from now.
    """
    started = started or time.monotonic()
    with Team.join(device) as team, claim(run, if_exists) if team.leads else contextlib.nullcontext(False) as resuming:
        with team.in_turn():
            dataset = read_dataset(data)
        state = _shared_state(dataset, run, choices, resuming, team)
        with team.in_turn():
            splits = prepare(dataset, state.card, state.recipe.seed, run / SCRATCH)
        _check_data(state, splits, run, team)
        runner = Runner(state, team)
        _announce(state, splits, team)

        if not state.history:
            loop.start(state, splits, runner)
            if state.recipe.minutes and state.progress < 1:
                state.recipe.training_s, steps = team.agree(
                    allot(state, splits, runner, 60 * state.recipe.minutes, started)
                )
                if family(state.recipe.arch) == "whitened" and not (choices.learning_rate or choices.epochs):
                    state.recipe.learning_rate = muon_rate(state.recipe.arch, steps)
            if state.history and team.leads:
                state.save(run)
        if state.progress < 1:
            for _ in loop.epochs(state, splits, runner):
                if team.leads:
                    state.save(run)
        if not team.leads:
            return None
        publish(state, splits, run, team)
    return run / MODEL


def _shared_state(dataset: Dataset, run: Path, choices: Choices, resuming: bool, team: Team) -> Checkpoint:
    """The leader plans or loads the run, so the other machines need neither its files nor the model hub."""
    if not team.leads:
        return Checkpoint.of(team.agree({}))
    state = _load(run, choices) if resuming else plan(dataset, choices, team.size)
    if not resuming and layer_lists.is_list(state.recipe.arch):
        _print_layers(state, run / SCRATCH / MODEL)
    team.agree(state.contents())
    return state


def _load(run: Path, choices: Choices) -> Checkpoint:
    state = Checkpoint.load(run)
    for name, asked in dataclasses.asdict(choices).items():
        if asked is not None and asked != (stored := getattr(state.recipe, name)):
            option = name.replace("_", "-")
            raise DataError(f"--{option} is {asked}, but {run} was started with {stored}; leave it out to resume")
    note(f"Resuming {run} after epoch {state.epochs_done}")
    return state


def _check_data(state: Checkpoint, splits: Splits, run: Path, team: Team) -> None:
    recipe, fingerprint = state.recipe, splits.fingerprint()
    recipe.data_fingerprint = recipe.data_fingerprint or fingerprint
    if fingerprint != recipe.data_fingerprint:
        raise DataError(f"the training or validation pictures are not those that {run} began with; start a new run")
    if len(set(team.gather(fingerprint))) > 1:
        raise DataError("the machines of this run have different pictures; give each the same data")
    if (batch := min(recipe.batch_size, len(splits.train))) < 2 * team.size:
        raise DataError(f"a batch has {batch} pictures, and each of {team.size} processes needs 2; see --batch-size")
    state.card.provenance["training_images"] = len(splits.train)


def _announce(state: Checkpoint, splits: Splits, team: Team) -> None:
    recipe, rule = state.recipe, state.card.resize
    weights = sum(weight.numel() for weight in state.network.parameters())
    note(
        f"{len(state.card.labels):,} classes, {len(splits.train):,} pictures to train on, {len(splits.val):,} to "
        f"validate on. Scored at the end: {splits.scored_name}"
    )
    note(
        f"Network: {recipe.arch}, {'pretrained' if recipe.pretrained else 'from scratch'}, {weights:,} parameters, "
        f"{head_of(state.network).in_features:,} features, {rule.width}x{rule.height} "
        f"{'grey' if rule.channels == 1 else 'RGB'} input"
    )
    number_type = str(team.number_type(recipe.precision)).removeprefix("torch.")
    processes = f", {team.size} processes" if team.size > 1 else ""
    note(f"On {team.device.type} in {number_type}{processes}, batches of {recipe.batch_size}, seed {recipe.seed}")


def _print_layers(state: Checkpoint, draft: Path) -> None:
    """The report of the file that will be served, which also shows before training that the network exports."""
    export(Source(state.network, state.recipe.mean, state.recipe.std, state.card), draft)
    for line in formatting.table(layer_report(draft), width=100):
        note(line)
