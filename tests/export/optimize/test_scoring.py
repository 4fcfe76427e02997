from pathlib import Path

import numpy as np
import pytest

from convserve.datasets import Sample
from convserve.model.card import Accuracy, ModelCard, ResizeRule, VariantResult
from convserve_export.optimize.comparison import kept_precision, kept_share, mean_average_precision
from convserve_export.optimize.data import OptimizeData
from convserve_export.optimize.scoring import choose, stated_accuracy


def trial(name, ms, share, labelled=True, engine="onnxruntime", divergence=0):
    agreement, kept = (0.5, share) if labelled else (share, None)
    interval = (share - 0.02, share + 0.02)
    return VariantResult(
        name=name,
        recipe=[],
        ms_per_image=ms,
        engine=engine,
        divergence=divergence,
        agreement=agreement,
        kept=kept,
        interval=interval,
    )


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("others", "images", "force", "chosen", "words"),
    [
        ([("int8", 5, 1.0), ("cascade", 4, 0.997)], 300, False, "cascade", "2.50x as fast"),
        ([("int8", 5, 1.0), ("cascade", 4, 0.995)], 300, False, "int8", "cascade is faster, but passes by no more"),
        ([("cascade", 4, 0.99)], 300, False, "cascade", "2.50x as fast"),
        ([("int8", 5, 0.995), ("cascade", 4, 0.989)], 300, False, "int8", "interval reaches below 99.0%"),
        ([("int8", 5, 0.9), ("cascade", 9.9, 1.0)], 300, False, "fp32", "No variant is both faster and accurate"),
        ([("int8", 5, 1.0)], 299, False, "fp32", "cannot tell from 299"),
        ([("exact", 9, 1.0), ("int8", 5, 1.0)], 299, False, "exact", "cannot tell"),
        ([("int8", 5, 1.0)], 299, True, "int8", "2.00x as fast"),
        ([("int8", 5, 0.9)], 299, True, "fp32", "No variant"),
    ],
)
def test_the_choice(others, images, force, chosen, words, labelled):
    trials = [trial(*each, labelled) for each in [("fp32", 10, 1.0), *others]]
    best, reason = choose(trials, {"fp32", "exact"}, 0.99, images, force)
    assert best.name == chosen
    assert words in reason


def test_of_variants_that_all_pass_narrowly_the_closest_to_the_original_wins():
    trials = [
        trial("fp32", 10, 1),
        trial("int8", 5, 0.992, divergence=0.004),
        trial("cascade", 4, 0.992, divergence=0.1),
    ]
    assert choose(trials, {"fp32"}, 0.99, 650, False)[0].name == "int8"


@pytest.mark.parametrize(
    ("int8_on_openvino", "engine", "chosen"),
    [
        ((3, 1), "auto", ("int8", "openvino")),
        ((7, 1), "auto", ("int8", "onnxruntime")),
        ((7, 1), "openvino", ("fp32", "openvino")),
        ((7, 0.98), "auto", ("fp32", "openvino")),  # a server might take either engine
    ],
)
def test_the_choice_among_engines(int8_on_openvino, engine, chosen):
    trials = [trial("fp32", 10, 1), trial("fp32", 5, 1, engine="openvino"), trial("int8", 4, 1)]
    trials.append(trial("int8", *int8_on_openvino, engine="openvino"))
    best, _ = choose(trials, {"fp32"}, 0.99, 650, False, engine)
    assert (best.name, best.engine) == chosen


def test_the_original_is_held_to_the_rule_on_an_engine_that_rounds_it():
    trials = [trial(name, ms, 1) for name, ms in (("fp32", 10), ("exact", 9))]
    trials += [trial(name, ms, 0.975, engine="openvino") for name, ms in (("fp32", 5), ("exact", 4))]
    best, reason = choose(trials, {"fp32", "exact"}, 0.99, 650, False)
    assert (best.name, best.engine) == ("exact", "onnxruntime")
    assert "at 100.0%" in reason


@pytest.mark.parametrize(
    ("images", "knows", "doubtful", "kept", "expected"),
    [
        (400, True, False, 1, (0.9, 400, 0.8)),  # new evidence
        (90, True, False, 1.02, (0.57, 90, 0.48)),  # the same images, and luck
        (400, False, False, 0.99, (0.57 * 0.99, 90, 0.48)),  # nothing shows that they are new
        (400, True, True, 1, (0.57, 90, 0.48)),
    ],
)
def test_a_cards_figure_rises_only_on_new_evidence(images, knows, doubtful, kept, expected):
    before, rule = Accuracy(top1=0.57, images=90, data="old", confidence=0.6), ResizeRule(height=8, width=8)
    card = ModelCard(labels=["a"], resize=rule, accuracy=before, trained_on=["AAAA"] if knows else None)
    original = trial("fp32", 10, 1).model_copy(update={"confidence": 1})
    best = trial("int8", 5, kept).model_copy(update={"top1": 0.9, "confidence": 0.8})
    found = stated_accuracy(
        card, best, original, False, OptimizeData(rule, None, "", [Sample(Path(), "a")] * images, "new", [], doubtful)
    )
    assert (found.top1, found.images, found.confidence) == pytest.approx(expected)


def test_the_paired_interval_covers_the_truth_about_95_times_in_100():
    random, covered = np.random.default_rng(0), 0
    for _ in range(2000):
        # Both right, only the original, only the variant, neither.
        kinds = random.choice(4, 650, p=[0.77, 0.03, 0.02, 0.18])
        _, (low, high) = kept_share(kinds <= 1, (kinds == 0) | (kinds == 2))
        covered += low <= 0.79 / 0.80 <= high
    assert 0.935 < covered / 2000 < 0.97


def test_identical_answers_still_leave_doubt():
    right = np.arange(100) < 80
    kept, (low, high) = kept_share(right, right)
    assert low < kept == 1 < high


def test_the_interval_of_mean_average_precision_covers_the_truth_about_95_times_in_100():
    def draw(images):
        truths = random.random((images, 3)) < [0.5, 0.3, 0.1]
        original = 2 * truths + random.normal(size=truths.shape)
        return original, original + random.normal(0, 0.3, truths.shape), truths

    random = np.random.default_rng(0)
    original, variant, truths = draw(200_000)
    truth = mean_average_precision(variant, truths) / mean_average_precision(original, truths)
    intervals = np.array([kept_precision(*draw(400))[1] for _ in range(200)])
    assert 0.9 <= np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) < 0.995
