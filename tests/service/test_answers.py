"""Decisions, labels and embeddings, by every protocol."""

import base64
import json
from urllib.parse import unquote

import grpc
import jsonschema
import numpy as np
import pytest

from convserve import Classifier
from convserve.model.card import Thresholds
from convserve_service.protocols.torchserve import MAX_LABELS_HEADER
from convserve_service.protocols.v2.grpc_schema import REQUESTS, RESPONSES
from kit import COLOURS, colour_model, multipart, plain, serving

SURE, UNSURE, GREY, YELLOW = plain("red"), plain((120, 60, 30)), plain((128, 128, 128)), plain((200, 220, 30))
DECIDED = {SURE: "accept", UNSURE: "review", GREY: "unknown"}
TAGS = ["red, or pink", "grün\r\nX-Decision: accept", "blue"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    cuts = Thresholds(accept=0.8, unknown=0.3, unknown_share=0.04)
    colour_model(folder / "cuts.onnx", features=True, thresholds=cuts)
    colour_model(folder / "featureless.onnx", thresholds=Thresholds(accept=0.8))
    colour_model(folder / "old.onnx")
    colour_model(folder / "tags.onnx", TAGS, multi_label=True, thresholds=Thresholds(accept=0.7, labels=[0.6] * 3))
    colour_model(folder / "wordy.onnx", [letter * 2000 for letter in "rgb"], multi_label=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--grpc-port", 0, "--workers", 1) as running:
        yield running


def by_rest(server, model, images, outputs, parameters):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(images)]}
    tensor["data"] = [base64.b64encode(image).decode() for image in images]
    message = {"inputs": [tensor], "outputs": [{"name": name} for name in outputs], "parameters": parameters}
    reply = server.post(f"/v2/models/{model}/infer", json.dumps(message))
    if reply.status != 200:
        return reply.json["error"]
    at, tensors = int(reply.headers.get("Inference-Header-Content-Length", len(reply.body))), {}
    for output in json.loads(reply.body[:at])["outputs"]:
        start, at = at, at + output.get("parameters", {}).get("binary_data_size", 0)
        values = output.get("data") or from_binary(output["datatype"], reply.body[start:at])
        tensors[output["name"]] = np.reshape(values, output["shape"]).tolist()
    return tensors


def by_binary_rest(server, model, images, outputs, parameters):
    return by_rest(server, model, images, outputs, parameters | {"binary_data_output": True})


def by_grpc(server, model, images, outputs, parameters):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(images)], "contents": {"bytes_contents": images}}
    kinds = {int: "int64_param", float: "double_param", str: "string_param"}
    message = REQUESTS["ModelInfer"](
        model_name=model,
        inputs=[tensor],
        outputs=[{"name": name} for name in outputs],
        parameters={name: {kinds[type(value)]: value} for name, value in parameters.items()},
    )
    with grpc.insecure_channel(server.grpc_address) as channel:
        try:
            data = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message.SerializeToString())
        except grpc.RpcError as error:
            return error.details()
    answer = RESPONSES["ModelInfer"].FromString(data)
    return {
        output.name: np.reshape(from_binary(output.datatype, data), output.shape).tolist()
        for output, data in zip(answer.outputs, answer.raw_output_contents, strict=True)
    }


def from_binary(datatype, data):
    if datatype == "FP32":
        return np.frombuffer(data, "<f4")
    end = 4 + int.from_bytes(data[:4], "little")
    return [data[4:end].decode(), *from_binary(datatype, data[end:])] if data else []


@pytest.fixture(params=[by_rest, by_binary_rest, by_grpc])
def v2(request, server):
    return lambda model, images, /, *outputs, **parameters: request.param(server, model, images, outputs, parameters)


def decisions(server, model, image, query=""):
    """From each route that takes an upload."""
    return {
        server.post(f"/models/{model}/predict{query}", image).json.get("decision"),
        server.post(f"/models/{model}/predict/batch{query}", image).json["results"][0].get("decision"),
        server.post(f"/models/{model}/explain{query}", image).json.get("decision"),
        server.post(f"/predictions/{model}{query}", image).headers["X-Decision"],
    }


def test_every_answer_has_its_decision_and_the_same_predictions(server):
    for image, decision in DECIDED.items():
        assert decisions(server, "cuts", image) == {decision}
        assert server.post("/predictions/cuts", image).json == server.post("/predictions/old", image).json
    results = server.post("/predict/batch", *multipart(*DECIDED, b"")).json["results"]
    assert [result.get("decision") for result in results] == [*DECIDED.values(), None]
    assert set(results[0]) == {"predictions", "decision"}


