import base64
import json

import pytest
from PIL import Image

from convserve import Classifier
from convserve.imaging.preprocess import to_pixels
from convserve.model import fingerprints
from convserve.model.card import Accuracy, ResizeRule
from convserve.model.fingerprints import Fingerprints, of_file, of_pixels, pack
from kit import colour_folders, colour_model, convserve, plain


def numbered(numbers):
    return [of_file(b"%d" % number) for number in numbers]


def test_a_filter_holds_all_that_went_in_and_next_to_nothing_else():
    known = Fingerprints([pack(numbered(range(2000))), pack(numbered([-1]))])
    assert all(each[:10] in known for each in numbered(range(-1, 2000)))
    assert not any(each in known for each in numbered(range(2000, 22000)))


def test_a_filter_stops_growing_and_still_misses_nothing(monkeypatch):
    monkeypatch.setattr(fingerprints, "MOST_BYTES", 2000)
    packed = pack(numbered(range(3000)))
    assert len(base64.b64decode(packed)) == 2000
    assert all(each in Fingerprints([packed]) for each in numbered(range(3000)))


def test_the_stored_form_never_changes():
    bits = int.from_bytes(base64.b64decode(pack([of_file(b"rose")])), "little")
    assert [place for place in range(8192) if bits >> place & 1] == [
        402,
        905,
        2101,
        3650,
        3680,
        4254,
        4310,
        5574,
        6092,
        6252,
        6569,
        8044,
    ]


@pytest.fixture
def trained(tmp_path):
    """A model, and its data: twelve images that it was trained on, and two new ones of which it gets one right."""
    data, rule = colour_folders(tmp_path / "paint"), ResizeRule(height=8, width=8)
    files = [path.read_bytes() for path in data.glob("*/*.png")]
    packed = pack([*map(of_file, files), *(of_pixels(to_pixels(file, rule)) for file in files)])
    (data / "red" / "new.png").write_bytes(plain((200, 0, 0)))
    (data / "red" / "odd.png").write_bytes(plain((0, 200, 0)))
    return colour_model(tmp_path / "m.onnx", trained_on=[packed]), data


def test_eval_scores_and_records_only_new_images_whatever_the_old_are_called(trained):
    model, data = trained
    (data / "red" / "0.png").rename(data / "red" / "renamed.png")
    with Image.open(data / "red" / "1.png") as image:
        image.save(data / "red" / "converted.bmp")
    done = convserve("eval", model, data, "--json", "--record")
    result = json.loads(done.stdout)
    assert (result["top1"], result["images"], result["trained_on"], result["unreadable"]) == (0.5, 2, 13, {})
    assert "Left out 13 images that the model was trained on" in done.stderr
    assert Classifier(model).card.accuracy.top1 == 0.5
    assert "(13 trained on left out)" in convserve("eval", model, data).stdout


def test_training_images_are_scored_on_request_but_never_recorded(trained):
    model, data = trained
    assert json.loads(convserve("eval", model, data, "--json", "--include-training").stdout)["images"] == 14
    assert "leave out --record" in convserve("eval", model, data, "--record", "--include-training", status=1).stderr
    for name in ("new.png", "odd.png"):
        (data / "red" / name).unlink()
    assert "trained on all 12" in convserve("eval", model, data, status=1).stderr


def test_a_file_without_fingerprints_keeps_its_figure_on_data_of_the_same_name(tmp_path):
    stated = Accuracy(top1=0.5, images=90, data="paint, held out for validation")
    origin = {"source": "convserve train", "data": "paint"}
    model, data = (
        colour_model(tmp_path / "m.onnx", accuracy=stated, provenance=origin),
        colour_folders(tmp_path / "paint"),
    )
    assert "seems to hold them" in convserve("eval", model, data).stderr
    convserve("eval", model, data, "--record", status=1)
    assert Classifier(model).card.accuracy == stated


@pytest.mark.parametrize(("top1", "images", "recorded"), [(0.9, 10_000, False), (0.9, 12, True), (1, 10_000, True)])
def test_a_few_images_cannot_raise_a_figure_that_rests_on_many(tmp_path, top1, images, recorded):
    model = colour_model(tmp_path / "m.onnx", accuracy=Accuracy(top1=top1, images=images, data="old"))
    done = convserve("eval", model, colour_folders(tmp_path / "new"), "--record", status=int(not recorded))
    assert Classifier(model).card.accuracy.data == ("new" if recorded else "old")
    assert recorded or "give at least 300 images" in done.stderr
