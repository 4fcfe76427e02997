import base64
import csv
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from convserve import Classifier
from convserve.datasets import Sample
from convserve.errors import DataError
from convserve.evaluation import evaluate, formatting, record, summarise
from convserve.evaluation.accuracy import average_precision
from convserve.evaluation.html_report import write_page
from convserve.evaluation.shares import Share, mean_interval
from convserve.evaluation.shifts import shift_survival
from convserve.model.card import ModelCard, ResizeRule, Thresholds
from kit import colour_model, colour_probabilities, plain

PURPLE = (120, 0, 100)


def samples(folder, *pairs):
    for number, (colour, _) in enumerate(pairs):
        (folder / f"<i>{number}.png").write_bytes(plain(colour))
    return [Sample(folder / f"<i>{number}.png", name) for number, (_, name) in enumerate(pairs)]


def test_every_figure_on_a_case_worked_out_by_hand(colours, tmp_path):
    given = samples(tmp_path, ("red", "red"), (PURPLE, "blue"), ("green", "blue"), ("blue", "blue"))
    result = evaluate(Classifier(colours), given)
    sure, unsure = colour_probabilities("red").max(), colour_probabilities(PURPLE).max()
    assert result.top1 == 0.5
    assert result.confidence == pytest.approx((3 * sure + unsure) / 4)
    assert result.calibration_error == pytest.approx((3 * (sure - 2 / 3) + unsure) / 4)
    assert [(each.label, each.images, each.precision, each.recall) for each in result.classes] == [
        ("red", 1, 0.5, 1),
        ("green", 0, 0, None),
        ("blue", 3, 1, 1 / 3),
    ]
    assert [(cell.truth, cell.answer) for cell in result.confusion] == [(0, 0), (2, 0), (2, 1), (2, 2)]
    assert [(mistake.truth, mistake.answer) for mistake in result.mistakes] == [("blue", "green"), ("blue", "red")]


def card(**fields):
    return ModelCard(labels=list("abc"), resize=ResizeRule(height=8, width=8), **fields)


def answered(*runs):
    """Samples and probabilities from runs of (truth, answer, images)."""
    pairs = [(truth, answer) for truth, answer, images in runs for _ in range(images)]
    rows = 0.05 + 0.85 * np.eye(3)[["abc".index(answer) for _, answer in pairs]]
    return [Sample(Path(str(number)), truth) for number, (truth, _) in enumerate(pairs)], rows


def test_each_figure_has_its_count_and_interval_or_is_too_few_to_tell():
    result = summarise(card(), *answered(("a", "a", 90), ("a", "b", 10), ("b", "b", 2)))
    assert result.balanced == pytest.approx(0.95)
    assert result.intervals["balanced"][0] < 0.65  # the two images of b may well have been luck
    assert formatting.class_rows(result, result.classes)[1] == [
        ["a", "100", "10", "90.0% (82.6 to 94.5)", "90", "100.0% (95.9 to 100.0)"],
        ["b", "2", "0", "too few to tell", "12", "16.7% (4.7 to 44.8)"],
    ]
    assert formatting.headline(result, "it").startswith("Top-1 90.20% (82.9 to 94.6), mean recall 95.00% (")


@pytest.mark.parametrize(
    ("recalls", "images"), [([0.8] * 100, [1] * 100), ([0.95] * 100, [6] * 100), ([0.99] * 4 + [0.5], [300] * 4 + [8])]
)
def test_the_interval_of_mean_recall_holds_the_truth_however_small_the_classes(recalls, images):
    draws = np.random.default_rng(0).binomial(images, recalls, (400, len(images))) / images
    low, high = np.transpose([mean_interval(list(map(Share, draw, images))) for draw in draws])
    assert np.mean((low <= np.mean(recalls)) & (np.mean(recalls) <= high)) > 0.92


def test_confidence_and_decisions_have_their_counts_and_intervals_too():
    cuts = card(thresholds=Thresholds(accept=0.8, unknown=89.5))
    result = summarise(cuts, *answered(("a", "a", 50), ("a", "b", 50)), distances=np.arange(100))
    few = summarise(cuts, *answered(("a", "a", 20), ("a", "b", 20)))
    margin = 1.96 * 0.5 / 39**0.5  # the standard error of a mean of 20 ones and 20 zeros
    assert few.intervals["calibration_error"] == pytest.approx((0.4 - margin, 0.4 + margin), abs=1e-5)
    assert formatting.confidence(result).startswith("Mean confidence 90.0% (90.0 to 90.0), calibration error 40.0% (")
    assert formatting.decisions(result) == [
        "Accepted 90 of 100 images: 90.0% (82.6 to 94.5). Their precision: 55.6% (45.3 to 65.4)",
        "Unknown 10 of 100 images: 10.0% (5.5 to 17.4)",
    ]
    assert formatting.confidence(summarise(cuts, *answered(("a", "a", 9)))).count("too few to tell") == 2


@pytest.mark.parametrize(("classes", "shown"), [(5, False), (6, False), (19, False), (20, True)])
def test_top_5_is_stated_only_for_a_model_of_many_classes(classes, shown):
    many = ModelCard(labels=[f"c{number}" for number in range(classes)], resize=ResizeRule(height=8, width=8))
    result = summarise(many, [Sample(Path(str(number)), "c0") for number in range(classes)], np.eye(classes))
    assert ("top-5" in formatting.headline(result, "it")) == shown
    assert result.top5 is not None


