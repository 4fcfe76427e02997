"""`train` with pretrained networks and few options. Tiny networks stand in for the two from the hub."""

import csv
import json
import shutil

import numpy as np
import pytest

from convserve import Classifier, export, layer_report, train
from convserve.errors import ModelError
from convserve.explain.inspector import Inspector
from convserve.imaging.preprocess import to_pixels
from convserve_export.from_torch import exporter
from convserve_training import planning, run
from convserve_training.cascading import Answers, Routing
from convserve_training.checkpoint import Checkpoint
from kit import COLOURS, encode, serving

PLANTED = {"red/green 0.png": "green", "green/blue 0.png": "blue", "blue/red 0.png": "red"}
PLANTED |= {"red/blue 1.png": "blue", "green/red 1.png": "red", "blue/green 1.png": "green"}


@pytest.fixture(scope="module", autouse=True)
def _no_hub(backbones):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "SMALL_BACKBONE", backbones["cnn"])
        patch.setattr(planning, "LARGE_BACKBONE", backbones["vit"])
        yield


def noisy(colour, seed):
    return encode(np.random.default_rng(seed).normal(colour, 20, (16, 16, 3)).clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module")
def data(tmp_path_factory, noisy_folders):
    """Three common classes with six wrong labels among them, and a rare one."""
    folder = noisy_folders(tmp_path_factory.mktemp("data") / "paint", each=30)
    for name, true in PLANTED.items():
        (folder / true / name.partition(" ")[2]).rename(folder / name)
    (folder / "yellow").mkdir()
    for number in range(6):
        (folder / f"yellow/{number}.png").write_bytes(noisy((220, 220, 30), number))
    return folder


@pytest.fixture(scope="module")
def cascade(data, tmp_path_factory, _no_hub):
    """Random weights give neither network an edge, so the routing is set here. test_cascading.py tests the choice."""
    out = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Answers, "route", lambda *_: Routing(0.5, average=False))
        train(data, out, pretrained=True, size=32, device="cpu")
    return out


@pytest.fixture(scope="module")
def report(cascade):
    return json.loads((cascade / "report.json").read_text())


def test_few_images_are_all_learnt_and_all_scored_by_cross_validation(cascade, report):
    card = Classifier(cascade).card
    assert (card.provenance["training_images"], card.accuracy.images) == (96, 96)
    assert card.accuracy.data == "paint, cross-validated"
    assert card.accuracy.top1 == pytest.approx(90 / 96, abs=0.011)  # the wrong labels count as mistakes
    assert card.accuracy.interval[0] < card.accuracy.top1 < card.accuracy.interval[1]
    assert (len(report["tried"]), report["tried"][-1]["top1"]) == (4, card.accuracy.top1)


def test_a_rare_class_is_learnt_but_its_recall_is_too_few_to_tell(cascade, report):
    assert Classifier(cascade).predict(noisy((220, 220, 30), 99))[0].label == "yellow"
    assert [report["classes"][-1][key] for key in ("label", "images", "recall_interval")] == ["yellow", 6, None]
    assert "too few to tell" in (cascade / "report.html").read_text()
    assert "has 30 training images and 'yellow' has 6" in report["findings"][0]


def test_the_planted_wrong_labels_head_the_table_of_all_images(cascade, data):
    rows = list(csv.DictReader((cascade / "suspect-labels.csv").read_text().splitlines()))
    assert {row["path"]: row["answer"] for row in rows[:6]} == {str(data / at): true for at, true in PLANTED.items()}
    assert len(rows) == 96


def test_the_larger_network_answers_only_where_the_cnn_is_unsure(cascade, backbones, tmp_path):
    state = Checkpoint.load(cascade)
    assert (state.recipe.arch, state.second.recipe.arch) == (backbones["cnn"], backbones["vit"])
    export(
        state.source().network,
        tmp_path / "cnn.onnx",
        labels=state.card.labels,
        size=32,
        resize="stretch",
        mean=state.recipe.mean,
        std=state.recipe.std,
    )
    pixels = np.array([to_pixels(noisy((red, 250 - red, 30), red), state.card.resize) for red in range(30, 221, 5)])
    first, second, served = (
        Classifier(model, engine="onnxruntime").run(pixels)
        for model in (tmp_path / "cnn.onnx", cascade / "fp32.onnx", cascade)
    )
    unsure = np.diff(np.sort(first)[:, -2:]) < 0.5
    assert 0 < unsure.sum() < len(pixels)
    np.testing.assert_allclose(served, np.where(unsure, second, first), atol=1e-3)


def test_both_stages_have_feature_maps(cascade):
    classifier, layers = Classifier(cascade, engine="onnxruntime"), layer_report(cascade)["layers"]
    inspector, pixels = Inspector(classifier), to_pixels(noisy((220, 220, 30), 99), classifier.card.resize)
    stem = next(layer for layer in layers if layer["op"] == "Conv")
    assert list(inspector.feature_maps(pixels, stem["name"])[1].shape) == stem["output_shape"]
    dense = next(layer for layer in layers if layer["name"].endswith("blocks.0.mlp.fc1"))
    layout, maps = inspector.token_maps(*inspector.feature_maps(pixels, dense["name"], dense["stage"]))
    assert (layout, maps.shape) == ("tokens", (dense["output_shape"][-1], 2, 2))


