import errno
from pathlib import Path

import pytest

from convserve.files import replacing


def fill_the_disk():
    Path("/dev/full").write_bytes(b"weights")


def fill_the_disk_as_torch_does():
    try:
        fill_the_disk()
    finally:
        raise RuntimeError("unexpected pos 704 vs 598")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
@pytest.mark.parametrize("write", [fill_the_disk, fill_the_disk_as_torch_does])
def test_a_full_disk_names_the_file_and_leaves_the_old_one_whole(tmp_path, write):
    path = tmp_path / "model.onnx"
    path.write_text("old")

    def save():
        with replacing(path) as draft:
            draft.write_text("half")
            write()

    with pytest.raises(OSError, match="No space left on device; free some") as raised:
        save()
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(path))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_other_errors_pass_unchanged(tmp_path):
    with pytest.raises(KeyError), replacing(tmp_path / "model.onnx"):
        raise KeyError
