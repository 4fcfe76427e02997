"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from convserve.session import Device

ModelArgument = Annotated[Path, typer.Argument(help="A model file.")]
DeviceOption = Annotated[Device, typer.Option(help="auto takes a GPU if there is one; cuda fails without one.")]
