"""`convserve export`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from convserve.errors import ModelError

if TYPE_CHECKING:
    from convserve.model.card import ModelCard
    from convserve_export.from_torch.source import TorchSource
    from convserve_export.spec import ExportSpec

_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
_OTHER_SUFFIXES = (".h5", ".keras", ".pb", ".tflite", ".mlmodel", ".mar", ".pt2")
_CODE = re.compile(r"(.+\.py|[\w.]{2,}):([^/\\].*)")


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
    size: Annotated[str | None, typer.Option(metavar="PIXELS|HxW", help="The input size, if it is open.")] = None,
    resize: Annotated[
        Literal["crop", "stretch"] | None, typer.Option(help="Keep the aspect ratio and the middle, or fill the input.")
    ] = None,
    crop_fraction: Annotated[float | None, typer.Option(help="0.875 scales to 256 and keeps the middle 224.")] = None,
    resize_filter: Annotated[
        Literal["bilinear", "bicubic", "lanczos"] | None, typer.Option("--filter", help="For resizing.")
    ] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The network takes blue first. --mean stays R,G,B.")] = False,
    grey: Annotated[bool, typer.Option("--grey", "--gray", help="The network takes one channel.")] = False,
    weights: Annotated[Path | None, typer.Option(help="PyTorch: a state dict, checkpoint or safetensors file.")] = None,
    weights_key: Annotated[str | None, typer.Option(help="PyTorch: which part of a checkpoint with several.")] = None,
    layout: Annotated[Literal["nchw", "nhwc"] | None, typer.Option(help="ONNX: if its shape does not tell.")] = None,
    output: Annotated[str | None, typer.Option(help="ONNX: the output with the scores, if several fit.")] = None,
) -> None:
    """Turn a model from anywhere into one model file, with its labels and preprocessing inside.

    Options add what the source does not say, and replace what it does. The file is checked against its source at
    several batch sizes, and is not written if they differ.
    """
    # numpy and onnx take a while to import, and PyTorch seconds; --help should not, and an ONNX file needs no PyTorch.
    from convserve.model.labels import read_labels
    from convserve_export.spec import ExportSpec, parse_channel_values, parse_size

    for path in (Path(source), Path(source.rpartition(":")[0]), labels, weights):
        if path and path.is_file() and out.exists() and out.samefile(path):
            raise ModelError(f"--out {out} is also an input, which would be lost; choose another name")
    given = ExportSpec(
        labels=read_labels(labels) if labels else None,
        size=None if size is None else parse_size(size),
        channels=1 if grey else None,
        resize=resize,
        crop_fraction=crop_fraction,
        filter=resize_filter,
        mean=None if mean is None else parse_channel_values("--mean", mean),
        std=None if std is None else parse_channel_values("--std", std),
        bgr=bgr or None,
    )
    if _is_onnx(source):
        from convserve_export.from_onnx.importer import import_onnx

        _refuse("an ONNX file", weights=weights, weights_key=weights_key)
        imported = import_onnx(Path(source), out, given, layout, output)
        _show(out, imported.card, "its source", imported.difference, imported.notes)
    else:
        _refuse("a PyTorch model", layout=layout, output=output)
        loaded = _load(source, given, weights, weights_key)

        from convserve_export.from_torch.exporter import export

        values = [",".join(f"{value:.4g}" for value in each) for each in (loaded.mean, loaded.std)]
        normalised = f"Normalisation: --mean {values[0]} --std {values[1]}" + " --bgr" * loaded.bgr
        _show(out, loaded.card, "PyTorch", export(loaded, out), [normalised])


def _is_onnx(source: str) -> bool:
    """Any file is read as ONNX, except kinds that need other advice."""
    suffix = Path(source).suffix.lower()
    if Path(source).is_dir():
        return False
    if suffix == ".py":
        raise ModelError(f"name the class or function in {source} that builds the network, as in {source}:Net")
    if suffix in _WEIGHT_SUFFIXES:
        raise ModelError(
            f"give {source} with --weights, after the network that it belongs to: model.py:Net or "
            "torchvision/resnet18. For a training run give its folder; convert TorchScript with torch.onnx.export"
        )
    if suffix in _OTHER_SUFFIXES:
        raise ModelError(f"convserve does not read {suffix} files; convert {source} to ONNX, and export that")
    return suffix == ".onnx" or Path(source).is_file()


def _load(source: str, given: "ExportSpec", weights_file: Path | None, key: str | None) -> "TorchSource":
    from convserve_export.from_torch.hub import is_timm

    is_folder, code = Path(source).is_dir(), _CODE.fullmatch(source)
    if key is not None and weights_file is None:
        raise ModelError("--weights-key names a part of the file that --weights gives; add --weights")
    if is_folder and ((Path(source) / "checkpoint.pt").exists() or not (Path(source) / "config.json").exists()):
        from convserve_training.checkpoint import Checkpoint

        _refuse("a training run", weights=weights_file, grey=given.channels, **vars(given))
        return Checkpoint.load(Path(source)).source()
    if is_folder or (re.fullmatch(r"[^:]*/[^:]*", source) and not source.startswith(("timm/", "torchvision/"))):
        if not is_timm(source):
            from convserve_export.from_torch.transformers import load_transformers

            _refuse("a transformers model", weights=weights_file)
            return load_transformers(source, given)
        source = f"local-dir:{source}" if is_folder else source

    from convserve_export.from_torch.custom import load_own, load_torchvision
    from convserve_export.from_torch.timm import load_timm
    from convserve_export.from_torch.weights import Weights

    weights = Weights(weights_file, key) if weights_file else None
    if name := re.fullmatch(r"torchvision(?:\.models)?[/:.](.*)", source):
        return load_torchvision(name[1], given, weights)
    if code and not is_folder and code[1] != "hf_hub":
        return load_own(code[1], code[2], given, weights)
    return load_timm(source, given, weights)


def _refuse(kind: str, **options: object) -> None:
    if used := [name for name, value in options.items() if value is not None]:
        raise ModelError(f"--{used[0].replace('_', '-')} does not apply to {kind}; leave it out")


def _show(out: Path, card: "ModelCard", reference: str, difference: float, notes: list[str]) -> None:
    from convserve.terminal import printable
    from convserve_export.verify import CHECKED_BATCH_SIZES

    rule, classes = card.resize, [*card.labels[:3], *["..."] * (len(card.labels) > 3)]
    lines = [
        f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB). It matches {reference} at batch sizes "
        f"{', '.join(map(str, CHECKED_BATCH_SIZES))}: log probabilities differ by at most {difference:.1e}.",
        f"{len(card.labels)} classes: {' | '.join(classes)}",
        f"Images: --size {rule.height}x{rule.width} --resize {rule.mode} --crop-fraction {rule.crop_fraction:.4g} "
        f"--filter {rule.filter}" + " --grey" * (rule.channels == 1),
        *notes,
    ]
    print(*map(printable, lines), sep="\n")
