import numpy as np
import pytest

from convserve.model.card import VariantResult
from convserve_export.optimize.comparison import kept_share, wilson_interval
from convserve_export.optimize.scoring import choose


def trial(name, ms, share, labelled):
    agreement, kept = (0.5, share) if labelled else (share, None)
    interval = (share - 0.02, share + 0.02)
    return VariantResult(
        name=name, recipe=[], ms_per_image=ms, divergence=0, agreement=agreement, kept=kept, interval=interval
    )


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("others", "images", "force", "chosen", "words"),
    [
        ([("int8", 5, 1.0), ("cascade", 4, 0.99)], 300, False, "cascade", "2.50x as fast"),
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


def test_wilsons_interval():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(1.0, 100) == pytest.approx((0.9630, 1.0), abs=1e-4)
