"""The model files of the race, each made once, by the commands that a user would run."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import nn

from benchmarks.serving.rows import RIVALS, SCORING, WEB, Settings
from convserve.model.card import ModelCard
from convserve.model.file import read_card, read_model
from convserve_export.from_torch.exporter import export
from convserve_export.from_torch.timm import create_pretrained
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import TrainOptions
from convserve_training.run import train

QUANTISE = Path(__file__).parent / "peers" / "quantise.py"
FINE_TUNE = Path(__file__).parents[1] / "training" / "plain_finetune.py"


class Architecture(NamedTuple):
    timm_name: str = ""  # the tiny network has none, and is trained here
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    nncf_mode: Literal["default", "transformer"] = "default"


NETWORKS = {
    "resnet18": Architecture("timm/resnet18.a1_in1k"),
    # NNCF's default mode leaves this one with a top-1 below 1%, and is no faster.
    "vit": Architecture("timm/vit_small_patch16_224.augreg_in21k_ft_in1k", (0.5,) * 3, (0.5,) * 3, "transformer"),
    "mobilenetv3": Architecture("timm/mobilenetv3_large_100.ra_in1k"),
    "efficientnet": Architecture("timm/efficientnet_b0.ra_in1k"),
    "tiny": Architecture(),
}


@dataclass
class ModelFiles:
    folder: Path
    data: Path

    def ours(self, network: str, optimised: bool = False) -> Path:
        path = self.folder / f"{network}{'-optimised' if optimised else ''}.onnx"
        if path.exists():
            return path
        if optimised:
            images = ["--calibrate", self.data / WEB, "--data", self.data / SCORING]
            _convserve("optimize", self.ours(network), *images, "--out", path)
        elif timm_name := NETWORKS[network].timm_name:
            _convserve("export", timm_name, "--out", path)
        else:
            self._train_tiny(network)
        return path

    def in_folder(self, model: Path) -> Path:
        """A folder that holds `model` and nothing else."""
        folder = self.folder / f"{model.stem}-folder"
        folder.mkdir(exist_ok=True)
        shutil.copy(model, folder)
        return folder

    def plain(self, network: str) -> Path:
        """The same weights as torch.onnx.export leaves them: normalised float32 in, logits out."""
        path = self.folder / f"{network}.plain.onnx"
        if not path.exists():
            if timm_name := NETWORKS[network].timm_name:
                self._export_plain(create_pretrained(timm_name), network)
            else:
                self._train_tiny(network)
        return path

    def int8(self, network: str, engine: str, peers_venv: Path) -> Path:
        """The plain export after NNCF, in the engine's own format, calibrated on the same images as ours."""
        path = self.folder / f"{network}.nncf.{'xml' if engine == 'openvino' else 'onnx'}"
        if not path.exists():
            self._quantise(network, self.plain(network), self.data / WEB, path, peers_venv)
        return path

    def trained(self, data_set: str) -> Path:
        """What `convserve train` leaves at its defaults. It never sees the test split."""
        run = self.folder / f"{data_set}-run"
        if not (run / "model.onnx").exists():
            _convserve("train", self.data / data_set / "train", "--out", run)
        return run / "model.onnx"

    def fine_tuned(self, data_set: str, network: str) -> Path:
        """A rival's model, with its classes in the order of their names."""
        path, rival = self.folder / f"{data_set}-{network}.plain.onnx", RIVALS[network]
        if not path.exists():
            name, images = NETWORKS[network].timm_name.removeprefix("timm/"), self.data / data_set / "train"
            arguments = [FINE_TUNE, images, name, rival.epochs, rival.learning_rate, path]
            subprocess.run([sys.executable, *map(str, arguments)], check=True)
        return path

    def fine_tuned_int8(self, data_set: str, network: str, peers_venv: Path) -> Path:
        path = self.folder / f"{data_set}-{network}.nncf.xml"
        if not path.exists():
            images = self.data / data_set / "train"
            self._quantise(network, self.fine_tuned(data_set, network), images, path, peers_venv)
        return path

    def card(self, network: str) -> ModelCard:
        return card_of(self.ours(network))

    def preprocessing(self, network: str) -> Settings:
        """What makes a peer prepare an image as our file does."""
        rule, known = self.card(network).resize, NETWORKS[network]
        mean, std = (",".join(map(str, values)) for values in (known.mean, known.std))
        return {"SIZE": rule.height, "SHORT": int(rule.height / rule.crop_fraction), "MEAN": mean, "STD": std}

    def _quantise(self, network: str, plain: Path, images: Path, out: Path, peers_venv: Path) -> None:
        settings = self.preprocessing(network) | {"MODEL": str(plain)}
        subprocess.run(
            [peers_venv / "bin" / "python", "-B", QUANTISE, images, out, NETWORKS[network].nncf_mode],
            env=os.environ | {name: str(value) for name, value in settings.items()},
            check=True,
        )

    def _train_tiny(self, network: str) -> None:
        """Two convolutions, trained for two epochs so that top-1 can tell a wrong server from a right one."""
        layers = "conv 5x5x16, batchnorm, relu, pool, conv 5x5x16, batchnorm, relu, pool, dense"
        options = TrainOptions(layers, epochs=2, mean=list(NETWORKS[network].mean), std=list(NETWORKS[network].std))
        with tempfile.TemporaryDirectory() as run:
            train([self.data / "cifar10"], Path(run), options, device="cpu")
            source = Checkpoint.load(Path(run)).source()
        export(source, self.folder / f"{network}.onnx")
        self._export_plain(source.network, network)

    def _export_plain(self, module: nn.Module, network: str) -> None:
        size, path = self.card(network).resize.height, self.folder / f"{network}.plain.onnx"
        example, batch = torch.zeros(2, 3, size, size), {0: torch.export.Dim("N")}
        torch.onnx.export(
            module.eval(), (example,), path, input_names=["input"], dynamic_shapes=(batch,), external_data=False
        )


def card_of(path: Path) -> ModelCard:
    card = read_card(read_model(path))
    assert card
    return card


def _convserve(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "convserve", *map(str, arguments)], check=True)
