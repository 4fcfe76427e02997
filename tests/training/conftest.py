import shutil

import numpy as np
import pytest
import timm
import torch

import convserve
from convserve_training import run
from convserve_training.checkpoint import Checkpoint
from kit import COLOURS, encode


@pytest.fixture(scope="session")
def noisy_folders():
    """Fills a folder with class folders red, green and blue, of distinct 16x16 images."""

    def fill(folder, each=20, seed=0):
        random = np.random.default_rng(seed)
        for name, colour in COLOURS.items():
            (folder / name).mkdir(parents=True)
            for number in range(each):
                pixels = np.clip(random.normal(colour, 30, (16, 16, 3)), 0, 255).astype(np.uint8)
                (folder / name / f"{number}.png").write_bytes(encode(pixels))
        return folder

    return fill


@pytest.fixture(scope="session")
def paint(tmp_path_factory, noisy_folders):
    return noisy_folders(tmp_path_factory.mktemp("data") / "paint", each=19)


@pytest.fixture(scope="session")
def backbones(tmp_path_factory):
    """A tiny CNN and a tiny transformer with random weights, in folders that load as pretrained models do."""

    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        torch.manual_seed(0)
        timm.models.save_for_hf(timm.create_model(name), folder, safe_serialization=True)
        return f"local-dir:{folder}"

    return {"cnn": saved("test_resnet"), "vit": saved("test_vit")}


@pytest.fixture
def fit(monkeypatch, tmp_path_factory, colours):
    """Train and return the checkpoint. The export takes seconds, so another model file stands in for it."""

    def checkpoint(data, out=None, **options):
        out = out or tmp_path_factory.mktemp("run")
        with monkeypatch.context() as patch:
            patch.setattr(run, "publish", lambda *_: shutil.copy(colours, out / "model.onnx"))
            convserve.train(data, out, device="cpu", **options)
        return Checkpoint.load(out)

    return checkpoint
