import numpy as np
import pytest

from convserve_training import run
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import TrainOptions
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


@pytest.fixture
def fit(monkeypatch, tmp_path_factory):
    """Train without the export, which takes seconds, and return the checkpoint."""
    monkeypatch.setattr(run, "publish", lambda *_: None)

    def checkpoint(data, out=None, if_exists="refuse", **options):
        out = out or tmp_path_factory.mktemp("run")
        run.train(data, out, TrainOptions(**options), if_exists, "cpu")
        return Checkpoint.load(out)

    return checkpoint
