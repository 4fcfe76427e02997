import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from convserve import Classifier, layer_report
from convserve.cli import EXTRAS
from convserve.errors import ModelError
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from convserve_export.command import command
from convserve_export.size import parse_size
from convserve_export.spec import crop_fraction, describe_view, parse_channel_values
from kit import convserve, serving

# The command as in a plain install, where no package of any extra can be imported.
WITHOUT_EXTRAS = f"import sys; sys.modules.update(dict.fromkeys({list(EXTRAS)})); import convserve.cli as c; c.main()"


def plain_install(*arguments):
    return subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, *map(str, arguments)], capture_output=True, text=True)


def test_the_options_reach_the_card_with_no_pytorch_installed(foreign, tmp_path):
    (tmp_path / "labels.csv").write_text("id,name\n1,b\n0,a\n2,c\n3,d\n")
    options = ["--labels", tmp_path / "labels.csv", "--resize", "stretch", "--mean", "0.4,0.5,0.6", "--std", "1/255"]
    done = plain_install("export", foreign(), "--out", tmp_path / "m.onnx", *options, "--filter", "bicubic", "--bgr")
    assert done.returncode == 0, done.stderr
    card = Classifier(tmp_path / "m.onnx").card
    assert (card.labels, card.resize) == (list("abcd"), ResizeRule(height=8, width=12, mode="stretch"))
    assert done.stdout.splitlines()[1:] == [
        "4 classes: a | b | c | ...",
        "The model sees the whole of each image, stretched to 12x8.",
        "Images: --size 12x8 --resize stretch --crop-fraction 1 --filter bicubic --mean 0.4,0.5,0.6 "
        "--std 1/255,1/255,1/255 --bgr",
        "Taken from the source: --size 12x8",
        "Output: the source gives logits, so a softmax was added. For several labels an image, add --multi-label.",
        "Embedding: 360 features.",
    ]
    assert str(tmp_path) not in card.model_dump_json()


@pytest.mark.parametrize(("source", "extra"), [("timm/resnet18.a1_in1k", "train"), ("microsoft/resnet-50", "hf")])
def test_a_missing_extra_prints_its_install_line(tmp_path, source, extra):
    done = plain_install("export", source, "--out", tmp_path / "m.onnx")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.endswith(f"pip install '.[{extra}]'\n")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("it's a $(model) v1.2.onnx", {}),
        ("-grey.onnx", {"shape": (1, 1, "h", "w"), "flatten": "pool"}),
        ("bytes.onnx", {"shape": (1, 8, 12, 3), "layout": "nhwc", "dtype": np.uint8}),
    ],
)
def test_a_file_with_no_card_gives_a_line_that_a_shell_can_run(foreign, tmp_path, monkeypatch, name, model):
    foreign(name=name, **model)
    monkeypatch.chdir(tmp_path)
    Path("labels.txt").write_text("a\nb\nc\nd\n")
    with pytest.raises(ModelError, match="no convserve model card") as refusal:
        Classifier(name)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(str(refusal.value).split("run: ")[1], shell=True, check=True, env=os.environ | {"PATH": path})
    assert Classifier(Path("exported", name)).card.labels == list("abcd")


def test_the_source_is_never_overwritten(foreign):
    before = (path := foreign()).read_bytes()
    assert "also an input" in convserve("export", path, "--out", path, status=1).stderr
    assert path.read_bytes() == before


def test_another_tools_file_is_never_overwritten(foreign, colours):
    before = (path := foreign()).read_bytes()
    assert "not a convserve model" in convserve("export", colours, "--out", path, status=1).stderr
    assert path.read_bytes() == before


def test_a_run_folder_without_its_checkpoint_stands_for_its_model(colours, tmp_path):
    (tmp_path / "model.onnx").write_bytes(colours.read_bytes())
    command(str(tmp_path), tmp_path / "padded.onnx", resize="pad")
    assert Classifier(tmp_path / "padded.onnx").card.resize.mode == "pad"


