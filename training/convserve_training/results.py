"""What a finished run leaves: the model file, its score, the labels to check, and the report."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx

from convserve.datasets import truth_matrix
from convserve.decisions.cuts import describe, fit_thresholds
from convserve.evaluation import Evaluation, evaluate, record, summarise
from convserve.evaluation.formatting import headline
from convserve.evaluation.html_report import write_page
from convserve.html import Section
from convserve.model.card import ModelCard
from convserve.model.file import read_card, save_model
from convserve.runtime.classifier import Classifier
from convserve.runtime.outputs import Probabilities
from convserve.terminal import note, printable
from convserve_training import label_errors, report
from convserve_training.checkpoint import Checkpoint
from convserve_training.data.splits import TrainingSplits
from convserve_training.device_model import DeviceModel
from convserve_training.memo import Memo
from convserve_training.optim.objective import probabilities_of
from convserve_training.run_folder import FLOAT_MODEL, MEMO, MODEL, PAGE, REPORT, SCRATCH, SUSPECTS
from convserve_training.selection import select
from convserve_training.stages import Stage


def publish(stages: list[Stage], splits: TrainingSplits, model: DeviceModel, memo: Memo, run: Path) -> None:
    """The files are made in the scratch folder, so a server that watches `run` sees only the finished model.

    `model` holds the first stage.
    """
    scratch, held_out, first = run / SCRATCH, splits.held_out, stages[0].checkpoint
    how = "validation images" if splits.folds is None else "training images, cross-validated"
    selection = select(stages, held_out, how, memo, scratch / MODEL)
    card = selection.card
    if first.recipe.prefer:
        note(*report.tried_lines(selection.trials, splits))
    # On the reference engine, so that the card's figure does not depend on what else is installed.
    classifier = Classifier(scratch / MODEL, "cpu", engine="onnxruntime")
    if splits.scored is None:
        result = summarise(card, held_out.samples, selection.probabilities, distances=selection.distances)
    else:
        result = evaluate(classifier, splits.scored)

    suspects = label_errors.rank(splits.train.samples + splits.val.samples, _judgements(stages, splits, model), card)
    label_errors.write_table(scratch / SUSPECTS, suspects)
    sections = [
        report.tried(selection.trials, result, splits, card),
        report.training(first, splits, selection.trials[0]),
    ]
    sections += [Section("Look into the data", splits.findings)] if splits.findings else []
    sections.append(label_errors.section(suspects, card, SUSPECTS, held_out=splits.folds is not None))
    shifts = write_page(
        scratch / PAGE, classifier, splits.scored or held_out.samples, result, splits.scored_name, sections
    )
    contents = report.contents(first, splits, selection.trials, result, shifts)
    (scratch / REPORT).write_text(json.dumps(contents, indent=2) + "\n")
    accuracy = result.accuracy(printable(splits.scored_name))
    record(classifier, accuracy)

    files = [SUSPECTS, REPORT, PAGE, MODEL]
    checkpoint = _rated(stages[0], splits, how, None if card.stages else result)
    if card.is_cascade:
        checkpoint = dataclasses.replace(checkpoint, second=_rated(stages[1], splits, how, None))
    if card.stages:
        _write_float_model(scratch / f"{int(card.is_cascade)}.onnx", checkpoint, scratch / FLOAT_MODEL)
        files.insert(0, FLOAT_MODEL)
    if memo.graphs:
        memo.save(scratch / MEMO)
        files.insert(0, MEMO)
    for name in {FLOAT_MODEL, MEMO}.difference(files):  # of a run that this one replaces
        (run / name).unlink(missing_ok=True)
    checkpoint.save(run)
    for name in files:
        (scratch / name).replace(run / name)
    note(*(describe(card.thresholds) if card.thresholds else ()))
    note(
        *(report.relation(selection.trials, result, splits) if first.recipe.prefer else ()),
        headline(result, splits.scored_name),
    )


def _judgements(stages: list[Stage], splits: TrainingSplits, model: DeviceModel) -> Probabilities:
    """For the training images and then the validation images, from every network that has them held out."""
    held_out: Probabilities = np.mean([stage.probabilities() for stage in stages], axis=0)
    if splits.folds is not None:
        return held_out
    learnt = probabilities_of(model.outputs(splits.train, description="Checking labels"), splits.train.multi_label)
    return np.concatenate([learnt.numpy(), held_out])


def _rated(stage: Stage, splits: TrainingSplits, how: str, result: Evaluation | None) -> Checkpoint:
    """The checkpoint, with what `convserve export` should say of its network. `result` is the served model's."""
    card, samples, probabilities = stage.checkpoint.card, splits.held_out.samples, stage.probabilities()
    truths, groups = truth_matrix(samples, card), [sample.group for sample in samples]
    card = card.model_copy(
        update={"thresholds": fit_thresholds(card, probabilities, truths, groups, stage.checkpoint.recipe.target)}
    )
    data = printable(splits.scored_name) if result else how
    card.accuracy = (result or summarise(card, samples, probabilities)).accuracy(data)
    return dataclasses.replace(stage.checkpoint, card=card)


def _write_float_model(exported: Path, checkpoint: Checkpoint, out: Path) -> None:
    model, rated = onnx.load(exported), (checkpoint.second or checkpoint).card
    card: ModelCard | None = read_card(model)
    assert card
    save_model(model, card.model_copy(update={"accuracy": rated.accuracy, "thresholds": rated.thresholds}), out)
