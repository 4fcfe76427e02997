import csv
import functools
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
import typer

from convserve.backfill.formats import JsonLines
from convserve.backfill.table import open_table
from convserve.cli.predict import command
from convserve.datasets.archives import _members
from convserve.datasets.file_lists import FileList, read_paths
from convserve.datasets.scratch import scratch_database
from convserve.errors import ConvserveError, DataError
from convserve.model.card import Thresholds
from kit import colour_folders, colour_model, colour_probabilities, convserve, plain

ODD_NAMES = ["=1+1.png", "a\nb.png", "a\\nb.png", 'q"uo,te.png', "caf\udce9.png", "\u8d64\u2028.png", " pad.png"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return type(tmp_path)()


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_for_each_image_of_folders_archives_and_a_list(colours, here):
    colour_folders(here / "paint", each=1)
    shutil.make_archive("old", "zip", "paint")
    shutil.make_archive("older", "gztar", "paint/red")
    listed = f"older.tar.gz\r\n\r\ngone.png\r\n{(here / 'paint/red/0.png').absolute()}\r\n"
    done = convserve("predict", colours, "paint", "old.zip", "-", "--out", "new/t.csv", input=listed, status=1)
    table = rows(here / "new/t.csv")
    assert [(row["path"], row["label"]) for row in table] == [
        *((f"{top}/{name}/0.png", name) for top in ("paint", "old.zip") for name in ("blue", "green", "red")),
        ("older.tar.gz/0.png", "red"),
        ("gone.png", ""),
    ]
    assert float(table[0]["probability"]) == pytest.approx(colour_probabilities("blue")[2], abs=1e-5)
    assert (table[0]["index"], table[0]["label_3"], table[0]["error"]) == ("2", "green", "")
    assert "No such file" in table[-1]["error"]
    assert (done.stdout, "1 of 8 files" in done.stderr) == ("", True)


def test_a_multi_label_row_has_its_decision_and_labels(here):
    model = colour_model(
        here / "m.onnx", ["=red", "green", "blue"], multi_label=True, thresholds=Thresholds(accept=0.7)
    )
    (here / "1.png").write_bytes(plain((250, 220, 0)))
    command(model, [here / "1.png"], top_k=1, out=here / "t.csv")
    (row,) = rows(here / "t.csv")
    assert (row["label"], row["decision"], row["labels"], "label_2" in row) == ("'=red", "accept", "'=red;green", False)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_table_cut_anywhere_resumes_to_the_same_bytes(colours, here, name):
    for number, odd in enumerate(ODD_NAMES):
        (here / odd).write_bytes(plain((200, number, 0)))
    command(colours, [here], out=(out := here / name))
    whole = out.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    assert len(ends) == len(ODD_NAMES) + (name == "t.csv")
    assert b"\n=" not in whole
    for end, tail in [
        (0, b""),
        (3, b""),
        (0, bytes(99)),
        *((end, b"") for end in ends),
        (ends[2] - 1, b""),
        (ends[3] + 9, bytes(99) + b"x\n"),
    ]:
        out.write_bytes(whole[:end] + tail)
        command(colours, [here], out=out, resume=True)
        assert out.read_bytes() == whole


def test_a_killed_run_goes_on_though_its_files_have_changed(colours, here):
    colour_folders(here / "paint", each=20)
    program = """
import os, signal
from convserve.backfill import table
append, table.FLUSH_S = table.Table.append, 0
def fatal(self, answer):
    append(self, answer)
    if answer.path == "paint/green/3.png":
        os.kill(os.getpid(), signal.SIGKILL)
table.Table.append = fatal
import convserve.__main__"""
    assert (
        subprocess.run([sys.executable, "-c", program, "predict", colours, "paint", "--out", "t.csv"]).returncode == -9
    )
    before = (out := here / "t.csv").read_bytes()
    assert len(rows(out)) == 34
    with pytest.raises(DataError, match="has rows for 34 of these 60 images; add --resume"):
        command(colours, [here / "paint"], out=out)
    (here / "paint/blue/00.png").write_bytes(plain("blue"))
    expected = sorted(path.resolve() for path in here.glob("paint/*/*"))
    (here / "paint/blue/1.png").unlink()
    command(colours, [(here / "paint").absolute()], out=out, resume=True)
    assert out.read_bytes().startswith(before)
    assert sorted((here / row["path"]).resolve() for row in rows(out)) == expected


def test_a_full_disk_is_one_line_and_the_run_can_go_on(colours, here):
    paint, out = colour_folders(here / "paint"), here / "t.csv"
    little_room = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (500, 500))
    (line,) = convserve("predict", colours, paint, "--out", out, status=1, preexec_fn=little_room).stderr.splitlines()
    assert line.startswith("error: t.csv: File too large; free some space")
    command(colours, [paint], out=out, resume=True)
    assert [row["path"] for row in rows(out)] == sorted(map(str, paint.glob("*/*")))


