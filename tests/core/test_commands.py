import csv
import json
import subprocess
import sys

import pytest

from convserve import Classifier
from convserve.cli import COMMANDS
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
    assert result["classes"][0] == {"index": 0, "label": "red", "images": 4, "precision": 1.0, "recall": 0.75}
    assert "empty.png: the image is empty" in done.stderr
    assert "Top-1 90.00%" in convserve("eval", colours, tmp_path).stdout


def test_eval_writes_a_page_and_records_its_result(tmp_path):
    model, data = colour_model(tmp_path / "m.onnx"), colour_folders(tmp_path / "paint")
    result = json.loads(convserve("eval", model, data, "--json", "--record", "--html", tmp_path / "m.html").stdout)
    assert [shift["unchanged"] for shift in result["shifts"]] == [1, 1, 1]
    assert "Top-1 100.00%" in (tmp_path / "m.html").read_text()
    recorded = {"top1": 1, "images": 12, "data": "paint", "confidence": result["confidence"]}
    assert Classifier(model).card.accuracy.model_dump(exclude_none=True) == recorded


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
