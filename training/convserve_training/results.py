"""What a finished run leaves: the model file, scored as it will be served, and its report."""

import dataclasses
import json
from pathlib import Path

from convserve.evaluation import evaluate, record
from convserve.evaluation.figures import line_chart
from convserve.evaluation.html_report import write_page
from convserve.html import Section, Table
from convserve.runtime.classifier import Classifier
from convserve.terminal import note, printable
from convserve_export.from_torch.exporter import export
from convserve_export.size import format_size
from convserve_training.checkpoint import Checkpoint
from convserve_training.data.splits import TrainingSplits
from convserve_training.distributed import Distributed
from convserve_training.run_folder import MODEL, PAGE, REPORT, SCRATCH


def publish(checkpoint: Checkpoint, splits: TrainingSplits, run: Path, distributed: Distributed) -> None:
    """The files are made in the scratch folder, so a server that watches `run` sees only the finished model."""
    scratch = run / SCRATCH
    export(checkpoint.source(), scratch / MODEL)
    # On the reference engine, so that the card's figure does not depend on what else is installed.
    classifier = Classifier(
        scratch / MODEL, "cpu" if distributed.device.type == "cpu" else "auto", engine="onnxruntime"
    )
    result = evaluate(classifier, splits.scored)
    sections = [_training(checkpoint, splits)]
    if splits.findings:
        sections.append(Section("Look into the data", splits.findings))
    shifts = write_page(scratch / PAGE, classifier, splits.scored, result, splits.scored_name, sections)
    report = {
        "recipe": checkpoint.recipe.model_dump(),
        "epochs": [epoch.model_dump() for epoch in checkpoint.history],
        "kept_epoch": checkpoint.history[checkpoint.kept].number,
        "findings": splits.findings,
        "data": splits.scored_name,
        **dataclasses.asdict(result),
        "shifts": [dataclasses.asdict(shift) for shift in shifts],
    }
    (scratch / REPORT).write_text(json.dumps(report, indent=2) + "\n")
    accuracy = result.accuracy(printable(splits.scored_name))
    record(classifier, accuracy)
    dataclasses.replace(checkpoint, card=checkpoint.card.model_copy(update={"accuracy": accuracy})).save(run)
    for name in (REPORT, PAGE, MODEL):
        (scratch / name).replace(run / name)
    copies = f", without {result.trained_on:,} copies of training images" if result.trained_on else ""
    note(f"Top-1 {result.top1:.2%} on {result.images:,} images of {splits.scored_name}{copies}")


def _training(checkpoint: Checkpoint, splits: TrainingSplits) -> Section:
    recipe, history, kept = checkpoint.recipe, checkpoint.history, checkpoint.history[checkpoint.kept]
    facts = {
        "Network": recipe.arch + (", pretrained" if recipe.pretrained else ""),
        "Input": format_size(recipe.size),
        "Images": f"{len(splits.train):,} to train on, {len(splits.val):,} to validate on",
        "Kept": f"epoch {kept.number} of {checkpoint.epochs_done}" if kept.number else "the head fitted on features",
        "Validation top-1": f"{kept.val_top1:.1%}",
        "Temperature": f"{kept.temperature:.2f}",
        "Time in training": f"{sum(epoch.seconds for epoch in history):,.0f} s",
        "Seed": recipe.seed,
    }
    losses = {
        "training (augmented, smoothed labels)": [(e.number, e.loss) for e in history if e.loss is not None],
        "validation": [(epoch.number, epoch.val_loss) for epoch in history],
    }
    top1 = {"validation": [(epoch.number, epoch.val_top1) for epoch in history]}
    charts = [line_chart(losses, "epoch", "loss"), line_chart(top1, "epoch", "top-1", percent=True)]
    return Section("Training", [Table((), list(facts.items())), *(charts if len(history) > 1 else [])])
