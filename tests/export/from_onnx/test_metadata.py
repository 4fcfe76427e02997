import numpy as np
import onnx
import onnxruntime
import pytest

from convserve import Classifier
from convserve.errors import ModelError
from convserve.model.labels import Labels
from convserve_export.from_onnx.importer import import_onnx
from convserve_export.spec import ExportSpec

PIXELS = np.random.default_rng(1).integers(0, 256, (5, 8, 12, 3), np.uint8)
LABELS = Labels(list("abcd"))
BGR_255 = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}


def stating(path, metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {each.key: each.value for each in model.metadata_props} | metadata)
    onnx.save(model, path)
    return path


def exported(path, **options):
    import_onnx(path, path.with_name("model.onnx"), ExportSpec(**{"labels": LABELS} | options))
    return Classifier(path.with_name("model.onnx"))


def assert_fed(classifier, path, values):
    """The model file answers for PIXELS as its source does for `values`, [N, H, W, C]."""
    planes = values.transpose(0, 3, 1, 2).astype(np.float32)
    expected = onnxruntime.InferenceSession(path).run(None, {"input": planes})[0]
    np.testing.assert_allclose(classifier.run(PIXELS), expected, atol=1e-5)


@pytest.fixture
def source(foreign):
    return foreign(ending=["Softmax"], gain=0.01)


@pytest.mark.parametrize(
    ("pixel_format", "pixel_range", "values"),
    [
        ("Bgr8", "NominalRange_0_255", PIXELS[..., ::-1]),
        ("Rgb8", "Normalized_0_1", PIXELS / 255),
        ("BGR8", "normalized_1_1", PIXELS[..., ::-1] / 127.5 - 1),
        ("rgb8", "NOMINALRANGE_16_235", 16 + PIXELS / 255 * 219),
    ],
)
@pytest.mark.parametrize("spell", [str, str.lower])
def test_the_standard_keys_decide_what_the_graph_is_fed(source, pixel_format, pixel_range, values, spell):
    stating(source, {spell("Image.BitmapPixelFormat"): pixel_format, spell("Image.NominalPixelRange"): pixel_range})
    assert_fed(exported(source), source, values)


def test_options_win(source):
    assert_fed(exported(stating(source, BGR_255), bgr=False, mean=[0], std=[1]), source, PIXELS / 255)


def test_what_was_taken_is_told(source, tmp_path):
    notes = import_onnx(stating(source, BGR_255), tmp_path / "m.onnx", ExportSpec(labels=LABELS)).notes
    assert notes[2:] == [
        "Taken from the source: --size 12x8, --mean 0,0,0, --std 1/255,1/255,1/255, --bgr",
        "Output: the source gives probabilities, so no softmax was added.",
    ]


def test_the_model_file_drops_the_keys_and_never_applies_them_again(source, tmp_path):
    outdated = {"imgsz": "[8, 12]", "names": "['w', 'x', 'y', 'z']", "CustomVision.Preprocess.ResizeMethod": "Stretch"}
    first = exported(stating(source, BGR_255 | outdated | {"license": "MIT"})).path
    assert {each.key for each in onnx.load(first).metadata_props} == {"convserve", "license"}
    import_onnx(stating(first, BGR_255), tmp_path / "again.onnx", ExportSpec())  # version 0.1.0 kept the keys
    assert_fed(Classifier(tmp_path / "again.onnx"), source, PIXELS[..., ::-1])


@pytest.mark.parametrize(
    ("metadata", "shape", "mode"),
    [
        ({"imgsz": "[16, 24]"}, (16, 24, 3), "crop"),
        ({"TargetWidth": "24", "TargetHeight": "16", "ResizeMethod": "Stretch"}, (16, 24, 3), "stretch"),
        ({"TargetWidth": "8", "TargetHeight": "8", "ResizeMethod": "ByShorterSideAlign32"}, (8, 8, 3), "crop"),
    ],
)
def test_an_open_size_and_the_resize_method(foreign, metadata, shape, mode):
    metadata = {key if key == "imgsz" else f"CustomVision.Preprocess.{key}": text for key, text in metadata.items()}
    rule = exported(stating(foreign(("n", 3, "h", "w"), flatten="pool"), metadata), mean=[0], std=[1]).card.resize
    assert (rule.shape, rule.mode) == (shape, mode)


def test_the_graph_overrules_its_metadata(foreign):
    path = stating(foreign((1, 1, 8, 12)), BGR_255 | {"imgsz": "[64, 64]"})
    assert exported(path).card.resize.shape == (8, 12, 1)


@pytest.mark.parametrize(
    "metadata",
    [
        {"Image.NominalPixelRange": "Other"},
        {"Image.ColorSpaceGamma": "Linear"},
        {"CustomVision.Preprocess.NormalizeMean": "[104.0, 117.0, 123.0]"},
    ],
)
def test_a_normalisation_that_is_not_clear_is_asked_for(source, metadata):
    neutral = {
        f"CustomVision.Preprocess.Normalize{key}": str([value] * 3) for key, value in (("Mean", 0.0), ("Std", 1.0))
    }
    assert_fed(exported(stating(source, BGR_255 | neutral)), source, PIXELS[..., ::-1])
    with pytest.raises(ModelError, match="add --mean"):
        exported(stating(source, metadata))
