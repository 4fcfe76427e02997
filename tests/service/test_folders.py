import contextlib
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from convserve.errors import ConvserveError
from convserve_service.models.discovery import model_files
from convserve_service.models.store import ModelStore
from convserve_service.models.watcher import ModelWatcher, WorkerEndedError
from convserve_service.service import single_process
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters
from kit import colour_model, multipart, plain, serving, wait_for

RED = plain("red")


def put(path, label, **options):
    """A model that calls red `label`, moved into place whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return colour_model(path.with_name(".draft"), [label, "green", "blue"], **options).replace(path)


def answer(server, path="/predict"):
    reply = server.post(path, RED)
    return (reply.json["version"], reply.json["predictions"][0]["label"]) if reply.status == 200 else reply.status


class Watched:
    """A folder's store, with a watcher that polls when the test does."""

    def __init__(self, folder):
        self.store = ModelStore(Settings(), SharedCounters())
        self.watcher = ModelWatcher([folder], self.store, interval_s=1)
        self.watcher.load_all()

    def offered(self):
        """What is served once the watcher has had time to act."""
        self.watcher.poll()
        self.watcher.poll()
        return {(model.name, model.version): model.classifier.card.labels[0] for model in self.store.every()}


@pytest.mark.parametrize(
    ("beside", "names"), [("checkpoint.pt", ["model"]), ("report.json", ["model"]), ("notes.txt", ["fp32", "model"])]
)
def test_the_float_model_of_a_training_run_is_not_served(tmp_path, beside, names):
    for name in ("fp32.onnx", "model.onnx", beside):
        (tmp_path / name).touch()
    assert [file.name for file in model_files(tmp_path)] == names


def test_the_highest_version_answers_unless_one_is_asked_for(tmp_path):
    for version in ("2", "9", "10"):
        put(tmp_path / "a" / version / "model.onnx", f"red {version}")
    put(tmp_path / "b.onnx", "flat")
    put(tmp_path / "run" / "model.onnx", "trained")
    (tmp_path / "README.txt").write_text("not a model")
    with serving(tmp_path) as server:
        assert answer(server) == answer(server, "/models/a/predict") == ("10", "red 10")
        assert answer(server, "/models/a/predict?version=9") == ("9", "red 9")
        assert answer(server, "/models/a/predict?version=3") == 404
        assert [answer(server, f"/models/{name}/predict") for name in ("b", "run")] == [("1", "flat"), ("1", "trained")]
        assert [model["versions"] for model in server.get("/models").json["models"]] == [["2", "9", "10"], ["1"], ["1"]]
        assert server.get("/models/a?version=2").json["labels"][0] == "red 2"
        assert next(iter(server.post("/predictions/a/2.0", RED).json)) == "red 2"


def test_files_that_come_change_and_go(tmp_path):
    put(tmp_path / "m" / "1" / "model.onnx", "one")
    folder = Watched(tmp_path)
    put(tmp_path / "m" / "2" / "model.onnx", "two")
    put(tmp_path / "a.onnx", "other")
    assert folder.offered() == {("m", "1"): "one", ("m", "2"): "two", ("a", "1"): "other"}
    assert (folder.store.get(None).name, folder.store.get(None).version) == ("m", "2")

    put(tmp_path / "a.onnx", "changed")
    shutil.rmtree(tmp_path / "m" / "2")
    assert folder.offered() == {("m", "1"): "one", ("a", "1"): "changed"}

    weights = weakref.ref(folder.store.get(None).classifier)
    shutil.rmtree(tmp_path / "m")
    assert folder.offered() == {("a", "1"): "changed"}
    assert weights() is None
    with pytest.raises(ConvserveError, match="no model called 'm'"):
        folder.store.get(None)


@pytest.mark.parametrize(("deaths", "served"), [(1, "abc"), (2, "ac")])
def test_a_file_is_blamed_for_a_workers_end_only_the_second_time_and_no_other_is(tmp_path, monkeypatch, deaths, served):
    put(tmp_path / "a.onnx", "a")
    folder, state = Watched(tmp_path), {"deaths": deaths, "dead": False}
    load = folder.store.load

    def load_or_die(file, block):
        if file.name == "b" and state["deaths"]:
            state.update(deaths=state["deaths"] - 1, dead=True)
        if state["dead"]:
            raise WorkerEndedError("a worker process ended")
        return load(file, block)

    monkeypatch.setattr(folder.store, "load", load_or_die)
    for name in "bc":
        put(tmp_path / f"{name}.onnx", name)
    for _ in range(5):
        state["dead"] = False  # it is replaced between polls
        folder.watcher.poll()
    assert "".join(folder.offered().values()) == served


