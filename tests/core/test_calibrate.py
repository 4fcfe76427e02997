import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from convserve import Classifier
from convserve.datasets import read_dataset
from convserve.errors import DataError
from convserve.evaluation.calibration import calibrate
from convserve.runtime.classifier import BUNDLED_MODEL
from kit import colour_folders, colour_model, convserve, plain
from released.images import questions, training_folders

RELEASED = Path(__file__).parents[1] / "released"


def test_one_command_gives_a_file_decisions_and_leaves_its_predictions(tmp_path):
    model, data = shutil.copy(RELEASED / "plain.onnx", tmp_path), training_folders(tmp_path / "new")
    before = Classifier(model, engine="onnxruntime").predict(questions())
    assert "Accept from a confidence of" in convserve("calibrate", model, data, "--target", 0.9).stderr
    classifier = Classifier(model, engine="onnxruntime")
    assert classifier.predict(questions()) == before
    assert (classifier.card.format_version, classifier.card.thresholds.target) == (1, 0.9)
    assert [each.decision for each in classifier.predict([plain((0, 0, 0)), plain((255, 0, 255))])] == ["unknown"] * 2
    result = json.loads(convserve("eval", model, data, "--json").stdout)
    assert result["unknown"] <= 0.05
    assert result["accepted"]["precision"] >= 0.9
    assert result["accepted"]["coverage"] > 0.5


def test_the_bundled_model_decides():
    answers = Classifier().predict([BUNDLED_MODEL.with_name("samples") / "cat.jpg", plain((0, 0, 0)), plain("blue")])
    assert [answer.decision for answer in answers] == ["accept", "unknown", "unknown"]


def test_a_graph_without_features_gets_label_thresholds_and_says_what_it_lacks(tmp_path):
    model = colour_model(tmp_path / "m.onnx", multi_label=True)
    samples = read_dataset(colour_folders(tmp_path / "paint", 20), multi_label=True).scoring_samples
    notes = calibrate(Classifier(model), samples, tmp_path / "out.onnx")
    assert notes[0].startswith("No answer will be unknown")
    assert Classifier(model).card.thresholds is None
    answer = Classifier(tmp_path / "out.onnx").predict(plain((240, 240, 0)))
    assert (answer.decision, answer.labels) == ("accept", ["red", "green"])
    assert np.ptp(Classifier(tmp_path / "out.onnx").card.thresholds.labels) < 0.01
    with pytest.raises(DataError, match="5 images cannot place a cut"):
        calibrate(Classifier(model), samples[:5], model)


@pytest.mark.parametrize(("arguments", "status", "words"), [((), 1, "seems to hold"), (("--target", 99), 2, "0.99")])
def test_training_images_and_a_percentage_are_refused(tmp_path, arguments, status, words):
    model = colour_model(tmp_path / "m.onnx", provenance={"source": "convserve train", "data": "paint"})
    assert words in convserve("calibrate", model, colour_folders(tmp_path / "paint"), *arguments, status=status).stderr
