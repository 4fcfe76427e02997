"""What the report of a run adds to that of `eval`."""

import dataclasses

from convserve.decisions.cuts import describe
from convserve.evaluation import Evaluation
from convserve.evaluation.figures import line_chart
from convserve.evaluation.shares import stated
from convserve.evaluation.shifts import Shift
from convserve.html import Section, Table
from convserve.model.card import ModelCard
from convserve_export.spec import describe_view
from convserve_training.checkpoint import Checkpoint
from convserve_training.data.splits import TrainingSplits
from convserve_training.selection import Trial


def training(checkpoint: Checkpoint, splits: TrainingSplits) -> Section:
    recipe, history, kept = checkpoint.recipe, checkpoint.history, checkpoint.history[checkpoint.kept]
    facts = {
        "Network": recipe.arch + (", pretrained" if recipe.pretrained else ""),
        "Input": describe_view(checkpoint.card.resize),
        "Images": describe_images(splits),
        "Kept": f"epoch {kept.number} of {checkpoint.epochs_done}" if kept.number else "the head fitted on features",
        "Temperature": f"{kept.temperature:.2f}",
        "Time in training": f"{sum(epoch.seconds for epoch in history):,.0f} s",
        "Seed": recipe.seed,
    }
    losses = {
        "training (augmented, smoothed labels)": [(e.number, e.loss) for e in history if e.loss is not None],
        "validation": [(epoch.number, epoch.val_loss) for epoch in history],
    }
    top1 = {"validation": [(epoch.number, epoch.val_top1) for epoch in history]}
    charts = (
        [line_chart(losses, "epoch", "loss"), line_chart(top1, "epoch", "top-1", percent=True)] if history[1:] else []
    )
    return Section("Training", [Table((), list(facts.items())), *charts])


def describe_images(splits: TrainingSplits) -> str:
    ways = ["cross-validated"] * (splits.folds is not None) + [f"{len(splits.val):,} to validate on"] * bool(splits.val)
    return ", ".join([f"{len(splits.train):,} images to train on", *ways])


def tried(trials: list[Trial], images: int, how: str, card: ModelCard) -> Section:
    text = (
        f"These figures are from the {images:,} {how}, and guided the choices. They differ from the headline where "
        "that is from other images. Each has its 95% interval. Times are for an image on one core, without decoding."
    )
    return Section(
        "What was tried", [text, trials_table(trials), *(describe(card.thresholds) if card.thresholds else ())]
    )


def trials_table(trials: list[Trial]) -> Table:
    """The last row is the model that is served."""
    figures = {"top1": "Top-1", "balanced": "Mean recall"}
    if trials[0].result.map is not None:
        figures = {"map": "Mean average precision", "exact": "Every label right"}
    rows = [
        [
            f"{'Served: ' * (trial is trials[-1])}{trial.name}",
            *(stated(getattr(trial.result, key), trial.result.intervals.get(key)) for key in figures),
            f"{trial.ms:.3g}",
        ]
        for trial in trials
    ]
    return Table(("Model", *figures.values(), "ms"), rows)


def lines(table: Table) -> list[str]:
    rows = [[str(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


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
