import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from convserve import Classifier
from convserve.errors import DeviceError, ImageError, ModelError
from convserve.runtime.classifier import BUNDLED_MODEL
from kit import colour_model, colour_probabilities, plain


def test_predictions_are_ranked_and_in_order(colours):
    shades = [(number, 255 - number, 100) for number in range(0, 256, 3)]
    answers = Classifier(colours).predict([plain(shade) for shade in shades], top_k=2)
    for shade, predictions in zip(shades, answers, strict=True):
        expected = colour_probabilities(shade)
        assert [prediction.probability for prediction in predictions] == pytest.approx(sorted(expected)[:0:-1], 1e-4)
        assert all(
            expected[prediction.index] == pytest.approx(prediction.probability, 1e-4) for prediction in predictions
        )


def test_one_image_gives_one_ranking(colours):
    assert [prediction.label for prediction in Classifier(colours).predict(plain((9, 50, 200)))] == [
        "blue",
        "green",
        "red",
    ]
    assert Classifier(colours).predict([]) == []


def test_equal_probabilities_keep_the_order_of_the_labels(colours):
    classifier = Classifier(colours)
    classifier.card.labels = [str(number) for number in range(500)]
    row = np.full((1, 500), 0.001, np.float32)
    row[0, 400] = 0.501
    assert [prediction.index for prediction in classifier.rank(row, 4)[0]] == [400, 0, 1, 2]


def test_a_bad_image_is_named(colours, tmp_path):
    with pytest.raises(ImageError, match="image 1: the image is empty"):
        Classifier(colours).predict([plain("red"), b""])
    with pytest.raises(ImageError, match=r"missing\.png: the file cannot be read"):
        Classifier(colours).predict([tmp_path / "missing.png"])


def test_a_model_that_is_replaced_on_disk_keeps_its_answers(tmp_path):
    classifier = Classifier(colour_model(tmp_path / "m.onnx", ballast=3), cores=2)
    colour_model(tmp_path / "m.onnx", logit_scale=-1)
    assert classifier.predict(plain("red"))[0].label == "red"


def with_card(path, card):
    model = onnx.load(colour_model(path))
    onnx.helper.set_model_props(model, {} if card is None else {"convserve": card})
    onnx.save(model, path)


def with_weights_beside_it(path):
    onnx.save(onnx.load(colour_model(path, ballast=1)), path, save_as_external_data=True)


def without_softmax(path):
    model = onnx.load(colour_model(path))
    model.graph.node[-1].op_type = "Identity"
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "is not a file"),
        (lambda path: path.write_bytes(b"not a model"), "not a usable ONNX model"),
        (lambda path: with_card(path, None), "no convserve model card"),
        (lambda path: with_card(path, "{"), "not JSON"),
        (lambda path: with_card(path, '{"format_version": 99}'), "format version 99"),
        (lambda path: with_card(path, '{"format_version": 1, "labels": []}'), "broken model card: labels"),
        (lambda path: colour_model(path, labels=["a", "b"]), "2 labels"),
        (lambda path: colour_model(path, logit_scale=np.nan), "not a finite number"),
        (without_softmax, "sum to"),
        (with_weights_beside_it, "weights in another file"),
    ],
)
def test_a_bad_model_is_refused_on_loading(tmp_path, make, message):
    make(tmp_path / "m.onnx")
    with pytest.raises(ModelError, match=message):
        Classifier(tmp_path / "m.onnx")


def test_a_gpu_that_cannot_be_had_is_an_error_unless_the_choice_was_left_open(colours):
    program = f"import convserve; print(convserve.Classifier({str(colours)!r}, input()).device)"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    auto, cuda = (
        subprocess.run([sys.executable, "-c", program], input=device, env=hidden, capture_output=True, text=True)
        for device in ("auto", "cuda")
    )
    assert auto.stdout.endswith("cpu\n")
    assert "DeviceError: device cuda was asked for" in cuda.stderr


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnxruntimes_silent_fall_back_to_the_cpu_is_caught(colours, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    with pytest.raises(DeviceError, match="cannot run on it"):
        Classifier(colours, "cuda")
    assert Classifier(colours, "auto").device == "cpu"


@pytest.mark.parametrize(
    "module",
    [
        "convserve.runtime.classifier",
        "convserve_service.app",
        "convserve_export.optimize.command",
        "convserve_training.command",
    ],
)
def test_telemetry_is_off_before_onnxruntime_is_imported(module):
    program = f"""
import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "onnxruntime"
                 and print(os.environ["ORT_DISABLE_TELEMETRY"]))
import {module}, onnxruntime
"""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1\n"


def test_the_bundled_model_runs_in_stock_onnxruntime():
    session = onnxruntime.InferenceSession(BUNDLED_MODEL.read_bytes())
    card = json.loads(session.get_modelmeta().custom_metadata_map["convserve"])
    (probabilities,) = session.run(["probabilities"], {"image": np.zeros((3, 32, 32, 3), np.uint8)})
    assert probabilities.shape == (3, len(card["labels"])) == (3, 10)
    assert card["accuracy"]["top1"] >= 0.90
    assert BUNDLED_MODEL.stat().st_size <= 3_000_000


@pytest.mark.parametrize(("cost_s", "opened"), [(0.0005, []), (0.0019, [2])])
def test_a_lone_run_takes_every_core_unless_the_model_is_too_light_to_gain(colours, cost_s, opened):
    classifier, asked = Classifier(colours, cores=2), []
    with_threads = classifier._with_threads
    classifier._with_threads = lambda threads: asked.append(threads) or with_threads(threads)
    classifier.seconds_per_image = cost_s
    classifier.predict(plain((9, 50, 200)))
    if opening := vars(classifier).get("_wide_session"):
        opening.result()
    assert asked == opened
