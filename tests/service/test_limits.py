import contextlib
import http.client
import json
import socket

import pytest
from PIL import Image

from kit import encode, multipart, plain, serving, wait_for

LIMITS = ["--max-body-mb", 1, "--upload-budget-mb", 1, "--max-megapixels", 1, "--max-images", 3]


@pytest.fixture(scope="module")
def strict(colours):
    with serving(colours, "--workers", 2, *LIMITS) as server:
        yield server


@contextlib.contextmanager
def started(server, head):
    """A connection that has sent `head` and no more."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.sendall(head)
        yield client


def answer(client):
    with contextlib.closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return response.status, json.load(response)["code"]


def post_head(length):
    return b"POST /predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % length


def test_a_large_body_is_refused_before_it_is_sent(strict):
    with started(strict, post_head(10**10)) as client:
        assert answer(client) == (413, "body_too_large")


def test_a_large_body_is_refused_however_it_is_sent(strict):
    for body in (bytes(3_000_000), [bytes(100_000)] * 30):
        reply = strict.post("/predict", body)
        assert (reply.status, reply.json["code"]) == (413, "body_too_large")
        assert "the limit is 1 (--max-body-mb)" in reply.json["error"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
def test_too_many_pixels(strict, format):
    reply = strict.post("/predict", plain("red", (1200, 1000), format))
    assert reply.status == 413
    assert reply.json == {
        "error": "the image is 1.2 megapixels; the limit is 1 (--max-megapixels)",
        "code": "image_too_large",
    }


def test_too_many_pixels_fail_alone_in_a_batch_of_one(strict):
    reply = strict.post("/predict/batch", *multipart(plain("red", (1200, 1000), "JPEG")))
    assert (reply.status, reply.json["results"][0]["code"]) == (200, "image_too_large")


def test_too_many_images(strict):
    assert strict.post("/predict/batch", *multipart(*[plain("red")] * 3)).status == 200
    for count in (4, 500):
        for request in (multipart(*[b"x"] * count), (json.dumps({"images": ["eA=="] * count}), None)):
            assert strict.post("/predict/batch", *request).json["code"] == "too_many_images"


@pytest.mark.parametrize("end", [b"", b"\r\n\r\n"])
def test_large_headers(strict, end):
    with started(strict, b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 66_000 + end) as client:
        assert answer(client) == (431, "headers_too_large")


def test_what_is_not_http(strict):
    with started(strict, b"\x16\x03\x01 a TLS greeting") as client:
        assert answer(client) == (400, "bad_request")


def test_uploads_share_one_budget_across_processes_and_a_stalled_one_gives_way(strict):
    large = encode(Image.new("RGB", (500, 500), "red"), "BMP")
    with started(strict, post_head(400_000) + bytes(390_000)):
        wait_for(lambda: strict.metric("convserve_upload_bytes") == 390_000)
        assert strict.post("/predict", plain("red")).status == 200
        reply = strict.post("/predict", large)
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        wait_for(lambda: strict.post("/predict", large).status == 200)  # the stalled upload has given way
    wait_for(lambda: strict.metric("convserve_upload_bytes") == 0)
    assert strict.post("/predict", large).status == 200


def test_slow_senders_are_timed_out(colours):
    with (
        serving(colours, "--header-timeout-s", 0.5, "--body-timeout-s", 0.5) as server,
        started(server, b"") as silent,
        started(server, b"POST /predict HTTP/1.1\r\nHost") as slow_headers,
        started(server, post_head(100) + b"the start") as slow_body,
    ):
        assert answer(slow_headers) == answer(slow_body) == (408, "request_timeout")
        assert silent.recv(100) == b""


def test_the_defaults_take_what_people_bring(server):
    phone = plain("red", (12_000, 9_000), "JPEG")  # 108 megapixels
    scan = encode(Image.new("RGB", (4_200, 4_000), (30, 30, 220)), "BMP")  # 50 MB
    thin = plain("green", (1, 20_000))
    replies = [server.post("/predict", phone), server.post("/predict", *multipart(scan)), server.post("/predict", thin)]
    assert [reply.json["predictions"][0]["label"] for reply in replies] == ["red", "blue", "green"]
    assert server.metric("convserve_decode_bytes") == server.metric("convserve_upload_bytes") == 0
