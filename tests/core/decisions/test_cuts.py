import numpy as np
import pytest

from convserve.decisions.cuts import Tradeoff, describe, fit_thresholds
from convserve.decisions.intervals import wilson
from convserve.decisions.rule import answers, decide
from convserve.model.card import ModelCard, ResizeRule

CARD = ModelCard(labels=["a", "b"], resize=ResizeRule(height=1, width=1))


def held_out(images, skill, seed=0):
    """Calibrated answers to images of class a. A skill of 2 is right 84% of the time, and one of 8 98%."""
    right = 1 / (1 + np.exp(-np.random.default_rng(seed).normal(skill, np.sqrt(2 * skill), images)))
    return np.float32([right, 1 - right]).T, np.tile([True, False], (images, 1))


def test_the_interval_is_wilsons():
    assert np.ravel(wilson(81 / 263, 263)) == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe 1998, table II


def test_the_accept_cut_holds_on_new_images():
    new = Tradeoff(CARD, *held_out(100_000, 6, seed=1000))
    points = [new.at(fit_thresholds(CARD, *held_out(1000, 6, seed)).accept) for seed in range(40)]
    assert np.mean([point.precision >= 0.99 for point in points]) >= 0.8
    assert np.mean([point.coverage for point in points]) > 0.7


def test_the_curve_states_what_the_rule_does():
    probabilities, truths = held_out(1000, 6)
    distances = np.arange(1000, dtype=np.float32)
    cuts = fit_thresholds(CARD, probabilities, truths, distances=distances, unknown=949.5)
    card = CARD.model_copy(update={"thresholds": cuts})
    assert cuts.unknown_share == 0.05
    assert cuts.accept in [point.confidence for point in cuts.curve]
    for point in cuts.curve:
        taken = np.array(
            [each.decision == "accept" for each in decide(card, probabilities, distances, point.confidence)]
        )
        assert (point.coverage, point.precision) == (taken.mean(), (probabilities[taken, 0] > 0.5).mean())


def test_a_target_out_of_reach_accepts_nothing_and_names_one_in_reach():
    cuts = fit_thresholds(CARD, *held_out(300, 2))
    assert cuts.accept is None
    offered = float(describe(cuts)[0].rpartition("--target ")[2].strip("`"))
    assert fit_thresholds(CARD, *held_out(300, 2), target=offered).shown >= offered > 0.85


def test_few_images_without_a_mistake_say_what_they_show():
    cuts = fit_thresholds(CARD, *held_out(60, 40))
    assert cuts.curve[-1].coverage == 1
    assert cuts.accept == cuts.curve[-1].confidence
    assert describe(cuts)[1].endswith("too few to show 99% with a margin for chance; they show 97.3%")


def test_copies_of_a_few_images_are_no_evidence():
    probabilities, truths = (np.repeat(each, 100, axis=0) for each in held_out(6, 40))
    assert fit_thresholds(CARD, probabilities, truths).accept is not None
    assert fit_thresholds(CARD, probabilities, truths, groups=np.arange(600) // 100).accept is None


def test_each_label_gets_its_own_threshold_unless_it_is_rare():
    truths = np.random.default_rng(0).random((200, 3)) < [0.5, 0.3, 0.01]
    probabilities = np.float32(np.where(truths, [0.3, 0.95, 0.9], [0.1, 0.75, 0.3]))
    card = ModelCard(labels=list("abc"), resize=CARD.resize, multi_label=True)
    card.thresholds = fit_thresholds(card, probabilities, truths)
    assert card.thresholds.labels == pytest.approx([0.2, 0.85, 0.5])
    assert (answers(card, probabilities) == truths).all()
