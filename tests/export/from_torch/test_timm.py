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
from convserve_export.from_torch.timm import load_timm
from convserve_export.from_torch.weights import Weights
from convserve_export.spec import ExportSpec
from kit import serving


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


def test_preprocessing_that_cannot_be_reproduced_is_refused(tmp_path):
    with pytest.raises(ModelError, match="cannot reproduce the preprocessing"):
        load_timm(published(tmp_path, preprocessing={"crop_mode": "border"}, label_names=["a", "b"]))


def test_an_architecture_takes_the_users_weights_labels_and_normalisation(tmp_path):
    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    torch.save(state, tmp_path / "w.pt")
    given, weights = ExportSpec(labels=Labels(["ant", "bee"]), mean=[0], std=[1]), Weights(tmp_path / "w.pt")
    source = load_timm("timm/test_resnet", given, weights)
    torch.testing.assert_close(source.network.state_dict(), state)
    assert (source.card.labels, source.mean, source.card.resize.height) == (["ant", "bee"], [0, 0, 0], 160)
    with pytest.raises(ModelError, match="add --labels FILE --mean"):
        load_timm("timm/test_resnet", weights=weights)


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
    with serving(resnet18) as server, torch.inference_mode():
        for data in (path.read_bytes() for path in sorted(files)):
            image = Image.open(io.BytesIO(data))
            if "icc_profile" not in image.info and image.getexif().get(0x0112, 1) == 1:  # timm ignores both
                theirs = network(transform(image.convert("RGB"))[None]).argmax().item()
                agreements.append(server.post("/predict", data).json["predictions"][0]["index"] == theirs)
    print(f"{sum(agreements)} of {len(agreements)} agree")
    assert len(agreements) > 700
    assert sum(agreements) >= 0.99 * len(agreements)
