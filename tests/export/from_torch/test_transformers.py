import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from convserve import Classifier, layer_report
from convserve.errors import ModelError
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from convserve_export.command import command
from convserve_export.from_torch.transformers import load_transformers
from convserve_export.spec import ExportSpec
from kit import scene

ANT_AND_BEE = {"id2label": {0: "ant", 1: "bee"}}
# A processor, its settings, and the size, mode and scaled size that they come to.
PROCESSORS = [
    ("ViT", {"size": {"height": 64, "width": 48}}, (64, 48, "stretch", 64)),
    ("ConvNext", {"size": {"shortest_edge": 56}, "crop_pct": 0.875}, (56, 56, "crop", 64)),
    ("DeiT", {"size": {"height": 72, "width": 72}, "crop_size": {"height": 64, "width": 64}}, (64, 64, "stretch", 72)),
    ("MobileViT", {"size": {"shortest_edge": 72}, "crop_size": {"height": 64, "width": 64}}, (64, 64, "crop", 72)),
    (
        "EfficientNet",
        {"size": {"height": 64, "width": 64}, "resample": 3, "image_std": [0.6, 0.5, 0.7]},
        (64, 64, "stretch", 64),
    ),
]


def published(folder, processor="ViT", settings=PROCESSORS[0][1], kind="ResNetForImageClassification", **fields):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], **fields)
    getattr(transformers, kind)(config).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**settings).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("name", "settings", "expected"), PROCESSORS)
def test_the_preprocessing_is_the_processors(tmp_path, name, settings, expected):
    source = load_transformers(published(tmp_path, name, settings, **ANT_AND_BEE), ExportSpec())
    rule = source.card.resize
    assert (rule.height, rule.width, rule.mode, int(rule.height / rule.crop_fraction)) == expected
    processor, image = transformers.AutoImageProcessor.from_pretrained(tmp_path), scene(120, 200)
    theirs = processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).numpy()
    levels = 255 * ((theirs[..., ::-1] if source.bgr else theirs) * source.std + source.mean)
    assert np.abs(levels - to_pixels(image, rule)).mean() < 1


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_a_saved_folder_becomes_a_model_file(tmp_path, problem_type):
    folder = published(tmp_path / "bees", problem_type=problem_type, **ANT_AND_BEE)
    command(folder, tmp_path / "m.onnx")
    theirs = transformers.pipeline("image-classification", folder)(scene())
    ours = Classifier(tmp_path / "m.onnx").predict(scene())
    assert {each.label: each.probability for each in ours} == pytest.approx(
        {each["label"]: each["score"] for each in theirs}, abs=1e-3
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "does not say what its classes are called"),
        ({"kind": "ResNetModel", **ANT_AND_BEE}, "not a trained classifier"),
        ({"problem_type": "regression", **ANT_AND_BEE}, "a regression model"),
        ({"settings": {"size": {"shortest_edge": 64}}, **ANT_AND_BEE}, "size depends on the image"),
        ({"settings": {"resample": 0}, **ANT_AND_BEE}, "--filter bilinear"),
        (
            {"processor": "DeiT", "settings": {"size": {"height": 64, "width": 64}, "crop_size": 32}, **ANT_AND_BEE},
            "grey levels off",
        ),
    ],
)
def test_what_would_give_wrong_answers_is_refused(tmp_path, options, words):
    with pytest.raises(ModelError, match=words):
        load_transformers(published(tmp_path, **options), ExportSpec())


@pytest.mark.real_data
def test_microsofts_resnet50_agrees_with_transformers(real_data, tmp_path):
    command("microsoft/resnet-50", tmp_path / "m.onnx")
    classifier = Classifier(tmp_path / "m.onnx", engine="onnxruntime")
    assert classifier.card.resize == ResizeRule(height=224, width=224, crop_fraction=0.875)
    assert (classifier.card.labels[1], classifier.card.class_ids[1]) == ("goldfish, Carassius auratus", "n01443537")
    report = layer_report(classifier.path)
    assert (report["totals"]["macs"], report["unknown"]) == (4_089_184_256, [])

    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    processor = transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50")
    files = sorted(real_data("imagenet-val").glob("*/*"))[::20]
    with torch.inference_mode():
        inputs = processor([Image.open(path).convert("RGB") for path in files], return_tensors="pt")
        theirs = network(**inputs).logits.softmax(1).numpy()
    ours = np.array(list(classifier.score(files)))
    assert (ours.argmax(1) == theirs.argmax(1)).all()
    assert np.abs(ours - theirs).max(axis=1).mean() < 0.01
