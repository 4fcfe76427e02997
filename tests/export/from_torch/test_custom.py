import argparse
import re
import runpy

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision

from convserve import Classifier, layer_report
from convserve.errors import ModelError
from convserve.model.card import ResizeRule
from convserve.model.labels import Labels
from convserve_export.command import command
from convserve_export.from_torch.custom import load_own, load_torchvision
from convserve_export.from_torch.weights import Weights
from convserve_export.spec import ExportSpec
from kit import scene

CODE = """
import argparse
import torch
from torch import nn
from layers_beside_it import block

options = argparse.ArgumentParser().parse_args()

class Net(nn.Module):
    def __init__(self, classes=3, blocks=1):
        super().__init__()
        self.body = nn.Sequential(block(3), *(block(4) for _ in range(blocks - 1)))
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))

def trained():
    torch.manual_seed(7)
    return Net()

untrained = Net()

def broken():
    raise OSError("no such checkpoint")
"""
LAYERS = "from torch import nn\nblock = lambda n: nn.Sequential(nn.Conv2d(n, 4, 3), nn.BatchNorm2d(4), nn.ReLU())"
GIVEN = ExportSpec(labels=Labels(["a", "b", "c"]), size=(8, 8), mean=[0.5], std=[0.25])


@pytest.fixture
def code(tmp_path):
    (tmp_path / "layers_beside_it.py").write_text(LAYERS)
    (tmp_path / "my model.py").write_text(CODE)
    return str(tmp_path / "my model.py")


@pytest.fixture
def state(code):
    return load_own(code, "trained", GIVEN, None).network.state_dict()


def saved(path, contents):
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(contents, path)
    return path


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def test_a_module_and_its_weights_become_a_model_file(code, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.argv", ["model.py"])
    network = runpy.run_path(code)["Net"](classes=2).eval()
    weights, labels, out = saved(tmp_path / "w.pt", network.state_dict()), tmp_path / "labels.txt", tmp_path / "m.onnx"
    labels.write_text("ant\nbee\n")
    command(f"{code}:Net(classes=2)", out, labels, "0.4,0.5,0.6", "0.25", size="10x6", bgr=True, weights=weights)

    image = np.array(scene(10, 6))
    inputs = torch.tensor((image / 255 - [0.4, 0.5, 0.6]) / 0.25, dtype=torch.float32).permute(2, 0, 1).flip(0)
    classifier = Classifier(out)
    assert classifier.run(image[None]) == pytest.approx(network(inputs[None]).softmax(1).detach().numpy(), 1e-4)
    assert classifier.card.labels == ["ant", "bee"]
    assert str(tmp_path).encode() not in out.read_bytes()
    report = layer_report(out)
    assert (report["totals"]["macs"], report["unknown"]) == (4 * 27 * 4 * 8 + 8, [])
    assert next(layer["receptive_field"] for layer in report["layers"] if layer["op"] == "Conv") == [3, 3]


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("w.safetensors", lambda state: state),
        ("old.pth", lambda state: {name: value for name, value in state.items() if "num_batches" not in name}),
        ("parallel.pth", lambda state: prefixed("module.", state)),
        ("compiled.pt", lambda state: prefixed("_orig_mod.", state)),
        ("lightning.ckpt", lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(3)}}),
        ("run.tar", lambda state: {"model": state, "args": argparse.Namespace(), "adam": {0: {"m": torch.ones(1)}}}),
        ("thop.pt", lambda state: state | {"total_ops": torch.ones(1), "body.0.0.total_params": torch.ones(1)}),
        ("torchstat.pt", lambda state: state | {"head.MAdd": torch.ones(1), "head.input_shape": torch.ones(3)}),
        ("listed.pt", lambda state: [state, {"lr": 0.1}, 7]),
        ("scored.pt", lambda state: {"model": state, "best": np.float64(0.9), "losses": np.ones(2, np.float32)}),
    ],
)
def test_weights_as_training_scripts_save_them(code, state, tmp_path, name, wrap):
    loaded = load_own(code, "Net", GIVEN, Weights(saved(tmp_path / name, wrap(state)))).network.state_dict()
    torch.testing.assert_close(loaded, state)


def test_one_of_several_sets_of_weights_must_be_chosen(code, state, tmp_path):
    path = saved(tmp_path / "w.pt", {"model": {name: 0 * value for name, value in state.items()}, "model_ema": state})
    with pytest.raises(ModelError, match="--weights-key model or --weights-key model_ema"):
        load_own(code, "Net", GIVEN, Weights(path))
    torch.testing.assert_close(load_own(code, "Net", GIVEN, Weights(path, "model_ema")).network.state_dict(), state)


def test_weights_that_do_not_fit_exactly_are_refused(code, state, tmp_path):
    deeper = load_own(code, "trained", GIVEN, None).network
    deeper.__init__(blocks=2)
    (tmp_path / "cut.pt").write_bytes(saved(tmp_path / "w.pt", state).read_bytes()[:500])
    for call, path, words in [
        ("Net(blocks=2)", tmp_path / "w.pt", "lacks body.1.0.weight"),
        ("Net", saved(tmp_path / "deeper.pt", deeper.state_dict()), "also has body.1.0.weight"),
        ("Net(5)", tmp_path / "w.pt", r"head.weight as \[3, 4\], not \[5, 4\]"),
        ("Net", saved(tmp_path / "whole.pt", torch.nn.Linear(2, 2)), "could run code"),
        ("Net", tmp_path / "cut.pt", "damaged"),
        ("Net", tmp_path / "nowhere.pt", "not a file"),
    ]:
        with pytest.raises(ModelError, match=words):
            load_own(code, call, GIVEN, Weights(path))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("Net", "has random weights"),
        ("untrained", "has random weights"),
        ("net", "has nothing called net"),
        ("Net(width=2)", "TypeError.*width"),
        ("Net(len('ab'))", "plain values"),
        ("broken", "OSError: no such checkpoint"),
        ("block(3, 3)", "TypeError"),
    ],
)
def test_code_that_gives_no_trained_network_is_refused(code, call, words):
    with pytest.raises(ModelError, match=words):
        load_own(code, call, GIVEN, None)


