"""`train`, `optimize`, `eval` and `serve`, in turn on one folder, as the README shows them."""

import json
import shutil

import pytest

from convserve import Classifier
from kit import convserve, serving

pytestmark = pytest.mark.real_data


def test_every_step_states_an_accuracy_that_new_images_bear_out(real_data, tmp_path):
    photos, new, run, fast = (
        tmp_path / "photos",
        real_data("cifar10") / "test",
        tmp_path / "run",
        tmp_path / "fast.onnx",
    )
    for folder in (real_data("cifar10") / "train").iterdir():
        (photos / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:60]:
            shutil.copy(path, photos / folder.name)
    convserve("train", photos, "--out", run, "--arch", "small", "--epochs", 15)
    card = Classifier(run / "model.onnx").card
    stated, learnt = card.accuracy, card.provenance["training_images"]
    assert learnt + stated.images == 600
    assert 90 <= stated.images < 100  # 15%, and the near-duplicates of those

    for options in ([], ["--force"]):
        done = convserve("optimize", run / "model.onnx", "--data", photos, "--out", fast, *options)
        assert f"Left out {learnt} images" in done.stderr
        assert Classifier(fast).card.accuracy.top1 <= stated.top1
    again, memorised, fresh = (
        json.loads(convserve("eval", fast, *arguments, "--json").stdout)
        for arguments in ([photos, "--record"], [photos, "--include-training"], [new])
    )
    assert (again["images"], again["trained_on"]) == (stated.images, learnt)
    assert fresh["images"] + fresh["trained_on"] == 10_000
    with serving(fast) as server:
        served, reference = server.get("/models/fast").json["accuracy"], server.metric("convserve_reference_confidence")
    assert served["top1"] == pytest.approx(fresh["top1"], abs=0.105)  # the 95% interval of 90 images
    assert reference == pytest.approx(fresh["confidence"], abs=0.05)
    assert memorised["top1"] > fresh["top1"] + 0.25
