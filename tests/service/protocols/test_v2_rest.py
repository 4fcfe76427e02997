import base64
import gzip
import json
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit import COLOURS, colour_probabilities, plain, serving

INFER = "/v2/models/colours/infer"
PIXELS = np.array([np.full((8, 8, 3), colour) for colour in COLOURS.values()], np.uint8)
FILES = [plain(name) for name in COLOURS]
PACKED = b"".join(len(file).to_bytes(4, "little") + file for file in FILES)
EXPECTED = np.array([colour_probabilities(name) for name in COLOURS])


def message(datatype, shape, data, name="image", **fields):
    """A body and its headers; `data` goes as a binary tensor if it is bytes."""
    binary = isinstance(data, bytes)
    content = {"parameters": {"binary_data_size": len(data)}} if binary else {"data": data}
    text = json.dumps({"inputs": [{"name": name, "datatype": datatype, "shape": shape, **content}], **fields}).encode()
    return (text + data, {"Inference-Header-Content-Length": str(len(text))}) if binary else (text, {})


def output(reply):
    assert reply.status == 200, reply.body
    split = int(reply.headers.get("Inference-Header-Content-Length", len(reply.body)))
    (tensor,) = json.loads(reply.body[:split])["outputs"]
    values = tensor["data"] if "data" in tensor else np.frombuffer(reply.body[split:], "<f4")
    return np.reshape(values, tensor["shape"])


@pytest.mark.parametrize("binary_output", [False, True])
@pytest.mark.parametrize(
    "tensor",
    [
        ("UINT8", [3, 8, 8, 3], PIXELS.tobytes()),
        ("BYTES", [3], b"".join(len(text).to_bytes(4, "little") + text for text in map(base64.b64encode, FILES))),
        ("UINT8", [3, 8, 8, 3], PIXELS.ravel().tolist()),
        ("UINT8", [3, 8, 8, 3], PIXELS.tolist()),
        ("UINT8", [3, 4, 5, 3], PIXELS[:, :4, :5].tobytes()),
        ("BYTES", [3], PACKED),
        ("BYTES", [3, 1], PACKED),
        ("BYTES", [3], [base64.b64encode(file).decode() for file in FILES]),
    ],
    ids=["binary", "binary base64", "flat", "nested", "another size", "files", "a column of files", "base64"],
)
def test_every_form_of_input_gives_the_models_probabilities(server, tensor, binary_output):
    reply = server.request("POST", INFER, *message(*tensor, parameters={"binary_data_output": binary_output}))
    assert ("Inference-Header-Content-Length" in reply.headers) == binary_output
    assert output(reply) == pytest.approx(EXPECTED, 1e-4)


def test_a_bare_file(server):
    reply = server.request("POST", INFER, FILES[2], {"Inference-Header-Content-Length": "0"})
    assert output(reply) == pytest.approx(EXPECTED[2:], 1e-4)


def test_classification(server):
    outputs = [{"name": "probabilities", "parameters": {"classification": 9}}]
    body, headers = message("BYTES", [3], PACKED, id="seven", outputs=outputs)
    reply = server.request("POST", "/v2/models/farben/versions/1/infer", body, headers)
    assert (reply.json["id"], reply.json["model_name"], reply.json["model_version"]) == ("seven", "farben", "1")
    assert output(reply).shape == (3, 3)
    assert output(reply)[1, 0] == f"{EXPECTED[1, 1]:f}:1:grün"


@pytest.mark.parametrize(("encoding", "module"), [("gzip", gzip), ("deflate", zlib)])
def test_compression_both_ways(server, encoding, module):
    body, headers = message("UINT8", [150, 8, 8, 3], PIXELS.tobytes() * 50)
    headers |= {"Content-Encoding": encoding, "Accept-Encoding": encoding}
    reply = server.request("POST", INFER, module.compress(body), headers)
    assert reply.headers["Content-Encoding"] == encoding
    reply.body = module.decompress(reply.body)
    assert output(reply) == pytest.approx(np.tile(EXPECTED, (50, 1)), 1e-4)
    assert "truncated" in server.request("POST", INFER, module.compress(body)[:-9], headers).json["error"]


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (message("FP32", [1, 3, 8, 8], bytes(768)), 400, "UINT8 [N, 8, 8, 3] of pixels from 0 to 255"),
        (message("UINT8", [1, 3, 8, 8], bytes(192)), 400, "channels last"),
        (message("UINT8", [1, 8, 8, 3], bytes(192), name="input__0"), 400, "send 'image'"),
        (message("UINT8", [1, 1, 1, 3], [0.5, 0.1, 0.2]), 400, "whole numbers from 0 to 255"),
        (message("UINT8", [1, 1, 1, 3], [256, -1, 0]), 400, "whole numbers from 0 to 255"),
        (message("UINT8", [1, 8, 8, 3], bytes(191)), 400, "needs 192 values"),
        (message("UINT8", [0, 8, 8, 3], b""), 400, "send 'image'"),
        (message("BYTES", [2], PACKED), 400, "not 2 elements"),
        (message("BYTES", [1], ["http://127.0.0.1:9/cat.jpg"]), 400, "never opened"),
        (message("BYTES", [4], PACKED + b"\1\0\0\0x"), 415, "image 3: this is not an image"),
        (message("BYTES", [3], PACKED, outputs=[{"name": "logits"}]), 400, "has one, 'probabilities'"),
        (message("BYTES", [257], b""), 413, "--max-images"),
        (message("UINT8", [1, 20_000, 20_000, 3], b""), 413, "--max-megapixels"),
        (message("UINT8", [1, 1000, 1000, 3], [0] * 3_000_000), 413, "send the tensor as binary"),
        ((b"{}", {"Inference-Header-Content-Length": "3"}), 400, "at most the body's 2 bytes"),
        ((b"{}", {"Content-Encoding": "br"}), 400, "use gzip or deflate"),
        ((FILES[0], {}), 400, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_what_to_send(server, sent, status, cause):
    reply = server.request("POST", INFER, *sent)
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json")
    assert cause in reply.json["error"]


def test_the_body_limit_counts_inflated_bytes(colours):
    with serving(colours, "--max-body-mb", 1) as server:
        reply = server.request("POST", INFER, gzip.compress(bytes(50_000_000)), {"Content-Encoding": "gzip"})
        assert (reply.status, server.metric("convserve_upload_bytes")) == (413, 0)


def test_models_cannot_be_uploaded_or_unloaded(server):
    for action in ("load", "unload"):
        assert "model folder" in server.post(f"/v2/repository/models/colours/{action}", b"{}").json["error"]
    assert [entry["state"] for entry in server.post("/v2/repository/index", b"").json] == ["READY", "READY"]


SCALARS = st.none() | st.booleans() | st.integers(-2, 300) | st.floats(-1e30, 1e30) | st.text(max_size=4)
ANYTHING = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=6
)
TENSORS = st.fixed_dictionaries(
    {
        "name": st.just("image"),
        "datatype": st.sampled_from(["UINT8", "BYTES"]),
        "shape": st.sampled_from([[1], [1, 1], [1, 1, 1, 3], [1, 1, 1, 1]]) | ANYTHING,
        "data": st.lists(ANYTHING, max_size=3) | ANYTHING,
    },
    optional={"parameters": ANYTHING},
)


@given(
    st.fixed_dictionaries(
        {"inputs": st.tuples(TENSORS)}, optional=dict.fromkeys(("id", "outputs", "parameters"), ANYTHING)
    )
)
def test_no_message_causes_a_5xx(server, request_body):
    assert server.post(INFER, json.dumps(request_body)).status < 500
