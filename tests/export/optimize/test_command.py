import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from convserve import Classifier, ConvserveError, layer_report
from convserve.model.fingerprints import of_file, pack
from convserve_export.optimize import pipeline
from convserve_export.optimize.data import choose_images
from kit import colour_folders, convserve, encode


def optimize(source, data, out, **options):
    return pipeline.optimize(source, data, out, **{"keep": 0.95, "agree": 0.93, **options})


def test_the_command_prints_and_records_what_it_tried(source, data, tmp_path):
    before, out = source.read_bytes(), tmp_path / "new" / "fast.onnx"
    printed = convserve("optimize", source, "--data", data, "--out", out, "--keep", 0.95, "--cascade", 16).stdout
    card = Classifier(out).card
    record = card.optimization
    assert (record.images, record.calibration_images, record.criterion, record.required) == (300, 48, "kept", 0.95)
    assert {"fp32", "int8", "cascade"} <= {trial.name for trial in record.trials}
    for trial, row in zip(record.trials, printed.splitlines()[1:], strict=False):
        assert row.startswith(trial.name)
        assert all(text in row for text in (" 300 ", f"{trial.kept:.1%}", f"{trial.interval[0]:.1%}-"))
    assert record.reason in printed
    measured = json.loads(convserve("eval", out, data, "--json").stdout)
    assert measured["top1"] == card.accuracy.top1 >= 0.95
    assert card.accuracy.confidence == pytest.approx(measured["confidence"], abs=1e-4)  # the drift alert's reference
    assert str(data.parent) not in card.model_dump_json()
    assert source.read_bytes() == before
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.usefixtures("last_variant_wins")
@pytest.mark.parametrize("opset", [11, 20])
def test_int8_is_an_ordinary_model_file_with_its_sources_report(model_file, data, pictures, tmp_path, opset):
    source, out = model_file(tmp_path / "net.onnx", width=48, opset=opset), tmp_path / "fast.onnx"
    assert optimize(source, data, out).chosen == "int8"
    onnx.checker.check_model(out, full_check=True)
    assert {node.domain for node in onnx.load(out).graph.node} == {""}
    pixels = pictures(5, seed=3)
    [found] = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"]).run(None, {"image": pixels})
    np.testing.assert_allclose(found, Classifier(source).run(pixels), atol=0.1)
    assert layer_report(out)["layers"] == layer_report(source)["layers"]


@pytest.mark.parametrize("small", [{"width": 8, "shape": (16, 16, 3), "opset": 20}, None])
def test_a_cascades_report_has_both_stages_and_the_expected_cost(
    source, model_file, data, tmp_path, monkeypatch, small
):
    monkeypatch.setattr(pipeline, "choose", lambda trials, *_: (trials[-1], "as the test wants"))
    out, first = tmp_path / "fast.onnx", model_file(tmp_path / "small.onnx", **small) if small else 16
    assert optimize(source, data, out, cascade=first).chosen == "cascade"
    cheap = layer_report(first) if small else layer_report(source, (3, 16, 16))
    report = layer_report(out)
    one, two = report["stages"]
    assert (one["share"], one["totals"], two["totals"]) == (1, cheap["totals"], layer_report(source)["totals"])
    assert report["expected_macs"] == round(one["totals"]["macs"] + two["share"] * two["totals"]["macs"])


@pytest.mark.usefixtures("last_variant_wins")
def test_few_images_keep_fp32_unless_forced(source, data, pictures, tmp_path, capsys):
    record = optimize(source, data / "train", tmp_path / "kept.onnx")
    assert (record.calibration_images, record.images) == (9, 39)
    assert "cannot tell" in record.reason
    assert capsys.readouterr().err.startswith("Only 39 images can score")
    assert all(trial.name.startswith("fp32") for trial in record.trials)
    pixels = pictures(4)
    np.testing.assert_allclose(
        Classifier(tmp_path / "kept.onnx").run(pixels), Classifier(source).run(pixels), atol=1e-4
    )
    assert optimize(source, data / "train", tmp_path / "forced.onnx", force=True, keep=0.8).chosen == "int8"