def test_a_file_is_left_alone_while_it_grows(tmp_path):
    whole = put(tmp_path / "m.onnx", "new").read_bytes()
    put(tmp_path / "m.onnx", "old")
    folder = Watched(tmp_path)
    for length in range(0, len(whole), 100):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        folder.watcher.poll()
        assert (folder.store.get(None).classifier.card.labels[0], folder.store.catalog.failures) == ("old", 0)
    (tmp_path / "m.onnx").write_bytes(whole)
    assert folder.offered() == {("m", "1"): "new"}


def test_the_last_version_stays_until_its_successor_works(tmp_path):
    put(tmp_path / "m" / "1" / "model.onnx", "one")
    folder = Watched(tmp_path)
    shutil.rmtree(tmp_path / "m" / "1")
    put(tmp_path / "m" / "2" / "model.onnx", "two", logit_scale=float("nan"))
    assert folder.offered() == folder.offered() == {("m", "1"): "one"}
    assert folder.store.catalog.failures == 1
    put(tmp_path / "m" / "2" / "model.onnx", "two")
    assert (folder.offered(), folder.store.catalog.failed) == ({("m", "2"): "two"}, ())


def test_what_is_ambiguous_or_misnamed_is_not_served(tmp_path, caplog):
    put(tmp_path / "m.onnx", "flat")
    folder = Watched(tmp_path)
    put(tmp_path / "m" / "1" / "model.onnx", "nested")
    put(tmp_path / "m" / "latest" / "model.onnx", "named")
    assert folder.offered() == {("m", "1"): "flat"}
    both, misnamed = caplog.messages
    assert "would both be served" in both
    assert "must be a number" in misnamed
    (tmp_path / "m.onnx").unlink()
    assert folder.offered() == {("m", "1"): "nested"}


def test_start_up_needs_one_working_version_of_each_model(tmp_path):
    with pytest.raises(ConvserveError, match="has no model"):
        Watched(tmp_path)
    put(tmp_path / "m" / "2" / "model.onnx", "").write_bytes(b"broken")
    with pytest.raises(ConvserveError, match="not a usable ONNX model"):
        Watched(tmp_path)
    put(tmp_path / "m" / "1" / "model.onnx", "one")
    assert Watched(tmp_path).store.get(None).version == "1"


@pytest.mark.parametrize("cores", [1, 2])
def test_a_broken_file_leaves_the_old_one_serving_and_shows_in_logs_and_metrics(tmp_path, cores):
    model = put(tmp_path / "models" / "m.onnx", "old")
    with (
        (tmp_path / "log").open("w") as log,
        serving(model.parent, "--poll-s", 0.02, "--cores", cores, stderr=log) as server,
    ):
        model.write_bytes(model.read_bytes()[:200])
        wait_for(lambda: server.metric("convserve_model_load_failed", model="m", version="1"))
        assert answer(server) == ("1", "old")
        put(model, "new")
        wait_for(lambda: answer(server) == ("1", "new"))
        assert [server.metric(f"convserve_model_load_{name}") for name in ("failed", "failures_total")] == [0, 1]
        shutil.rmtree(model.parent)  # as when a volume is lost
        wait_for(lambda: server.metric("convserve_model_load_failures_total") > 1)
        assert answer(server) == ("1", "new")
    broken, loaded, lost = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert "not a usable ONNX model" in broken["message"]
    assert (loaded["message"], loaded["model"], loaded["device"]) == ("model loaded", "m", "cpu")
    assert (loaded["engine"], loaded["precision"], loaded["notes"]) == ("onnxruntime", "fp32", [])
    assert "cannot be read" in lost["message"]


