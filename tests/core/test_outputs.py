"""Decisions, labels, distances and embeddings, on each kind of session."""

import io

import numpy as np
import onnx_ir as ir
import pytest

from convserve import Classifier
from convserve.errors import DeviceError, ModelError, UnavailableViewError
from convserve.model.card import ModelCard, ResizeRule, Stage, Thresholds
from convserve.model.file import save_model
from convserve.runtime import engines
from convserve.runtime.agreement import check_agreement
from convserve.runtime.cascade import margins
from convserve.runtime.openvino_session import OpenVinoSession
from convserve.runtime.outputs import EVERYTHING, Outputs, Want
from convserve.runtime.session import OnnxRuntimeSession, open_session
from convserve_export.optimize.cascade_graph import join
from kit import colour_model, plain

RED, ORANGE, GREY = (220, 30, 30), (200, 150, 0), (120, 120, 120)
SHADES = np.random.default_rng(0).integers(1, 256, (41, 3))
PIXELS = np.broadcast_to(SHADES[:, None, None], (41, 8, 8, 3)).astype(np.uint8)
DIRECTIONS = SHADES / np.linalg.norm(SHADES, axis=1, keepdims=True)


@pytest.fixture(params=["onnxruntime", "openvino", "gpu"])
def load(request, monkeypatch):
    if request.param != "gpu":
        return lambda path: Classifier(path, "cpu", engine=request.param)
    monkeypatch.setattr(engines, "open_session", lambda model, device, gpu=0: open_session(model))
    return lambda path: Classifier(path, "cuda")


@pytest.fixture
def deciding(tmp_path):
    return colour_model(tmp_path / "m.onnx", features=True, thresholds=Thresholds(accept=0.8, unknown=0.3))


def test_each_answer_has_its_decision_and_a_caller_may_move_the_cut(load, deciding):
    classifier, images = load(deciding), [plain(shade) for shade in (RED, ORANGE, GREY)]
    assert [answer.decision for answer in classifier.predict(images)] == ["accept", "review", "unknown"]
    assert [each.decision for each in classifier.predict(images, min_confidence=0.99)] == ["review"] * 2 + ["unknown"]
    orange = classifier.predict(images[1], top_k=1)
    assert (orange[0].label, orange.labels, orange.embedding) == ("red", None, None)
    assert orange.distance == pytest.approx(0.2, abs=0.01)
    looser = classifier.decide(orange, 0.5)
    assert (looser, looser.decision, orange.decision) == (orange, "accept", "review")
    with pytest.raises(ValueError, match="min_confidence is 90"):
        classifier.predict(images, min_confidence=90)


def test_a_multi_label_model_names_every_label_that_passes(load, tmp_path):
    classifier = load(colour_model(tmp_path / "m.onnx", multi_label=True))
    answers = classifier.predict([plain((180, 250, 0)), plain((9, 9, 9))], top_k=1)
    assert [(answer.labels, len(answer)) for answer in answers] == [(["green", "red"], 1), ([], 1)]


def test_embeddings_have_length_1_and_come_only_when_asked_for(load, deciding):
    classifier = load(deciding)
    rows = classifier.embed(PIXELS)
    np.testing.assert_allclose(rows, DIRECTIONS, atol=0.01)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(classifier.embed(PIXELS[3]), DIRECTIONS[3], atol=0.01)
    assert (rows.dtype, classifier.embed([]).shape, classifier.embedding_size) == (np.float32, (0, 3), 3)
    outputs = classifier.infer(PIXELS)
    assert outputs.embedding is None
    np.testing.assert_allclose(outputs.distance, 1 - DIRECTIONS.max(axis=1), atol=0.01)


