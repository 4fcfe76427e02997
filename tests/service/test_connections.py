"""HTTP/1.1 as real sockets speak it to a real server."""

import contextlib
import http.client
import json
import socket
import sys
import urllib.error
import urllib.request

import pytest

from kit import plain, serving

COLOURS = ["red", "green", "blue"]


def post(image, more=b""):
    return b"POST /predict HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s" % (more, len(image), image)


@contextlib.contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client, client.makefile("rb") as answers:
        yield client, answers


def next_answer(answers):
    """The top label or the error's code, and whether the connection stays open."""
    assert answers.readline().startswith(b"HTTP/1.1 ")
    headers = http.client.parse_headers(answers)
    assert headers["Date"]
    body = json.loads(answers.read(int(headers["Content-Length"])))
    found = body["predictions"][0]["label"] if "predictions" in body else body.get("code") or body["status"]
    return found, headers["Connection"] != "close"


def test_one_connection_carries_good_and_bad_requests_until_the_client_ends_it(server):
    large = plain("blue", (400, 400), "BMP")  # it comes in several pieces
    with connected(server) as (client, answers):
        for image, expected in ((plain("red"), "red"), (b"words", "unsupported_image"), (large, "blue")) * 2:
            client.sendall(post(image))
            assert next_answer(answers) == (expected, True)
        client.sendall(post(plain("green"), b"Connection: close\r\n"))
        assert (next_answer(answers), answers.read()) == (("green", False), b"")


def test_pipelined_requests_are_answered_in_order(server):
    requests = [post(plain(colour, format=format)) for format in ("JPEG", "PNG") for colour in COLOURS]
    requests += [b"GET /healthz HTTP/1.1\r\n\r\n", post(b""), post(plain("blue", (400, 400), "BMP"))]
    with connected(server) as (client, answers):
        for _ in range(2):
            client.sendall(b"".join(requests))
            assert [next_answer(answers)[0] for _ in requests] == [*COLOURS, *COLOURS, "ok", "empty_image", "blue"]


def test_what_is_pipelined_behind_a_closing_request_does_not_cost_it_its_answer(server):
    with connected(server) as (client, answers):
        client.sendall(post(plain("red"), b"Connection: close\r\n") + post(plain("blue")))
        assert (next_answer(answers), answers.read()) == (("red", False), b"")


def test_an_idle_connection_is_closed(colours):
    impatient = """
from convserve_service.server import clients
clients.KEEP_ALIVE_S = 1
import convserve.__main__
"""
    with serving(colours, command=(sys.executable, "-c", impatient)) as server, connected(server) as (client, answers):
        client.sendall(post(plain("red")))
        assert (next_answer(answers), answers.read()) == (("red", True), b"")


def test_urllib_gets_its_refusal_although_it_is_still_sending(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path, status in (("/models/other/predict", 404), ("/predict?top_k=0", 400)):
        with pytest.raises(urllib.error.HTTPError) as refusal, opener.open(server.url + path, bytes(6_000_000)):
            pass
        with refusal.value as response:
            assert (response.status, "error" in json.load(response)) == (status, True)


@pytest.mark.parametrize("workers", [1, 2])
def test_more_idle_connections_than_there_are_files_shut_nobody_out(colours, tmp_path, workers):
    limited = ("prlimit", "--nofile=64:256", sys.executable, "-m", "convserve")
    with (
        (tmp_path / "log").open("w") as log,
        serving(colours, "--cores", workers, "--workers", workers, command=limited, stderr=log) as server,
        contextlib.ExitStack() as idle,
    ):
        for _ in range(600):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert (server.get("/healthz").status, server.post("/predict", plain("red")).status) == (200, 200)
    assert "all 64 connections of a process are in use" in (tmp_path / "log").read_text()
