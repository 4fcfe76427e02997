"""`convserve calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from convserve.cli.options import DataArgument, DeviceOption, EngineOption, ModelArgument, TargetOption
from convserve.datasets import read_dataset
from convserve.errors import DataError
from convserve.evaluation.calibration import calibrate
from convserve.evaluation.held_out import may_be_training_data
from convserve.model.card import DEFAULT_PRECISION
from convserve.outputs import check_output
from convserve.runtime.classifier import Classifier
from convserve.terminal import note


def command(
    model: ModelArgument,
    data: DataArgument,
    target: TargetOption = DEFAULT_PRECISION,
    out: Annotated[Path | None, typer.Option(help="The file to write.", show_default="MODEL itself")] = None,
    device: DeviceOption = "auto",
    engine: EngineOption = "auto",
) -> None:
    """Give a model its thresholds and its unknown score, so that each answer has a decision.

    It uses the validation split, else the test split, else all of DATA, without the images that the model was trained
    on. Its predictions do not change.
    """
    classifier = Classifier(model, device, engine=engine)
    out = out or classifier.path
    check_output("--out", out, "model", [data])
    note(*classifier.notes)
    card = classifier.card
    dataset = read_dataset(data, card.class_names, multi_label=card.multi_label)
    if may_be_training_data(card, dataset):
        raise DataError(
            f"{model} has no fingerprints of its training images, and {data} seems to hold them; "
            "give a folder of other images, under another name"
        )
    split = "val" if "val" in dataset.splits else dataset.scoring_split  # which leaves a test split to `eval`
    note(f"Calibrating on {dataset.describe(split)}; the cuts hold only if the model has not learnt these images")
    note(*calibrate(classifier, dataset.splits[split], out, target), f"Wrote {out}")
