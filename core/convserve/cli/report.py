"""`convserve report`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from convserve.errors import ConvserveError
from convserve.report import formatting, layer_report
from convserve.report.profile import profiled_report
from convserve.runtime.classifier import BUNDLED_MODEL
from convserve.terminal import console, write_csv

PIPE_WIDTH = 100


def command(
    model: Annotated[
        Path, typer.Argument(help="Any ONNX file, or a run folder.", show_default="the bundled CIFAR-10 model")
    ] = BUNDLED_MODEL,
    size: Annotated[
        str | None, typer.Option("--input", metavar="CxHxW", help="Answer for another input size, such as 3x64x64.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Measure each layer's time on this machine.")] = False,
    details: Annotated[bool, typer.Option("--details", help="Add each layer's size formula, bytes and more.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Write everything as JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write the layers as CSV.")] = False,
) -> None:
    """Show each layer's shape, parameters, MACs, FLOPs and receptive field, for one image."""
    if details + as_json + as_csv > 1:
        raise ConvserveError("choose one of --details, --json and --csv")
    report = (profiled_report if profile else layer_report)(model, size)
    if as_json:
        print(json.dumps(report))
    elif as_csv:
        write_csv(formatting.CSV_COLUMNS, formatting.csv_rows(report))
    else:
        screen = console()
        width = screen.width if screen.is_terminal else PIPE_WIDTH
        print("\n".join((formatting.details if details else formatting.table)(report, width)))
