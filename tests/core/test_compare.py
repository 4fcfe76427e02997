import json
import shutil

import numpy as np
import pytest

import convserve as api
from convserve.comparison.classes import JointClasses
from convserve.errors import ConvserveError, DataError
from convserve.evaluation.paired import share_change_interval
from convserve.model.card import ModelCard, ResizeRule, Thresholds
from convserve.model.fingerprints import of_file, pack
from kit import colour_folders, colour_model, convserve, plain


@pytest.fixture
def paint(tmp_path):
    return colour_folders(tmp_path / "paint", each=10)


@pytest.fixture
def swapped(tmp_path):
    """It calls green blue, and blue green. It also takes another size of image."""
    return colour_model(tmp_path / "swapped.onnx", ["Red", "blue", "green"], size=12)


def test_accuracy_classes_and_changed_images(colours, swapped, paint):
    (paint / "green/mislabelled.png").write_bytes(plain("blue"))
    (paint / "red/empty.png").touch()
    result = api.compare(colours, str(swapped), paint)
    assert (result.images, result.changed, result.changed_labels, result.shared) == (31, 21, None, None)
    accuracy = result.accuracy
    assert (accuracy.old, accuracy.new, accuracy.change) == pytest.approx((30 / 31, 11 / 31, -19 / 31))
    assert accuracy.old == api.evaluate(colours, paint).top1
    middle = -19 / 33  # Bonett and Price: one is added to the 1 fixed, and one to the 20 broken
    margin = 1.96 * ((23 / 33 - middle**2) / 33) ** 0.5
    assert accuracy.interval == pytest.approx((middle - margin, middle + margin))
    assert [(each.label, each.old_index, each.new_index, each.accuracy.change) for each in result.classes] == [
        ("blue", 2, 1, -1),
        ("green", 1, 2, -9 / 11),
        ("red", 0, 0, 0),
    ]
    assert [each.effect for each in result.changes] == ["broken"] * 20 + ["fixed"]
    last = result.changes[-1]
    assert (last.path, last.old, last.new) == (str(paint / "green/mislabelled.png"), ["blue"], ["green"])
    assert list(result.unreadable) == [str(paint / "red/empty.png")]
    assert result.speedup == result.old.ms_per_image / result.new.ms_per_image


def test_a_class_that_a_model_lacks_counts_against_it(colours, paint, tmp_path):
    shutil.copytree(paint / "green", paint / "lime")
    result = api.compare(colour_model(tmp_path / "old.onnx", ["red", "green", "sky"]), colours, paint, max_drop=0)
    assert (result.accuracy.old, result.accuracy.new, result.accuracy.images) == (20 / 30, 1, 30)
    assert (result.shared.old, result.shared.new, result.shared.images, result.passed) == (1, 1, 20, True)
    assert (result.images, result.changed, result.missing) == (40, 10, {"lime": 10})


def test_new_classes_cannot_hide_harm_to_the_others(paint, tmp_path):
    (paint / "red").rename(paint / "rose")
    for number in range(5):
        (paint / f"green/{number}.png").unlink()
    shutil.rmtree(paint / "blue")
    old = colour_model(tmp_path / "old.onnx", ["red", "green", "blue"])
    result = api.compare(old, colour_model(tmp_path / "new.onnx", ["rose", "blue", "green"]), paint, max_drop=0.01)
    assert (result.accuracy.change, result.shared.change, result.passed) == (5 / 15, -1, False)
    assert "classes that both have fell by 100.00 points" in result.failures[0]


@pytest.mark.parametrize("packed", [False, True])
def test_without_labels(colours, swapped, tmp_path, monkeypatch, packed):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (data := tmp_path / "camera").mkdir()
    for number, colour in enumerate(["red", "red", "red", "blue"]):
        (data / f"{number}.png").write_bytes(plain(colour))
    data = shutil.make_archive(data, "zip", data) if packed else data
    result = api.compare(colours, swapped, data, max_changed=0.25)
    assert (result.images, result.changed, result.accuracy, result.passed) == (4, 1, None, True)
    assert {each.label: each.new_answers - each.old_answers for each in result.classes} == {
        "green": 1,
        "blue": -1,
        "red": 0,
    }
    assert not api.compare(colours, swapped, data, max_changed=0.2).passed
    with pytest.raises(DataError, match="--max-drop needs labels"):
        api.compare(colours, swapped, data, max_drop=0.01)
    with pytest.raises(ConvserveError, match=r"such as 0\.01"):
        api.compare(colours, swapped, data, max_changed=5)


