"""`serve --capture`, and the answers' fields in the access log."""

import base64
import contextlib
import errno
import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import grpc
import numpy as np
import pytest
from PIL import Image

from convserve.model.card import Thresholds
from convserve_service.capture import folder as capture_folder
from convserve_service.capture import writer
from convserve_service.capture.folder import CaptureFolder
from convserve_service.protocols.v2.grpc_schema import REQUESTS
from convserve_service.service import single_process
from convserve_service.settings import Settings, SettingsError
from kit import colour_model, multipart, plain, serving, wait_for

SURE, GREY = plain("red"), plain((128, 128, 128))


def unsure(number):
    return plain((120, 60, 30), (8 + number, 8))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, cuts = tmp_path_factory.mktemp("models") / "m.onnx", Thresholds(accept=0.8, unknown=0.3)
    return colour_model(path, ["../red", "green", "blue"], features=True, thresholds=cuts)


def lines_in(root):
    """The log's lines, after checking that they and the images match one for one."""
    lines = [json.loads(line) for line in (root / "captures.jsonl").read_text().splitlines()]
    images = [path for path in root.rglob("*.*") if path.suffix in (".png", ".jpg")]
    assert sorted(root / line["file"] for line in lines) == sorted(images)
    return lines


def contents_in(root):
    return [(root / line["file"]).read_bytes() for line in lines_in(root)]


def keep(folder, *numbers, guess="cat"):
    with contextlib.closing(folder), folder.turn():
        return [folder.keep(b"%5000d" % number, ".png", "m", guess, {"number": number}) for number in numbers]


@pytest.mark.parametrize("workers", [1, 2])
def test_doubtful_images_are_kept_once_by_every_protocol(model, tmp_path, workers):
    def by_v2(**tensor):
        return server.post("/v2/models/m/infer", json.dumps({"inputs": [{"name": "image", **tensor}]}))

    root, pixels = tmp_path / "new" / "captures", np.full((1, 5, 6, 3), (120, 60, 30), np.uint8)
    options = ["--capture", root, "--capture-share", 0, "--cores", 2, "--workers", workers, "--grpc-port", 0]
    with (tmp_path / "log").open("w") as log, serving(model, *options, "--access-log", stderr=log) as server:
        with ThreadPoolExecutor(4) as clients:
            replies = [*clients.map(lambda _: server.post("/predict", unsure(0)), range(8))]
        replies += [
            server.request("POST", "/predict", GREY, {"X-Request-ID": "..grey"}),
            server.request("POST", "/predict", SURE, {"X-Request-ID": "sure"}),
            server.request("POST", "/predict?min_confidence=1", plain("blue", format="JPEG"), {"X-Request-ID": "cut"}),
            server.post("/predict/batch", *multipart(b"no image", SURE, unsure(1))),
            server.post("/predictions/m", unsure(2)),
            by_v2(datatype="BYTES", shape=[1], data=[base64.b64encode(unsure(3)).decode()]),
            by_v2(datatype="UINT8", shape=pixels.shape, data=pixels.tolist()),
            server.post("/embed", unsure(99)),
        ]
        tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [unsure(4)]}}
        with grpc.insecure_channel(server.grpc_address) as channel:
            message = REQUESTS["ModelInfer"](model_name="m", inputs=[tensor]).SerializeToString()
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message, timeout=60)
        assert {reply.status for reply in replies} == {200}
        wait_for(lambda: server.metric("convserve_captures_total") == 15)
        assert [server.metric("convserve_captures_total", outcome=each) for each in ("kept", "duplicate")] == [8, 7]
        server.post("/predict", unsure(5))  # which is still waiting when the server is told to stop

    lines = {line["request_id"]: line for line in lines_in(root)}
    encoded = {GREY, plain("blue", format="JPEG"), *map(unsure, range(6))}
    assert encoded < set(contents_in(root))
    with Image.open(root / lines[replies[-2].headers["X-Request-ID"]]["file"]) as image:
        assert np.array_equal(image, pixels[0])
    assert (len(lines), lines["cut"]["decision"], Path(lines["cut"]["file"]).suffix) == (9, "review", ".jpg")
    answer = {
        "model": "m",
        "version": "1",
        "label": "../red",
        "probability": pytest.approx(1 / 3),
        "decision": "unknown",
    }
    assert answer.items() <= lines["..grey"].items()
    assert Path(lines["..grey"]["file"]).parent == Path("m/guessed/%2E.%2Fred")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))} == {0o700, 0o600}

    logged = {line["request_id"]: line for line in map(json.loads, (tmp_path / "log").read_text().splitlines())}
    assert answer.items() <= logged["..grey"].items()
    assert (logged["sure"]["decision"], logged["cut"]["decision"]) == ("accept", "review")
    batch = logged[replies[-5].headers["X-Request-ID"]]
    assert (batch["label"], batch["decision"]) == ([None, "../red", "../red"], [None, "accept", "review"])
    assert all(
        logged[request]["label"] == line["label"] for request, line in lines.items() if request != batch["request_id"]
    )


