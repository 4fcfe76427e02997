"""The routes that look inside a model. What they compute is tested in core/inside."""

import base64
import hashlib
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from PIL import Image

from convserve import layer_report
from convserve.explain.inspector import Inspector
from convserve.imaging.preprocess import to_pixels
from convserve.runtime.classifier import BUNDLED_MODEL, Classifier
from kit import colour_model, encode, multipart, plain, scene, serving, token_model

UPLOADS = ["/models/colours/explain", "/models/colours/features?layer=planes0"]
KEY = {"Authorization": "Bearer a-key"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "cifar.onnx").symlink_to(BUNDLED_MODEL)
    for version, options in (("1", {"labels": ["rot", "grün", "blau"], "size": 6, "ballast": 1}), ("2", {})):
        (folder / "colours" / version).mkdir(parents=True)
        colour_model(folder / "colours" / version / "model.onnx", **options)
    (folder / "colours" / "live").write_text("2")
    (folder / "colours" / "3").mkdir()
    (folder / "colours" / "3" / "model.onnx").write_text("no model")
    token_model(folder / "tokens.onnx")
    report = layer_report(folder / "colours" / "2" / "model.onnx")
    colour_model(folder / "fast.onnx", stages=[{"name": "slow.onnx", "share": 1, "report": report}])
    with serving(folder, "--max-body-mb", 1, "--max-megapixels", 1) as running:
        yield running


def pixels_of(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,")))))


def assert_tiles_show(tiles, arrays):
    for tile, array in zip(tiles, arrays, strict=True):
        step = (tile["high"] - tile["low"]) / 255
        np.testing.assert_allclose(tile["low"] + step * pixels_of(tile["image"]), array, atol=step / 2 + 1e-5)


def test_an_explanation_has_the_prediction_the_pixels_and_the_heat(server):
    pixels = np.full((8, 8, 3), (30, 30, 220), np.uint8)
    pixels[1:3, 5:] = 220, 30, 30
    red, image = (pixels[..., 0] == 220).astype(float), encode(pixels)
    answer = server.post("/models/colours/explain", image).json
    assert server.post("/models/colours/predict", image).json.items() <= answer.items()
    assert (answer["explained"]["label"], answer["method"]) == ("blue", "class_activation")
    np.testing.assert_array_equal(pixels_of(answer["pixels"]), pixels)
    np.testing.assert_array_equal(answer["heat_map"], 1 - red)

    answer = server.post("/models/colours/explain?index=0&top_k=1", image).json
    assert ([each["label"] for each in answer["predictions"]], answer["explained"]["label"]) == (["blue"], "red")
    np.testing.assert_array_equal(answer["heat_map"], red)


def test_filters_and_feature_maps_come_as_images_with_their_range(server):
    classifier = Classifier()
    name, filters = Inspector(classifier).filters()
    answer = server.get("/models/cifar/filters").json
    assert (answer["layer"], answer["count"]) == (name, len(filters))
    assert_tiles_show(answer["filters"], filters)

    layer, maps = Inspector(classifier).feature_maps(to_pixels(scene(), classifier.card.resize), name)
    answer = server.post(f"/models/cifar/features?layer={name}&first=2&count=3", encode(scene())).json
    assert (answer["layer"], answer["layout"], answer["count"]) == (layer, "grid", len(maps))
    assert [tile["index"] for tile in answer["maps"]] == [2, 3, 4]
    assert_tiles_show(answer["maps"], maps[2:5])
    assert server.post(f"/models/cifar/features?layer={name}&first=999", encode(scene())).json["maps"] == []


def test_tokens_are_one_map_unless_patches_are_asked_for(server):
    for query, layout, count, shape in (("", "table", 1, (7, 5)), ("&patches=true", "tokens", 5, (2, 3))):
        answer = server.post(f"/models/tokens/features?layer=dense{query}", plain("red")).json
        assert (answer["layout"], answer["count"], pixels_of(answer["maps"][0]["image"]).shape) == (
            layout,
            count,
            shape,
        )


def test_the_list_has_each_files_hash_and_the_files_that_failed(server):
    listed = server.get("/models").json
    assert listed["models"][0]["sha256"] == hashlib.sha256(BUNDLED_MODEL.read_bytes()).hexdigest()
    assert listed["failed"] == [{"name": "colours", "version": "3"}]


def test_the_report_for_another_input_size(server):
    own = server.get("/models/cifar/report").json
    for path in ("/models/cifar/report", "/report"):
        assert server.get(f"{path}?input=3x64x48").json == layer_report(BUNDLED_MODEL, "3x64x48") != own
        assert server.get(path).json == own


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ("1x32x32", "(Sub) cannot take 1x32x32: its constants need 3x32x32"),
        ("64x64", "has 2 axes"),
        ("", "as in 3x64x64"),
        ("3x0x0", "as in 3x64x64"),
        ("3x9999999x9999999", "the limit is"),
    ],
)
def test_a_size_that_cannot_work_is_the_callers_fault(server, size, words):
    reply = server.get(f"/models/cifar/report?input={size}")
    assert (reply.status, reply.json["code"]) == (400, "bad_request")
    assert words in reply.json["error"]