@pytest.mark.usefixtures("last_variant_wins")
def test_unlabelled_images_are_judged_by_agreement(source, data, tmp_path, capsys):
    for folder in (data / "val").iterdir():
        shutil.copytree(folder, tmp_path / "loose" / "holiday", dirs_exist_ok=True)
    (tmp_path / "loose" / "broken.jpg").write_bytes(b"no image")
    record = optimize(source, tmp_path / "loose", tmp_path / "fast.onnx", calibrate=data, keep=1)
    assert (record.chosen, record.criterion, record.required, record.images) == ("int8", "agreement", 0.93, 300)
    assert record.trials[-1].top1 is None
    assert "broken.jpg" in capsys.readouterr().err


def test_a_copy_of_a_calibration_image_is_not_scored(source, class_folders, tmp_path):
    calibrate, data = class_folders(tmp_path / "calibrate", 6, seed=1), class_folders(tmp_path / "data", 10, seed=2)
    for path in calibrate.glob("*/*.png"):
        shutil.copy(path, next(data.iterdir()) / f"copy of {path.name}")
    chosen = choose_images(data, calibrate, Classifier(source).card)
    scored = [sample.path.name for sample in chosen.scoring]
    assert sorted(scored) == [f"2-{number}.png" for number in range(10)]


@pytest.mark.parametrize("form", ["csv", "wrapped"])
def test_data_is_read_as_eval_reads_it(source, class_folders, tmp_path, form):
    folder = class_folders(tmp_path / "wrapped" / "wrapped", 20)
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name}\n" for path in folder.glob("*/*")]
    (tmp_path / "labels.csv").write_text("".join(rows))
    record = optimize(source, tmp_path / ("labels.csv" if form == "csv" else "wrapped"), tmp_path / "fast.onnx")
    assert (record.criterion, record.images, record.trials[0].top1) == ("kept", 16, 1)


def test_classes_are_matched_as_eval_matches_them(source, class_folders, tmp_path, capsys):
    calibrate, data = class_folders(tmp_path / "calibrate", 6, seed=1), class_folders(tmp_path / "data", 40, seed=2)
    lacking = len(list((data / "b").iterdir()))
    (data / "a").rename(data / "A")
    (data / "b").rename(data / "e")
    record = optimize(source, data, tmp_path / "fast.onnx", calibrate=calibrate)
    assert (record.criterion, record.images, record.trials[0].top1) == ("kept", 40 - lacking, 1)
    assert f"no such class: 'e' ({lacking})" in capsys.readouterr().err


def test_training_images_calibrate_and_do_not_score(source, class_folders, tmp_path, capsys):
    data, card = class_folders(tmp_path / "data", 30, seed=1), Classifier(source).card
    card.trained_on = [pack([of_file(path.read_bytes()) for path in data.glob("*/*")])]
    chosen = choose_images(class_folders(data, 5, seed=2), None, card)
    assert (len(chosen.calibration), sorted(each.path.stem for each in chosen.scoring)) == (
        30,
        [f"2-{n}" for n in range(5)],
    )
    assert "Left out 30 images that the model was trained on" in capsys.readouterr().err
    everything = choose_images(data, None, card, include_training=True)
    assert (len(everything.scoring), everything.may_be_trained_on) == (28, True)


