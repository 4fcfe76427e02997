"""Several sources, and runs that start from an earlier one."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import convserve
from convserve.datasets import Dataset, Sample, merged
from convserve.errors import DataError
from convserve.model.fingerprints import Fingerprints, of_file
from convserve_training import planning, stage_graphs
from convserve_training.checkpoint import Checkpoint
from convserve_training.device_model import DeviceModel
from kit import encode


@pytest.fixture
def amber(tmp_path):
    """A source with one new class, whose name sorts before the old ones."""
    random, folder = np.random.default_rng(5), tmp_path / "more" / "amber"
    folder.mkdir(parents=True)
    for number in range(20):
        pixels = np.clip(random.normal((220, 220, 30), 30, (16, 16, 3)), 0, 255).astype(np.uint8)
        (folder / f"{number}.png").write_bytes(encode(pixels))
    return folder.parent


def source(**splits):
    return Dataset("d", {split: [Sample(Path(path), name) for path, name in rows] for split, rows in splits.items()})


def contents(dataset):
    return {split: [(str(each.path), each.name) for each in part] for split, part in dataset.splits.items()}


def test_a_source_without_splits_is_for_training_and_takes_the_earlier_spellings():
    old, new = (
        source(train=[("1", "sea_lion"), ("2", "a")], test=[("3", "a")]),
        source(all=[("4", "Sea Lion"), ("5", "A")]),
    )
    assert contents(merged([old, new])) == {
        "train": [("1", "sea_lion"), ("2", "a"), ("4", "sea_lion"), ("5", "A")],
        "test": [("3", "a")],
    }
    assert contents(merged([new], classes=["sea-lion"])) == {"all": [("4", "sea-lion"), ("5", "A")]}


def test_a_file_in_two_sources_has_the_label_of_the_last():
    old, corrections = source(all=[("1", "cat"), ("2", "cat")]), source(all=[("2", "dog")])
    assert contents(merged([old, corrections])) == {"all": [("1", "cat"), ("2", "dog")]}


def test_a_copy_in_a_later_source_corrects_the_label_and_keeps_the_split_and_the_group(tmp_path, capsys):
    for name, content in {"old": "one", "other": "two", "copy": "one", "new": "six"}.items():
        (tmp_path / name).write_text(content)
    other, old = Sample(tmp_path / "other", "cat"), Sample(tmp_path / "old", "cat", group="Tom")
    copy, new = Sample(tmp_path / "copy", "dog"), Sample(tmp_path / "new", "dog")
    dataset = merged([Dataset("d", {"train": [other], "test": [old]}), Dataset("captures", {"all": [copy, new]})])
    assert dataset.splits == {"train": [other, new], "test": [copy._replace(group="Tom")]}
    assert "captures gives other labels to 1 images" in capsys.readouterr().err


def test_one_multi_label_source_makes_them_all_so():
    tagged = Dataset("t", {"all": [Sample(Path("2"), "").tagged(["Sea", "sun"])]})
    assert [each.tags for each in merged([source(all=[("1", "sea")]), tagged]).splits["all"]] == [
        ("sea",),
        ("sea", "sun"),
    ]


def test_only_new_images_are_computed_and_the_model_is_that_of_a_fresh_run(
    paint, amber, backbones, tmp_path, monkeypatch
):
    monkeypatch.setattr(planning, "SMALL_BACKBONE", backbones["cnn"])
    monkeypatch.setattr(planning, "LARGE_BACKBONE", backbones["cnn"])
    first = convserve.train(paint, tmp_path / "first", prefer="accuracy", size=32, device="cpu")
    computed, outputs = [], DeviceModel.outputs
    monkeypatch.setattr(
        DeviceModel,
        "outputs",
        lambda self, images, *rest: computed.extend(images.samples) or outputs(self, images, *rest),
    )
    monkeypatch.setattr(stage_graphs, "export", lambda *_: pytest.fail("exported again"))
    second = convserve.train([paint, amber], tmp_path / "second", from_run=first, device="cpu")

    assert second.labels == [*first.labels, "amber"] == ["blue", "green", "red", "amber"]
    assert sorted(sample.path for sample in computed) == sorted(amber.glob("*/*"))
    assert second.accuracy.images == 77
    exported = convserve.export(tmp_path / "second", tmp_path / "anew.onnx")
    for path in (amber / "amber" / "0.png", paint / "red" / "0.png"):
        ours, anew = (convserve.Classifier(each).predict(path)[0] for each in (second, exported.path))
        assert ours.label == anew.label == path.parent.name
        assert ours.probability == pytest.approx(anew.probability, abs=0.01)


def test_a_graph_for_one_label_is_not_reused_for_several(paint, backbones, tmp_path):
    first = convserve.train(paint, tmp_path / "first", arch=backbones["cnn"], size=32, device="cpu")
    second = convserve.train(paint, tmp_path / "second", from_run=first, multi_label=True, device="cpu")
    last = {node.op_type for node in onnx.load(second.model).graph.node if "probabilities" in node.output}
    assert last == {"Sigmoid"}


def held_out(checkpoint, *folders):
    trained = Fingerprints(checkpoint.card.trained_on)
    return {path for folder in folders for path in folder.rglob("*.png") if of_file(path.read_bytes()) not in trained}


def test_a_trained_network_goes_on_from_its_weights_and_holds_out_the_same_images(paint, amber, fit, tmp_path):
    first = fit(paint, tmp_path / "first", arch="small", epochs=8, seed=3)
    second = fit([paint, amber], tmp_path / "second", from_run=tmp_path / "first", seed=4, learning_rate=1e-9)
    assert (second.recipe.arch, second.epochs_done) == ("small", 2)
    assert len(held_out(first, paint)) == 9
    assert held_out(second, paint) == held_out(first, paint)
    assert len(held_out(second, amber)) == 3
    assert torch.cosine_similarity(second.weights["head.weight"][:3], first.weights["head.weight"]).min() > 0.9
    resumed = fit([paint, amber], tmp_path / "second", resume=True)
    assert (resumed.card.labels, resumed.roles) == (second.card.labels, second.roles)


def test_a_test_image_that_comes_back_as_new_data_is_not_trained_on(noisy_folders, fit, tmp_path):
    data = tmp_path / "data"
    noisy_folders(data / "train"), noisy_folders(data / "test", each=4, seed=1)
    first = fit(data, tmp_path / "first", arch="hog")
    shutil.copytree(data / "test" / "red", tmp_path / "captured" / "red")
    for sources in ([data], [data / "train"]):
        second = fit([*sources, tmp_path / "captured"], from_run=tmp_path / "first")
        assert len(held_out(second, tmp_path / "captured")) == 4
        assert second.card.provenance["training_images"] <= first.card.provenance["training_images"]


def test_roles_outlast_a_run_that_lacks_the_images(noisy_folders, paint, fit, tmp_path):
    """The third run gets the first one's test images to train on, and its training images among those to score."""
    data = tmp_path / "data"
    noisy_folders(data / "train", each=8, seed=3), noisy_folders(data / "test", each=4, seed=1)
    first = fit([paint, data], tmp_path / "first", arch="linear", epochs=1)
    fit(paint, tmp_path / "second", from_run=tmp_path / "first")
    shutil.copytree(data / "train", tmp_path / "last" / "test")
    shutil.copytree(paint, tmp_path / "last" / "train")
    third = fit([tmp_path / "last", data / "test"], from_run=tmp_path / "second")

    assert len(held_out(third, data / "test")) == 12
    learnt = {path for path in data.glob("train/*/*") if role(first, path) == "train"}
    assert learnt
    assert held_out(third, data / "train") == set(data.glob("train/*/*")) - learnt


