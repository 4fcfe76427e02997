"""The model files of the race, each made once, by the commands that a user would run."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from convserve_export.from_torch.exporter import export
from convserve_export.from_torch.timm import create_pretrained
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import TrainOptions
from convserve_training.run import train

TIMM_NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv3": "timm/mobilenetv3_large_100.ra_in1k",
}
# name -> (network, first stage of a cascade: a resolution, another network, or none)
OPTIMISED: dict[str, tuple[str, str | None]] = {
    "resnet18-int8": ("resnet18", None),
    "resnet18-fast": ("resnet18", "176"),
    "resnet50-fast": ("resnet50", "mobilenetv3"),
}


class ModelFiles:
    def __init__(self, folder: Path, data: Path) -> None:
        self._folder, self._data = folder, data
        folder.mkdir(parents=True, exist_ok=True)

    def ours(self, name: str) -> Path:
        path = self._folder / f"{name}.onnx"
        if path.exists():
            return path
        if name in OPTIMISED:
            network, first = OPTIMISED[name]
            cascade = ["--cascade", self.ours(first) if first in TIMM_NAMES else first] if first else []
            images = ["--calibrate", self._data / "imagenet-full", "--data", self._data / "imagenet-val"]
            _convserve("optimize", self.ours(network), *images, *cascade, "--out", path)
        elif name in TIMM_NAMES:
            _convserve("export", TIMM_NAMES[name], "--out", path)
        else:
            self._train_tiny(path)
        return path

    def plain(self, network: str) -> Path:
        """The same weights as torch.onnx.export leaves them: normalised float32 in, logits out."""
        path = self._folder / f"{network}.plain.onnx"
        if not path.exists():
            if network in TIMM_NAMES:
                _export_plain(create_pretrained(TIMM_NAMES[network]), 224, path)
            else:
                self._train_tiny(self._folder / f"{network}.onnx")
        return path

    def _train_tiny(self, path: Path) -> None:
        """Two convolutions, trained for two epochs so that top-1 can tell a wrong server from a right one."""
        layers = "conv 5x5x16, batchnorm, relu, pool, conv 5x5x16, batchnorm, relu, pool, dense"
        mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # as the peers normalise
        with tempfile.TemporaryDirectory() as run:
            train(self._data / "cifar10", Path(run), TrainOptions(layers, epochs=2, mean=mean, std=std), device="cpu")
            source = Checkpoint.load(Path(run)).source()
        export(source, path)
        _export_plain(source.network, 32, path.with_suffix(".plain.onnx"))


def _export_plain(network: nn.Module, size: int, path: Path) -> None:
    example, batch = torch.zeros(2, 3, size, size), {0: torch.export.Dim("N")}
    torch.onnx.export(
        network.eval(), (example,), path, input_names=["input"], dynamic_shapes=(batch,), external_data=False
    )


def _convserve(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "convserve", *map(str, arguments)], check=True)