def test_size_is_width_by_height(foreign, tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\nc\nd\n")
    path = foreign(("n", 3, "h", "w"), flatten="pool")
    command(str(path), tmp_path / "m.onnx", tmp_path / "labels.txt", "0", "1", size="448x160")
    assert Classifier(tmp_path / "m.onnx").card.resize.shape == (160, 448, 3)


@pytest.mark.parametrize("text", ["0.2,0.4,0.6", "[0.2, 0.4, 0.6]", "(.2 .4 .6)", "51/255,102/255,153/255"])
def test_a_mean_as_people_type_it(text):
    assert parse_channel_values("--mean", text) == pytest.approx([0.2, 0.4, 0.6])


@pytest.mark.parametrize(
    ("option", "text", "words"),
    [
        ("--mean", "123.675,116.28,103.53", "write 123.675/255"),
        ("--mean", "0,5", "one number, or three"),
        ("--mean", "nan", "0 to 1 scale"),
        ("--std", "1/0", "one number, or three"),
        ("--std", "0,0,0", "above 0"),
    ],
)
def test_a_mean_that_cannot_be_meant_is_refused(option, text, words):
    with pytest.raises(ModelError, match=words):
        parse_channel_values(option, text)


def test_a_crop_fraction_gives_back_the_scaled_size():
    pairs = [(kept, scaled) for kept in range(16, 800) for scaled in range(kept, 3 * kept // 2)]
    assert [pair for pair in pairs if int(pair[0] / crop_fraction(*pair)) != pair[1]] == []


@pytest.mark.parametrize(
    ("rule", "typical", "words"),
    [
        ({"crop_fraction": 0.875}, None, "the middle of each image, cropped to 224x224: 57% of a 4:3 photo"),
        ({}, (900, 300), "the middle of each image, cropped to 224x224: 33% of a 900x300 image"),
        ({"mode": "stretch", "crop_fraction": 0.5}, None, "stretched to 224x224: 25% of a 4:3 photo"),
        ({"mode": "pad"}, (900, 300), "the whole of each image, padded with grey to 224x224"),
    ],
)
def test_what_the_model_sees_is_put_in_words(rule, typical, words):
    assert describe_view(ResizeRule(height=224, width=224, **rule), typical).endswith(f"{words}.")


def test_sizes():
    assert (parse_size("224"), parse_size("240X320")) == ((224, 224), (240, 320))
    for text in ("0", "3x224x224", "100000", "large"):
        with pytest.raises(ModelError, match="--size is"):
            parse_size(text)


# File -> its classes, its options, and the same preprocessing by hand, from float [H, W, C] grey levels.
PUBLISHED = {
    "anshaj_cifar10": (10, "--mean 0,0,0 --std 1,1,1", lambda x: x / 255),
    "ort_mnist": (10, "--mean 0 --std 1", lambda x: (x / 255).transpose(2, 0, 1)),
    "st_mobilenet_v2_0.35_128_channel_first": (5, "--mean 0.5 --std 0.5", lambda x: (x / 127.5 - 1).transpose(2, 0, 1)),
    "winml_pytorch_cifar10": (10, "--mean 0.5 --std 0.5", lambda x: (x / 127.5 - 1).transpose(2, 0, 1)),
    "winml_squeezenet_fp16": (
        1000,
        "--mean 123/255,117/255,104/255 --std 1/255 --bgr",
        lambda x: (x[..., ::-1] - [104, 117, 123]).transpose(2, 0, 1),
    ),
}


@pytest.mark.real_data
def test_published_files_serve_with_the_numbers_of_bare_onnxruntime(real_data, tmp_path):
    sources = sorted(real_data("onnx").glob("*.onnx"))
    assert [path.stem for path in sources] == list(PUBLISHED)
    for path in sources:
        classes, options, _ = PUBLISHED[path.stem]
        (labels := tmp_path / "labels.txt").write_text("".join(f"class {at}\n" for at in range(classes)))
        convserve("export", path, "--out", tmp_path / path.name, "--labels", labels, *options.split())

    photos = [path.read_bytes() for path in sorted(real_data("imagenet-full").glob("*/*"))[::20]]
    with serving(*(tmp_path / path.name for path in sources), "--engine", "onnxruntime") as server:
        for path in sources:
            classes, _, prepare = PUBLISHED[path.stem]
            session, card = onnxruntime.InferenceSession(path), Classifier(tmp_path / path.name).card
            dtype, tolerance = (np.float16, 1e-3) if "fp16" in path.stem else (np.float32, 1e-5)
            for photo in photos:
                inputs = prepare(to_pixels(photo, card.resize).astype(float))[None].astype(dtype)
                expected = session.run(None, {session.get_inputs()[0].name: inputs})[0].ravel().astype(float)
                if path.stem in ("ort_mnist", "winml_pytorch_cifar10"):  # these give logits
                    expected = np.exp(expected) / np.exp(expected).sum()
                found = server.post(f"/models/{path.stem}/predict?top_k={classes}", photo).json["predictions"]
                found = [each["probability"] for each in sorted(found, key=lambda each: each["index"])]
                np.testing.assert_allclose(found, expected, atol=tolerance)
            report = server.get(f"/models/{path.stem}/report").json
            assert (report["unknown"], card.stages) == ([], None)
            for key in ("macs", "parameters"):
                assert report["totals"][key] == layer_report(path)["totals"][key]
