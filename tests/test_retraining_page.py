"""The loop of docs/retraining.md, by its own commands, on photos of flowers."""

import shutil

import pytest

from convserve import Classifier
from kit import wait_for
from manual import Reader

pytestmark = pytest.mark.real_data

KNOWN = ["daisy", "roses", "sunflowers"]


def test_a_model_learns_a_class_that_it_met_in_service(real_data, tmp_path):
    flowers = real_data("flowers")
    for split, each in (("train", 30), ("val", 10)):
        for name in KNOWN:
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for path in sorted((flowers / split / name).iterdir())[:each]:
                shutil.copy(path, folder)
    traffic, later = (sorted((flowers / split / "tulips").iterdir())[:40] for split in ("train", "val"))
    shutil.copy(later[0], tmp_path / "tulip.jpg")

    def answers(paths):
        return [reader.server.post("/models/flowers/predict", path.read_bytes()).json for path in paths]

    with Reader("docs/retraining.md", tmp_path) as reader:
        reader.run_through("convserve serve")
        unsure = sum(answer["decision"] != "accept" for answer in answers(traffic))
        assert unsure >= 15
        wait_for(lambda: len(list(tmp_path.glob("captures/flowers/guessed/*/*.jpg"))) >= unsure)
        assert "tulips" in reader.run_through("convserve compare")
        assert Classifier(tmp_path / "run2").card.labels == [*KNOWN, "tulips"]

        reader.run_through("cp run2/model.onnx")
        wait_for(lambda: reader.server.post("/models/flowers/predict?version=2", later[0].read_bytes()).status == 200)
        assert '"version":"2"' in reader.run_through("curl")
        assert answers(later[:1])[0]["version"] == "1"

        reader.run_through("echo 2")
        wait_for(lambda: answers(later[:1])[0]["version"] == "2")
        assert sum(answer["predictions"][0]["label"] == "tulips" for answer in answers(later)) >= 24
