import asyncio
import gc
import json
import re
import threading
from types import SimpleNamespace

import jsonschema
import pytest
from fastapi import FastAPI, Response

from convserve import Classifier, Prediction
from convserve.model.card import Accuracy
from convserve.runtime.answer import Answer
from convserve.runtime.outputs import Want
from convserve_service import create_app
from convserve_service.telemetry.model_metrics import ModelMetrics
from convserve_service.telemetry.shared_counters import SharedCounters
from kit import colour_model, colour_probabilities, convserve, multipart, plain, serving, wait_for

RUNTIME = {"engine": "onnxruntime", "precision": "fp32"}


def test_model_cards(server):
    listing = server.get("/models").json
    assert (listing["default"], [model["name"] for model in listing["models"]]) == ("colours", ["colours", "farben"])
    card = server.get("/models/farben").json
    assert card == listing["models"][1]
    assert (card["labels"], card["device"], card["resize"]["height"]) == (["rot", "grün", "blau"], "cpu", 8)
    assert RUNTIME.items() <= card.items()


def test_the_fingerprints_of_training_images_are_in_no_answer(tmp_path):
    secret = "c2VjcmV0" * 8
    with serving(colour_model(tmp_path / "m.onnx", trained_on=[secret])) as server:
        paths = server.get("/openapi.json").json["paths"]
        readable = [path.format(name="m", version=1) for path in paths if "get" in paths[path]]
        for path in ("/openapi.json", *readable):
            assert not re.search(f"{secret}|trained_on", server.get(path).body.decode()), path


def test_the_report_is_the_commands(server, colours):
    expected = json.loads(convserve("report", colours, "--json").stdout)
    assert server.get("/report").json == server.get("/models/colours/report").json == expected


def test_a_report_is_never_of_another_model(tmp_path):
    with serving(colour_model(tmp_path / "m.onnx")) as server:
        colour_model(tmp_path / "m.onnx", ballast=1)
        assert server.get("/report").json["code"] == "model_file_changed"


@pytest.mark.parametrize(
    ("method", "path", "status", "allow"),
    [("GET", "/nothing", 404, None), ("GET", "/predict", 405, "POST"), ("POST", "/healthz", 405, "GET, HEAD")],
)
def test_every_error_has_the_same_shape(server, method, path, status, allow):
    reply = server.request(method, path)
    assert (reply.status, set(reply.json), reply.headers["Allow"]) == (status, {"error", "code"}, allow)


def test_pages(server):
    for path in ("/", "/docs"):
        reply = server.get(path)
        assert (reply.status, reply.headers.get_content_type()) == (200, "text/html")


def test_every_documented_answer_fits_the_openapi_document(server):
    document = server.get("/openapi.json").json
    tensor = {"name": "image", "datatype": "UINT8", "shape": [1, 1, 1, 3], "data": [9, 9, 9]}
    bodies = [(plain("red"), None), (b"", None), (b"words", None), multipart(plain("red"), b"")]
    bodies.append((json.dumps({"inputs": [tensor]}), None))
    checked, layer = set(), server.get("/report").json["layers"][0]["name"]
    for template, methods in document["paths"].items():
        for method, operation in methods.items():
            query = f"?layer={layer}" if template.endswith("features") else ""
            for name in ("colours", "missing"):
                for body, content_type in bodies if method == "post" else [(None, None)]:
                    headers = {"Content-Type": content_type} if content_type else {}
                    reply = server.request(method.upper(), template.format(name=name, version=1) + query, body, headers)
                    schema = operation["responses"][str(reply.status)]["content"][reply.headers.get_content_type()]
                    content = reply.body.decode() if template == "/metrics" else reply.json
                    jsonschema.validate(content, schema["schema"] | {"components": document["components"]})
                    checked.add((template, reply.status))
            assert "422" not in operation["responses"], "the service never answers so"
    unanswered = set(document["paths"]) - {template for template, status in checked if status == 200}
    embed = {template for template in document["paths"] if "/embed" in template}
    assert unanswered == {"/models/{name}/filters", *embed}, "the colour model has neither"


def test_metrics_count_each_request_once_whichever_process_took_it(server):
    series = [
        ("convserve_requests_total", {"route": "/models/{name}/predict", "status": "200"}),
        ("convserve_request_duration_seconds_count", {"route": "/models/{name}/predict"}),
        ("convserve_batch_size_sum", {"model": "farben"}),
        *(
            ("convserve_stage_duration_seconds_bucket", {"model": "farben", "stage": stage, "le": "10.0"})
            for stage in ("queue", "decode", "inference")
        ),
    ]
    before = [server.metric(name, **labels) for name, labels in series]
    for _ in range(7):
        server.post("/models/farben/predict", plain("red"))
    assert [server.metric(name, **labels) for name, labels in series] == [count + 7 for count in before]
    assert server.metric("convserve_model_info", model="farben", version="1", device="cpu", **RUNTIME) == 1
    assert server.metric("convserve_process_resident_memory_bytes") > 10e6
    samples = server.samples()
    assert [sample.value for sample in samples if sample.name == "convserve_queue_depth"] == [0]
    bounds = sorted({float(sample.labels["le"]) for sample in samples if sample.name.endswith("seconds_bucket")})
    assert (bounds[0], bounds[-2]) == (0.0001, 10)


