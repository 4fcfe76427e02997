"""Graphs that do not begin with a batch of images, or do not end in one row of logits."""

import numpy as np
import onnx
import onnx.parser
import pytest

from convserve import Classifier, layer_report
from convserve.errors import ModelError
from convserve.model.labels import Labels
from convserve_export.from_onnx.importer import import_onnx
from convserve_export.spec import ExportSpec

PIXELS = np.random.default_rng(1).integers(0, 256, (5, 4, 6, 3), np.uint8)
LOGITS = 4 * (PIXELS / 255 - 0.5).mean(axis=(1, 2))
POOLED = "pooled = GlobalAveragePool(x) z = Flatten(pooled)"
SCORES = "float[N, 3] y"


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.fixture
def export(tmp_path):
    """A graph in ONNX's text form, its weights and the options -> the model file."""

    def run(
        body, outputs=SCORES, shape="N, 3, 4, 6", opsets='"": 11', weights=(), labels="abc", layout=None, **options
    ):
        graph = f"g (float[{shape}] x) => ({outputs}) {{ {body} }}"
        model = onnx.parser.parse_model(f"<ir_version: 6, opset_import: [{opsets}]> {graph}")
        for name, value in dict(weights).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
        onnx.save(model, tmp_path / "other.onnx")
        given = ExportSpec(labels=Labels(list(labels)) if labels else None, mean=[0.5], std=[0.25], **options)
        import_onnx(tmp_path / "other.onnx", tmp_path / "m.onnx", given, layout)
        return Classifier(tmp_path / "m.onnx")

    return run


HEADS = f"{POOLED} a, b, c = Split<axis=1>(z) sa = Sigmoid(a) sb = Sigmoid(b) sc = Sigmoid(c)"


@pytest.mark.parametrize(
    ("body", "outputs", "told"),
    [
        (f"{POOLED} y = Identity(z)", SCORES, True),
        (f"{POOLED} y = Sigmoid(z)", SCORES, True),
        (f"{POOLED} y = Sigmoid(z)", SCORES, None),
        (f"{HEADS} y = Concat<axis=1>(sa, sb, sc)", SCORES, None),
        (f"{POOLED} p = Sigmoid(z) q = Sigmoid(z) y = Mean(p, q)", SCORES, None),
        (f"{POOLED} p = Sigmoid(z) q = Sigmoid(z) y = Max(p, q)", SCORES, None),
        (f"{POOLED} p = Sigmoid(z) y = MatMul(p, eye)", SCORES, None),
        (f"{POOLED} n = Neg(z) e = Exp(n) d = Add(e, one) y = Reciprocal(d)", SCORES, None),
        (HEADS, "float[N, 1] sa, float[N, 1] sb, float[N, 1] sc", None),
        (HEADS, "float[N, 1] a, float[N, 1] b, float[N, 1] c", True),
    ],
)
def test_each_label_gets_one_sigmoid(export, tmp_path, body, outputs, told):
    classifier = export(body, outputs, weights={"one": 1, "eye": np.eye(3)}, multi_label=told)
    assert (classifier.card.multi_label, classifier.card.format_version) == (True, 2)
    np.testing.assert_allclose(classifier.run(PIXELS), sigmoid(LOGITS), atol=1e-5)
    import_onnx(classifier.path, tmp_path / "again.onnx", ExportSpec(labels=Labels(list("xyz"))))
    np.testing.assert_allclose(Classifier(tmp_path / "again.onnx").run(PIXELS), sigmoid(LOGITS), atol=1e-5)


def test_sigmoids_that_are_sure_of_one_label_are_no_softmax(export):
    assert export(f"{POOLED} s = Add(z, bias) y = Sigmoid(s)", weights={"bias": [30, -30, -30]}).card.multi_label