def role(checkpoint, path):
    return checkpoint.roles[of_file(path.read_bytes())[:10].hex()]


def test_a_cross_validated_run_with_a_val_split_can_go_on_with_epochs(noisy_folders, fit, tmp_path):
    noisy_folders(tmp_path / "data/train", each=7), noisy_folders(tmp_path / "data/val", each=2, seed=1)
    fit(tmp_path / "data", run := tmp_path / "run", arch="hog")
    second = fit(tmp_path / "data", run, from_run=run, overwrite=True, epochs=1)
    assert (second.epochs_done, second.card.provenance["training_images"]) == (1, 18)


def test_colour_images_may_follow_grey_ones(paint, amber, fit, tmp_path):
    for path in shutil.copytree(paint, tmp_path / "grey").glob("*/*"):
        Image.open(path).convert("L").save(path)
    assert fit(tmp_path / "grey", tmp_path / "first", arch="linear", epochs=1).card.resize.channels == 1
    second = fit([tmp_path / "grey", amber], from_run=tmp_path / "first", epochs=1)
    assert second.card.resize.channels == len(second.recipe.mean) == 3


def test_what_cannot_be_continued_is_refused_with_the_remedy(paint, amber, fit, tmp_path):
    first = fit(paint, run := tmp_path / "first", arch="hog")
    with pytest.raises(DataError, match=r"no training image of 'blue', 'green'.*give its data"):
        fit([amber, shutil.copytree(paint / "red", tmp_path / "reds" / "red").parent], from_run=run)
    dataclasses.replace(Checkpoint.load(run), roles=None).save(run)
    with pytest.raises(DataError, match=r"does not record which images it held out.*--resume"):
        fit([paint, amber], from_run=run)
    assert first.roles