def test_what_either_model_was_trained_on_counts_as_changed_but_is_not_scored(paint, tmp_path):
    def learnt(name, labels, pattern):
        fingerprints = pack([of_file(path.read_bytes()) for path in paint.glob(pattern)])
        return colour_model(tmp_path / name, labels, trained_on=[fingerprints])

    old, new = learnt("a.onnx", ["red", "green", "blue"], "red/*"), learnt("b.onnx", ["red", "blue", "green"], "blue/*")
    result = api.compare(old, new, paint)
    assert (result.images, result.changed, result.trained_on, result.accuracy.images) == (30, 20, 20, 10)
    assert api.compare(old, new, paint, include_training=True).accuracy.images == 30
    with pytest.raises(DataError, match="neither model has seen"):
        api.compare(old, learnt("c.onnx", ["red", "green", "blue"], "*/*"), paint, max_drop=0)


def test_multi_label_models_are_compared_by_average_precision_and_by_their_labels(colours, tmp_path):
    lines = ["path,red,green,blue"]
    for number, colour in enumerate(np.random.default_rng(0).choice([20, 60, 150, 240], (40, 3)).tolist()):
        (tmp_path / f"{number}.png").write_bytes(plain(tuple(colour)))
        lines.append(",".join([f"{number}.png", *(str(int(value > 128)) for value in colour)]))
    (data := tmp_path / "labels.csv").write_text("\n".join(lines))
    old = colour_model(tmp_path / "old.onnx", multi_label=True)
    strict = colour_model(tmp_path / "strict.onnx", multi_label=True, thresholds=Thresholds(labels=[0.5, 0.5, 0.99]))
    result = api.compare(old, strict, data, html=tmp_path / "page.html")
    with_blue = sum(line.endswith("1") for line in lines)
    assert (result.metric, result.changed, result.changed_labels) == ("map", 0, with_blue)
    assert (result.accuracy.change, result.accuracy.interval[0] < 0 < result.accuracy.interval[1]) == (0, True)
    assert {(each.effect, *set(each.old) - set(each.new)) for each in result.changes} == {("broken", "blue")}

    mixed_up = colour_model(tmp_path / "mixed.onnx", ["red", "blue", "green"], multi_label=True)
    accuracy = api.compare(old, mixed_up, data).accuracy
    assert (accuracy.old, accuracy.new) == (1, pytest.approx(api.evaluate(mixed_up, data).map))
    assert accuracy.interval[0] < accuracy.change < accuracy.interval[1] < 0
    assert api.compare(colours, old, data).accuracy.new == 1


def test_the_command_gives_text_json_a_page_and_an_exit_code(colours, paint, tmp_path):
    new, page = colour_model(tmp_path / "new.onnx", ["red", "green", "<script>\x1b"]), tmp_path / "page.html"
    done = convserve("compare", colours, new, paint, "--json", "--html", page, "--max-drop", 0.3, status=3)
    assert (json.loads(done.stdout)["changed"], json.loads(done.stdout)["passed"]) == (10, False)
    assert "Failed: Top-1 fell by 33.33 points, and --max-drop allows 30" in done.stderr
    assert (page.read_text().count("<figure>"), "<script" in page.read_text()) == (10, False)
    text = convserve("compare", colours, new, paint, "--max-drop", 0.34).stdout
    assert "from 100.00% to 66.67% on 30 images, -33.3 points (-49.5 to -13.0), so the new model is worse" in text
    assert ("blue (dropped)" in text, "\x1b" in text) == (True, False)


def test_classes_meet_by_id_and_then_by_name():
    def card(labels, ids=None):
        return ModelCard(labels=labels, class_ids=ids, resize=ResizeRule(height=8, width=8))

    old = card(["crane", "crane", "sea lion"], ["bird", "machine", "n3"])
    assert JointClasses(old, card(["crane", "crane"], ["machine", "bird"])).of_new == [1, 0]
    assert JointClasses(old, card(["Sea_Lion", "crane", "crane", "crane"])).of_new == [2, 0, 1, 3]
    assert JointClasses(old, card(["n3", "cat"])).of_new == [2, 3]
    assert JointClasses(card(["A", "a"]), card(["a", "A"])).of_new == [1, 0]


@pytest.mark.parametrize(("groups", "shots"), [(30, 1), (400, 1), (40, 10)])
def test_the_paired_interval_covers_the_truth_with_repeated_shots_too(groups, shots):
    random, covered, widths = np.random.default_rng(0), 0, []
    for _ in range(400):
        kinds = random.choice(4, groups, p=[0.5, 0.4, 0.02, 0.08]).repeat(shots)  # both, neither, old only, new only
        low, high = share_change_interval(
            np.isin(kinds, (0, 2)), np.isin(kinds, (0, 3)), np.arange(groups).repeat(shots)
        )
        covered += low <= 0.06 <= high
        widths.append(high - low)
    assert covered >= 0.93 * 400
    assert np.mean(widths) < 0.65 * 2 * 1.96 * (0.5 / groups) ** 0.5  # which is what it would be unpaired
