import argparse
import io
import json

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from convserve import Classifier
from convserve.errors import ModelError
from convserve.model.card import ResizeRule
from convserve.model.labels import Labels
from convserve_export.command import command
from convserve_export.from_torch.timm import load_timm
from convserve_export.from_torch.weights import Weights
from convserve_export.spec import ExportSpec
from kit import scene, serving


def published(folder, classes=2, preprocessing=(), **fields):
    """A model as someone might publish it on the hub, in a local folder."""
    save_file(timm.create_model("test_resnet", num_classes=classes).state_dict(), folder / "model.safetensors")
    config = {"input_size": [3, 40, 40], "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "crop_pct": 0.8}
    config |= {"interpolation": "bilinear", "crop_mode": "squash", **dict(preprocessing)}
    contents = {"architecture": "test_resnet", "num_classes": classes, "pretrained_cfg": config, **fields}
    (folder / "config.json").write_text(json.dumps(contents))
    return f"local-dir:{folder}"


def test_labels_and_preprocessing_come_from_the_source(tmp_path):
    source = load_timm(published(tmp_path, label_names=["b1", "a2"], label_descriptions={"a2": "ant", "b1": "bee"}))
    assert (source.card.labels, source.card.class_ids) == (["bee", "ant"], ["b1", "a2"])
    assert source.card.resize == ResizeRule(height=40, width=40, mode="stretch", crop_fraction=0.8, filter="bilinear")
    assert (source.mean, source.std) == ([0.1, 0.2, 0.3], [0.4, 0.5, 0.6])


def test_a_thousand_classes_are_not_taken_for_imagenet(tmp_path):
    with pytest.raises(ModelError, match="does not say what its classes are called"):
        load_timm(published(tmp_path, classes=1000))


@pytest.mark.parametrize(
    ("config", "option", "given"),
    [
        ({"crop_mode": "border"}, "--resize", {"resize": "pad"}),
        ({"crop_pct": 1.15}, "--crop-fraction", {"crop_fraction": 1}),
        ({"interpolation": "nearest"}, "--filter", {"filter": "bilinear"}),
    ],
)
def test_preprocessing_that_cannot_be_reproduced_needs_an_option(tmp_path, config, option, given):
    name = published(tmp_path, preprocessing=config, label_names=["a", "b"])
    with pytest.raises(ModelError, match=f"cannot reproduce the preprocessing.*{option} is"):
        load_timm(name)
    assert given.items() <= vars(ExportSpec.of(load_timm(name, ExportSpec(**given)).card.resize)).items()


@pytest.mark.parametrize("name", ["hf-hub:timm/test_resnet.next_in1k", "timm/test_resnet.next_in1k"])
def test_a_tag_that_this_timm_does_not_list_comes_from_the_hub(tmp_path, monkeypatch, name):
    def download(repo_id, filename, **_):
        assert repo_id == "timm/test_resnet.next_in1k"
        return str(tmp_path / filename)

    published(tmp_path, classes=1000)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    source = load_timm(name)
    assert (source.card.labels[1], source.mean) == ("goldfish", [0.1, 0.2, 0.3])


def test_published_weights_follow_another_size(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_vit", num_classes=2), tmp_path, {"label_names": ["a", "b"]})
    source = load_timm(f"local-dir:{tmp_path}", ExportSpec(size=(64, 32)))
    assert source.network(torch.rand(1, 3, 32, 64)).shape == (1, 2)


@pytest.mark.parametrize(
    ("name", "options", "written", "size"),
    [
        ("swin_tiny_patch4_window7_224", {"img_size": 96, "embed_dim": 24}, "(embed_dim=24)", (96, 96)),
        ("vit_small_patch14_dinov2", {"img_size": (28, 42), "depth": 1}, "(depth=1)", (42, 28)),
        ("test_vit", {"img_size": (32, 48), "in_chans": 1}, "(img_size=(32, 48), in_chans=1)", None),
        ("test_resnet", {"global_pool": "catavgmax"}, '(global_pool="catavgmax")', (48, 32)),
        ("test_resnet", {"num_classes": 1}, "", (48, 32)),
    ],
)
def test_other_sizes_constructor_arguments_and_one_logit(tmp_path, name, options, written, size):
    network = timm.create_model(name, **{"num_classes": 2} | options).eval()
    torch.save(network.state_dict(), tmp_path / "w.pt")
    given = ExportSpec(labels=TWO_CLASSES.labels, size=size, mean=[0], std=[1])
    source = load_timm(f"timm/{name}{written}", given, Weights(tmp_path / "w.pt"))
    image = torch.rand(1, *source.card.resize.shape).permute(0, 3, 1, 2)
    torch.testing.assert_close(source.network(image), network(image))


def test_an_architecture_takes_the_users_weights_labels_and_normalisation(tmp_path):
    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    torch.save(state, tmp_path / "w.pt")
    given, weights = ExportSpec(labels=Labels(["ant", "bee"]), mean=[0], std=[1]), Weights(tmp_path / "w.pt")
    source = load_timm("timm/test_resnet", given, weights)
    torch.testing.assert_close(source.network.state_dict(), state)
    assert (source.card.labels, source.mean, source.card.resize.height) == (["ant", "bee"], [0, 0, 0], 160)
    with pytest.raises(ModelError, match="add --labels FILE --mean"):
        load_timm("timm/test_resnet", weights=weights)


def trained(path, network, **args):
    """A checkpoint as timm's train.py saves it, with its defaults for the options that are not given."""
    unset = dict.fromkeys(("img_size", "input_size", "in_chans", "mean", "std", "crop_pct", "gp"))
    args = argparse.Namespace(**unset | {"interpolation": "", "model_kwargs": {}, "lr": 0.1} | args)
    torch.save({"epoch": 3, "state_dict": network.state_dict(), "args": args}, path)
    return Weights(path)


TWO_CLASSES = ExportSpec(labels=Labels(["ant", "bee"]))


def test_a_checkpoints_args_give_the_answers_that_training_saw(tmp_path, capsys):
    args = {"img_size": 64, "mean": [0.2], "std": [0.3, 0.4, 0.5], "crop_pct": 0.8, "interpolation": "bilinear"}
    network = timm.create_model("test_vit", num_classes=2, img_size=64).eval()
    weights, labels = trained(tmp_path / "last.pth.tar", network, **args).path, tmp_path / "labels.txt"
    labels.write_text("ant\nbee\n")
    command("timm/test_vit", tmp_path / "m.onnx", labels, weights=weights)
    transform = timm.data.create_transform(**timm.data.resolve_data_config(args, model=network))
    expected = network(transform(scene())[None]).softmax(1)[0].tolist()
    assert next(Classifier(tmp_path / "m.onnx").score([scene()])) == pytest.approx(expected, abs=1e-3)
    taken = "--size 64x64, --resize crop, --crop-fraction 0.8, --filter bilinear, --mean 0.2,0.2,0.2, --std 0.3,0.4,0.5"
    assert f"Taken from the source: {taken}\n" in capsys.readouterr().out


def test_args_give_the_channels_a_size_that_is_not_square_and_the_pooling(tmp_path):
    network = timm.create_model("test_resnet", num_classes=2, in_chans=1, global_pool="max").eval()
    weights = trained(tmp_path / "w.pt", network, input_size=[1, 32, 48], gp="max")
    source, image = load_timm("test_resnet", TWO_CLASSES, weights), torch.rand(1, 1, 32, 48)
    assert (source.card.resize.shape, source.mean) == ((32, 48, 1), [0.5])
    torch.testing.assert_close(source.network(image), network(image))


def test_options_replace_args_and_reach_a_network_that_is_built_for_one_size(tmp_path):
    network = timm.create_model("test_vit", num_classes=2, img_size=(32, 64))
    weights = trained(tmp_path / "w.pt", network, img_size=96, mean=[0.2], interpolation="nearest")
    given = ExportSpec(labels=TWO_CLASSES.labels, size=(64, 32), mean=[0.1], filter="lanczos")
    source = load_timm("test_vit", given, weights)
    assert (source.card.resize.shape, source.card.resize.filter, source.mean) == ((32, 64, 3), "lanczos", [0.1] * 3)
    assert source.network(torch.rand(1, 3, 32, 64)).shape == (1, 2)
    with pytest.raises(ModelError, match="--filter is 'nearest'"):
        load_timm("test_vit", TWO_CLASSES, weights)


def test_args_that_cannot_be_read_need_the_options_that_replace_them(tmp_path):
    network = timm.create_model("test_resnet", num_classes=2)
    weights = trained(tmp_path / "w.pt", network, img_size="64x48", mean="imagenet", task="multilabel")
    with pytest.raises(ModelError, match=r"img_size='64x48'.*add --size"):
        load_timm("test_resnet", TWO_CLASSES, weights)
    source = load_timm("test_resnet", ExportSpec(labels=TWO_CLASSES.labels, size=(64, 48), mean=[0.1]), weights)
    assert (source.card.resize.shape, source.mean, source.card.multi_label) == ((48, 64, 3), [0.1] * 3, True)


@pytest.mark.parametrize("model", ["resnet18.tv_in1k", "hf-hub:timm/resnet18.tv_in1k"])
def test_what_args_leave_open_comes_from_the_tag_that_was_trained(tmp_path, model):
    weights = trained(tmp_path / "w.pt", timm.create_model("resnet18", num_classes=2), model=model)
    rule = load_timm("timm/resnet18", TWO_CLASSES, weights).card.resize
    assert rule == ResizeRule(height=224, width=224, crop_fraction=0.875, filter="bilinear")


def test_an_unknown_name_is_refused():
    with pytest.raises(ModelError, match="neither a folder nor a timm model"):
        load_timm("resnet19")


@pytest.mark.real_data
@pytest.mark.filterwarnings("ignore:::PIL")
def test_served_resnet18_agrees_with_timm_and_pytorch(resnet18, real_data):
    card = Classifier(resnet18).card
    assert (card.labels[1], card.class_ids[1]) == ("goldfish", "n01443537")
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    files = [path for name in ("imagenet-full", "imagenet-val", "photos") for path in real_data(name).rglob("*.*")]
    agreements = []
    with serving(resnet18, "--engine", "onnxruntime") as server, torch.inference_mode():
        for data in (path.read_bytes() for path in sorted(files)):
            image = Image.open(io.BytesIO(data))
            if "icc_profile" not in image.info and image.getexif().get(0x0112, 1) == 1:  # timm ignores both
                theirs = network(transform(image.convert("RGB"))[None]).argmax().item()
                agreements.append(server.post("/predict", data).json["predictions"][0]["index"] == theirs)
    print(f"{sum(agreements)} of {len(agreements)} agree")
    assert len(agreements) > 700
    assert sum(agreements) >= 0.99 * len(agreements)
