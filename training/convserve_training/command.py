"""`convserve train`."""

import math
import shlex
from pathlib import Path
from typing import Annotated

import typer

from convserve.runtime.memory import keep_all_freed_memory
from convserve.terminal import printable
from convserve_export.size import parse_size
from convserve_training.api import train
from convserve_training.config import Precision, Preference, Resize, TorchDevice

_ARCH_HELP = (
    "small, medium, lenet, alexnet, linear, mlp, hog, any timm name, or layers such as 'conv 5x5x16, pool, conv, pool, "
    "dense'. Default: small (grey) or medium (colour) for images up to 64 px, else pretrained networks, by --prefer."
)


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a number above 0")
    return value


def command(
    data: Annotated[
        list[Path],
        typer.Argument(
            help="One or more of: class folders, a CSV of labels, an archive of either, a folder from serve --capture, "
            "cifar10 or fashion-mnist."
        ),
    ],
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for model.onnx, checkpoint.pt and report.html.")
    ],
    from_run: Annotated[
        Path | None,
        typer.Option("--from", help="An earlier run. Its class indices, held-out images and features are kept."),
    ] = None,
    class_depth: Annotated[
        int | None, typer.Option(min=1, help="The level of folders under DATA that names the classes.")
    ] = None,
    multi_label: Annotated[
        bool | None,
        typer.Option(
            "--multi-label/--single-label", help="Whether an image may have several labels. Default: as DATA shows."
        ),
    ] = None,
    arch: Annotated[str | None, typer.Option(help=_ARCH_HELP)] = None,
    prefer: Annotated[
        Preference | None,
        typer.Option(help="speed (default): the fastest model that is as accurate as the best. accuracy: the best."),
    ] = None,
    pretrained: Annotated[
        bool | None, typer.Option("--pretrained/--from-scratch", help="Default: pretrained, for a timm name.")
    ] = None,
    size: Annotated[str | None, typer.Option(metavar="N|WxH", help="The network's input size, in pixels.")] = None,
    resize: Annotated[
        Resize | None, typer.Option(help="How an image gets that size. stretch (default) and pad keep all of it.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=0, help="0 fits only the head of a pretrained network.")] = None,
    minutes: Annotated[
        float | None, typer.Option(callback=_positive, help="Fit the schedule so that the command takes this long.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=2, help="Over all processes.")] = None,
    learning_rate: Annotated[float | None, typer.Option(callback=_positive, help="At its peak.")] = None,
    flip: Annotated[
        bool | None, typer.Option("--flip/--no-flip", help="Also train on mirror images (default). Bad for text.")
    ] = None,
    precision: Annotated[Precision | None, typer.Option(help="Default: 16 bits where the hardware has them.")] = None,
    target: Annotated[
        float | None, typer.Option(help="The precision that accepted answers must have. Default: 0.99.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, help="Default: 0.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the run's checkpoint, if it has one.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run that is in --out.")] = False,
    device: Annotated[TorchDevice, typer.Option(help="auto takes a GPU if there is one.")] = "auto",
) -> None:
    """Train a classifier, and leave a model file that is ready to serve and a report on it.

    What is not given is chosen from the data, and printed. For several GPUs or machines, start it with torchrun:
    torchrun --nproc-per-node 4 -m convserve train DATA --out RUN
    """
    keep_all_freed_memory()
    result = train(
        data,
        out,
        from_run=from_run,
        class_depth=class_depth,
        multi_label=multi_label,
        arch=arch,
        prefer=prefer,
        pretrained=pretrained,
        size=None if size is None else parse_size(size),
        resize=resize,
        epochs=epochs,
        minutes=minutes,
        batch_size=batch_size,
        learning_rate=learning_rate,
        flip=flip,
        precision=precision,
        target=target,
        seed=seed,
        resume=resume,
        overwrite=overwrite,
        device=device,
    )
    if result:
        print(printable(f"Wrote {result.model} and {result.report} in {result.seconds:.0f} s"))
        print(printable(f"Serve it with: convserve serve {shlex.quote(str(result.model))}"))
