"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from convserve.runtime.devices import Device

ModelArgument = Annotated[Path, typer.Argument(help="A model file.")]
DeviceOption = Annotated[
    Device, typer.Option(help="auto takes a CUDA GPU if there is one; the others fail without theirs.")
]