def test_a_lone_output_may_be_a_label_of_its_own(export):
    found = export(HEADS, "float[N, 1] b", labels="b", multi_label=True).run(PIXELS)
    np.testing.assert_allclose(found, sigmoid(LOGITS[:, 1:2]), atol=1e-5)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = Sigmoid(z) y = Mul(s, z)", softmax(LOGITS * sigmoid(LOGITS))),
        ("s = Sigmoid(z) y = MatMul(s, w)", softmax(sigmoid(LOGITS) @ (np.eye(3) - 0.01))),
        ("s = Sigmoid(z) y = LpNormalization<p=1>(s)", sigmoid(LOGITS) / sigmoid(LOGITS).sum(axis=1, keepdims=True)),
    ],
)
def test_a_sigmoid_near_the_end_does_not_make_several_labels(export, body, expected):
    classifier = export(f"{POOLED} {body}", weights={"w": np.eye(3) - 0.01})
    assert not classifier.card.multi_label
    np.testing.assert_allclose(classifier.run(PIXELS), expected, atol=1e-5)


def test_heads_that_give_logits_name_the_option(export):
    with pytest.raises(ModelError, match="add --multi-label to join them"):
        export(HEADS, "float[N, 1] a, float[N, 1] b, float[N, 1] c")


ZIP_MAP = {"outputs": "int64[N, 1] best, seq(map(string, float)) y", "opsets": '"": 7, "ai.onnx.ml": 1'}
NAMED = f"""{POOLED} p = Softmax(z) best = ArgMax<axis=1>(p)
    y = ai.onnx.ml.ZipMap<classlabels_strings=["red", "green", "blue"]>(p)"""


@pytest.mark.parametrize(("labels", "expected"), [(None, ["red", "green", "blue"]), ("abc", list("abc"))])
def test_a_zip_map_gives_the_scores_and_the_labels(export, labels, expected):
    classifier = export(NAMED, labels=labels, **ZIP_MAP)
    assert classifier.card.labels == expected
    np.testing.assert_allclose(classifier.run(PIXELS), softmax(LOGITS), atol=1e-5)
    assert [each.domain for each in onnx.load(classifier.path).opset_import] == [""]
    assert layer_report(classifier.path)["unknown"] == []


def test_a_zip_maps_labels_cannot_be_given_in_another_order(export, tmp_path):
    with pytest.raises(ModelError, match="in another order; leave out --labels"):
        export(NAMED, labels=["blue", "green", "red"], **ZIP_MAP)
    with pytest.raises(ModelError, match=r"run: convserve export(?!.*--labels)"):
        Classifier(tmp_path / "other.onnx")


@pytest.mark.parametrize(
    ("operator", "opset", "expected"),
    [
        ("ImageScaler<scale=0.5, bias=[1.0, 0.0, -1.0]>", 1, lambda x: 0.5 * x + [1, 0, -1]),
        ("ImageScaler<scale=0.5, bias=[1.0, 0.0, -1.0]>", 7, lambda x: 0.5 * x + [1, 0, -1]),
        ("Affine<alpha=3.0, beta=1.0>", 7, lambda x: 3 * x + 1),
        ("Scale<scale=3.0>", 9, lambda x: 3 * x),
        ("ScaledTanh<alpha=3.0, beta=0.5>", 7, lambda x: 3 * np.tanh(x / 2)),
        ("ParametricSoftplus<alpha=3.0, beta=0.5>", 7, lambda x: 3 * np.log1p(np.exp(x / 2))),
        ("Crop<border=[2, 1, 1, 0]>", 7, lambda x: x[:, 1:, 2:-1]),
        ("Crop<border=[2, 1, 0, 0], scale=[2, 3]>", 7, lambda x: x[:, 1:3, 2:5]),
    ],
)
def test_operators_that_onnx_withdrew_become_standard_ones(export, operator, opset, expected):
    classifier = export(f"s = {operator}(x) p = GlobalAveragePool(s) y = Flatten(p)", opsets=f'"": {opset}')
    logits = expected(4 * (PIXELS / 255 - 0.5)).mean(axis=(1, 2))
    np.testing.assert_allclose(classifier.run(PIXELS), softmax(logits), atol=1e-5)
    onnx.version_converter.convert_version(onnx.load(classifier.path), 18)
    assert layer_report(classifier.path)["unknown"] == []


