import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve import read_image
from kit import colour_probabilities, multipart, plain, serving

GREEN = plain("green")
TEXT = base64.b64encode(GREEN).decode()


def as_json(**fields):
    return json.dumps(fields).encode(), "application/json"


def test_the_answer(server):
    reply = server.post("/predict?top_k=2", plain((10, 200, 100)))
    expected = colour_probabilities((10, 200, 100))
    assert (reply.status, reply.headers["Content-Type"]) == (200, "application/json")
    assert reply.json == {
        "model": "colours",
        "version": "1",
        "predictions": [
            {"index": 1, "label": "green", "probability": pytest.approx(expected[1], 1e-5)},
            {"index": 2, "label": "blue", "probability": pytest.approx(expected[2], 1e-5)},
        ],
    }


def test_a_model_is_chosen_by_name(server):
    assert server.post("/models/farben/predict", GREEN).json["predictions"][0]["label"] == "grün"
    reply = server.post("/models/nope/predict", GREEN)
    assert (reply.status, reply.json["code"]) == (404, "model_not_found")
    assert "colours, farben" in reply.json["error"]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (GREEN, None),
        (GREEN, "application/x-www-form-urlencoded"),  # curl --data-binary
        (GREEN, "image/jpeg"),
        (GREEN, "application/json"),
        (GREEN, "multipart/form-data"),
        ([GREEN[:10], GREEN[10:]], None),  # chunked
        multipart(GREEN, field="anything"),
        multipart(GREEN, extra=b"a caption"),
        multipart(extra=GREEN),
        (multipart(GREEN)[0], "multipart/form-data"),
        as_json(image=TEXT),
        as_json(image=base64.encodebytes(GREEN).decode()),
        as_json(image=f"data:image/png;base64,{TEXT}"),
        as_json(image=base64.urlsafe_b64encode(GREEN).decode().rstrip("=")),
        (as_json(image=TEXT)[0], "application/x-www-form-urlencoded"),  # curl -d
        (b"\xef\xbb\xbf\r\n" + as_json(image=TEXT)[0], "application/json; charset=utf-8"),
    ],
    ids=range(16),
)
def test_requests_as_people_send_them(server, body, content_type):
    assert server.post("/predict", body, content_type).json == server.post("/predict", GREEN).json
    assert server.post("/predict", GREEN).json["predictions"][0]["label"] == "green"


def test_an_offer_to_upgrade_to_http2_does_not_lose_the_body(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    with server.connect() as connection:
        for _ in range(2):
            connection.request("POST", "/predict", GREEN, offer)
            assert json.load(connection.getresponse())["predictions"][0]["label"] == "green"


def test_expect_100_continue(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.sendall(b"POST /predict HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(GREEN))
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        client.sendall(GREEN)
        assert client.recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("body", "content_type", "status", "cause"),
    [
        (b"", None, 400, "empty"),
        (*multipart(b""), 400, "empty"),
        (*as_json(image=""), 400, "empty"),
        (*as_json(images=[]), 400, "empty"),
        (plain("red", format="JPEG")[:-20], None, 400, "truncated"),
        (GREEN[:60], "image/png", 400, "truncated"),
        (b"just some words", "image/png", 415, "not an image"),
        (multipart(GREEN)[0][:-20], multipart()[1], 400, "truncated"),
        (*multipart(GREEN, GREEN), 400, "/predict/batch"),
        (b'{"image": ', "application/json", 400, "not valid JSON"),
        (*as_json(picture=TEXT), 400, '{"image": base64}'),
        (*as_json(image=5), 400, "base64"),
        (*as_json(image="http://127.0.0.1:1/cat.png"), 400, "never opened"),
        (*as_json(image=__file__), 400, "never opened"),
    ],
    ids=range(14),
)
def test_a_bad_upload_gets_a_4xx_that_names_the_cause(server, body, content_type, status, cause):
    reply = server.post("/predict", body, content_type)
    assert (reply.status, set(reply.json)) == (status, {"error", "code"})
    assert cause in reply.json["error"]


@pytest.mark.parametrize("top_k", ["0", "-1", "1.5", "", "five"])
def test_a_bad_top_k(server, top_k):
    reply = server.post(f"/predict?top_k={top_k}", GREEN)
    assert (reply.status, reply.json["code"]) == (400, "bad_request")


def test_a_batch_keeps_its_order_and_a_bad_image_fails_alone(server):
    images = [plain("blue"), b"", plain("red", format="JPEG"), GREEN[:60], plain((0, 9, 9)), GREEN]
    expected = ["blau", "empty_image", "rot", "damaged_image", "model_error", "grün"]
    encoded = [base64.b64encode(image).decode() for image in images]
    for request, first in ((multipart(*images), []), (as_json(images=[None, *encoded]), ["bad_request"])):
        reply = server.post("/models/farben/predict/batch", *request)
        found = [result.get("code") or result["predictions"][0]["label"] for result in reply.json["results"]]
        assert (reply.status, found) == (200, first + expected)


def test_nan_never_reaches_a_client(server):
    reply = server.post("/models/farben/predict", plain((0, 9, 9)))
    assert (reply.status, reply.json["code"]) == (500, "model_error")


def check_64_clients(server):
    """Each sends its own images with its own top_k, among bad uploads."""

    def client(number):
        with server.connect() as connection:
            for turn in range(4):
                image = plain((4 * number, 60 * turn, 255 - 4 * number), (8, 8), "JPEG")
                connection.request("POST", "/predict", image[:-30])
                response = connection.getresponse()
                assert (response.status, json.load(response)["code"]) == (400, "damaged_image")
                connection.request("POST", f"/predict?top_k={1 + number % 3}", image)
                found = [entry["probability"] for entry in json.load(connection.getresponse())["predictions"]]
                expected = sorted(colour_probabilities(read_image(image).getpixel((0, 0))), reverse=True)
                assert found == pytest.approx(expected[: 1 + number % 3], 1e-3)

    with ThreadPoolExecutor(64) as clients:
        list(clients.map(client, range(64)))


def test_64_clients_get_their_own_answers_from_a_light_model(server):
    check_64_clients(server)


def test_64_clients_get_their_own_answers_in_batches(slow):
    with serving(slow, "--cores", 2, "--queue-timeout-s", 60) as server:
        check_64_clients(server)
        assert server.metric("convserve_batch_size_sum") == 256
        assert server.metric("convserve_batch_size_bucket", le="1.0") < server.metric("convserve_batch_size_count")


PIECES = [
    b"--edge",
    b"\r\n",
    b"--",
    b'Content-Disposition: form-data; filename="a"',
    b'{"image":',
    b'"',
    b"[",
    b"}",
    GREEN,
]


@given(
    st.lists(st.sampled_from(PIECES) | st.binary(max_size=8), max_size=12).map(b"".join),
    st.sampled_from([None, "application/json", multipart()[1], "multipart/form-data", 'multipart/x; boundary="']),
    st.sampled_from(["/predict", "/predict/batch"]),
)
def test_no_body_gives_a_5xx(server, body, content_type, path):
    reply = server.post(path, body, content_type)
    assert reply.status < 500
    assert ("error" in reply.json) == (reply.status != 200)
