import pytest
import torch

from convserve_training.data.augmentation import augment, erase, mirrored_in, relight
from convserve_training.optim.muon import orthogonalised
from convserve_training.optim.temperature import score
from kit import encode


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_augmentation_shifts_by_whole_pixels_and_mirrors_those_it_is_told_to():
    ramp, mirrored = torch.arange(32.0).expand(200, 1, 16, 32), torch.arange(200) < 100
    column = augment(ramp, mirrored, shift=1 / 16, zoom=1)[:, 0, 0, 10]
    assert set(column[~mirrored].tolist()) == {8, 9, 10, 11, 12}
    assert set(column[mirrored].tolist()) == {19, 20, 21, 22, 23}


def test_erasing_blanks_one_box_in_every_channel():
    blanked = (erase(torch.ones(200, 3, 16, 32), share=0.25) == 0).sum(dim=(1, 2, 3))
    assert (blanked.min() > 0, blanked.median(), blanked.max()) == (True, 3 * 4 * 8, 3 * 4 * 8)


def test_relighting_changes_each_image_as_a_whole_and_within_bounds():
    lit = relight(torch.tensor([0.0, 1.0]).expand(500, 3, 4, 2), change=0.2)
    assert (lit == lit[:, :1, :1]).all()
    brightness, contrast = lit[:, 0, 0, 0], lit[:, 0, 0, 1] - lit[:, 0, 0, 0]
    assert [*brightness.aminmax(), *contrast.aminmax()] == pytest.approx([-0.4, 0.4, 0.8, 1.2], abs=0.01)


def test_two_epochs_show_both_sides_of_every_image():
    first, second = (mirrored_in(epoch, 1000, seed=0) for epoch in (4, 5))
    assert (first != second).all()
    assert 400 < first.sum() < 600


def test_no_flip_lets_a_network_tell_left_from_right(fit, tmp_path):
    for name, side in (("left", slice(0, 4)), ("right", slice(4, 8))):
        (tmp_path / name).mkdir()
        for number in range(100):
            pixels = torch.randint(0, 100, (8, 8), dtype=torch.uint8)
            pixels[:, side] += 100
            (tmp_path / name / f"{number}.png").write_bytes(encode(pixels.numpy()))
    straight, flipped = (fit(tmp_path, arch="linear", epochs=10, flip=flip).history[-1] for flip in (False, True))
    assert straight.val_top1 == 1
    assert straight.loss < 0.4 < 0.65 < flipped.loss


def test_muon_evens_out_singular_values():
    lopsided = torch.randn(8, 64) * torch.linspace(1, 10, 8)[:, None]
    values = torch.linalg.svdvals(orthogonalised(lopsided, torch.float32))
    assert 0.6 < values.min() < values.max() < 1.25


@pytest.mark.parametrize("boldness", [0.4, 3.0])
def test_the_temperature_undoes_a_known_scale(boldness):
    torch.manual_seed(0)
    logits = 2 * torch.randn(100_000, 5)
    classes = torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
    assert score(boldness * logits, classes).temperature == pytest.approx(boldness, rel=0.03)


def test_a_few_right_answers_do_not_give_certainty():
    logits = torch.eye(2).repeat(4, 1)
    temperature = score(logits, logits.argmax(dim=1)).temperature
    assert (logits / temperature).softmax(dim=1).max() == pytest.approx(0.95, abs=0.001)
