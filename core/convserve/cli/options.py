"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from convserve.runtime.devices import Device, Engine

ModelArgument = Annotated[Path, typer.Argument(help="A model file.")]
DeviceOption = Annotated[
    Device, typer.Option(help="auto takes a CUDA GPU if there is one; the others fail without theirs.")
]
EngineOption = Annotated[
    Engine, typer.Option(help="For the CPU. auto takes OpenVINO if it is installed, faster and gives the same output.")
]
IncludeTrainingOption = Annotated[
    bool, typer.Option("--include-training", help="Also score the images that the model was trained on.")
]
