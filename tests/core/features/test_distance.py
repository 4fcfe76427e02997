import numpy as np
import pytest

from convserve.features.distance import fit_unknown, matching_cut

MIXING = np.random.default_rng(0).normal(size=(2, 12, 200))


def unit(rows):
    return np.float32(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def features(count, kind=0, seed=0):
    """Each kind of image varies in directions of its own."""
    random = np.random.default_rng(seed)
    return 3 + random.normal(size=(count, 12)) @ MIXING[kind] + random.normal(size=(count, 200))


@pytest.mark.parametrize("images", [30, 600])
def test_foreign_images_are_unknown_and_few_true_ones_are(images):
    found = fit_unknown(unit(features(images)))
    assert np.mean(found.score(unit(features(2000, seed=1))) > found.cut) <= 0.05
    assert np.mean(found.score(unit(features(200, kind=1, seed=2))) > found.cut) >= 0.95


@pytest.mark.parametrize("groups", [np.arange(360) // 6, None])
def test_repeated_shots_do_not_make_new_parts_unknown(groups):
    shots = np.repeat(features(60), 6, axis=0) + np.random.default_rng(3).normal(0, 0.1, (360, 200))
    found = fit_unknown(unit(shots), groups)
    assert np.mean(found.score(unit(features(2000, seed=1))) > found.cut) <= 0.05


def test_rounding_does_not_make_images_that_barely_vary_unknown():
    same = unit(np.repeat(features(1), 40, axis=0))
    found = fit_unknown(same)
    assert (found.score(same * np.random.default_rng(0).uniform(0.98, 1.02, same.shape)) < found.cut).all()
    assert (found.score(unit(features(20, seed=1))) > found.cut).all()


def test_a_blank_frame_is_unknown_even_at_the_mean_of_the_features():
    true, blank = unit(features(600)), unit(np.full((1, 200), 3))
    assert (found := fit_unknown(true)).score(blank) < found.cut
    found = fit_unknown(true, blanks=np.vstack([blank, true[:1]]))
    assert found.score(blank) > found.cut
    assert np.mean(found.score(unit(features(2000, seed=1))) > found.cut) <= 0.05


def test_too_few_images_give_no_score():
    assert fit_unknown(unit(features(9))) is None


def test_the_cut_follows_a_rewrite_that_adds_noise():
    found, true = fit_unknown(unit(features(600))), features(2000, seed=1)
    before, after = (
        found.score(unit(true)),
        found.score(unit(true + np.random.default_rng(2).normal(0, 0.7, true.shape))),
    )
    assert np.mean(after > found.cut) > 0.2
    assert np.mean(after > matching_cut(found.cut, before[:200], after[:200])) <= 0.05