@pytest.mark.parametrize(("way", "cores"), [("new versions", 1), ("new versions", 3), ("symlink swaps", 2)])
def test_fifty_swaps_under_load_lose_no_request_and_never_go_back(tmp_path, way, cores):
    def swap(number):
        if way == "new versions":
            put(tmp_path / "m" / str(number) / "model.onnx", str(number))
            shutil.rmtree(tmp_path / "m" / str(number - 1), ignore_errors=True)
        else:  # as the kubelet updates a volume
            put(tmp_path / f"..{number}" / "m.onnx", str(number))
            (tmp_path / "..next").symlink_to(f"..{number}")
            (tmp_path / "..next").replace(tmp_path / "..data")
            shutil.rmtree(tmp_path / f"..{number - 1}", ignore_errors=True)

    def keep_asking():
        labels = []
        while not finished.is_set():
            labels.append(int(answer(server)[1]))
        return labels

    swap(0)
    if way == "symlink swaps":
        (tmp_path / "m.onnx").symlink_to("..data/m.onnx")
    finished = threading.Event()
    with serving(tmp_path, "--poll-s", 0.005, "--cores", cores) as server, ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for number in range(1, 51):
                swap(number)
                wait_for(lambda number=number: answer(server)[1] == str(number))
        finally:
            finished.set()
        for labels in (client.result() for client in clients):
            assert labels == sorted(labels)
            assert len(set(labels)) > 25
        wait_for(lambda: server.metric("convserve_model_info") == 1)


def test_a_model_that_comes_later_is_counted_over_all_processes_from_zero(tmp_path):
    put(tmp_path / "m.onnx", "first")
    with serving(tmp_path, "--poll-s", 0.02, "--cores", 3) as server:
        assert (
            len({sample.labels.get("worker") for sample in server.samples()} - {None})
            == server.metric("convserve_lanes")
            == 3
        )
        for label in ("added", "replaced"):
            put(tmp_path / "later.onnx", label)
            wait_for(lambda label=label: server.get("/models/later").json.get("labels", [""])[0] == label)
            assert {answer(server, "/models/later/predict") for _ in range(9)} == {("1", label)}
            assert [server.metric("convserve_predictions_total", model="later") for _ in range(3)] == [9] * 3
        assert (answer(server), server.metric("convserve_predictions_total", model="m")) == (("1", "first"), 1)


def test_a_flood_for_one_model_neither_delays_nor_shuts_out_another(slow, colours):
    with serving(slow, colours, "--cores", 1, "--max-queue", 256) as server, ThreadPoolExecutor(1) as other:
        flood = other.submit(server.post, "/predict/batch", *multipart(*[RED] * 256))
        wait_for(lambda: server.metric("convserve_queue_depth") > 0)
        results = server.post("/models/colours/predict/batch", *multipart(*[RED] * 256)).json["results"]
        assert len(results) == 256
        assert server.metric("convserve_batch_size_sum", model="slow") < 128  # taking turns by count would give 256
        assert flood.result().status == 200


@pytest.mark.parametrize("fault", [PermissionError(13, "Permission denied"), OSError(5, "I/O error"), MemoryError()])
def test_a_file_that_could_not_be_read_is_tried_again_and_not_called_bad(tmp_path, monkeypatch, caplog, fault):
    def fail(path, *arguments, really=Path.open, **options):
        if path.suffix == ".onnx":
            raise fault
        return really(path, *arguments, **options)

    put(tmp_path / "a/1/model.onnx", "one")
    watched = Watched(tmp_path)
    put(tmp_path / "a/2/model.onnx", "two")
    with monkeypatch.context() as patch:  # root, who runs CI, can read any file
        patch.setattr(Path, "open", fail)
        assert [watched.offered() for _ in range(4)] == [{("a", "1"): "one"}] * 4
    (message,) = caplog.messages
    assert message.startswith("model not loaded yet, and will be tried again")
    assert "usable" not in message
    watched.offered()
    assert (watched.offered()["a", "2"], watched.store.catalog.failed) == ("two", ())


def test_a_model_that_comes_later_takes_its_memory_from_the_decode_budget(tmp_path):
    put(tmp_path / "a.onnx", "one")
    service, watcher, _ = single_process([tmp_path], Settings(memory_mb=1e6, decode_budget_mb=3, cores=1, poll_s=999))
    with contextlib.closing(watcher):
        for name in "bc":
            put(tmp_path / f"{name}.onnx", name, ballast=1)  # 0.75 MB
        for _ in range(2):
            watcher.poll()
        assert (list(service.store.versions), watcher.catalog.failed) == (["a", "b"], (("c", "1"),))
        (tmp_path / "b.onnx").unlink()
        for _ in range(6):
            watcher.poll()
        assert (list(service.store.versions), watcher.catalog.failed) == (["a", "c"], ())
