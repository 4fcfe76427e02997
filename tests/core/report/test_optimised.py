"""Quantised graphs, and graphs whose card holds the reports of their sources."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from pydantic import TypeAdapter

from convserve import layer_report
from convserve.errors import ModelError
from convserve.report import LayerReport, formatting
from convserve.report.profile import profiled_report
from kit import colour_model


def essentials(report, without=()):
    keys = ("name", "op", "output_shape", "parameters", "macs", "receptive_field")
    return [[layer[key] for key in keys] for layer in report["layers"] if layer["op"] not in without]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_static_quantisation_keeps_the_layers(residual, tmp_path, form):
    images = iter([{"x": np.random.default_rng(0).random((1, 3, 16, 16), np.float32)}])
    quantization.quantize_static(
        residual.save(tmp_path / "float.onnx"),
        tmp_path / "int8.onnx",
        SimpleNamespace(get_next=lambda: next(images, None)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
    )
    source, report = residual.report(), profiled_report(tmp_path / "int8.onnx")
    assert essentials(report) == essentials(source, without=["Relu"])  # the quantiser folds ReLU into a range
    assert report["unknown"] == []
    stem = report["layers"][0]
    assert (stem["weight_bytes"], stem["activation_bytes"]) == (8 * 27 + 8 * 4, 8 * 16 * 16)
    assert all(layer["gflops_per_s"] for layer in report["layers"] if layer["op"] == "Conv")


def test_dynamic_quantisation_keeps_the_totals(residual, tmp_path):
    quantization.quantize_dynamic(residual.save(tmp_path / "float.onnx"), tmp_path / "int8.onnx")
    source, report = residual.report(), layer_report(tmp_path / "int8.onnx")
    for key in ("parameters", "macs", "elementwise"):
        assert report["totals"][key] == source["totals"][key]
    assert [layer["macs"] for layer in report["layers"] if layer["macs"]] == [55_296, 147_456, 40]


def with_stages(path, *stages):
    """A model whose own graph has nothing in common with its stages."""
    model = onnx.load(colour_model(path))
    card = json.loads(model.metadata_props[0].value)
    card["stages"] = [{"name": name, "share": share, "report": report} for name, share, report in stages]
    model.metadata_props[0].value = json.dumps(card)
    onnx.save(model, path)
    return path


def test_one_stage_gives_its_sources_report(residual, tmp_path):
    path = with_stages(tmp_path / "fast.onnx", ("original", 1.0, residual.report()))
    report = layer_report(path)
    assert report | {"notes": []} == residual.report()
    assert "original" in report["notes"][0]
    with pytest.raises(ModelError, match=r"another input size .* 'original'"):
        layer_report(path, "3x32x32")
    with pytest.raises(ModelError, match=r"a profile .* 'original'"):
        profiled_report(path)


def test_a_cascade_gives_sums_and_the_expected_cost(residual, tmp_path):
    small, large = residual.report("3x8x8"), residual.report()
    report = layer_report(with_stages(tmp_path / "fast.onnx", ("small", 1.0, small), ("large", 0.25, large)))
    assert [layer["stage"] for layer in report["layers"]] == ["small"] * 10 + ["large"] * 10
    assert report["totals"]["macs"] == 50_728 + 202_792
    assert report["totals"]["peak_activation_bytes"] == large["totals"]["peak_activation_bytes"]
    assert (report["expected_macs"], report["expected_flops"]) == (101_426, 202_852)
    assert [(stage["name"], stage["share"]) for stage in report["stages"]] == [("small", 1), ("large", 0.25)]
    assert TypeAdapter(LayerReport).validate_python(report, strict=True) == report
    text = "\n".join(formatting.table(report, 100))
    assert "[stage large]" in text
    assert "101,426 MACs" in text


def test_a_broken_stage_is_an_error(tmp_path):
    with pytest.raises(ModelError, match=r"broken model card: stages\.0\.report"):
        layer_report(with_stages(tmp_path / "fast.onnx", ("original", 1.0, {"layers": []})))
