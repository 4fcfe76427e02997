import json
import shutil

import pytest
from PIL import Image

from convserve import Classifier, train
from convserve.datasets import read_dataset
from convserve.errors import DataError
from convserve.evaluation import evaluate
from convserve.model import fingerprints
from convserve_export.command import command as export

QUICK = {"arch": "linear", "epochs": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def model(paint, tmp_path_factory):
    return train(paint, tmp_path_factory.mktemp("run"), **QUICK).model


def scored(model, data):
    return evaluate(Classifier(model), read_dataset(data).splits["all"])


def test_on_its_own_folder_a_model_scores_what_its_card_states(model, paint):
    result, stated = scored(model, paint), Classifier(model).card.accuracy
    assert (result.trained_on, result.images, result.confidence) == (48, stated.images, stated.confidence)


def test_an_image_is_known_by_its_pixels_in_another_format(model, paint, tmp_path):
    for file in shutil.copytree(paint, tmp_path / "bmp").glob("*/*.png"):
        with Image.open(file) as image:
            image.save(file.with_suffix(".bmp"))
        file.unlink()
    assert scored(model, tmp_path / "bmp").trained_on == 48


def test_an_image_is_known_by_its_file_after_exports_that_change_its_pixels(model, paint, tmp_path):
    export(str(model.parent), tmp_path / "same.onnx")
    export(str(tmp_path / "same.onnx"), tmp_path / "cropped.onnx", crop_fraction=0.8)
    assert scored(tmp_path / "cropped.onnx", paint).trained_on == 48


def test_images_with_no_file_of_their_own_are_known_by_their_pixels(fit, tmp_path):
    images = [bytes([number] * 256) for number in range(20)]
    header = b"".join(number.to_bytes(4) for number in (0x803, 20, 16, 16))
    (tmp_path / "train-images-idx3-ubyte").write_bytes(header + b"".join(images))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes((0x801).to_bytes(4) + (20).to_bytes(4) + bytes([0, 1] * 10))
    card = fit(tmp_path, arch="linear", epochs=1).card
    known, samples = fingerprints.Fingerprints(card.trained_on), read_dataset(tmp_path).splits["train"]
    assert sum(fingerprints.of_pixels(each.pixels) in known for each in samples) == card.provenance["training_images"]


def test_copies_of_training_images_are_left_out_of_the_stated_figure(paint, noisy_folders, tmp_path):
    shutil.copytree(paint, tmp_path / "data/train")
    shutil.copytree(paint / "red", noisy_folders(tmp_path / "data/test", each=2, seed=1) / "red/copies")
    model = train(tmp_path / "data", tmp_path / "run", **QUICK)
    assert Classifier(model).card.accuracy.images == 6
    assert json.loads((tmp_path / "run/report.json").read_text())["trained_on"] == 19
    with pytest.raises(DataError, match="trained on all 57"):
        scored(model, paint)


@pytest.mark.parametrize("copies", [["test"], ["val", "test"]])
def test_if_all_are_copies_held_out_images_are_scored(paint, tmp_path, copies):
    for split in ("train", *copies):
        shutil.copytree(paint, tmp_path / "data" / split)
    stated = Classifier(train(tmp_path / "data", tmp_path / "run", **QUICK)).card.accuracy
    assert (stated.images, stated.data) == (9, "data, held out for validation")