def test_each_route_takes_a_version(server):
    for query, label, size, filters in (
        ("version=1", "rot", 6, 200),
        ("version=2", "red", 8, 409),
        ("", "red", 8, 409),
    ):
        assert server.post(f"/models/colours/explain?{query}", plain("red")).json["explained"]["label"] == label
        assert server.post(f"{UPLOADS[1]}&{query}", plain("red")).json["layer"]["output_shape"] == [3, size, size]
        assert server.get(f"/models/colours/report?{query}").json["input_shape"] == [size, size, 3]
        assert server.get(f"/models/colours/filters?{query}").status == filters


@pytest.mark.parametrize(
    ("path", "status", "code", "words"),
    [
        ("nobody/explain", 404, "model_not_found", "cifar"),
        ("colours/explain?version=3", 404, "model_not_found", "no version '3'"),
        ("colours/explain?index=3", 400, "bad_request", "0 to 2"),
        ("colours/explain?index=-1", 400, "bad_request", "index"),
        ("colours/features", 400, "bad_request", "layer"),
        ("colours/features?layer=conv9", 404, "layer_not_found", "'conv9'"),
        ("colours/features?layer=mean&count=257", 400, "bad_request", "256"),
        ("fast/features?layer=mean&stage=huge", 404, "layer_not_found", "'huge'"),
        ("fast/filters", 409, "view_unavailable", "no convolution"),
        ("fast/report?input=3x16x16", 409, "view_unavailable", "'slow.onnx'"),
    ],
)
def test_a_request_that_cannot_be_answered_says_why(server, path, status, code, words):
    uploads = "explain" in path or "features" in path
    reply = server.post(f"/models/{path}", plain("red")) if uploads else server.get(f"/models/{path}")
    assert (reply.status, reply.json["code"]) == (status, code)
    assert words in reply.json["error"]


@pytest.mark.parametrize("path", UPLOADS)
def test_images_are_admitted_as_for_predictions(server, path):
    image = encode(scene())
    forms = [(image,), multipart(image), (json.dumps({"image": base64.b64encode(image).decode()}), "application/json")]
    assert len({(reply.status, reply.body) for reply in (server.post(path, *form) for form in forms)}) == 1
    assert server.post(path, image).status == 200
    for code, request in {
        "empty_image": (b"",),
        "unsupported_image": (b"no image",),
        "damaged_image": (image[: len(image) // 2],),
        "image_too_large": (plain("red", (1200, 1000)),),
        "body_too_large": (bytes(1_200_000),),
        "bad_request": multipart(image, image),
    }.items():
        reply, plain_reply = server.post(path, *request), server.post("/models/colours/predict", *request)
        assert (reply.status, reply.json, reply.json["code"]) == (plain_reply.status, plain_reply.json, code)
    assert server.metric("convserve_upload_bytes") == server.metric("convserve_decode_bytes") == 0


def test_views_and_predictions_at_once_each_get_their_own_answer(server):
    def ask(number):
        route = ("explain", "predict")[number % 2]
        return server.post(f"/models/colours/{route}", plain((number * 8, 100, 50))).json

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(24)))
    assert together == [ask(number) for number in range(24)]


def test_views_need_the_key_and_never_show_another_file(tmp_path):
    path = colour_model(tmp_path / "colours.onnx", ballast=1)
    routes = [("POST", route) for route in UPLOADS] + [
        ("GET", f"/models/colours/{end}") for end in ("filters", "report")
    ]
    with serving(path, env=os.environ | {"CONVSERVE_API_KEY": "a-key"}) as server:
        onnx.save(onnx.load(BUNDLED_MODEL), path)
        for method, route in routes:
            body = plain("red") if method == "POST" else None
            assert server.request(method, route, body).json["code"] == "unauthorized"
            assert server.request(method, route, body, KEY).json["code"] == "model_file_changed"
