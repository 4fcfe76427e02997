import base64
import subprocess

import pytest

from kit import COLOURS, colour_model, colour_probabilities, multipart, plain, serving


def test_the_answer_maps_labels_to_probabilities_best_first(server):
    expected = dict(zip(COLOURS, colour_probabilities((10, 200, 90)), strict=True))
    image = plain((10, 200, 90))
    for request in ((image, None), multipart(image, field="data")):
        answer = server.post("/predictions/colours", *request).json
        assert list(answer) == ["green", "blue", "red"]
        assert answer == pytest.approx(expected, 1e-4)
    assert server.get("/ping").json == {"status": "Healthy"}


def test_the_curl_line_of_torchserves_docs(server, tmp_path):
    (tmp_path / "kitten.jpg").write_bytes(plain("blue", (900, 900), "BMP"))
    line = ["curl", "-s", f"{server.url}/predictions/colours", "-T", tmp_path / "kitten.jpg"]
    assert subprocess.check_output(line, text=True).startswith('{"blue":0.9')


def test_invocations(server):
    body = base64.b64encode(plain("red"))
    paths = ("/invocations", "/invocations?model_name=farben", "/models/farben/invoke")
    assert [next(iter(server.post(path, body).json)) for path in paths] == ["red", "rot", "rot"]
    assert server.post("/invocations?model_name=missing", body).json["type"] == "ModelNotFoundException"


def test_errors_have_its_shape(server):
    reply = server.post("/predictions/missing", plain("red"))
    assert (reply.status, reply.json["code"], reply.json["type"]) == (404, 404, "ModelNotFoundException")
    assert "not an image" in server.post("/predictions/colours", b"words").json["message"]


def test_classes_with_one_label_are_all_in_the_answer(tmp_path):
    with serving(colour_model(tmp_path / "m.onnx", ["crane", "crane", "stork"])) as server:
        assert list(server.post("/predictions/m", plain((200, 100, 0))).json) == ["crane", "crane (1)", "stork"]
