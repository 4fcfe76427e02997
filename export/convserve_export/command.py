"""`convserve export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from convserve.terminal import printable


def command(
    source: Annotated[
        str,
        typer.Argument(
            help="A run folder, other.onnx, model.py:Net, torchvision/resnet18, timm/resnet18.a1_in1k, "
            "or a Hugging Face name or folder such as microsoft/resnet-50."
        ),
    ],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The model file to write.")],
    labels: Annotated[Path | None, typer.Option(help="Class names in output order: lines, JSON or CSV.")] = None,
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="Taken from pixels on a 0 to 1 scale.")] = None,
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="What they are then divided by.")] = None,
    size: Annotated[str | None, typer.Option(metavar="N|WxH", help="The input size, if it is open.")] = None,
    resize: Annotated[
        Literal["crop", "stretch", "pad"] | None,
        typer.Option(help="Keep the middle, fill the input with the whole image, or fit it inside a grey border."),
    ] = None,
    crop_fraction: Annotated[float | None, typer.Option(help="0.875 scales to 256 and keeps the middle 224.")] = None,
    resize_filter: Annotated[
        Literal["bilinear", "bicubic", "lanczos"] | None, typer.Option("--filter", help="For resizing.")
    ] = None,
    bgr: Annotated[
        bool | None, typer.Option("--bgr/--rgb", help="The network takes blue or red first. --mean stays R,G,B.")
    ] = None,
    grey: Annotated[bool, typer.Option("--grey", "--gray", help="The network takes one channel.")] = False,
    weights: Annotated[Path | None, typer.Option(help="PyTorch: a state dict, checkpoint or safetensors file.")] = None,
    weights_key: Annotated[str | None, typer.Option(help="PyTorch: which part of a checkpoint with several.")] = None,
    layout: Annotated[Literal["nchw", "nhwc"] | None, typer.Option(help="ONNX: if its shape does not tell.")] = None,
    output: Annotated[str | None, typer.Option(help="ONNX: the output with the scores, if several fit.")] = None,
    multi_label: Annotated[
        bool, typer.Option("--multi-label", help="An image may have several labels: logits get a sigmoid each.")
    ] = False,
) -> None:
    """Turn a model from anywhere into one model file, with its labels and preprocessing inside.

    Options add what the source does not say, and replace what it does. The file is checked against its source at
    several batch sizes, and is not written if they differ.
    """
    # numpy and onnx take a while to import; --help should not.
    from convserve_export.api import export
    from convserve_export.verify import CHECKED_BATCH_SIZES

    exported = export(
        source,
        out,
        labels=labels,
        mean=mean,
        std=std,
        size=size,
        resize=resize,
        crop_fraction=crop_fraction,
        filter=resize_filter,
        bgr=bgr,
        grey=grey,
        weights=weights,
        weights_key=weights_key,
        layout=layout,
        output=output,
        multi_label=multi_label,
    )
    classes = exported.card.labels
    lines = [
        f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB). It matches its source at batch sizes "
        f"{', '.join(map(str, CHECKED_BATCH_SIZES))}: log probabilities differ by at most {exported.difference:.1e}.",
        f"{len(classes)} classes: {' | '.join(classes[:3] + ['...'] * (len(classes) > 3))}",
        *exported.notes,
        f"Embedding: {exported.embedding_size} features."
        if exported.embedding_size
        else "Embedding: none, as no layer gives features to the last one.",
    ]
    print(*map(printable, lines), sep="\n")
