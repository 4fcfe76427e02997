import json
import shutil

import pytest
import torch

from convserve import Classifier
from convserve.errors import DataError
from convserve_training.augmentation import augment
from convserve_training.checkpoint import Checkpoint
from convserve_training.data import find_splits
from convserve_training.run import Choices, train
from kit import COLOURS, colour_folders, convserve, plain, serving


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The data, the run, and what the command printed."""
    folder = tmp_path_factory.mktemp("training")
    data = colour_folders(folder / "data", each=20)
    (data / "red" / "broken.png").write_bytes(plain("red")[:60])
    return data, folder / "run", convserve("train", data, "--out", folder / "run", "--epochs", 6)


def test_a_run_leaves_a_model_that_has_learned(finished):
    _, run, done = finished
    assert sorted(path.name for path in run.iterdir()) == ["checkpoint.pt", "model.onnx", "report.json"]
    assert "broken.png: the PNG image is truncated" in done.stderr
    assert len(json.loads((run / "report.json").read_text())["epochs"]) == 6
    with serving(run) as server:
        assert [server.post("/predict", plain(name)).json["predictions"][0]["label"] for name in COLOURS] == [*COLOURS]
        assert server.get("/models/model").json["accuracy"]["top1"] == 1


def test_export_from_a_run_gives_the_same_model(finished, tmp_path):
    _, run, _ = finished
    convserve("export", run, "--out", tmp_path / "again.onnx")
    first, again = Classifier(run / "model.onnx"), Classifier(tmp_path / "again.onnx")
    assert again.card == first.card
    assert again.predict(plain((90, 80, 70))) == first.predict(plain((90, 80, 70)))


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(finished, tmp_path, monkeypatch):
    data, unbroken, _ = finished
    save = Checkpoint.save

    def save_then_stop(state, run):
        save(state, run)
        if len(state.history) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_then_stop)
        with pytest.raises(KeyboardInterrupt):
            train(data, tmp_path, Choices(epochs=6))
    train(data, tmp_path, Choices(), resume=True)
    resumed, expected = (Checkpoint.load(run).network.state_dict() for run in (tmp_path, unbroken))
    assert all(torch.equal(resumed[name], expected[name]) for name in expected)


def test_a_run_is_never_overwritten_or_resumed_as_another(finished, tmp_path):
    data, run, _ = finished
    before = (run / "checkpoint.pt").read_bytes()
    with pytest.raises(DataError, match="already holds a run"):
        train(data, run, Choices())
    with pytest.raises(DataError, match=r"--epochs is 9, but .* was started with 6"):
        train(data, run, Choices(epochs=9), resume=True)
    with pytest.raises(DataError, match="not those that"):
        train(colour_folders(tmp_path), run, Choices(), resume=True)
    assert (run / "checkpoint.pt").read_bytes() == before


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"format_version": Payload()}, tmp_path / "checkpoint.pt")
    with pytest.raises(DataError, match="not a convserve checkpoint"):
        Checkpoint.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_validation_is_held_out_of_every_class_and_never_from_the_test_split(tmp_path):
    colour_folders(tmp_path / "train", each=20)
    colour_folders(tmp_path / "test", each=3)
    splits = find_splits(tmp_path, seed=1)
    assert sorted(sample.name for sample in splits.val) == ["blue", "blue", "green", "green", "red", "red"]
    assert (len(splits.train), len(splits.test)) == (54, 9)
    assert not set(splits.val) & {*splits.train, *splits.test}
    assert splits == find_splits(tmp_path, seed=1) != find_splits(tmp_path, seed=2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: [shutil.rmtree(data / "train" / name) for name in ("red", "green")], "one class"),
        (lambda data: shutil.rmtree(data / "train" / "red"), "no class called 'red'"),
        (lambda data: shutil.rmtree(data / "train"), "no train folder"),
    ],
)
def test_unusable_data_stops_the_run_before_it_starts(tmp_path, spoil, message):
    for split in ("train", "test"):
        colour_folders(tmp_path / "data" / split)
    spoil(tmp_path / "data")
    with pytest.raises(DataError, match=message):
        train(tmp_path / "data", tmp_path / "run", Choices())
    assert not (tmp_path / "run").exists()


def test_augmentation_mirrors_only_when_allowed():
    torch.manual_seed(0)
    ramp = torch.arange(32, dtype=torch.uint8).view(1, 1, 32, 1).expand(200, 32, 32, 3)
    assert set(augment(ramp, flip=False)[:, 0, 10, 0].tolist()) == {8, 9, 10, 11, 12}
    assert set(augment(ramp, flip=True)[:, 0, 10, 0].tolist()) == {8, 9, 10, 11, 12, 19, 20, 21, 22, 23}


@pytest.mark.real_data
def test_real_photos_are_classified_over_http_by_a_model_trained_with_no_options(real_data, tmp_path):
    flowers = real_data("flowers")
    convserve("train", flowers, "--out", tmp_path)
    photos = sorted(flowers.glob("val/*/*"))
    with serving(tmp_path / "model.onnx") as server:
        labels = [server.post("/predict", photo.read_bytes()).json["predictions"][0]["label"] for photo in photos]
        stated = server.get("/models/model").json["accuracy"]["top1"]
    top1 = sum(label == photo.parent.name for label, photo in zip(labels, photos, strict=True)) / len(photos)
    print(f"top-1 {top1}")
    assert top1 == pytest.approx(stated)
    assert top1 >= 0.85
