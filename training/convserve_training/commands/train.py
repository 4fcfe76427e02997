"""`convserve train`."""

from pathlib import Path
from typing import Annotated

import typer

from convserve.session import Device


def command(
    data: Annotated[Path, typer.Argument(help="Class folders, or train/val/test folders of class folders.")],
    out: Annotated[Path, typer.Option(help="The run folder, for model.onnx, checkpoint.pt and report.json.")],
    arch: Annotated[
        str | None,
        typer.Option(help="'small' or a timm name. Default: small up to 64 px, else pretrained ResNet-18."),
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(min=0, help="Default: 10 or more for small; 0 for a timm model, which fits its head only."),
    ] = None,
    flip: Annotated[
        bool | None, typer.Option("--flip/--no-flip", help="Mirror pictures at random (default). Bad for text.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, help="Default: 0.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run's checkpoint.")] = False,
    device: Annotated[Device, typer.Option(help="auto takes a GPU if there is one.")] = "auto",
) -> None:
    """Train a classifier on a folder of class folders, and leave a model file that is ready to serve."""
    from convserve_training.run import Choices, train  # PyTorch takes seconds to import; --help should not

    model = train(data, out, Choices(arch, epochs, flip, seed), resume, device)
    print(f"Wrote {model}. Serve it with: convserve serve {model}")
