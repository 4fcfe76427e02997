"""Staging, promotion and roll-back, through the model folder."""

import json
import logging
import shutil

import pytest

from convserve.errors import ConvserveError
from convserve_service.models.store import ModelStore
from convserve_service.models.watcher import ModelWatcher
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters
from kit import colour_model, plain, serving, wait_for

FLOWERS, MORE, CIFAR = ["daisy", "rose", "tulip"], ["tulip", "rose", "iris"], ["airplane", "bird", "cat"]


class Folder:
    """One model's folder, and a server on it that polls when the test asks what is live."""

    def __init__(self, root):
        self.root = root

    def put(self, version, labels):
        (self.root / "m" / str(version)).mkdir(parents=True, exist_ok=True)
        colour_model(self.root / ".draft", labels).replace(self.root / "m" / str(version) / "model.onnx")
        return self

    def remove(self, version):
        shutil.rmtree(self.root / "m" / str(version))
        return self

    def pin(self, text, encoding="utf-8"):
        (self.root / "m" / ".draft").write_text(f"{text}\n", encoding)
        (self.root / "m" / ".draft").replace(self.root / "m" / "live")
        return self

    def start(self):
        self.store = ModelStore(Settings(), SharedCounters())
        self.watcher = ModelWatcher([self.root], self.store, interval_s=1)
        self.watcher.load_all()
        return self

    def live(self):
        self.watcher.poll()
        self.watcher.poll()
        return self.store.get("m").version

    def live_after_restart(self):
        return Folder(self.root).start().store.get("m").version


@pytest.fixture
def folder(tmp_path, caplog):
    caplog.set_level(logging.INFO, "convserve")
    return Folder(tmp_path).put(2, FLOWERS).start()


def test_a_version_is_staged_promoted_and_rolled_back(folder):
    assert folder.pin(2).put(10, MORE).live() == folder.live_after_restart() == "2"
    assert folder.store.get("m", "10").classifier.card.labels == MORE
    assert folder.pin("v10\r", "utf-16").live() == folder.live_after_restart() == "10"
    assert folder.pin(2).live() == "2"
    (folder.root / "m" / "live").unlink()
    assert (folder.live(), folder.store.catalog.failures) == ("10", 0)


def test_changed_labels_and_indices_are_logged_by_name(folder, caplog):
    folder.put(3, FLOWERS).live()
    folder.put(4, MORE).live()
    folder.pin(3).live()
    same, changed, back = caplog.records
    assert (same.levelname, same.fields["live"], "labels_added" in same.fields) == ("INFO", True, False)
    changes = {"labels_added": ["iris"], "labels_removed": ["daisy"], "labels_moved": ["tulip: 2 -> 0"]}
    assert (changed.levelname, changed.message) == ("WARNING", "model loaded")
    assert changes.items() <= changed.fields.items()
    assert (back.message, back.fields["version"], back.fields["previous"]) == ("model is live", "3", "4")
    assert back.fields["labels_moved"] == ["tulip: 0 -> 2"]


def test_an_unrelated_version_waits_to_be_promoted_even_after_a_restart(folder, caplog):
    assert folder.put(10, CIFAR).live() == folder.live_after_restart() == "2"
    assert caplog.messages[0] == caplog.messages[1]
    assert caplog.messages[0].endswith(f"to promote it, write 10 into {folder.root / 'm' / 'live'}")
    assert folder.store.get("m", "10").classifier.card.labels == CIFAR
    assert folder.put(3, [label.title() for label in FLOWERS]).put(11, CIFAR).live() == "3"
    assert folder.live_after_restart() == "3"
    assert folder.pin(10).live() == folder.live_after_restart() == "10"


@pytest.mark.parametrize(("labels", "pin"), [(CIFAR, None), (MORE, 2)])
def test_removing_the_live_version_does_not_promote_a_staged_one(folder, caplog, labels, pin):
    if pin:
        folder.pin(pin)
    assert folder.put(3, labels).remove(2).live() == folder.live() == "2"
    assert sum("stays live without its file" in message for message in caplog.messages) == 1
    assert folder.pin(3).live() == "3"
    assert [model.version for model in folder.store.every()] == ["3"]


def test_removing_the_pinned_version_rolls_back_and_not_forward(folder):
    assert folder.pin(3).put(3, MORE).put(4, MORE).live() == "3"
    assert folder.remove(3).live() == folder.live_after_restart() == "2"


@pytest.mark.parametrize("pinned", [False, True])
def test_an_unrelated_file_over_the_live_one_waits_to_be_promoted(folder, caplog, pinned):
    if pinned:
        folder.pin(2).live()
    folder.put(2, CIFAR).live()
    assert (folder.store.get("m").classifier.card.labels, folder.store.catalog.failed) == (FLOWERS, (("m", "2"),))
    assert "'airplane', 'bird', 'cat' in place of 'daisy'" in caplog.messages[-1]
    folder.pin(2).live()
    assert (folder.store.get("m").classifier.card.labels, folder.store.catalog.failed) == (CIFAR, ())


@pytest.mark.parametrize("text", ["", "latest", "9", "3" * 2000])
def test_a_live_file_that_names_no_version_changes_nothing(folder, caplog, text):
    assert folder.pin(text).put(3, MORE).live() == folder.live() == "2"
    assert (folder.store.catalog.failed, folder.store.catalog.failures) == ((("m", "live"),), 1)
    assert "no version that can be served" in caplog.messages[-1]
    assert (folder.pin(3).live(), folder.store.catalog.failed) == ("3", ())


def test_start_up_never_guesses_what_a_garbled_live_file_means(folder):
    with pytest.raises(ConvserveError, match="holds 'latest'"):
        folder.pin("latest").live_after_restart()


def test_a_live_file_that_is_being_written_lets_no_version_through(folder):
    folder.put(3, MORE)
    for text in ("", "2 ", "2"):
        folder.pin(text).watcher.poll()
        assert folder.store.get("m").version == "2"
    assert folder.live() == "2"


@pytest.mark.parametrize("workers", [1, 2])
def test_every_process_and_protocol_follows_the_live_file(tmp_path, workers):
    def answers(path="/predict"):
        return {server.post(path, plain("red")).json["predictions"][0]["label"] for _ in range(4)}

    folder = Folder(tmp_path / "models").put(1, FLOWERS).pin(1)
    options = ["--poll-s", 0.02, "--cores", 2, "--workers", workers]
    with (tmp_path / "log").open("w") as log, serving(folder.root, *options, stderr=log) as server:
        folder.put(2, MORE)
        wait_for(lambda: server.get("/models/m?version=2").status == 200)
        assert (answers(), answers("/predict?version=2")) == ({"daisy"}, {"tulip"})
        assert next(iter(server.post("/predictions/m", plain("red")).json)) == "daisy"
        (listed,) = server.get("/models").json["models"]
        assert (listed["version"], listed["versions"]) == ("1", ["1", "2"])
        assert server.get("/models/m?version=2").json["live"] == "1"
        for version, label in (("2", "tulip"), ("1", "daisy")):
            folder.pin(version)
            wait_for(lambda version=version: server.metric("convserve_model_live", version=version))
            assert (answers(), server.metric("convserve_model_live")) == ({label}, 1)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(line["message"], line["version"], line["labels_added"]) for line in lines] == [
        ("model loaded", "2", ["iris"]),
        ("model is live", "2", ["iris"]),
        ("model is live", "1", ["daisy"]),
    ]
