"""`convserve.evaluate`: all that the `eval` command does, short of printing."""

from dataclasses import dataclass
from pathlib import Path

from convserve.datasets import read_dataset
from convserve.errors import ConvserveError, DataError
from convserve.evaluation import accuracy, recording
from convserve.evaluation.held_out import FEWEST_IMAGES, may_be_training_data
from convserve.evaluation.scoring import LeftOut
from convserve.evaluation.shifts import Shift
from convserve.files import PathLike
from convserve.model.card import Accuracy
from convserve.outputs import check_output
from convserve.runtime.classifier import Classifier
from convserve.runtime.devices import Device, Engine
from convserve.terminal import note, printable


@dataclass
class EvaluationResult(accuracy.Evaluation):
    data: str  # the name of the data, and its split
    shifts: list[Shift]  # the shift test, which runs only for a page


def evaluate(
    model: PathLike | Classifier,
    data: PathLike,
    *,
    html: PathLike | None = None,
    record: bool = False,
    include_training: bool = False,
    device: Device = "auto",
    engine: Engine = "auto",
) -> EvaluationResult:
    """Score a model on the test split of `data`, else the validation split, else all of it.

    Images that the model was trained on, and classes that it lacks, are left out and counted. `html` names a page to
    write. `record` writes the accuracy into the model file's card.
    """
    if record and include_training:
        raise ConvserveError("a card states what new images will score; leave out --record or --include-training")
    classifier, data = loaded(model, device, engine), Path(data)
    if html:
        check_output("--html", Path(html), "page", [classifier.path, data])
    dataset = read_dataset(data, classifier.card.class_names, multi_label=classifier.card.multi_label)
    samples, described = dataset.scoring_samples, dataset.describe(dataset.scoring_split)
    if may_be_training_data(classifier.card, dataset):
        doubt = f"{classifier.path} has no fingerprints of its training images, and {data} seems to hold them"
        if record:
            raise DataError(f"{doubt}; record on a folder of other images, under another name")
        note(f"New images may score far lower: {doubt}")
    result, shifts = accuracy.evaluate(classifier, samples, include_training), []
    note(*LeftOut(result.unreadable, result.trained_on, result.missing).notes())
    if html:
        from convserve.evaluation.html_report import write_page  # matplotlib is slow to import

        shifts = write_page(Path(html), classifier, samples, result, described)
        note(f"Wrote {html}")
    if record:
        _record_if_evidence(classifier, result.accuracy(printable(described)))
    return EvaluationResult(**vars(result), data=described, shifts=shifts)


def loaded(model: PathLike | Classifier, device: Device, engine: Engine) -> Classifier:
    """A Classifier keeps the device and the engine that it has."""
    if not isinstance(model, Classifier):
        model = Classifier(model, device, engine=engine)
        note(*model.notes)
    return model


def _record_if_evidence(classifier: Classifier, found: Accuracy) -> None:
    """A few lucky images must not raise a figure that rests on many."""
    stated = classifier.card.accuracy
    if stated and found.top1 > stated.top1 and found.images < (needed := min(stated.images, FEWEST_IMAGES)):
        raise DataError(
            f"the card states {stated.top1:.1%} on {stated.images:,} images, and {found.top1:.1%} on {found.images} is "
            f"too little evidence to raise that, so nothing was recorded; give at least {needed} images"
        )
    recording.record(classifier, found)
    note(f"Recorded the result in {classifier.path}")
