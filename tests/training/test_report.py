"""How the report of a run words its several figures."""

import csv
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from convserve.datasets import Sample
from convserve.evaluation import summarise
from convserve.model.card import ModelCard, ResizeRule
from convserve_training import label_errors, report
from convserve_training.selection import Trial

CARD = ModelCard(labels=["a", "b"], resize=ResizeRule(height=8, width=8))
CASCADE = "mobilenetv3_large_100, and vit_small_patch16_224 for 23% of images; int8, then int8"


def scored(right, images):
    samples = [Sample(Path(str(number)), "a") for number in range(images)]
    return summarise(CARD, samples, np.eye(2)[[0] * right + [1] * (images - right)])


def splits(scored=(), name="flowers, val split"):
    return SimpleNamespace(scored=scored, scored_name=name, folds=None)


def test_the_headline_is_set_beside_the_figure_that_guided_the_choices():
    section = report.tried([Trial("small", scored(90, 90), 1)], scored(244, 250), splits(), CARD)
    assert section.blocks[0].startswith("Scored on the 90 validation images held out of the train split.")
    assert section.blocks[2] == (
        "The table gives the served model top-1 100.0% (95.9 to 100.0), on the 90 images that guided the choices. "
        "The final score is 97.6% (94.9 to 98.9), on 250 other images that played no part in them, so quote that "
        "one. The two agree to within chance."
    )


@pytest.mark.parametrize(
    ("right", "images", "words"), [(190, 250, "more than chance"), (250, 250, "more than chance"), (3, 5, "too few")]
)
def test_a_gap_beyond_chance_is_pointed_out(right, images, words):
    assert words in report.relation([Trial("small", scored(90, 100), 1)], scored(right, images), splits())[-1]


def test_a_headline_from_the_images_that_made_the_choices_says_so():
    result = scored(90, 100)
    assert "flatter" in report.relation([Trial("small", result, 1)], result, splits(None))[-1]


def test_the_long_name_of_a_cascade_stays_out_of_the_table():
    trials = [Trial("mobilenetv3_large_100", scored(88, 100), 2.81), Trial(CASCADE, scored(93, 100), 7.5)]
    assert report.tried_lines(trials, splits(name="waste, test split")) == [
        "Tried, on the 100 validation images:",
        "  Model                  Top-1                 Mean recall           ms",
        "  mobilenetv3_large_100  88.0% (80.2 to 93.0)  88.0% (80.2 to 93.0)  2.81",
        "  Served                 93.0% (86.3 to 96.6)  93.0% (86.3 to 96.6)  7.5",
        f"Served: {CASCADE}.",
    ]


def test_the_table_of_suspect_labels_keeps_names_as_text(tmp_path):
    label_errors.write_table(tmp_path / "s.csv", [label_errors.Suspect(Sample(Path("=a,\n.png"), "@b"), "+c", 0.75)])
    with (tmp_path / "s.csv").open() as file:
        assert list(csv.reader(file)) == [["path", "label", "answer", "doubt"], ["'=a,\\n.png", "'@b", "'+c", "0.7500"]]


def test_a_multi_label_run_is_explained_by_its_mean_average_precision():
    card = CARD.model_copy(update={"multi_label": True})
    samples = [Sample(Path(str(number)), "").tagged("ab"[number % 2]) for number in range(40)]
    result = summarise(card, samples, np.eye(2)[np.arange(40) % 2])
    section = report.tried([Trial("small", result, 1)], result, splits(), card)
    assert section.blocks[1].headings == ("Model", "Mean average precision", "Every label right", "ms")
    assert "the served model mean average precision 100.0% (" in section.blocks[2]
