import base64
import email
import json

import pytest

from convserve_loadtests.protocols import encode, top_answer

AWKWARD = bytes(range(256)) + b"\r\n--\r\n"
PEER = {"top5": [{"class": 7, "score": 0.9}, {"class": 2, "score": 0.1}]}


def test_raw_and_json_carry_the_bytes():
    assert encode("raw", AWKWARD)[0] == AWKWARD
    assert base64.b64decode(json.loads(encode("json", AWKWARD)[0])["image"]) == AWKWARD


def test_multipart_is_one_file_that_another_parser_reads():
    body, headers = encode("multipart", AWKWARD)
    (part,) = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body).get_payload()
    assert part.get_param("name", header="Content-Disposition") == "image"
    assert part.get_filename()
    assert part.get_payload(decode=True) == AWKWARD


def test_v2_is_a_json_header_then_one_length_prefixed_element():
    body, headers = encode("v2", b"abc")
    split = int(headers["Inference-Header-Content-Length"])
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1, 1], "parameters": {"binary_data_size": 7}}
    assert json.loads(body[:split]) == {"inputs": [tensor]}
    assert body[split:] == b"\x03\0\0\0abc"


@pytest.mark.parametrize(
    ("answer", "index"),
    [
        ({"model": "m", "predictions": [{"index": 0, "label": "a"}, {"index": 3, "label": "b"}]}, 0),
        (PEER, 7),
        ({"outputs": [{"datatype": "BYTES", "data": [json.dumps(PEER)]}]}, 7),
        ({"outputs": [{"datatype": "FP32", "data": [0.25, 0.75, 0]}]}, 1),
        ({"outputs": [{"datatype": "FP32", "data": [0.25, None]}]}, None),
        ({"outputs": [{"datatype": "BYTES", "data": ["cat"]}]}, None),
        ({"predictions": []}, None),
        ({"error": "busy"}, None),
        ([1], None),
    ],
)
def test_top_answer(answer, index):
    assert top_answer(json.dumps(answer).encode()) == index


@pytest.mark.parametrize("body", [b"", b"ok", b"\xff\xfe"])
def test_a_body_that_is_not_json_has_no_answer(body):
    assert top_answer(body) is None
