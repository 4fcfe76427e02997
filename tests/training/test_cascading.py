import numpy as np
import pytest

from convserve_training.cascading import EVERY_IMAGE, FIRST_ALONE, Answers, Routing, merit, routes_of_others

IMAGES = 400
CLASSES = np.arange(IMAGES) % 2
TRUTHS = np.eye(2, dtype=bool)[CLASSES]
RISING = np.linspace(0.51, 0.99, IMAGES)


def answering(wrong, confidence):
    """[IMAGES, 2] probabilities, with the wrong answer for the images at `wrong`."""
    given = CLASSES.copy()
    given[wrong] ^= 1
    confidence = np.broadcast_to(confidence, IMAGES)[:, None]
    return np.where(np.eye(2, dtype=bool)[given], confidence, 1 - confidence).astype(np.float32)


def test_only_the_images_that_the_first_network_is_unsure_of_go_on():
    first, second = answering(slice(0, 80), RISING), answering([], 0.9)
    routing = Answers(first, second, TRUTHS, False).route("speed")
    assert np.flatnonzero(routing.unsure(first, False)).tolist() == [*range(80)]
    assert merit(routing.combine(first, second, False), TRUTHS, False) == 1


def test_accuracy_sends_every_image_on():
    answers = Answers(answering(slice(0, 80), RISING), answering([], 0.9), TRUTHS, False)
    assert answers.route("accuracy").threshold == EVERY_IMAGE


@pytest.mark.parametrize("prefer", ["speed", "accuracy"])
def test_a_second_network_that_is_no_better_is_left_out(prefer):
    first, second = answering(slice(0, 20), RISING), answering(slice(0, 60), 0.99)
    assert Answers(first, second, TRUTHS, False).route(prefer) == FIRST_ALONE


def test_a_gain_of_one_image_is_taken_only_for_accuracy():
    hard = [*range(100, 140)]
    answers = Answers(answering([0, *hard], RISING), answering(hard, 0.9), TRUTHS, False)
    assert (answers.route("speed"), answers.route("accuracy").threshold) == (FIRST_ALONE, EVERY_IMAGE)


def test_the_same_gain_is_taken_for_speed_too_where_it_halves_the_mistakes():
    answers = Answers(answering([0, 100], RISING), answering([100], 0.9), TRUTHS, False)
    assert answers.route("speed").unsure(answers.first, False)[:12].tolist() == [True] * 10 + [False] * 2


def test_a_lucky_cut_is_not_taken_for_a_gain():
    """The second network mends the 20 least sure answers, and spoils the next 20."""
    answers = Answers(answering(slice(0, 20), RISING), answering(slice(20, 40), 0.99), TRUTHS, False)
    assert answers.route("speed") == FIRST_ALONE


def test_a_timid_second_network_overrules_where_an_average_would_keep_the_mistakes():
    assert not Answers(answering(slice(0, 200), RISING), answering([], 0.52), TRUTHS, False).route("speed").average


def test_with_several_labels_one_unsure_label_sends_an_image_on():
    first, second = np.float32([[0.99, 0.98, 0.02], [0.99, 0.01, 0.6]]), np.float32([[0, 0, 0], [0.01, 0.99, 0.2]])
    np.testing.assert_allclose(Routing(0.5, True).combine(first, second, True), [first[0], [0.5, 0.5, 0.4]])


def test_no_image_helps_to_choose_its_own_routing():
    """Only the first half gains by the second network, so only the other half is sent there."""
    answers = Answers(answering(slice(0, 80), RISING), answering([], 0.9), TRUTHS, False)
    (rows, of_first), (_, of_second) = routes_of_others(answers, np.arange(IMAGES) // 200, "speed")
    assert (np.flatnonzero(rows).tolist(), of_first) == ([*range(200)], FIRST_ALONE)
    assert of_second.threshold > 0


def test_ignoring_a_rare_class_costs_more_merit_than_its_share():
    truths = np.eye(2, dtype=bool)[[0] * 9 + [1]]
    assert merit(np.float32([[1, 0]] * 10), truths, False) == pytest.approx((0.9 + 0.5) / 2)
