import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from convserve import Classifier
from convserve.cli import COMMANDS
from convserve.model.card import Thresholds
from kit import colour_folders, colour_model, convserve, plain


def test_help_lists_every_command_without_loading_any():
    program = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import convserve.__main__"
    words = subprocess.check_output([sys.executable, "-c", program, "--help"], text=True).split()
    assert set(COMMANDS) <= set(words)
    assert not {"numpy", "pydantic", "fastapi", "torch"} & set(words)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    assert f"convserve {name}" in convserve(name, "--help").stdout


def test_predict_goes_through_files_and_folders_and_past_a_bad_file(colours, tmp_path):
    colour_folders(tmp_path / "images", each=1)
    (tmp_path / "bad.png").write_bytes(plain("red")[:50])
    done = convserve("predict", colours, tmp_path / "bad.png", tmp_path / "images", "--json", status=1)
    bad, *good = map(json.loads, done.stdout.splitlines())
    assert (bad["path"], bad["code"]) == (str(tmp_path / "bad.png"), "damaged_image")
    assert [line["predictions"][0]["label"] for line in good] == ["blue", "green", "red"]
    assert "1 of 4 files" in done.stderr


def test_labels_and_file_names_stay_text(tmp_path):
    model = colour_model(tmp_path / "m.onnx", labels=["=1+1", "\x1b[2J[bold]", "b"])
    (tmp_path / "@a,b.png").write_bytes(plain((200, 100, 0)))
    rows = list(csv.DictReader(convserve("predict", model, "@a,b.png", "--csv", cwd=tmp_path).stdout.splitlines()))
    assert (rows[0]["path"], rows[0]["label"], rows[0]["rank"]) == ("'@a,b.png", "'=1+1", "1")
    assert r"\x1b[2J[bold] 16.7%" in convserve("predict", model, "@a,b.png", cwd=tmp_path).stdout


def test_eval_scores_the_test_split_and_names_what_it_left_out(colours, tmp_path):
    colour_folders(tmp_path / "train")
    colour_folders(tmp_path / "test", each=3)
    (tmp_path / "test" / "red" / "wrong.png").write_bytes(plain("blue"))
    (tmp_path / "test" / "red" / "empty.png").touch()
    done = convserve("eval", colours, tmp_path, "--json")
    result = json.loads(done.stdout)
    assert (result["top1"], result["top5"], result["images"]) == (0.9, 1.0, 10)
    red = {"index": 0, "label": "red", "images": 4, "precision": 1.0, "recall": 0.75, "recall_interval": None}
    assert red.items() <= result["classes"][0].items()
    assert (result["balanced"], result["map"]) == (pytest.approx(2.75 / 3), None)
    assert "empty.png: the image is empty" in done.stderr
    assert "Top-1 90.00%" in convserve("eval", colours, tmp_path).stdout


def test_eval_writes_a_page_and_records_its_result(tmp_path):
    model, data = colour_model(tmp_path / "m.onnx"), colour_folders(tmp_path / "paint")
    result = json.loads(convserve("eval", model, data, "--json", "--record", "--html", tmp_path / "m.html").stdout)
    assert [shift["unchanged"] for shift in result["shifts"]] == [1, 1, 1]
    assert "Top-1 100.00%" in (tmp_path / "m.html").read_text()
    recorded = {"top1": 1, "images": 12, "data": "paint", "confidence": result["confidence"], "balanced": 1}
    recorded["interval"] = tuple(result["intervals"]["top1"])
    assert Classifier(model).card.accuracy.model_dump(exclude_none=True) == recorded


def test_eval_matches_other_spellings_and_counts_the_classes_that_the_model_lacks(tmp_path):
    (run := tmp_path / "run").mkdir()
    colour_model(run / "model.onnx")
    data = colour_folders(tmp_path / "paint")
    (data / "red").rename(data / "Red")
    (data / "blue").rename(data / "navy")
    done = convserve("eval", run, data, "--json", "--record")
    result = json.loads(done.stdout)
    assert (result["top1"], result["images"], result["missing"]) == (1, 8, {"navy": 4})
    assert "no class 'navy', which 4 images have" in done.stderr
    assert Classifier(run).card.accuracy.images == 8


def test_predict_gives_decisions_and_labels_in_every_form(tmp_path):
    cuts = Thresholds(accept=0.7, unknown=0.4)
    model = colour_model(tmp_path / "m.onnx", features=True, multi_label=True, thresholds=cuts)
    for name, colour in {"1": (250, 220, 0), "2": (140, 0, 0), "3": (9, 9, 9)}.items():
        (tmp_path / f"{name}.png").write_bytes(plain(colour))
    expected = [("accept", ["red", "green"]), ("review", ["red"]), ("unknown", [])]
    lines = map(json.loads, convserve("predict", model, tmp_path, "--json").stdout.splitlines())
    assert [(line["decision"], line["labels"]) for line in lines] == expected
    rows = csv.DictReader(convserve("predict", model, tmp_path, "--csv", "--top-k", 1).stdout.splitlines())
    assert [(row["decision"], row["labels"]) for row in rows] == [(one, ";".join(two)) for one, two in expected]
    table = convserve("predict", model, tmp_path, "--min-confidence", 0.5).stdout.splitlines()
    assert [line.partition("[")[2] for line in table] == ["accept: red, green]", "accept: red]", "unknown: no label]"]


def test_predict_writes_a_row_of_embeddings_for_each_line_and_spares_other_arrays(tmp_path):
    model, out = colour_model(tmp_path / "m.onnx", features=True), tmp_path / "out.npy"
    for name, content in {"1": plain((30, 40, 0)), "2": b"", "3": plain((0, 0, 9))}.items():
        (tmp_path / f"{name}.png").write_bytes(content)
    np.save(out, np.float32([[0, 1, 0]]))
    convserve("predict", model, tmp_path, "--embeddings", out, status=1)
    np.testing.assert_allclose(np.load(out), [[0.6, 0.8, 0], [np.nan] * 3, [0, 0, 1]], atol=0.01)
    np.save(out, np.float32([[1, 2, 3]]))
    assert "would be lost" in convserve("predict", model, tmp_path, "--embeddings", out, status=1).stderr


@pytest.mark.parametrize("arguments", [("predict",), ("predict", "--csv"), ("eval",)])
def test_a_stdout_that_is_not_utf8_gets_other_letters_spelled_out(tmp_path, arguments):
    model, data = colour_model(tmp_path / "m.onnx", ["\u8d64", "green", "blue"]), colour_folders(tmp_path / "data", 1)
    (data / "red").rename(data / "\u8d64")
    assert r"\u8d64" in convserve(*arguments, model, data, env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout


def test_results_that_find_the_disk_full_end_in_one_line(colours, tmp_path):
    command = [sys.executable, "-m", "convserve", "predict", colours, colour_folders(tmp_path, 1)]
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "No space left" in line) == (1, True)


def test_a_mistake_is_one_line(colours, tmp_path):
    (line,) = convserve("eval", colours, tmp_path / "no", status=1).stderr.splitlines()
    assert line.startswith(f"error: {tmp_path / 'no'} does not exist")


def test_a_missing_extra_prints_the_install_line(tmp_path):
    program = "import sys; sys.modules['torch'] = None; import convserve.__main__"
    done = subprocess.run(
        [sys.executable, "-c", program, "train", ".", "--out", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "pip install '.[train]'" in done.stderr