def test_embeddings_are_in_step_with_the_rows(here):
    model = colour_model(here / "m.onnx", features=True)
    command(model, [colour_folders(here / "paint", each=1)] * 2, out=here / "t.csv", embeddings=here / "e.npy")
    assert np.load("e.npy").argmax(axis=1).tolist() == [int(row["index"]) for row in rows(here / "t.csv")] == [2, 1, 0]


def test_a_failure_stays_counted_until_its_row_is_deleted(colours, here):
    colour_folders(here / "paint", each=1)
    (late := here / "paint/red/late.png").touch()
    for _ in range(2):
        with pytest.raises(typer.Exit):
            command(colours, [here / "paint"], out=(out := here / "t.csv"), resume=True)
        late.write_bytes(plain("red"))
    out.write_text("\r\n".join([*out.read_text().splitlines()[:-1], ""]), "utf-8-sig")  # as a spreadsheet saves it
    command(colours, [here / "paint"], out=out, resume=True)
    assert [row["label"] for row in rows(out)] == ["blue", "green", "red", "red"]


def saved_again(path, table, **dialect):
    with path.open("w", newline="") as file:
        csv.writer(file, **dialect).writerows(table)
    return path.read_bytes()


def test_a_table_resumes_with_quoted_cells_and_a_cleared_row(colours, here):
    command(colours, [paint := colour_folders(here / "paint", each=1)], out=(out := here / "t.csv"))
    heading, blue, green, red = csv.reader(out.read_text().splitlines())
    saved = saved_again(out, [heading, blue, [""] * len(green), red], quoting=csv.QUOTE_ALL)
    command(colours, [paint], out=out, resume=True)
    assert out.read_bytes().startswith(saved)
    assert [row["label"] for row in rows(out)] == ["blue", "", "red", "green"]


@pytest.mark.parametrize(
    ("dialect", "cause"),
    [({"delimiter": ";"}, "separators"), ({"delimiter": "\t"}, "separators"), ({"lineterminator": "\r"}, "line ends")],
)
def test_a_table_saved_in_another_dialect_is_kept_and_the_cause_named(colours, here, dialect, cause):
    command(colours, [paint := colour_folders(here / "paint", each=1)], out=(out := here / "t.csv"))
    saved = saved_again(out, list(csv.reader(out.read_text().splitlines())), **dialect)
    for resume in (True, False):
        with pytest.raises(DataError, match=f"{cause}.*CSV UTF-8"):
            command(colours, [paint], out=out, resume=resume)
        assert out.read_bytes() == saved


