"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from convserve.runtime.devices import Device, Engine


def _a_share(value: float) -> float:
    if not 0 < value < 1:
        raise typer.BadParameter(f"{value:g} is not between 0 and 1; for 99%, give 0.99")
    return value


ModelArgument = Annotated[Path, typer.Argument(help="A model file, or the folder of a training run.")]
DataArgument = Annotated[
    Path,
    typer.Argument(help="Class folders, a CSV of labels, a zip or tar archive of either, cifar10 or fashion-mnist."),
]
DeviceOption = Annotated[
    Device, typer.Option(help="auto takes a CUDA GPU if there is one; the others fail without theirs.")
]
EngineOption = Annotated[
    Engine, typer.Option(help="For the CPU. auto takes OpenVINO if it is installed, faster and gives the same output.")
]
TargetOption = Annotated[float, typer.Option(callback=_a_share, help="The precision that accepted answers must have.")]
IncludeTrainingOption = Annotated[
    bool, typer.Option("--include-training", help="Also score the images that the model was trained on.")
]