def test_many_classes_are_ranked_by_how_surely_their_recall_is_low():
    many = ModelCard(labels=[f"c{number}" for number in range(40)], resize=ResizeRule(height=8, width=8))
    pairs = [(each, each) for each in range(36)] + [(36, 39)] + [(37, 37), (37, 0)] * 20 + [(38, 0)] * 12
    given = [Sample(Path(str(number)), f"c{truth}") for number, (truth, _) in enumerate(pairs)]
    ranked = formatting.ranked_classes(summarise(many, given, np.eye(40)[[answer for _, answer in pairs]]))
    assert [each.label for each in (*ranked[:3], ranked[-1])] == ["c38", "c37", "c36", "c39"]


def test_the_page_shows_some_mistakes_of_so_many_and_holds_them_all(tmp_path):
    given, rows = answered(("a", "a", 5), ("a", "b", 30))
    given = [Sample(Path(f"={each.path}"), each.name, np.zeros((8, 8, 3), np.uint8)) for each in given]
    write_page(tmp_path / "page.html", card(), given, result := summarise(card(), given, rows), "it")
    assert (len(result.mistakes), len(result.other_mistakes)) == (24, 6)
    page = " ".join((tmp_path / "page.html").read_text().split())
    assert "Wrong on 30 of 35 images. Here are 24 of 30," in page
    table = base64.b64decode(re.search('href="data:text/csv;base64,(.*?)"', page)[1]).decode()
    assert list(csv.reader(table.splitlines()))[1:] == [[f"'={number}", "a", "b", "0.9"] for number in range(5, 35)]


def test_near_duplicates_count_once_in_an_interval():
    once = summarise(card(), *answered(("a", "a", 18), ("a", "b", 2)))
    shots = summarise(card(), *answered(("a", "a", 108), ("a", "b", 12)), groups=np.arange(120) // 6)
    assert (shots.intervals, shots.coverage[-1].interval) == (once.intervals, once.coverage[-1].interval)
    assert formatting.headline(shots, "it").endswith("on 120 images in 20 groups of it")


def test_unknown_images_are_counted_and_never_covered():
    given, rows = answered(("a", "a", 15), ("a", "b", 5))
    result = summarise(card(thresholds=Thresholds(accept=0.8, unknown=15.5)), given, rows, distances=np.arange(20))
    assert (result.top1, result.unknown) == (0.75, 0.2)
    assert (result.accepted.coverage, result.accepted.precision) == (0.8, 15 / 16)


def test_several_labels_on_a_case_worked_out_by_hand(tmp_path):
    rows = [[0.9, 0.8, 0.1], [0.7, 0.2, 0.1], [0.6, 0.3, 0.1], [0.1, 0.1, 0.1]]
    pixels = np.zeros((8, 8, 3), np.uint8)
    given = [Sample(Path(f"{tags}.png"), "", pixels).tagged(tags) for tags in ("ab", "b", "a", "")]
    result = summarise(several := card(multi_label=True), given, rows)
    assert [each.average_precision for each in result.classes] == pytest.approx([(1 + 2 / 3) / 2] * 2)
    assert (result.map, result.exact, result.top1, result.balanced) == pytest.approx((5 / 6, 0.75, 0.75, 0.75))
    assert [(each.truth, each.answer, round(each.probability, 2)) for each in result.mistakes] == [("b", "a", 0.8)]
    write_page(tmp_path / "page.html", several, given, result, "tags")
    assert "Average precision" in (page := (tmp_path / "page.html").read_text())
    assert "Confusion matrix" not in page


def test_equal_scores_earn_no_average_precision_by_their_order():
    assert average_precision(np.ones(4), np.array([True, False, False, False])) == 0.25


def test_a_shift_changes_the_answer_once_it_moves_the_deciding_columns_out(colours, tmp_path):
    pixels = np.full((8, 8, 3), (0, 0, 10), np.uint8)
    pixels[:, 6:] = (250, 0, 0)
    shifts = shift_survival(Classifier(colours), [Sample(tmp_path, "red", pixels)])
    assert [(shift.pixels, shift.unchanged) for shift in shifts] == [(1, 1), (2, 0), (4, 0)]


def test_the_page_keeps_names_as_text_and_loads_nothing(tmp_path):
    labels = ["<script>$x^$", '"&', "\x1b"]
    classifier = Classifier(colour_model(tmp_path / "m.onnx", labels))
    given = [*samples(tmp_path, ("red", labels[1]), ("blue", labels[2])), Sample(tmp_path / "gone.png", labels[0])]
    write_page(tmp_path / "page.html", classifier, given, evaluate(classifier, given), "<u>data")
    page = (tmp_path / "page.html").read_text()
    assert not re.search("<script|<i>|<u>|\x1b", page)
    assert "<b>&lt;script&gt;$x^$</b>" in page
    assert "gone.png" in page
    assert re.findall('src="(data:image/[a-z]+)?', page) == ["data:image/svg", "data:image/png", "data:image/svg"]


def test_recording_changes_only_the_accuracy_and_only_in_the_file_that_was_scored(tmp_path):
    path = colour_model(tmp_path / "m.onnx", provenance={"source": "test"})
    path.chmod(0o640)
    (tmp_path / "link.onnx").symlink_to(path)
    before, graph = Classifier(tmp_path / "link.onnx"), onnx.load(path).graph
    accuracy = evaluate(before, samples(tmp_path, ("red", "red"))).accuracy("paint")
    record(before, accuracy)
    assert Classifier(path).card == before.card.model_copy(update={"accuracy": accuracy})
    assert (onnx.load(path).graph, path.stat().st_mode & 0o777) == (graph, 0o640)
    with pytest.raises(DataError, match="changed while it was being scored"):
        record(before, accuracy)
