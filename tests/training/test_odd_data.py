"""Data that is unlike the usual: tiny, lopsided, repeated or numbered in an awkward way."""

import shutil

import numpy as np
import pytest

import convserve
from convserve.datasets import read_dataset
from convserve.errors import DataError
from convserve.model.card import ModelCard, ResizeRule
from convserve_training import planning
from convserve_training.data.near_duplicates import groups_of
from convserve_training.data.splits import decode, divide
from kit import COLOURS, encode

CARD = ModelCard(labels=sorted(COLOURS), resize=ResizeRule(height=16, width=16))


@pytest.fixture(autouse=True)
def _no_hub(backbones, monkeypatch):
    monkeypatch.setattr(planning, "SMALL_BACKBONE", backbones["cnn"])
    monkeypatch.setattr(planning, "LARGE_BACKBONE", backbones["cnn"])


def noise(folder, counts, shape=(72, 72, 3), seed=None):
    """Class folders 0, 1 and so on. With a `seed`, all the images are the same."""
    for label, count in enumerate(counts):
        (folder / str(label)).mkdir(parents=True)
        for number in range(count):
            pixels = np.random.default_rng(seed or [label, number]).integers(0, 255, shape, np.uint8)
            (folder / f"{label}/{number}.png").write_bytes(encode(pixels))
    return folder


def divided(data, scratch, **roles):
    parts = decode(dataset := read_dataset(data), CARD, scratch / ".cache")
    return divide(dataset, parts, groups_of(parts["train"]), groups_of, 0, **roles)


def test_five_grey_photos_with_a_class_of_one_give_a_model_and_no_interval(tmp_path, capsys):
    data = noise(tmp_path / "scans" / "train", [2, 2, 1], shape=(72, 72))
    accuracy = convserve.train(data, tmp_path / "run", size=32, device="cpu").accuracy
    assert (accuracy.images, accuracy.interval, accuracy.data) == (5, None, "scans/train, cross-validated")
    assert "stem" not in capsys.readouterr().err


@pytest.mark.parametrize("arch", [None, "linear"])
def test_images_that_are_all_the_same_are_refused(fit, tmp_path, arch):
    with pytest.raises(DataError, match="only one distinct image"):
        fit(noise(tmp_path, [6, 6], seed=1), arch=arch, size=32)


@pytest.mark.parametrize(("first_in_test", "shared"), [(30, 0), (24, 6)])
def test_numbered_groups_are_matched_between_train_and_test_by_name(noisy_folders, tmp_path, first_in_test, shared):
    """Train's groups are 0 to 29, of two images each. Those of test go on from `first_in_test`."""
    train, test = (
        sorted(noisy_folders(tmp_path / name, each, seed=each).glob("*/*")) for name, each in (("old", 20), ("new", 10))
    )
    rows = [f"{path},{path.parent.name},train,{at // 2}" for at, path in enumerate(train)]
    rows += [f"{path},{path.parent.name},test,{first_in_test + at}" for at, path in enumerate(test)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,split,group", *rows]))
    leaks = [each for each in divided(tmp_path / "labels.csv", tmp_path).findings if "would flatter" in each]
    assert [each.partition(" test images")[0] for each in leaks] == [f"{shared} of 30"] * bool(shared)


def test_copies_of_training_images_in_val_are_not_counted_as_held_out(noisy_folders, tmp_path):
    for seed, name in enumerate(("train", "val", "test")):
        noisy_folders(tmp_path / name, each=4, seed=seed)
    shutil.copytree(tmp_path / "train/red", tmp_path / "val/red/copies")
    splits = divided(tmp_path, tmp_path, cross_validate=True)
    assert len(splits.held_out) == len(set(splits.held_out.digests)) == 24
