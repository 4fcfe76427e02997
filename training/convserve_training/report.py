"""What the report of a run adds to that of `eval`."""

import dataclasses
import math

from convserve.decisions.cuts import describe
from convserve.evaluation import Evaluation, formatting
from convserve.evaluation.figures import line_chart
from convserve.evaluation.shares import Share, stated
from convserve.evaluation.shifts import Shift
from convserve.html import Section, Table
from convserve.model.card import ModelCard
from convserve_export.spec import describe_view
from convserve_training.checkpoint import Checkpoint
from convserve_training.data.splits import TrainingSplits
from convserve_training.selection import Trial


def training(checkpoint: Checkpoint, splits: TrainingSplits, alone: Trial) -> Section:
    """`alone` is the trial of the checkpoint's network."""
    recipe, history, kept = checkpoint.recipe, checkpoint.history, checkpoint.history[checkpoint.kept]
    facts = {
        "First network" if recipe.prefer else "Network": recipe.arch + (", pretrained" if recipe.pretrained else ""),
        "Input": describe_view(checkpoint.card.resize),
        "Images": describe_images(splits),
        "Kept": f"epoch {kept.number} of {checkpoint.epochs_done}" if kept.number else "the head fitted on features",
        "Temperature": f"{kept.temperature:.2f}",
        "Time in training": f"{sum(epoch.seconds for epoch in history):,.0f} s",
        "Seed": recipe.seed,
    }
    if not history[1:]:
        return Section("Training", [Table((), list(facts.items()))])
    name = "exact" if checkpoint.card.multi_label else "top1"
    text = (
        f"The curves follow {alone.name} alone, on the {alone.result.images:,} validation images. Epoch {kept.number} "
        f"was kept, with {formatting.NAMES[name]} {formatting.figure(alone.result, name)}: the first row of the table "
        "above. The training loss is on augmented images with smoothed labels, so it can lie above the validation loss."
    )
    losses = {
        "training": [(epoch.number, epoch.loss) for epoch in history if epoch.loss is not None],
        "validation": [(epoch.number, epoch.val_loss) for epoch in history],
    }
    top1 = [(epoch.number, epoch.val_top1) for epoch in history]
    band = [(number, *ends) for number, share in top1 if (ends := Share(share, alone.result.groups).interval)]
    charts = (
        line_chart(losses, "epoch", "loss"),
        line_chart({"validation": top1}, "epoch", formatting.NAMES[name], percent=True, band=band),
    )
    return Section("Training", [Table((), list(facts.items())), text, *charts])


def describe_images(splits: TrainingSplits) -> str:
    ways = ["cross-validated"] * (splits.folds is not None) + [f"{len(splits.val):,} to validate on"] * bool(splits.val)
    return ", ".join([f"{len(splits.train):,} images to train on", *ways])


def tried(trials: list[Trial], result: Evaluation, splits: TrainingSplits, card: ModelCard) -> Section:
    """`result` is the headline's."""
    how = (
        "" if splits.folds is None else " In cross-validation, each image is answered by a head that has not learnt it."
    )
    caption = f"Scored on the {_held_out(trials, splits)}.{how} Times are for an image on one core, without decoding."
    remarks = [*_served(trials), " ".join(relation(trials, result, splits))]
    if card.thresholds:
        remarks.append(". ".join(["The cuts were set on the table's images", *describe(card.thresholds)]) + ".")
    return Section("What was tried", [caption, _table(trials), *remarks])


def tried_lines(trials: list[Trial], splits: TrainingSplits) -> list[str]:
    """The same table, for the terminal."""
    table = _table(trials)
    rows = [[str(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [f"Tried, on the {_held_out(trials, splits)}:", *lines, *_served(trials)]


def relation(trials: list[Trial], result: Evaluation, splits: TrainingSplits) -> list[str]:
    """How the headline, `result`, stands to the served model's row of the table, in sentences."""
    if splits.scored is None:
        return [
            "The final score is the served model's row of the table, as no other images were left to score.",
            "Those images also guided the choices, which can flatter it a little; a test split would not.",
        ]
    row = trials[-1].result
    name = "top1" if None in (row.map, result.map) else "map"
    return [
        f"The table gives the served model {formatting.NAMES[name]} {formatting.figure(row, name)}, on the "
        f"{row.images:,} images that guided the choices.",
        f"The final score is {formatting.figure(result, name)}, on {result.images:,} other images that played no part "
        "in them, so quote that one.",
        _gap(row, result, name),
    ]


def _gap(one: Evaluation, other: Evaluation, name: str) -> str:
    """By Newcombe's interval for the difference of two shares."""
    lower, higher = sorted((one, other), key=lambda each: getattr(each, name))
    low, high, low_ends, high_ends = (
        getattr(lower, name),
        getattr(higher, name),
        lower.intervals[name],
        higher.intervals[name],
    )
    if not low_ends or not high_ends:
        return "The images are too few to tell whether the two differ."
    if high - low <= math.hypot(low_ends[1] - low, high - high_ends[0]):
        return "The two agree to within chance."
    return "The two differ by more than chance explains, so check that both sets are like the images you will serve."


def _held_out(trials: list[Trial], splits: TrainingSplits) -> str:
    images = trials[0].result.images
    if splits.folds is not None:
        return f"{images:,} training {'and validation ' * bool(splits.val)}images, cross-validated"
    return f"{images:,} validation images" + " held out of the train split" * (", val split" in splits.scored_name)


def _table(trials: list[Trial]) -> Table:
    """The last row is the model that is served. Its name can be a whole sentence, which `_served` gives."""
    figures = ("top1", "balanced") if trials[0].result.map is None else ("map", "exact")
    rows = [
        [
            "Served" if trial is trials[-1] and trials[1:] else trial.name,
            *(stated(getattr(trial.result, key), trial.result.intervals.get(key)) for key in figures),
            f"{trial.ms:.3g}",
        ]
        for trial in trials
    ]
    return Table(("Model", *(formatting.NAMES[key].capitalize() for key in figures), "ms"), rows)


def _served(trials: list[Trial]) -> list[str]:
    return [f"Served: {trials[-1].name}."] if trials[1:] else []


def contents(
    checkpoint: Checkpoint, splits: TrainingSplits, trials: list[Trial], result: Evaluation, shifts: list[Shift]
) -> dict[str, object]:
    """Of report.json."""
    keys = ("top1", "balanced", "map", "intervals", "images")
    return {
        "recipe": checkpoint.recipe.model_dump(),
        "epochs": [epoch.model_dump() for epoch in checkpoint.history],
        "kept_epoch": checkpoint.history[checkpoint.kept].number,
        "tried": [{"name": name, "ms": ms, **{key: getattr(each, key) for key in keys}} for name, each, ms in trials],
        "findings": splits.findings,
        "data": splits.scored_name,
        **dataclasses.asdict(result),
        "shifts": [dataclasses.asdict(shift) for shift in shifts],
    }