def test_a_model_without_them_says_so(colours):
    classifier = Classifier(colours)
    answer = classifier.predict(plain("red"))
    assert (answer.decision, answer.labels, answer.distance, classifier.has_distance) == (None, None, None, False)
    with pytest.raises(UnavailableViewError, match="has no embedding output"):
        classifier.embed(plain("red"))


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("average", [False, True])
def test_a_split_cascade_answers_as_its_graph_does(load, tmp_path, average, multi_label):
    first, second = (
        colour_model(tmp_path / f"{scale}.onnx", logit_scale=1 / scale, features=True, multi_label=multi_label)
        for scale in (64, -20)
    )
    sureness = np.sort(margins(OnnxRuntimeSession(first).run(PIXELS), multi_label))
    middle = 10 + np.diff(sureness[10:30]).argmax()  # rounding must not move an image to the other stage
    threshold = float(sureness[middle : middle + 2].mean())
    graph = join(ir.load(first), (8, 8), threshold, ir.load(second), average=average, multi_label=multi_label)
    stages = [Stage(name="m", share=share, report={}) for share in (1, 0.5)]
    card = ModelCard(labels=list("rgb"), resize=ResizeRule(height=8, width=8), stages=stages, multi_label=multi_label)
    save_model(ir.to_proto(graph), card, path := tmp_path / "cascade.onnx")
    expected = OnnxRuntimeSession(path).infer(PIXELS, EVERYTHING)
    for found, right in zip(load(path).infer(PIXELS, EVERYTHING), expected, strict=True):
        np.testing.assert_allclose(found, right, atol=0.02)


def test_an_embedding_does_not_run_a_split_cascades_second_stage(deciding):
    networks = engines.Networks([], engines.CascadeRule(threshold=2))
    cascade = networks.joined([OnnxRuntimeSession(deciding), broken := OnnxRuntimeSession(deciding)])
    broken._fetches = dict.fromkeys(Want, ("absent",))
    np.testing.assert_allclose(cascade.infer(PIXELS, Want.EMBEDDING).embedding, DIRECTIONS, atol=1e-6)
    with pytest.raises(ModelError):
        cascade.infer(PIXELS)


@pytest.mark.parametrize("output", ["distance", "embedding"])
@pytest.mark.parametrize("factor", [0.5, np.nan])
def test_an_engine_that_gets_only_a_further_output_wrong_is_refused(deciding, monkeypatch, output, factor):
    class Wrong(OpenVinoSession):
        def infer(self, *arguments):
            outputs = super().infer(*arguments)
            return outputs._replace(**{output: getattr(outputs, output) * factor})

    monkeypatch.setattr(engines, "OpenVinoSession", Wrong)
    with pytest.raises(DeviceError, match=f"{output} for the sample images"):
        Classifier(deciding, engine="openvino")


@pytest.mark.parametrize("wrong", [[0.9, 0.9, 0.9], [0.45, 0.45, 0.005], [0.01, 0.9, 0.9]])
def test_the_check_holds_for_probabilities_that_have_no_fixed_sum(wrong):
    right = Outputs(np.array([[0.9, 0.9, 0.01]]))
    check_agreement(Outputs(np.array([[0.89, 0.9, 0.011]])), right)
    with pytest.raises(DeviceError, match="differs"):
        check_agreement(Outputs(np.array([wrong])), right)


def test_rounding_does_not_add_up_over_many_labels():
    logits = np.random.default_rng(0).normal(size=(2, 3, 1000))
    check_agreement(*(Outputs(1 / (1 + np.exp(logits[0] + error * logits[1]))) for error in (0.1, 0)))


def test_files_and_buffers_are_one_image_each(colours, tmp_path):
    classifier, content = Classifier(colours), plain("blue")
    (path := tmp_path / "blue").write_bytes(content)
    with path.open("rb") as file:
        forms = [file, io.BytesIO(content), bytearray(content), memoryview(content)]
        assert [classifier.predict(form) for form in forms] == [classifier.predict(content)] * 4
        assert classifier.predict(forms) == [classifier.predict(content)] * 4


def test_a_run_folder_stands_for_its_model(tmp_path):
    with pytest.raises(ModelError, match=r"is a folder with no model\.onnx"):
        Classifier(tmp_path)
    (tmp_path / "checkpoint.pt").touch()
    with pytest.raises(ModelError, match="let it finish"):
        Classifier(tmp_path)
    model = colour_model(tmp_path / "model.onnx")
    assert Classifier(tmp_path).path == model
