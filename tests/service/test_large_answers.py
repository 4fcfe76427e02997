"""Answers that are far larger than their requests."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from convserve import Classifier
from convserve.model.card import ModelCard, ResizeRule
from convserve.model.file import save_model
from kit import multipart, plain, serving, wait_for

CLASSES = 5000
IMAGES = [plain((4 * number, 100, 255 - 4 * number), (1, 1)) for number in range(64)]


def wide_model(path, classes):
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["colour"]),
        helper.make_node("MatMul", ["colour", "weights"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    graph = helper.make_graph(
        nodes,
        "wide",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, ["N", 1, 1, 3])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["N", classes])],
        [numpy_helper.from_array(np.random.default_rng(0).normal(0, 0.01, (3, classes)).astype("f"), "weights")],
    )
    card = ModelCard(labels=[f"class {index}" for index in range(classes)], resize=ResizeRule(height=1, width=1))
    save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), card, path)
    return path


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return wide_model(tmp_path_factory.mktemp("models") / "wide.onnx", CLASSES)


@pytest.fixture(scope="module")
def server(wide):
    with serving(wide, "--workers", 1, "--engine", "onnxruntime", "--max-body-mb", 1, "--upload-budget-mb", 8) as one:
        yield one


def classification(images, classes):
    tensor = {"name": "image", "datatype": "UINT8", "shape": [images, 1, 1, 3], "data": [9] * 3 * images}
    outputs = [{"name": "probabilities", "parameters": {"classification": classes}}]
    return json.dumps({"inputs": [tensor], "outputs": outputs})


@pytest.mark.parametrize("top_k", [20, 21, 10**6])
def test_a_long_ranking_is_whole_and_in_order(server, wide, top_k):
    results = server.post(f"/predict/batch?top_k={top_k}", *multipart(*IMAGES[::16], b"")).json["results"]
    assert results.pop()["code"] == "empty_image"
    results.append(server.post(f"/predict?top_k={top_k}", IMAGES[1]).json)
    for result, answer in zip(results, Classifier(wide).predict([*IMAGES[::16], IMAGES[1]], top_k), strict=True):
        found = result["predictions"]
        assert [each["index"] for each in found[:21]] == [each.index for each in answer[:21]]
        np.testing.assert_allclose([each["probability"] for each in found], [each.probability for each in answer], 1e-4)


def test_an_answer_counts_until_it_is_read_and_is_never_whole_in_memory(server):
    body, content_type = multipart(*IMAGES)
    with server.connect() as connection:
        connection.request("POST", f"/predict/batch?top_k={CLASSES}", body, {"Content-Type": content_type})
        response = connection.getresponse()
        assert server.metric("convserve_upload_bytes") > 4 * CLASSES * len(IMAGES)
        text = response.read()
    assert (response.headers["Transfer-Encoding"], text.count(b'"label"')) == ("chunked", CLASSES * len(IMAGES))
    assert len(text) > 2 * 8e6, "twice the budget"
    wait_for(lambda: server.metric("convserve_upload_bytes") == 0)


def test_a_client_that_leaves_in_the_middle_of_an_answer_frees_its_memory(server):
    body, content_type = multipart(*IMAGES)
    with server.connect() as connection:
        connection.request("POST", f"/predict/batch?top_k={CLASSES}", body, {"Content-Type": content_type})
        with connection.getresponse() as response:
            assert response.status == 200
    wait_for(lambda: server.metric("convserve_upload_bytes") == 0)


def test_a_tensor_that_cannot_fit_the_budget_is_refused_before_any_work(server):
    before = server.metric("convserve_batch_size_sum")
    reply = server.post("/v2/models/wide/infer", classification(64, CLASSES))
    assert (reply.status, reply.json["code"]) == (413, "answer_too_large")
    assert server.metric("convserve_batch_size_sum") == before
    (output,) = server.post("/v2/models/wide/infer", classification(4, CLASSES)).json["outputs"]
    assert (output["shape"], len(set(output["data"]))) == ([4, CLASSES], CLASSES)