def test_a_run_folder_is_served_as_one_model_though_it_holds_two_files(cascade):
    assert sorted(path.name for path in cascade.glob("*.onnx")) == ["fp32.onnx", "model.onnx"]
    with serving(cascade) as server:
        assert server.get("/models/fp32").status == 404
        answers = [server.post("/predict", noisy(colour, 0)).json for colour in COLOURS.values()]
    assert [answer["predictions"][0]["label"] for answer in answers] == [*COLOURS]


def test_a_cross_validated_run_resumes_to_the_same_model(cascade, data, fit, tmp_path):
    """It is stopped as the larger network is about to be tried, when only the first is in its checkpoint."""

    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("convserve_training.stages.plan_second", stop)
        with pytest.raises(KeyboardInterrupt):
            train(data, tmp_path, pretrained=True, size=32, device="cpu")
    assert (Checkpoint.load(tmp_path).second, (tmp_path / "model.onnx").exists()) == (None, False)
    resumed, unbroken = fit(data, tmp_path, resume=True), Checkpoint.load(cascade)
    assert (resumed.groups, resumed.history[0].val_top1) == (unbroken.groups, unbroken.history[0].val_top1)
    for name, weight in unbroken.weights.items():
        np.testing.assert_allclose(resumed.weights[name], weight, atol=1e-5)


def test_a_run_that_replaces_a_cascade_leaves_no_float_model_of_it(cascade, paint, tmp_path):
    out = shutil.copytree(cascade, tmp_path / "run")
    train(paint, out, arch="linear", epochs=1, overwrite=True, device="cpu")
    assert [path.name for path in out.glob("*.onnx")] == ["model.onnx"]


def test_no_larger_network_is_loaded_if_the_cnn_makes_no_mistakes(paint, fit, monkeypatch, capsys):
    monkeypatch.setattr(planning, "LARGE_BACKBONE", "no such network")
    assert fit(paint, pretrained=True, size=32).recipe.prefer == "speed"
    assert "No larger network is tried: with 0 held-out images wrong" in capsys.readouterr().err


def test_prefer_does_not_go_with_a_named_network(paint, fit):
    with pytest.raises(ModelError, match="--prefer chooses among pretrained networks"):
        fit(paint, arch="small", prefer="accuracy")


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    """900x300 images, of which half have a spot near the left or the right end."""
    folder, random = tmp_path_factory.mktemp("strips"), np.random.default_rng(0)
    for number in range(40):
        pixels = random.integers(100, 140, (15, 45, 3), np.uint8).repeat(20, axis=0).repeat(20, axis=1)
        if number % 2:
            top, left = random.integers(0, 220), random.choice([20, 800])
            pixels[top : top + 80, left : left + 80] = (250, 10, 10)
        (place := folder / ("clean", "spotted")[number % 2]).mkdir(exist_ok=True)
        (place / f"{number}.jpg").write_bytes(encode(pixels, "JPEG"))
    return folder


@pytest.mark.parametrize(
    ("resize", "said", "learns"),
    [
        (None, "the whole of each image, stretched to 256x96.", True),
        ("pad", "the whole of each image, padded with grey to 256x96.", True),
        ("crop", "the middle of each image, cropped to 160x160: 30% of a 900x300 image.", False),
    ],
    ids=["default", "pad", "crop"],
)
def test_a_spot_near_the_end_of_a_strip_is_seen_unless_a_crop_is_asked_for(
    strips, fit, capsys, monkeypatch, resize, said, learns
):
    monkeypatch.setattr(run, "second_stage", lambda *_: [])
    top1 = fit(strips, resize=resize).history[0].val_top1
    assert f"The model sees {said}" in capsys.readouterr().err
    assert top1 == 1 if learns else top1 < 0.75


def test_the_cnns_heat_map_needs_no_occlusion_and_finds_the_spot(strips, fit, monkeypatch, tmp_path):
    monkeypatch.setattr(run, "second_stage", lambda *_: [])
    exporter.export(fit(strips).source(), tmp_path / "cnn.onnx")
    classifier = Classifier(tmp_path / "cnn.onnx", engine="onnxruntime")
    inspector = Inspector(classifier)
    for path in sorted((strips / "spotted").iterdir()):
        pixels = to_pixels(path, classifier.card.resize)
        method, heat = inspector.heat_map(pixels, classifier.card.labels.index("spotted"))
        hottest, reddest = (each.max(axis=0).argmax() / each.shape[1] for each in (heat, pixels[..., 0]))
        assert (method, hottest) == ("class_activation", pytest.approx(reddest, abs=0.15))


@pytest.mark.parametrize("options", [{"pretrained": True, "size": 32}, {"arch": "linear", "epochs": 10}])
def test_an_image_may_have_any_number_of_labels(tmp_path, options):
    def colour(number):
        return [220 if number >> bit & 1 else 30 for bit in range(3)]

    rows = [f"{number}.png,{number & 1},{number >> 1 & 1},{number >> 2 & 1}" for number in range(96)]
    for number in range(96):
        (tmp_path / f"{number}.png").write_bytes(noisy(colour(number), number))
    (tmp_path / "labels.csv").write_text("\n".join(["path,red,green,blue", *rows]))
    result = train(tmp_path / "labels.csv", tmp_path / "run", device="cpu", **options)
    frame = Classifier(result).predict([noisy(colour(number), 999) for number in (0, 2, 5, 7)]).to_dataframe()
    assert list(map(sorted, frame.labels)) == [[], ["green"], ["blue", "red"], ["blue", "green", "red"]]
    assert result.accuracy.map == 1
