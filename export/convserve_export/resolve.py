"""What `export`'s SOURCE names, and which code reads it. Each kind is imported only when it is met: an ONNX file needs
no PyTorch.
"""

import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from convserve.errors import ModelError
from convserve.model.paths import RUN_MODEL
from convserve_export.from_onnx.importer import import_onnx
from convserve_export.from_onnx.input_adapter import Layout
from convserve_export.spec import ExportSpec
from convserve_export.verify import Exported

if TYPE_CHECKING:
    from torch import nn

    from convserve_export.from_torch.source import TorchSource

_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".tar")
_OTHER_SUFFIXES = (".h5", ".keras", ".pb", ".tflite", ".mlmodel", ".mar", ".pt2")
_TORCH_FILES = ("checkpoint.pt", "config.json")
_CODE = re.compile(r"(.+\.py|[\w.]{2,}):([^/\\].*)")


def export_source(
    source: "str | nn.Module",
    out: Path,
    given: ExportSpec,
    weights: Path | None,
    weights_key: str | None,
    layout: Layout | None,
    output: str | None,
) -> Exported:
    if isinstance(source, str):
        if Path(source, RUN_MODEL).is_file() and not any(Path(source, name).exists() for name in _TORCH_FILES):
            source = str(Path(source, RUN_MODEL))  # a run that was copied without its checkpoint
        if _is_onnx(source):
            _refuse("an ONNX file", weights=weights, weights_key=weights_key)
            return import_onnx(Path(source), out, given, layout, output)
    _refuse("a PyTorch model", layout=layout, output=output)
    if isinstance(source, str):
        loaded = _load(source, given, weights, weights_key)
    else:
        from convserve_export.from_torch.custom import load_live

        _refuse("a live module, which has its weights", weights=weights, weights_key=weights_key)
        loaded = load_live(source, given)

    from convserve_export.from_torch.exporter import export

    return export(loaded, out)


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


def _load(source: str, given: ExportSpec, weights_file: Path | None, key: str | None) -> "TorchSource":
    from convserve_export.from_torch.hub import is_timm

    is_folder, code = Path(source).is_dir(), _CODE.fullmatch(source)
    if key is not None and weights_file is None:
        raise ModelError("--weights-key names a part of the file that --weights gives; add --weights")
    if is_folder and ((Path(source) / "checkpoint.pt").exists() or not (Path(source) / "config.json").exists()):
        flags = {"grey": given.channels, "rgb": given.bgr is False or None}  # as the user spelled them
        _refuse("a training run", weights=weights_file, **flags, **vars(given))
        run: TorchSource = entry_points(group="convserve.export")["run"].load()(Path(source))  # training's own reader
        return run
    if is_folder or (re.fullmatch(r"[^:(]*/[^:(]*", source) and not source.startswith(("timm/", "torchvision/"))):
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