def test_a_module_by_name_from_the_current_folder(code, state, tmp_path, monkeypatch):
    (tmp_path / "project_of_mine").mkdir()
    (tmp_path / "project_of_mine" / "nets.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    torch.testing.assert_close(load_own("project_of_mine.nets", "trained", GIVEN, None).network.state_dict(), state)


def test_a_torchvision_architecture_takes_its_classes_from_the_labels(tmp_path):
    state = torchvision.models.squeezenet1_1(num_classes=3).state_dict()
    weights = Weights(saved(tmp_path / "w.pt", state))
    source = load_torchvision("squeezenet1_1", ExportSpec(labels=GIVEN.labels, mean=[0.5], std=[0.5]), weights)
    torch.testing.assert_close(source.network.state_dict(), state)
    assert source.card.resize == ResizeRule(height=224, width=224, crop_fraction=0.875, filter="bilinear")
    with pytest.raises(ModelError, match="add --mean R,G,B --std R,G,B"):  # ImageNet's are not assumed
        load_torchvision("squeezenet1_1", ExportSpec(labels=GIVEN.labels), weights)
    with pytest.raises(ModelError, match="not a torchvision classifier"):
        load_torchvision("fcn_resnet50", GIVEN, weights)


def test_two_classes_may_have_one_logit(tmp_path):
    state = torchvision.models.squeezenet1_1(num_classes=1).state_dict()
    given = ExportSpec(labels=Labels(["good", "bad"]), mean=[0.5], std=[0.5])
    source = load_torchvision("squeezenet1_1", given, Weights(saved(tmp_path / "w.pt", state)))
    torch.testing.assert_close(source.network.state_dict(), state)


def test_torchvisions_training_script_states_its_resize_rule(tmp_path):
    args = argparse.Namespace(val_crop_size=176, val_resize_size=232, interpolation="bicubic")
    contents = {"model": torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "args": args}
    given = ExportSpec(labels=GIVEN.labels, mean=[0.5], std=[0.5])
    rule = load_torchvision("squeezenet1_1", given, Weights(saved(tmp_path / "w.pt", contents))).card.resize
    assert (rule.shape, int(176 / rule.crop_fraction), rule.filter) == ((176, 176, 3), 232, "bicubic")


def test_densenets_published_files_spell_their_names_the_old_way(tmp_path):
    state = torchvision.models.densenet121(num_classes=3).state_dict()
    old = {re.sub(r"(denselayer\d+\.[a-z]+)([12])", r"\1.\2", name): tensor for name, tensor in state.items()}
    assert "features.denseblock1.denselayer1.norm.1.weight" in old
    source = load_torchvision("densenet121", GIVEN, Weights(saved(tmp_path / "w.pth", old)))
    torch.testing.assert_close(source.network.state_dict(), state)


def test_googlenet_must_be_told_whether_it_rescales_its_input(tmp_path):
    state = torchvision.models.googlenet(num_classes=3, aux_logits=True, init_weights=False).state_dict()
    weights = Weights(saved(tmp_path / "w.pt", state))
    with pytest.raises(ModelError, match=r"googlenet\(transform_input=True\)"):
        load_torchvision("googlenet", GIVEN, weights)
    assert load_torchvision("googlenet(transform_input=True)", GIVEN, weights).network.transform_input


def test_torchvisions_own_weights_come_with_their_recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (cache := tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    name = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    state = torch.load(saved(cache / name, torchvision.models.squeezenet1_1().state_dict()))
    source = load_torchvision("squeezenet1_1", ExportSpec(resize="stretch"), None)
    torch.testing.assert_close(source.network.state_dict(), state)
    assert (source.card.labels[1], source.card.class_ids[1], source.mean[0]) == ("goldfish", "n01443537", 0.485)
    assert (source.card.resize.mode, source.card.resize.crop_fraction) == ("stretch", 1)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("model.py", {}, r"as in model\.py:Net"),
        ("best.pth", {}, "with --weights, after the network"),
        ("model.h5", {}, "convert model.h5 to ONNX"),
        ("nowhere.onnx", {}, "not a file"),
        ("nowhere.py:Net", {}, "does not say what its classes are called or what size"),
        ("m.onnx", {"weights_key": "model"}, "--weights-key does not apply"),
        ("torchvision/resnet18", {"layout": "nhwc"}, "--layout does not apply"),
        (".", {"bgr": False}, "--rgb does not apply to a training run"),
        (".", {"resize": "crop"}, "--resize does not apply to a training run"),
    ],
)
def test_a_source_and_options_that_do_not_go_together(tmp_path, monkeypatch, source, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=words):
        command(source, tmp_path / "out.onnx", **options)