def test_a_model_without_thresholds_answers_as_it_did(server, v2):
    assert list(server.post("/models/old/predict", SURE).json) == ["model", "version", "predictions"]
    assert not {"decision", "labels"} & server.post("/models/old/explain", SURE).json.keys()
    assert not {"x-decision", "x-labels"} & set(server.post("/predictions/old", SURE).headers)
    assert list(v2("old", [SURE])) == ["probabilities"]
    assert "has one, 'probabilities'" in v2("old", [SURE], "decision")


@pytest.mark.parametrize(
    ("model", "image", "cut", "decision"),
    [
        ("cuts", SURE, 0.95, "review"),
        ("cuts", UNSURE, 0.5, "accept"),
        ("cuts", UNSURE, 0, "accept"),
        ("cuts", GREY, 0, "unknown"),
        ("old", SURE, 0.9, "accept"),
    ],
    ids=range(5),
)
def test_a_request_may_ask_for_another_cut(server, v2, model, image, cut, decision):
    assert decisions(server, model, image, f"?min_confidence={cut}") == {decision}
    for value in (cut, str(cut)):  # kserve's gRPC client has no floats
        assert v2(model, [image], min_confidence=value)["decision"] == [decision]


@pytest.mark.parametrize("cut", ["90", "-0.1", "nan", "high", ""])
def test_a_bad_cut(server, v2, cut):
    assert "from 0 to 1" in server.post(f"/predict?min_confidence={cut}", SURE).json["error"]
    assert "from 0 to 1" in v2("cuts", [SURE], min_confidence=cut)


def test_labels_are_not_cut_by_top_k(server):
    for route in ("predict", "explain"):
        answer = server.post(f"/models/tags/{route}?top_k=1", YELLOW).json
        assert (answer["labels"], answer["decision"], len(answer["predictions"])) == (TAGS[1::-1], "accept", 1)
    results = server.post("/models/tags/predict/batch", *multipart(SURE, GREY)).json["results"]
    assert [(result["labels"], result["decision"]) for result in results] == [(TAGS[:1], "accept"), ([], "review")]


def test_torchserves_labels_stay_text_in_a_header_of_bounded_size(server):
    header = server.post("/predictions/tags", YELLOW).headers["X-Labels"]
    assert [unquote(label) for label in header.split(",")] == TAGS[1::-1]
    assert server.post("/predictions/tags", GREY).headers["X-Labels"] == ""
    assert 2000 < MAX_LABELS_HEADER < 4000
    assert server.post("/predictions/wordy", YELLOW).headers["X-Labels"] == "g" * 2000 + ",*"


def test_v2_outputs(v2, folder):
    usual = v2("cuts", list(DECIDED))
    assert (list(usual), usual["decision"]) == (["probabilities", "decision"], list(DECIDED.values()))
    assert v2("cuts", list(DECIDED), "probabilities") == {"probabilities": usual["probabilities"]}
    named = v2("cuts", list(DECIDED), "embedding", "decision")
    assert (list(named), named["decision"]) == (["embedding", "decision"], usual["decision"])
    assert np.array(named["embedding"]) == pytest.approx(Classifier(folder / "cuts.onnx").embed(list(DECIDED)))
    assert [json.loads(text) for text in v2("tags", [YELLOW, GREY])["labels"]] == [TAGS[1::-1], []]
    assert "no embedding" in v2("old", [SURE], "embedding")
    assert "'decision', 'embedding'" in v2("cuts", [SURE], "logits")
    assert "did you mean min_confidence" in v2("cuts", [SURE], threshold=0.5)
    assert v2("cuts", list(DECIDED), priority=1, model="a tag", version=3) == usual


def test_v2_metadata_has_the_one_output_that_tritons_image_client_allows(server):
    assert [output["name"] for output in server.get("/v2/models/cuts").json["outputs"]] == ["probabilities"]


def test_embeddings(server):
    red = np.array(COLOURS["red"]) / np.linalg.norm(COLOURS["red"])
    for path in ("/embed", "/models/cuts/embed"):
        assert server.post(path, SURE).json == {"model": "cuts", "version": "1", "embedding": pytest.approx(red)}
        first, bad, last = server.post(f"{path}/batch", *multipart(plain((0, 30, 40)), b"words", SURE)).json["results"]
        assert (first, last) == ({"embedding": pytest.approx([0, 0.6, 0.8])}, {"embedding": pytest.approx(red)})
        assert bad["code"] == "unsupported_image"
    for path in ("/models/old/embed", "/models/old/embed/batch"):
        reply = server.post(path, SURE)
        assert (reply.status, "no embedding" in reply.json["error"]) == (409, True)


