"""Heads on synthetic features: cross-validation, imbalance, several labels, and the ranking of wrong labels."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from convserve.datasets import Sample
from convserve.model.card import ModelCard, ResizeRule
from convserve_training.label_errors import rank, write_table
from convserve_training.optim.head import cross_validated_head, regressions


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def clusters(classes, apart):
    """Features of spread 1, with each class `apart` along an axis of its own."""
    return torch.randn(len(classes), 8) + apart * torch.eye(8)[classes]


def card(labels, **fields):
    return ModelCard(labels=list(labels), resize=ResizeRule(height=8, width=8), **fields)


def test_cross_validation_finds_nothing_in_noise_that_the_final_head_has_learnt_whole():
    features, classes = torch.randn(100, 400), torch.arange(100) % 2
    head, result, held_out = cross_validated_head(features, classes, 2, [at // 2 % 5 for at in range(100)])
    assert torch.equal(head(features).argmax(dim=1), classes)
    assert result.top1 < 0.65
    assert (held_out.logits(features).argmax(dim=1) == classes).float().mean() < 0.65


def test_some_rows_get_the_heads_that_they_have_among_all():
    classes = torch.arange(60) % 3
    features, rows = clusters(classes, 2), torch.tensor([41, 3, 17])
    *_, held_out = cross_validated_head(features, classes, 3, [at // 20 for at in range(60)])
    torch.testing.assert_close(held_out.logits(features[rows], rows), held_out.logits(features)[rows])


def test_a_rare_class_is_recalled_as_well_as_a_common_one():
    """The best even-handed cut recalls 86% of each. One that follows the counts finds a third of the rare class."""
    classes, new = (torch.arange(8000) < 400).long(), torch.arange(4000) % 2
    head = regressions(clusters(classes, 1.5), classes, 2)[-1]
    right = (head(clusters(new, 1.5)).argmax(dim=1) == new).float()
    assert [right[new == 0].mean(), right[new == 1].mean()] == pytest.approx([0.86, 0.86], abs=0.05)


def test_planted_wrong_labels_are_ranked_first_with_the_right_answer():
    true, planted = torch.arange(400) % 4, torch.randperm(400)[:20]
    features, given = clusters(true, 4), true.clone()
    given[planted] = (true[planted] + 1) % 4
    *_, held_out = cross_validated_head(features, given, 4, [at // 4 % 5 for at in range(400)])
    samples = [Sample(Path(str(at)), "abcd"[index]) for at, index in enumerate(given)]
    suspects = rank(samples, held_out.logits(features).softmax(dim=1).numpy(), card("abcd"))
    first = {(int(each.sample.path.name), each.answer) for each in suspects[:20]}
    assert len(first & {(at, "abcd"[true[at]]) for at in planted.tolist()}) >= 18
    assert len(suspects) == 400


def test_a_confident_other_answer_is_more_suspect_than_a_hard_image():
    samples = [Sample(Path(name), "a") for name in ("right", "hard", "wrong")]
    probabilities = np.float32([[0.7, 0.1, 0.1, 0.1], [0.1, 0.3, 0.3, 0.3], [0.15, 0.85, 0, 0]])
    suspects = rank(samples, probabilities, card("abcd"))
    assert [each.sample.path.name for each in suspects] == ["wrong", "hard", "right"]
    assert [each.doubt for each in suspects] == pytest.approx([0.85, 0.6, 0.2])


def test_with_several_labels_one_missing_tag_makes_an_image_suspect(tmp_path):
    tags = {"whole": ["=cat", "dog"], "lacks one": ["dog"]}
    samples = [Sample(Path(name), "").tagged(each) for name, each in tags.items()]
    suspects = rank(samples, np.float32([[0.9, 0.8], [0.9, 0.8]]), card(["=cat", "dog"], multi_label=True))
    write_table(tmp_path / "suspects.csv", suspects)
    assert list(csv.reader((tmp_path / "suspects.csv").read_text().splitlines())) == [
        ["path", "label", "answer", "doubt"],
        ["lacks one", "dog", "'=cat, dog", "0.9000"],
        ["whole", "'=cat, dog", "'=cat, dog", "0.2000"],
    ]
