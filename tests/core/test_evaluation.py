import re

import numpy as np
import onnx
import pytest

from convserve import Classifier
from convserve.datasets import Sample
from convserve.errors import DataError
from convserve.evaluation import evaluate, record
from convserve.evaluation.html_report import write_page
from convserve.evaluation.shifts import shift_survival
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
    assert re.findall('src="(data:image/[a-z]+)?', page) == ["data:image/png", "data:image/svg"]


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