def test_cascades_and_both_engines_are_tried_without_a_flag(model_file, pictures, tmp_path):
    source = model_file(tmp_path / "net.onnx", shape=(96, 96, 3), width=8)
    (tmp_path / "data").mkdir()
    for number, pixels in enumerate(pictures(40, shape=(96, 96, 3))):
        (tmp_path / "data" / f"{number}.png").write_bytes(encode(pixels))
    # An untrained network is full of near ties. If bf16 were ruled out for those, the clock would pick the engine.
    record = optimize(source, tmp_path / "data", tmp_path / "fast.onnx", agree=0.5, force=True, engine="openvino")
    tried = {(trial.name.split()[-1], trial.engine) for trial in record.trials}
    assert tried >= {(name, engine) for name in ("fp32", "int8", "cascade") for engine in ("onnxruntime", "openvino")}
    assert record.engine == "openvino"
    record = optimize(source, tmp_path / "data", tmp_path / "fast.onnx", force=True, cascade="none")
    assert not any("cascade" in trial.name for trial in record.trials)


def test_a_model_with_nothing_to_gain_is_kept(colours, tmp_path):
    record = optimize(colours, colour_folders(tmp_path / "data"), tmp_path / "same.onnx", force=True)
    assert "No variant" in record.reason
    assert onnx.load(tmp_path / "same.onnx").graph == onnx.load(colours).graph


def test_bad_input_is_refused_and_loses_nothing(source, model_file, class_folders, data, tmp_path):
    out, few = tmp_path / "out" / "fast.onnx", class_folders(tmp_path / "few", 4)
    out.parent.mkdir()
    earlier = model_file(out).read_bytes()
    (tmp_path / "empty").mkdir()
    (tmp_path / "junk").mkdir()
    (tmp_path / "junk" / "one.jpg").write_bytes(b"no image")
    (tmp_path / "typo.csv").write_text("".join(f"{path},e\n" for path in few.glob("*/*")))
    for options, words in [
        ({"source": tmp_path / "junk" / "one.jpg"}, "not a usable ONNX model"),
        ({"out": source}, "also an input"),
        ({"data": tmp_path / "nowhere"}, "does not exist"),
        ({"data": tmp_path / "empty"}, "has no images"),
        ({"data": tmp_path / "typo.csv"}, "no class called 'e'"),
        ({"calibrate": tmp_path / "junk"}, "can be read"),
        ({"data": tmp_path / "junk", "calibrate": few}, "left to score on"),
        ({"cascade": 24}, "from 1 to 23"),
        ({"cascade": 1}, "cannot run at 1 pixels"),
        ({"cascade": tmp_path / "nowhere.onnx"}, "not a file"),
        ({"cascade": model_file(tmp_path / "other.onnx", labels=list("abdc"))}, "other classes"),
        ({"cascade": model_file(tmp_path / "tags.onnx", ending="Sigmoid")}, "two of one kind"),
        ({"cascade": model_file(tmp_path / "grey.onnx", shape=(24, 24, 1))}, "colour channels"),
    ]:
        with pytest.raises(ConvserveError, match=words):
            optimize(**{"source": source, "data": data, "out": out, **options})
    assert out.read_bytes() == earlier
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(("option", "value"), [("--keep", "99"), ("--agree", "nan")])
def test_a_share_out_of_range_is_one_line(source, data, tmp_path, option, value):
    done = convserve("optimize", source, "--data", data, "--out", tmp_path / "fast.onnx", option, value, status=1)
    assert done.stderr == f"error: {option} is {value}; give a share above 0 and at most 1, such as 0.99\n"


def test_help_needs_no_numpy_and_the_work_no_torch():
    program = (
        "import sys, convserve_export.optimize.command; assert 'numpy' not in sys.modules\n"
        "import convserve_export.optimize.pipeline; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.soak
def test_resnet18_in_int8_stays_close_to_fp32(resnet18, real_data, tmp_path):
    out, calibrate = tmp_path / "fast.onnx", real_data("imagenet-full")
    convserve("optimize", resnet18, "--data", real_data("imagenet-val"), "--calibrate", calibrate, "--out", out)
    record = Classifier(out).card.optimization
    int8 = next(trial for trial in record.trials if trial.name == "int8")
    assert record.images == 650
    assert int8.divergence < 0.01
    assert int8.kept >= 0.99
