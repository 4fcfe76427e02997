import csv
import io
import json

import pytest
from rich.cells import cell_len

from convserve import layer_report
from convserve.report import formatting
from convserve.report.profile import profiled_report
from convserve.runtime.classifier import BUNDLED_MODEL
from kit import convserve


def test_json_is_the_report_of_the_bundled_model():
    assert json.loads(convserve("report", "--json").stdout) == layer_report(BUNDLED_MODEL)


def test_the_table_at_another_size(residual, tmp_path):
    lines = convserve("report", residual.save(tmp_path / "m.onnx"), "--input", "3x32x32").stdout.splitlines()
    assert lines[1].split() == ["stem", "Conv", "8x32x32", "3x3", "224", "221,184", "8,192", "3"]
    assert "FLOPs         1,622,096 (2 x MACs)" in lines


def test_csv_keeps_names_as_text(graph, tmp_path):
    net = graph(3, 32, 32).add("Conv", (10, 3, 5, 5), (10,), pads=[2, 1, 2, 3], name="=1+1")
    (row,) = csv.DictReader(io.StringIO(convserve("report", net.save(tmp_path / "m.onnx"), "--csv").stdout))
    assert (row["output_shape"], row["padding"], row["macs"]) == ("10x32x32", "2x1+3", "768000")
    assert row["name"] == "'=1+1"


def test_a_forbidden_size_is_one_line(residual, tmp_path):
    done = convserve("report", residual.save(tmp_path / "m.onnx"), "--input", "1x16x16", status=1)
    assert done.stderr == "error: layer 'stem' (Conv) cannot take 1x16x16: its filters need 3 channels\n"


@pytest.mark.parametrize("view", [formatting.table, formatting.details])
def test_text_fits_and_has_no_control_characters(graph, view):
    net = graph(512, 224, 224).add("Conv", (512, 512, 1, 1), name="long." * 41 + "end")
    lines = list(view(net.add("Relu", name="\x1b[2J[bold]卷积").add("Odd", domain="example").report(), 100))
    assert max(map(cell_len, lines)) <= 100
    assert all(line.isprintable() for line in lines)
    for text in ("long.end", r"\x1b[2J[bold]卷积", "13,153,337,344", "unknown operator"):
        assert text in "".join(lines)


def test_details_show_the_formula(residual):
    assert "  size (16 - 2 + 2*0) / 2 + 1 = 8" in formatting.details(residual.report(), 100)


def test_a_profile_gives_fused_time_to_the_convolution(residual, tmp_path):
    report = profiled_report(residual.save(tmp_path / "m.onnx"), "3x64x64")
    layers, profile = {layer["name"]: layer for layer in report["layers"]}, report["profile"]
    assert layers["relu"]["time_ms"] is None
    for conv in (layers["stem"], layers["inner"]):
        assert conv["gflops_per_s"] == pytest.approx(conv["flops"] / 1e9 / (conv["time_ms"] / 1000))
    times = {name: layer["time_ms"] or 0 for name, layer in layers.items()}
    assert sum(times.values()) + profile["other_ms"] == pytest.approx(profile["time_ms"])
    assert [times[name] for name in profile["slowest"]] == sorted(times.values(), reverse=True)[:5]
    assert "GFLOP/s" in next(formatting.table(report, 100))