def test_a_dense_layer_of_the_first_opset(export):
    body, weights = f"{POOLED} r = Relu(z) y = Gemm<broadcast=1>(r, w, b)", {"w": np.eye(3), "b": [0, 1, 2]}
    found = export(body, "float[1, 3] y", "1, 3, 4, 6", '"": 1', weights).run(PIXELS)
    np.testing.assert_allclose(found, softmax(np.maximum(LOGITS, 0) + weights["b"]), atol=1e-5)


def test_a_linear_model_from_scikit_learn(export):
    dense = np.random.default_rng(0).normal(0, 0.2, (3, 24)).round(3)
    body = f"""label, p = ai.onnx.ml.LinearClassifier<classlabels_ints=[3, 5, 8], coefficients={dense.ravel().tolist()},
        intercepts=[0.0, 0.0, 0.0], post_transform="SOFTMAX">(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 5, 8]>(p)"""
    outputs = "int64[N] label, seq(map(int64, float)) y"
    classifier, grey = export(body, outputs, "N, 24", '"ai.onnx.ml": 1', labels=None, size=(6, 4)), PIXELS[..., :1]
    assert classifier.card.labels == ["3", "5", "8"]
    np.testing.assert_allclose(
        classifier.run(grey), softmax(4 * (grey / 255 - 0.5).reshape(5, -1) @ dense.T), atol=1e-5
    )


@pytest.mark.parametrize(
    ("shape", "options", "rows"),
    [
        ("128, 24", {}, PIXELS[..., 0]),
        ("N, 1, 24", {"channels": 1}, PIXELS[..., 0]),
        ("N, M", {"channels": 1}, PIXELS[..., 0]),
        ("N, 72", {"layout": "nhwc"}, PIXELS),
        ("1, 72", {"layout": "nchw", "bgr": True}, PIXELS[..., ::-1].transpose(0, 3, 1, 2)),
    ],
)
def test_flattened_images(export, shape, options, rows):
    rows = 4 * (rows.reshape(5, -1) / 255 - 0.5)
    dense = np.random.default_rng(0).normal(0, 0.2, (rows.shape[1], 3))
    body, outputs = "row = Flatten(x) y = MatMul(row, w)", f"float[{shape.split(',')[0]}, 3] y"
    classifier = export(body, outputs, shape, weights={"w": dense}, size=(6, 4), **options)
    found = classifier.run(np.ascontiguousarray(PIXELS[..., : classifier.card.resize.channels]))
    np.testing.assert_allclose(found, softmax(rows @ dense), atol=1e-5)
    assert (classifier.card.stages, layer_report(classifier.path)["totals"]["macs"]) == (None, dense.size)


@pytest.mark.parametrize(
    ("values", "options", "words", "advised"),
    [
        (784, {}, "row of 784 values, which does not tell its size.*--size 28", "--size 28 --mean 0 "),
        (784, {"size": (32, 32)}, "a 32x32 image does not fill.*--size 28", "--size 28 --mean 0 "),
        (3072, {"size": (32, 32)}, "add --layout nchw if", "--size 32 --layout nchw --mean 0,0,0 "),
    ],
)
def test_how_an_image_was_flattened_is_never_guessed(export, tmp_path, values, options, words, advised):
    with pytest.raises(ModelError, match=words):
        export("y = MatMul(x, w)", shape=f"N, {values}", weights={"w": np.ones((values, 3))}, **options)
    with pytest.raises(ModelError, match=advised):
        Classifier(tmp_path / "other.onnx")


def test_padding_reaches_the_card(export):
    card = export(f"{POOLED} y = Softmax(z)", resize="pad").card
    assert (card.resize.mode, card.format_version) == ("pad", 2)