def test_clients_cannot_add_series(server):
    def probe(number):
        server.request("PUT", f"/unknown/{number}")
        server.post(f"/models/unknown{number}/predict", b"")
        server.get(f"/models/unknown{number}")
        return len(server.samples())

    probe(0)
    assert len({probe(number) for number in range(1, 10)}) == 1


def test_request_ids(server):
    def id_for(sent):
        return server.request("GET", "/healthz", headers={"X-Request-ID": sent}).headers["X-Request-ID"]

    assert id_for("trace-17") == "trace-17"
    assert len({id_for('"odd" one'), id_for('"odd" one'), '"odd" one'}) == 3


async def post_blue(app, path, query=b""):
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": plain("blue")})

    async def send(message):
        sent.append(message)

    await app(
        {"type": "http", "method": "POST", "path": path, "query_string": query, "headers": []}, incoming.get, send
    )
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])


def test_the_app_can_be_mounted_and_wrapped(colours):
    inner, outer = create_app(colours, max_images=3), FastAPI()
    outer.mount("/vision", inner)

    @inner.middleware("http")
    async def closed_on_request(request, call_next):
        return Response(status_code=403) if request.query_params.get("closed") else await call_next(request)

    assert json.loads(asyncio.run(post_blue(outer, "/vision/predict"))[1])["predictions"][0]["label"] == "blue"
    assert asyncio.run(post_blue(outer, "/vision/predict", b"closed=1"))[0] == 403


def held(folder):
    """The loaded models from `folder`, and the threads of any application."""
    gc.collect()
    models = [each for each in gc.get_objects() if type(each) is Classifier and each.path.parent == folder]
    return len(models), {thread for thread in threading.enumerate() if thread.name.startswith(("watcher", "lane"))}


def test_the_lifespan_ends_the_watcher_frees_the_models_and_can_begin_again(tmp_path):
    async def live():
        async with app.router.lifespan_context(app):
            models, threads = held(tmp_path)
            assert (models, len(threads - before)) == (1, 1)
            assert (await post_blue(app, "/predict"))[0] == 200

    colour_model(tmp_path / "m.onnx")
    before, app = held(tmp_path)[1], create_app(tmp_path)
    for _ in range(2):
        asyncio.run(live())
        models, threads = held(tmp_path)
        assert (models, threads - before) == (0, set())


def test_a_mounted_app_which_gets_no_lifespan_goes_with_the_outer_one(tmp_path):
    colour_model(tmp_path / "m.onnx")
    before, outer = held(tmp_path)[1], FastAPI()
    outer.mount("/vision", create_app(tmp_path))
    for path in ("/vision/predict", "/vision/models/m/explain"):
        assert asyncio.run(post_blue(outer, path))[0] == 200
    del outer
    wait_for(lambda: held(tmp_path)[0] == 0 and held(tmp_path)[1] <= before)


def test_answers_and_rejections_are_counted_by_class_confidence_and_reason(server):
    series = [
        ("convserve_predictions_total", {"class": "grün"}),
        ("convserve_confidence_bucket", {"le": "0.4"}),
        ("convserve_confidence_sum", {}),
        *(("convserve_rejected_images_total", {"reason": reason}) for reason in ("damaged_image", "unsupported_image")),
    ]
    before = [server.metric(name, model="farben", **labels) for name, labels in series]
    unsure = (100, 101, 100)
    server.post(
        "/models/farben/predict/batch", *multipart(plain("green"), plain(unsure), plain("red")[:60], b"a", b"b")
    )
    gains = [
        server.metric(name, model="farben", **labels) - was for (name, labels), was in zip(series, before, strict=True)
    ]
    assert gains == pytest.approx(
        [2, 1, colour_probabilities("green")[1] + colour_probabilities(unsure)[1], 1, 2], 1e-4
    )


def test_the_reference_confidence_is_the_cards(server, tmp_path):
    assert "convserve_reference_confidence" not in {sample.name for sample in server.samples()}
    accuracy = Accuracy(top1=1, images=9, data="colours", confidence=0.875)
    with serving(colour_model(tmp_path / "m.onnx", accuracy=accuracy)) as other:
        assert other.metric("convserve_reference_confidence", model="m", version="1") == 0.875


def test_a_thousand_classes_share_a_hundred_series():
    card = SimpleNamespace(labels=[f"c{index}" for index in range(1000)], accuracy=None, thresholds=None)
    metrics = ModelMetrics(SharedCounters(), SimpleNamespace(card=card, device="cpu", engine="", precision=""))
    for index in (20, 29, 999):
        metrics.count_answer(Answer([Prediction(index, "", 0.5)]), Want.ANSWER)
    assert len(metrics.answers()) == 100
    assert {name: count for name, count in metrics.answers().items() if count} == {"c20 ... c29": 2, "c990 ... c999": 1}
