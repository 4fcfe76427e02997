import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from convserve.datasets import Sample, read_dataset
from convserve.errors import DataError
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ModelCard, ResizeRule
from convserve_training.data import cache
from convserve_training.data.findings import describe_classes
from convserve_training.data.near_duplicates import groups_of
from convserve_training.data.splits import FOLDS, decode, divide

CARD = ModelCard(labels=["blue", "green", "red"], resize=ResizeRule(height=8, width=8, crop_fraction=0.9))


@pytest.fixture
def split(tmp_path):
    def divided(data, seed=0, **roles):
        parts = decode(dataset := read_dataset(data), CARD, tmp_path / ".cache")
        return divide(dataset, parts, groups_of(parts["train"]), groups_of, seed, **roles)

    return divided


def paths(samples):
    return {sample.path for sample in samples}


def test_only_so_many_classes_are_printed(tmp_path):
    line = describe_classes([Sample(tmp_path, f"{number:04}") for number in range(1020)])
    assert line.startswith("1,020 classes: 0000 (1), 0001 (1)")
    assert line.endswith("0019 (1) and 1,000 more")


def test_validation_is_a_seeded_share_of_every_class(paint, split):
    splits = split(paint)
    assert Counter(sample.name for sample in splits.val.samples) == {"blue": 3, "green": 3, "red": 3}
    assert paths(splits.train.samples) ^ paths(splits.val.samples) == set(paint.glob("*/*"))
    assert splits.val.samples == split(paint).val.samples != split(paint, seed=1).val.samples


@pytest.mark.parametrize(
    ("given", "validated_on", "scored_on"),
    [(["val"], "train", "val"), (["test"], "train", "test"), (["val", "test"], "val", "test")],
)
def test_the_scored_split_is_never_the_one_that_steers(noisy_folders, split, tmp_path, given, validated_on, scored_on):
    for seed, name in enumerate(["train", *given]):
        noisy_folders(tmp_path / name, each=3, seed=seed)
    splits = split(tmp_path)
    assert {sample.path.parts[-3] for sample in splits.val.samples} == {validated_on}
    assert {sample.path.parts[-3] for sample in splits.scored} == {scored_on}
    assert splits.findings == []


def test_an_unreadable_file_is_named_and_every_other_keeps_its_pixels_and_class(paint, split, tmp_path, capsys):
    data = shutil.copytree(paint, tmp_path / "data")
    (data / "green" / "3.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    train = split(data).train
    notes = capsys.readouterr().err
    assert "3.png: the PNG image is truncated" in notes
    assert "Left out 1 unreadable of 57" in notes
    expected = [to_pixels(sample.path, CARD.resize) for sample in train.samples]
    assert np.array_equal(train.images(torch.arange(len(train))), expected)
    assert [CARD.labels[index] for index in train.targets] == [sample.path.parent.name for sample in train.samples]


def test_images_are_decoded_again_only_when_a_file_changes(paint, split, tmp_path, monkeypatch):
    data, decodes = shutil.copytree(paint, tmp_path / "data"), []
    first = split(data).fingerprint()
    monkeypatch.setattr(cache, "to_pixels", lambda *given: decodes.append(1) or to_pixels(*given))
    assert (split(data).fingerprint(), decodes) == (first, [])
    shutil.copy(data / "red/0.png", data / "red/1.png")
    assert split(data).fingerprint() != first


def test_copies_never_straddle_the_validation_split(paint, split, tmp_path):
    data = shutil.copytree(paint, tmp_path / "data")
    for file in list(data.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    splits = split(data)
    assert len(splits.val) == 18
    assert set(splits.val.digests).isdisjoint(splits.train.digests)


def test_imbalance_and_duplicates_are_reported(noisy_folders, split, tmp_path):
    train, test = noisy_folders(tmp_path / "train", each=9), noisy_folders(tmp_path / "test", each=2, seed=1)
    for number in range(3, 9):
        (train / f"blue/{number}.png").unlink()
    shutil.copy(train / "red/0.png", test / "red/leak.png")
    shutil.copy(train / "red/1.png", train / "green/0.png")
    imbalance, conflict, leak = split(tmp_path).findings
    assert "has 9 training images and 'blue' has 3" in imbalance
    assert f"{train / 'green/0.png'} = {train / 'red/1.png'}" in conflict
    assert leak.startswith("1 of 7 test images")
    assert f"{test / 'red/leak.png'} = {train / 'red/0.png'}" in leak


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda train: [shutil.rmtree(train / name) for name in ("red", "green")], "one class"),
        (lambda train: shutil.rmtree(train / "red"), "no class called 'red'"),
        (lambda train: shutil.rmtree(train), "no train split"),
        (lambda train: [file.write_text("x") for file in train.glob("red/*")], "class 'red' has no readable image"),
        (lambda train: [file.write_text("x") for file in train.glob("*/*")], "are not images"),
        (lambda train: [file.unlink() for file in train.glob("*/1.png")], "none to validate on"),
    ],
)
def test_unusable_data_stops_the_run_before_it_starts(noisy_folders, fit, tmp_path, spoil, message):
    for name in ("train", "test"):
        noisy_folders(tmp_path / "data" / name, each=2)
    spoil(tmp_path / "data" / "train")
    with pytest.raises(DataError, match=message):
        fit(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_cross_validation_trains_on_every_image_and_spreads_each_class_over_the_folds(noisy_folders, split, tmp_path):
    splits = split(noisy_folders(tmp_path / "data", each=2 * FOLDS), cross_validate=True)
    assert (len(splits.train), len(splits.val), len(splits.held_out), splits.scored) == (60, 0, 60, None)
    places = Counter(zip(splits.folds, (sample.name for sample in splits.train.samples), strict=True))
    assert list(places.values()) == [2] * 3 * FOLDS