def test_the_oldest_guesses_make_room_and_reviewed_images_stay(tmp_path):
    folders = [CaptureFolder(tmp_path, 200_000) for _ in range(2)]  # as two processes
    keep(folders[0], 0, guess="rare")
    keep(folders[0], 1, 2, guess="dog")
    reviewed, corrected = (tmp_path / line["file"] for line in lines_in(tmp_path)[1:])
    shutil.move(reviewed, tmp_path / "m/reviewed/dog")
    (tmp_path / "m/guessed/fox").mkdir()
    shutil.move(corrected, tmp_path / "m/guessed/fox")
    for number in range(3, 100):
        with folders[number % 2].turn():
            assert folders[number % 2].keep(b"%5000d" % number, ".png", "m", "cat", {"number": number})
        files = [tmp_path / "captures.jsonl", *(tmp_path / "m/guessed/cat").iterdir()]
        assert sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in files) <= 200_000
    one, two, *guesses = (line["number"] for line in lines_in(tmp_path))
    assert (one, two, guesses) == (1, 2, list(range(100 - len(guesses), 100)))
    assert len(guesses) > 15
    assert not list(tmp_path.glob("m/*/rare"))
    assert keep(folders[0], 1, 99, guess="other") + keep(folders[1], 2, 98) == [False] * 4


def test_tiny_images_are_bounded_in_number(tmp_path, monkeypatch):
    monkeypatch.setattr(capture_folder, "MOST_GUESSES", 10)
    keep(CaptureFolder(tmp_path, 1e9), *range(25))
    assert [line["number"] for line in lines_in(tmp_path)] == list(range(15, 25))


@pytest.mark.parametrize("log", [None, b'{"file": "m/gue', b"[]\n"])
def test_a_log_that_is_lost_or_cut_short_is_written_anew(tmp_path, log):
    keep(CaptureFolder(tmp_path, 1e6), 1, 2)
    path = tmp_path / "captures.jsonl"
    path.write_bytes(path.read_bytes() + log) if log else path.unlink()
    assert keep(CaptureFolder(tmp_path, 1e6), 2, 3) == [False, True]
    assert sorted(map(int, contents_in(tmp_path))) == [1, 2, 3]


@contextlib.contextmanager
def capturing(model, root, **options):
    """A service, and a function that offers it an image as a request would."""
    service, watcher, _ = single_process([model], Settings(capture=root, cores=1, **options))
    served = service.store.get(None)
    answer = served.classifier.predict(SURE)
    with contextlib.closing(watcher):
        yield service, lambda image, decision="review": service.capture.offer(served, image, answer, decision, b"id")
        service.flush()


@pytest.mark.parametrize("decision", ["accept", None])
def test_a_share_of_the_rest_is_kept(model, tmp_path, monkeypatch, decision):
    monkeypatch.setattr(writer.random, "random", iter([0.5, 0.009, 0.011]).__next__)
    with capturing(model, tmp_path) as (_, offer):
        for number in range(3):
            offer(unsure(number), decision)
    assert contents_in(tmp_path) == [unsure(1)]


@pytest.mark.parametrize(("size", "most"), [(0, writer.MOST_WAITING + writer.MOST_IN_TURN), (1_000_000, 32)])
def test_what_waits_for_a_disk_that_hangs_is_bounded(model, tmp_path, size, most):
    with capturing(model, tmp_path) as (service, offer), filelock.FileLock(tmp_path / ".lock"):
        for _ in range(most + 10):
            offer(SURE + bytes(size))
        assert service.capture.outcomes()["dropped"] >= 10
        assert service.uploads.used == 0
    assert (service.capture.outcomes()["kept"], sum(service.capture.outcomes().values())) == (1, most + 10)


@pytest.mark.parametrize("size", [0, 1_000_000])
def test_the_random_share_leaves_room_for_doubtful_images(model, tmp_path, size):
    with capturing(model, tmp_path, capture_share=1) as (_, offer), filelock.FileLock(tmp_path / ".lock"):
        for image in [SURE + bytes(size)] * 2 * writer.MOST_WAITING:
            offer(image, "accept")
        offer(GREY + bytes(size), "unknown")
    assert [line["decision"] for line in lines_in(tmp_path)] == ["accept", "unknown"]


@pytest.mark.parametrize("full_at", [b"PNG", b'"file"'])
def test_a_full_disk_leaves_nothing_half_written_and_is_logged_once(model, tmp_path, monkeypatch, caplog, full_at):
    def write_half(file, content, really=capture_folder._write_all):
        if full.is_set() and full_at in content[:8]:
            file.write(content[: len(content) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        really(file, content)

    full = threading.Event()
    monkeypatch.setattr(writer, "REPORT_EVERY_S", 1e9)
    monkeypatch.setattr(capture_folder, "_write_all", write_half)
    with capturing(model, tmp_path) as (service, offer):
        offer(unsure(0))
        service.flush()
        full.set()
        offer(unsure(1))
        offer(unsure(2))
        service.flush()
        assert (contents_in(tmp_path), (tmp_path / ".draft").exists()) == ([unsure(0)], False)
        full.clear()
        offer(unsure(1))
        service.flush()
        full.set()
        offer(unsure(2))
    assert contents_in(tmp_path) == [unsure(0), unsure(1)]
    assert (service.capture.outcomes()["failed"], sum("No space left" in line for line in caplog.messages)) == (3, 1)


def test_a_folder_that_cannot_be_made_fails_no_request(model, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match="it is a file"):
        Settings.checked(capture=tmp_path / "file")
    with (
        (tmp_path / "log").open("w") as log,
        serving(model, "--capture", tmp_path / "file/x", "--cores", 1, stderr=log) as server,
    ):
        assert server.post("/predict", GREY).json["decision"] == "unknown"
        wait_for(lambda: server.metric("convserve_captures_total", outcome="failed"))
    assert "images cannot be captured" in json.loads((tmp_path / "log").read_text())["message"]


def test_capture_is_off_unless_a_folder_is_named(monkeypatch):
    monkeypatch.setenv("CONVSERVE_CAPTURE", "")
    assert Settings().capture is None
