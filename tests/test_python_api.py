import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import convserve
import kit
from convserve.cli import COMMANDS
from convserve.errors import DataError, ImageError, ModelError
from convserve.model.card import Thresholds
from kit import colour_folders, colour_model, plain, scene


def test_importing_loads_nothing_and_only_training_and_live_modules_need_torch():
    program = """
import sys, convserve
assert not {"numpy", "onnxruntime", "pydantic", "torch"} & set(sys.modules)
for name in set(convserve.__all__) - {"train"}:
    getattr(convserve, name)
assert not {"torch", "pandas", "matplotlib"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_type_checkers_are_told_the_same_names():
    stub = Path(convserve.__file__).with_suffix(".pyi").read_text().splitlines()
    assert {line.split()[-1]: line.split()[1] for line in stub if line} == convserve._HOMES


@pytest.mark.parametrize("name", ["export", "optimize", "evaluate", "compare"])
def test_each_function_has_the_defaults_of_its_command(name):
    module = COMMANDS[{"evaluate": "eval"}.get(name, name)][0]
    renamed = {"page": "html", "into_card": "record", "resize_filter": "filter"}
    options = inspect.signature(importlib.import_module(module).command).parameters
    expected = {renamed.get(key, key): each.default for key, each in options.items() if key != "as_json"}
    assert {
        key: each.default for key, each in inspect.signature(getattr(convserve, name)).parameters.items()
    } == expected


def test_predict_takes_a_folder_and_can_go_past_a_bad_file(colours, tmp_path):
    classifier, paint = convserve.Classifier(colours), colour_folders(tmp_path / "paint", each=1)
    (paint / "blue/bad.png").write_bytes(plain("red")[:50])
    with pytest.raises(ImageError, match=r"bad\.png"):
        classifier.predict(paint)
    answers = classifier.predict(str(paint), top_k=2, keep_going=True)
    printed = kit.convserve("predict", colours, paint, "--json", "--top-k", 2, status=1).stdout.splitlines()
    assert json.loads(answers.to_json()) == list(map(json.loads, printed))
    assert json.loads(answers[0].to_json()) == json.loads(printed[0])
    assert (answers[1], answers[1].error.code, answers[0].error) == ([], "damaged_image", None)
    frame = answers.to_dataframe()
    assert list(frame) == ["path", "label", "probability", "index", "label_2", "probability_2", "error"]
    assert list(frame.path) == [
        str(paint / name) for name in ("blue/0.png", "blue/bad.png", "green/0.png", "red/0.png")
    ]
    assert (list(frame.label.fillna("")), list(frame.error.notna())) == (["blue", "", "green", "red"], [0, 1, 0, 0])


def test_a_folder_always_gives_a_list(colours, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    classifier, red = convserve.Classifier(colours), colour_folders(tmp_path / "paint", each=1) / "red"
    assert [answer.path for answer in classifier.predict(red)] == [str(red / "0.png")]
    packed = shutil.make_archive(tmp_path / "red", "tar", red)
    assert [answer.path for answer in classifier.predict([plain("blue"), packed])] == [None, f"{packed}/0.png"]
    assert classifier.predict([]).to_dataframe().empty
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match="no images"):
        classifier.predict(tmp_path / "empty")


def test_a_frame_has_decisions_and_labels(tmp_path):
    model = colour_model(tmp_path / "m.onnx", multi_label=True, thresholds=Thresholds(accept=0.7))
    frame = convserve.Classifier(model).predict(plain((250, 220, 0))).to_dataframe()
    assert (frame.decision[0], frame.labels[0]) == ("accept", ["red", "green"])


@pytest.mark.filterwarnings("ignore:.*weight_norm.*")
def test_a_live_module_is_exported_and_left_as_it_was(tmp_path):
    torch.manual_seed(0)
    layers = nn.utils.weight_norm(nn.Conv2d(3, 4, 3)), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(1)
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 2))
    network(torch.rand(4, 3, 6, 10)).sum().backward()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    mean, labels = torch.tensor([0.4, 0.5, 0.6]), {"dog": 1, "cat": 0}
    result = convserve.export(
        nn.DataParallel(network), str(tmp_path / "m.onnx"), labels=labels, size="10x6", mean=mean, std=0.25
    )
    assert (result.path, result.card.labels) == (tmp_path / "m.onnx", ["cat", "dog"])
    assert network.training
    assert all(torch.equal(value, before[name]) for name, value in network.state_dict().items())
    image = np.array(scene(10, 6))
    expected = network.eval()(((torch.tensor(image) / 255 - mean) / 0.25).permute(2, 0, 1)[None]).softmax(1)
    assert convserve.Classifier(result.path).predict(image).probabilities == pytest.approx(
        expected[0].tolist(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mean": None}, "how its pixels are normalised"),
        ({"size": (6, 10)}, "either way round"),
        ({"labels": {"cat", "dog"}}, "no order"),
        ({"source": {"weight": 1}}, "the source is a dict"),
        ({"weights": "other.pt"}, "does not apply"),
    ],
)
def test_nothing_about_a_live_module_is_guessed(tmp_path, change, words):
    options = {"source": nn.Flatten(), "labels": ["cat", "dog"], "size": (8, 8), "mean": 0, "std": 1} | change
    with pytest.raises(ModelError, match=words):
        convserve.export(out=tmp_path / "m.onnx", **options)


def test_evaluate_and_optimize_take_plain_strings_and_print_no_result(colours, tmp_path, capsys):
    paint, out = str(colour_folders(tmp_path / "paint")), str(tmp_path / "fast.onnx")
    record = convserve.optimize(str(colours), paint, out, cascade="none")
    assert (record.criterion, record.trials[0].top1) == ("kept", 1)
    result = convserve.evaluate(convserve.Classifier(out), paint)
    assert (result.top1, result.images, result.data) == (1, 12, "paint")
    assert capsys.readouterr().out == ""


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    monkeypatch.chdir(tmp_path)
    colour_model(tmp_path / "model.onnx")
    (colour_folders(tmp_path / "photos", each=1) / "cat.jpg").write_bytes(plain("red", format="JPEG"))
    colour_folders(tmp_path / "labelled")
    names = {
        "network": torch.compile(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)), backend="eager")
    }
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert (names["best"].label, len(names["frame"]), names["comparison"].passed) == ("red", 4, True)
    assert names["exported"].card.provenance["source"] == "Sequential"
