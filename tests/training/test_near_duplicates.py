"""Shots of one thing stay on one side of every split."""

import numpy as np
import pytest
import torch
from PIL import Image

from convserve.datasets import read_dataset
from convserve.model.card import ModelCard, ResizeRule
from convserve_training.data import near_duplicates
from convserve_training.data.near_duplicates import groups_of
from convserve_training.data.splits import decode, divide
from kit import encode

CARD = ModelCard(labels=["bad", "good"], resize=ResizeRule(height=16, width=16))


def photograph(folder, things, shots):
    """Files THING-SHOT.png. Each thing is a random pattern, and each shot of it has its own exposure and noise."""
    for thing in things:
        pattern = Image.fromarray(np.random.default_rng(thing).integers(60, 180, (4, 4, 3), np.uint8)).resize((16, 16))
        (place := folder / CARD.labels[thing % 2]).mkdir(parents=True, exist_ok=True)
        for shot in shots:
            random = np.random.default_rng([thing, shot, 1])
            pixels = random.normal(np.array(pattern) * random.uniform(0.8, 1.2), 3).clip(0, 255).astype(np.uint8)
            (place / f"{thing}-{shot}.png").write_bytes(encode(pixels))
    return folder


def things_of(samples):
    return [int(sample.path.name.partition("-")[0]) for sample in samples]


def are_alike(groups, things):
    """Whether the two lists divide the images in the same way."""
    return len(set(groups)) == len(set(things)) == len(set(zip(groups, things, strict=True)))


@pytest.fixture
def read(tmp_path):
    return lambda data: decode(read_dataset(data), CARD, tmp_path / ".cache")


@pytest.fixture
def split(read):
    def divided(data, **roles):
        parts = read(data)
        return divide(read_dataset(data), parts, groups_of(parts["train"]), groups_of, 0, **roles)

    return divided


@pytest.mark.parametrize(("things", "shots"), [(90, 1), (30, 4)])
def test_thumbnails_join_the_shots_of_a_thing_and_nothing_else(read, tmp_path, things, shots):
    images = read(photograph(tmp_path, range(things), range(shots)))["train"]
    assert are_alike(groups_of(images), things_of(images.samples))


@pytest.mark.parametrize("burst", [3, 30])
def test_features_join_views_that_share_no_pixels(read, tmp_path, burst):
    images = read(photograph(tmp_path, range(180), [0]))["train"]
    torch.manual_seed(0)
    things = torch.arange(180) // burst
    features = torch.randn(180, 64)[things] + 0.1 * torch.randn(180, 64)
    assert are_alike(groups_of(images, features), things.tolist())


def test_most_twins_are_found_among_more_images_than_are_all_compared(read, tmp_path, monkeypatch):
    monkeypatch.setattr(near_duplicates, "MOST_COMPARED", 60)
    images = read(photograph(tmp_path, range(100), range(2)))["train"]
    groups = groups_of(images)
    assert len(set(zip(groups, things_of(images.samples), strict=True))) == len(set(groups)) <= 110


def test_a_class_of_look_alikes_keeps_enough_groups_to_be_learnt_and_scored(read, tmp_path):
    photograph(tmp_path, range(1, 80, 2), [0])
    images = read(photograph(tmp_path, [0], range(12)))["train"]
    groups = groups_of(images, torch.eye(80)[things_of(images.samples)])
    assert 2 <= len({group for group, each in zip(groups, images.samples, strict=True) if each.name == "bad"}) < 12


def test_a_group_column_joins_images_that_look_different_even_across_classes(split, tmp_path):
    photograph(tmp_path, range(80), [0])
    rows = [f"{CARD.labels[at % 2]}/{at}-0.png,{CARD.labels[at % 2]},part {at // 4}" for at in range(80)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    splits = split(tmp_path / "labels.csv")
    train, val = ({thing // 4 for thing in things_of(part.samples)} for part in (splits.train, splits.val))
    assert (len(train), len(val), train & val) == (17, 3, set())


def test_validation_testing_and_folds_never_part_the_shots_of_a_thing(split, tmp_path):
    data = photograph(tmp_path, range(40), range(3))
    splits = split(data, picks_an_epoch=True)
    roles = [set(things_of(samples)) for samples in (splits.train.samples, splits.val.samples, splits.scored)]
    assert (list(map(len, roles)), len(set.union(*roles))) == ([28, 6, 6], 40)
    assert "120 training images form 40 groups" in splits.findings[0]
    splits = split(data, cross_validate=True)
    assert len(set(zip(things_of(splits.train.samples), splits.folds, strict=True))) == 40


@pytest.mark.parametrize("new", [100, 30])
def test_a_test_split_that_shares_things_with_train_is_scored_only_on_enough_new_ones(split, tmp_path, new):
    photograph(tmp_path / "train", range(60), range(2))
    photograph(tmp_path / "test", range(40, 60 + new), [2])
    splits = split(tmp_path)
    assert splits.findings[1].startswith(f"20 of {20 + new} test images are near-duplicates of training images")
    if new == 100:
        assert sorted(things_of(splits.scored)) == [*range(60, 160)]
        assert splits.scored_name.endswith("test split without near-duplicates of training images")
    else:
        assert (splits.scored, splits.scored_name) == (None, f"{tmp_path.name}, held out for validation")
        assert splits.findings[2].startswith("Too few images of the test split are new")


def test_a_run_states_what_new_things_would_score_and_says_what_a_random_split_would(backbones, fit, tmp_path, capsys):
    """The labels have nothing to do with the patterns, so only memory can do better than chance."""
    state = fit(photograph(tmp_path, range(30), range(4)), arch=backbones["cnn"], size=32)
    assert state.history[0].val_top1 < 0.7
    assert "With near-duplicates on both sides of a split" in capsys.readouterr().err
