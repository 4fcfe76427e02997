"""Forms that `export` accepts, and that ONNX's own shape inference does not know."""

import math

import onnx
import pytest

from convserve import layer_report
from convserve.errors import ModelError
from convserve.report.profile import profiled_report


def parsed(body, opset, outputs="float[1, 3] y"):
    header = f'<ir_version: 4, opset_import: ["": {opset}, "ai.onnx.ml": 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[1, 3, 12, 10] x) => ({outputs}) {{{body}}}")
    for name, shape in {"k": (4, 3, 3, 3), "d": (4, 3), "b": (3,)}.items():
        model.graph.initializer.append(onnx.helper.make_tensor(name, 1, shape, [0.1] * math.prod(shape)))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("front", "positions"),
    [
        ("ImageScaler<scale = 0.5, bias = [0.1, 0.0, 0.0]>", 10 * 8),
        ("Affine<alpha = 0.5, beta = 0.1>", 10 * 8),
        ("ScaledTanh<alpha = 0.5, beta = 0.1>", 10 * 8),
        ("Crop<border = [1, 2, 3, 0]>", 8 * 4),
        ("Crop<border = [1, 2, 0, 0], scale = [5, 6]>", 3 * 4),
    ],
)
@pytest.mark.parametrize("opset", [1, 7])
def test_withdrawn_operators_and_a_zipmap_hide_no_layer(front, positions, opset):
    flat = "Reshape<shape = [0, -1]>" if opset == 1 else "Flatten"
    body = f"""s = {front}(x) c = Conv(s, k) r = Relu(c) p = GlobalAveragePool(r) f = {flat}(p) z = Gemm(f, d, b)
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(z)"""
    report = layer_report(parsed(body, opset, "seq(map(string, float)) y"))
    assert (report["unknown"], report["totals"]["macs"]) == ([], positions * 4 * 27 + 12)


def test_an_operator_that_gives_names_is_unknown_and_not_broken():
    body = """f = Flatten(x)
        [linear] label, y = ai.onnx.ml.LinearClassifier<classlabels_strings = ["a", "b", "c"], coefficients = [0.0],
            intercepts = [0.0, 0.0, 0.0]>(f)"""
    assert layer_report(parsed(body, 7, "string[1] label, float[1, 3] y"))["unknown"] == ["linear"]


def test_a_file_that_is_too_old_to_run_is_sent_to_export(tmp_path):
    (tmp_path / "old.onnx").write_bytes(parsed("y = Relu(x)", 1, "float[1, 3, 12, 10] y"))
    with pytest.raises(ModelError, match="needs opset 7, so profile what `convserve export` makes"):
        profiled_report(tmp_path / "old.onnx")