def test_a_column_that_someone_added_is_not_overwritten(colours, here):
    command(colours, [paint := colour_folders(here / "paint", each=1)], out=(out := here / "t.csv"))
    saved = saved_again(out, [[*row, "checked"] for row in csv.reader(out.read_text().splitlines())])
    with pytest.raises(DataError, match="'checked' was added"):
        command(colours, [paint], out=out)
    assert out.read_bytes() == saved


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_rows_of_two_runs_are_never_mixed(colours, here, name):
    paint, other = colour_folders(here / "paint", each=1), colour_model(here / "other.onnx", logit_scale=1)
    command(colours, [paint], out=(out := here / name), min_confidence=0.5)
    before = out.read_bytes()
    for change, words in [
        ({"model": other}, "written with model sha256"),
        ({"top_k": 1}, "other columns|top_k 3"),
        ({"min_confidence": 0.6}, "min_confidence 0.5"),
        ({"paths": [colour_folders(here / "elsewhere", each=1)]}, "none of the 3 rows"),
    ]:
        with pytest.raises(DataError, match=words):
            command(**{"model": colours, "paths": [paint], "min_confidence": 0.5} | change, out=out, resume=True)
    with open_table(out, JsonLines({})), pytest.raises(DataError, match="another run is writing"):
        command(colours, [paint], out=out, resume=True)
    assert out.read_bytes() == before
    command(colours, [paint], out=out, min_confidence=0.5)
    assert out.read_bytes() == before


@pytest.mark.parametrize("content", [b"path,label\na.png,red\n", b'{"path":"a.png"}\n', b"my notes", plain("red")])
@pytest.mark.parametrize("resume", [False, True])
def test_another_file_is_neither_replaced_nor_added_to(colours, here, content, resume):
    (out := here / "t.csv").write_bytes(content)
    with pytest.raises(ConvserveError, match="would be lost"):
        command(colours, [colour_folders(here / "paint", each=1)], out=out, resume=resume)
    assert out.read_bytes() == content


def test_what_find_prints_gives_each_image_once(colours, here):
    colour_folders(here / "paint", each=1)
    listed = "\0".join(map(str, [here / "paint", *here.glob("paint/**/*")]))
    lines = convserve("predict", colours, "--json", input=listed).stdout.splitlines()
    assert [json.loads(line)["path"] for line in lines] == [f"paint/{name}/0.png" for name in ("blue", "green", "red")]


@pytest.mark.parametrize(
    "content",
    [
        "a/\xe9.png\nb c.png".encode(),
        "a/\xe9.png\r\n\r\nb c.png\r\n".encode("utf-8-sig"),
        '"a\\\xe9.png"\r\nb c.png \r\n'.encode("utf-16"),
        "a/\xe9.png\0b c.png\0".encode(),
    ],
)
def test_lists_as_programs_and_people_write_them(content):
    assert list(read_paths(io.BufferedReader(io.BytesIO(content)))) == ["a/\xe9.png", "b c.png"]


def test_a_list_names_the_same_files_in_an_ascii_locale(colours, here):
    (here / "\xe9.png").write_bytes(plain("red"))
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "red" in convserve("predict", colours, input="\xe9.png\n", env=ascii_only).stdout


def test_a_long_list_loses_no_name_and_an_image_is_no_list():
    names = [f"folder/{number}\n.png" for number in range(9_000)]
    assert list(read_paths(io.BufferedReader(io.BytesIO("\0".join(names).encode())))) == names
    for format in ("PNG", "JPEG"):
        with pytest.raises(DataError, match="list of paths"):
            list(read_paths(io.BufferedReader(io.BytesIO(plain("red", format=format)))))


def test_the_names_in_a_large_folder_or_tar_are_not_held_in_memory(here):
    names = [f"{number:090}.png" for number in range(4_000)]  # 0.6 MB as strings
    (here / "flat").mkdir()
    with tarfile.open("flat.tar", "w") as tar:
        for name in names:
            (here / "flat" / name).touch()
            tar.addfile(tarfile.TarInfo(name))
    tracemalloc.start()
    try:
        with scratch_database() as database:
            files = FileList(database, ["flat"], unique=True)
            assert tracemalloc.get_traced_memory()[1] < 100_000
            assert max(tracemalloc.get_traced_memory()[0] for _ in _members(here / "flat.tar")) < 400_000
            assert list(files.names()) == [f"flat/{name}" for name in names]
    finally:
        tracemalloc.stop()
