import os
import signal
import socket
import subprocess
import sys

import onnx
import pytest

from convserve.errors import ConvserveError
from convserve.outputs import check_output
from kit import colour_folders, colour_model, convserve


def foreign_model(path):
    model = onnx.load(colour_model(path))
    del model.metadata_props[:]
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("kind", "make", "words"),
    [
        ("page", colour_model, "not a convserve page"),
        ("page", lambda path: path.write_text("<!doctype html><h1>My notes</h1>"), "not a convserve page"),
        ("model", lambda path: path.write_bytes(b"PK\x03\x04 a checkpoint"), "not a convserve model"),
        ("model", foreign_model, "not a convserve model"),
        ("model", lambda path: path.mkdir(), "a folder"),
        ("page", os.mkfifo, "a device or a pipe"),
    ],
)
def test_what_convserve_did_not_write_is_never_replaced(tmp_path, kind, make, words):
    make(tmp_path / "file")
    with pytest.raises(ConvserveError, match=words):
        check_output("--out", tmp_path / "file", kind)


def test_an_earlier_output_may_be_replaced_unless_it_is_an_input(tmp_path):
    model, page = colour_model(tmp_path / "m.onnx"), tmp_path / "page.html"
    page.touch()
    for _ in range(2):
        convserve("eval", model, colour_folders(tmp_path / f"data{_}"), "--html", page)
    assert "data1" in page.read_text()
    check_output("--out", model, "model")
    (tmp_path / "link.onnx").symlink_to(model)
    with pytest.raises(ConvserveError, match="also an input"):
        check_output("--out", model, "model", [None, tmp_path / "link.onnx"])


def test_a_place_that_cannot_be_written_is_found_before_the_work(colours):
    with pytest.raises(ConvserveError, match="cannot be written"):
        check_output("--out", colours / "inside" / "m.onnx", "model")


@pytest.mark.parametrize(
    "line",
    [
        "eval {model} {data} --html",
        "load {url} --images {data} --html",
        "export {model} --out",
        "optimize {model} --data {data} --out",
    ],
)
def test_every_output_option_is_guarded(colours, tmp_path, line):
    (precious := tmp_path / "checkpoint.pt").write_bytes(b"a week of training")
    with socket.socket() as closed:  # ours, and never listening
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        words = line.format(model=colours, data=colour_folders(tmp_path / "data"), url=url).split()
        assert "would be lost" in convserve(*words, precious, status=1).stderr
    assert precious.read_bytes() == b"a week of training"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_mid_write_leaves_the_old_file_and_no_draft(tmp_path, stop):
    model, data = colour_model(tmp_path / "m.onnx"), colour_folders(tmp_path / "data")
    before = model.read_bytes()
    program = f"import os, signal; signal.signal({stop:d}, signal.SIG_DFL)"  # under nohup it would be ignored
    program += f"; os.fsync = lambda _: signal.raise_signal({stop:d}); import convserve.__main__"
    done = subprocess.run([sys.executable, "-c", program, "eval", model, data, "--record"], capture_output=True)
    assert done.returncode == 128 + stop
    assert (sorted(tmp_path.iterdir()), model.read_bytes()) == ([data, model], before)
