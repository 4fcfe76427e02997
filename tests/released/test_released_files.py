"""Files that version 0.1.0 wrote still serve, export and resume. They stand for users' files: never write them again.

One run of 8 epochs on `training_folders` gave `finished`, `plain.onnx` and, stopped after 4, `halfway`. `optimize`
made the other two models. `answers.json` has that version's probabilities for `questions`.
"""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from convserve import Classifier, train
from convserve.datasets import read_dataset
from convserve.errors import DataError
from convserve.evaluation import evaluate
from convserve_export.command import command as export
from kit import serving
from released.images import questions, training_folders

HERE = Path(__file__).parent
ANSWERS = json.loads((HERE / "answers.json").read_text())
TOLERANCES = {"plain": 1e-4, "cascade": 1e-4, "int8": 0.02}  # CPUs round int8 sums in different ways


def answers_of(model):
    return np.array(list(Classifier(model, "cpu").score(questions())))


@pytest.fixture(scope="module")
def server():
    with serving(*(HERE / f"{name}.onnx" for name in ANSWERS), "--device", "cpu") as running:
        yield running


@pytest.mark.parametrize("name", ANSWERS)
def test_a_model_file_serves_the_same_answers(server, name):
    for image, expected in zip(questions(), ANSWERS[name], strict=True):
        predictions = server.post(f"/models/{name}/predict", image).json["predictions"]
        found = {each["label"]: each["probability"] for each in predictions}
        assert [found["blue"], found["green"], found["red"]] == pytest.approx(expected, abs=TOLERANCES[name])
    assert server.get(f"/models/{name}/report").json["totals"]["macs"] > 0


@pytest.mark.parametrize("name", ANSWERS)
def test_a_model_file_exports_with_other_labels(name, tmp_path):
    (tmp_path / "labels.txt").write_text("blau\ngruen\nrot\n")
    export(str(HERE / f"{name}.onnx"), tmp_path / "m.onnx", tmp_path / "labels.txt")
    assert Classifier(tmp_path / "m.onnx", "cpu").card.labels == ["blau", "gruen", "rot"]
    np.testing.assert_allclose(answers_of(tmp_path / "m.onnx"), ANSWERS[name], atol=TOLERANCES[name])


def test_a_finished_run_exports_its_model_file(tmp_path):
    export(str(HERE / "finished"), tmp_path / "m.onnx")
    np.testing.assert_allclose(answers_of(tmp_path / "m.onnx"), ANSWERS["plain"], atol=1e-4)
    assert Classifier(tmp_path / "m.onnx").card.accuracy == Classifier(HERE / "plain.onnx").card.accuracy


@pytest.mark.parametrize("stage", ["halfway", "finished"])
def test_a_resumed_run_ends_as_the_unbroken_one_did(stage, tmp_path, capsys):
    run = shutil.copytree(HERE / stage, tmp_path / "run")
    model = train(training_folders(tmp_path / "tints"), run, resume=True, device="cpu")
    assert capsys.readouterr().err.count("Epoch ") == {"halfway": 4, "finished": 0}[stage]
    np.testing.assert_allclose(answers_of(model), ANSWERS["plain"], atol=5e-3)
    result = evaluate(Classifier(model, "cpu"), read_dataset(tmp_path / "tints").splits["all"])
    assert (result.trained_on, result.images) == (153, 27)  # it has gained the fingerprints that it lacked


@pytest.mark.parametrize(("suffix", "resumes"), [(".webp", True), (".png", False)])
def test_a_run_resumes_on_files_that_the_release_decoded_differently(tmp_path, suffix, resumes):
    run, data = shutil.copytree(HERE / "halfway", tmp_path / "run"), training_folders(tmp_path / "tints")
    old = next(data.glob("*/*"))
    with Image.open(old) as image:
        changed = image.point(lambda level: level ^ 1)
    old.unlink()
    changed.save(old.with_suffix(suffix), lossless=True)
    with contextlib.nullcontext() if resumes else pytest.raises(DataError, match="not those that"):
        model = train(data, run, resume=True, device="cpu")
        np.testing.assert_allclose(answers_of(model), ANSWERS["plain"], atol=5e-3)


def test_a_seed_gives_the_same_model(tmp_path):
    options = {"arch": "conv 3x3x8, batchnorm, pool, conv 3x3x16, avgpool 5, dense", "epochs": 8, "precision": "fp32"}
    model = train(training_folders(tmp_path / "tints"), tmp_path / "run", **options, device="cpu")
    np.testing.assert_allclose(answers_of(model), ANSWERS["plain"], atol=5e-3)