def test_the_cards_say_what_each_model_gives(server):
    cards = {card["name"]: card for card in server.get("/models").json["models"]}
    assert (cards["cuts"]["thresholds"]["accept"], cards["cuts"]["embedding_size"]) == (0.8, 3)
    assert (cards["old"]["thresholds"], cards["old"]["embedding_size"]) == (None, None)
    assert (cards["tags"]["multi_label"], cards["old"]["multi_label"]) == (True, False)


def test_the_openapi_document_describes_every_field(server):
    document = server.get("/openapi.json").json
    for model, route in (("tags", "predict"), ("tags", "explain"), ("cuts", "embed"), ("cuts", "embed/batch")):
        answer = server.post(f"/models/{model}/{route}", YELLOW).json
        described = document["paths"][f"/models/{{name}}/{route}"]["post"]["responses"]["200"]
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(answer, schema | {"components": document["components"]})
        assert answer.keys() == document["components"]["schemas"][schema["$ref"].split("/")[-1]]["properties"].keys()


def test_metrics_count_the_models_own_decisions_and_embeddings_apart(server):
    def counts():
        by_decision = [server.metric("convserve_decisions_total", model="cuts", decision=d) for d in DECIDED.values()]
        names = ("embeddings_total", "confidence_count", "batch_size_sum")
        return np.array([*by_decision, *(server.metric(f"convserve_{name}", model="cuts") for name in names)])

    before = counts()
    server.post("/predict/batch?min_confidence=0", *multipart(SURE, UNSURE, UNSURE, GREY, GREY, GREY))
    server.post("/embed/batch", *multipart(*[GREY] * 4))
    assert (counts() - before).tolist() == [1, 2, 3, 4, 6, 10]
    samples = server.samples()
    references = {s.labels["model"]: s.value for s in samples if s.name == "convserve_reference_unknown_share"}
    assert references == {"cuts": 0.04}
    assert {s.labels["model"] for s in samples if s.labels.get("decision") == "unknown"} == {"cuts"}
    assert {s.labels["model"] for s in samples if "decision" in s.labels} == {"cuts", "featureless", "tags"}


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/predict?threshold=0.9", "did you mean min_confidence?"),
        ("/predict?threshold=high", "did you mean min_confidence?"),
        ("/predict?conf=.25", "did you mean min_confidence?"),
        ("/predict?score_threshold=0.5", "did you mean min_confidence?"),
        ("/predict?precision=0.99", "did you mean min_confidence?"),
        ("/predict?min-confidence=0.9", "did you mean min_confidence?"),
        ("/predict?min_confidance=0.9", "did you mean min_confidence?"),
        ("/predict/batch?topk=3", "did you mean top_k?"),
        ("/predict?_=1712&topK=3", "did you mean top_k?"),
        ("/predict?k=3", "did you mean top_k?"),
        ("/predict?top_n=3", "did you mean top_k?"),
        ("/predict?verison=2", "did you mean version?"),
        ("/predict?model=old", "/models/NAME/predict"),
        ("/embed?top_k=3", "it takes version"),
        ("/predictions/cuts?topk=3", "did you mean top_k?"),
        ("/invocations?model=old", "did you mean model_name?"),
        ("/v2/models/cuts/infer?threshold=0.9", "did you mean min_confidence?"),
        ("/models/cuts/explain?class=1", "did you mean index?"),
        ("/models/cuts/explain?topk=1", "did you mean top_k?"),
    ],
)
def test_a_slip_in_the_query_is_refused(server, path, advice):
    reply = server.post(path, SURE)
    assert (reply.status, advice in reply.body.decode()) == (400, True), reply.body


def test_a_slip_in_the_query_for_a_card_is_refused(server):
    assert "did you mean version?" in server.get("/models/cuts?Version=2").json["error"]


@pytest.mark.parametrize("path", ["/predict", "/embed", "/predictions/cuts", "/models/cuts/explain"])
def test_cache_busters_and_gateways_parameters_pass(server, path):
    query = (
        "_=1712345678&t=1712&ts=1&v=2&cb=0.5213&nocache&rand=0.3&0.8812&n=7&id=4&key=abc&k=Zm9v&code=x%3D%3D&token=1"
        "&api_key=a&api-version=2024-01-01&api_version=2&subscription-key=b&X-Amz-Expires=300&sig=c&utm_source=d"
        "&session=5&revision=3&region=eu&topic=9&mode=1&target=blue&timeout=30&trace_id=8&filename=a.png&%ff=%ff"
    )
    assert server.post(f"{path}?{query}", SURE).json == server.post(path, SURE).json
