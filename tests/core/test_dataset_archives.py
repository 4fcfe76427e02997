import errno
import io
import os
import random
import shutil
import tarfile
import zipfile

import pytest

from convserve.datasets import UnlabelledError, archives, image_files, read_dataset
from convserve.errors import DataError

FILES = {"pets/cat/1.jpg": b"one", "pets/dog/2.jpg": b"two", "__MACOSX/pets/cat/._1.jpg": b""}
EXPECTED = [("cat", b"one"), ("dog", b"two")]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/convserve/archives"


def zipped(path, files=FILES):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def tarred(path, files=FILES, mode="w:gz"):
    """A file's content is bytes, or a type of member and what it links to."""
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
            else:
                member.type, member.linkname = content
            archive.addfile(member, io.BytesIO(content) if member.isfile() else None)
    return path


def contents(archive):
    return [(sample.name, sample.path.read_bytes()) for sample in read_dataset(archive).scoring_samples]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz"])
def test_an_archive_reads_like_its_folder_with_or_without_a_suffix(tmp_path, name):
    path = tmp_path / name
    archive = zipped(path) if name == "a.zip" else tarred(path, mode="w:" + name[6:])
    assert contents(archive) == contents(archive.rename(tmp_path / "download")) == EXPECTED


def test_an_archive_with_a_table_or_without_labels(tmp_path):
    files = {"train_images/a.jpg": b"one", "train_images/b.jpg": b"two"}
    assert contents(zipped(tmp_path / "a.zip", files | {"train.csv": "id,label\na,cat\nb,dog"})) == EXPECTED
    plain = zipped(tmp_path / "b.zip", {"a.jpg": b"one"})
    with pytest.raises(UnlabelledError):
        read_dataset(plain)
    assert [path.read_bytes() for path in image_files(plain)] == [b"one"]


def test_names_as_windows_and_macos_write_them(tmp_path):
    archive = zipped(tmp_path / "a.zip", {"caf??\\": b"", "caf??\\1.jpg": b"one", "/dog/2.jpg": b"two"})
    archive.write_bytes(archive.read_bytes().replace(b"caf??", "café".encode()))
    assert contents(archive) == [("café", b"one"), ("dog", b"two")]


def test_one_copy_is_kept_until_the_archive_changes_or_lies_unused(tmp_path, cache):
    archive = zipped(tmp_path / "a.zip")
    first = read_dataset(archive).scoring_samples[0].path
    first.write_bytes(b"kept")
    assert contents(archive)[0] == ("cat", b"kept")
    (cache / ".partial-of-a-killed-process").mkdir()
    os.utime(cache / ".partial-of-a-killed-process", (0, 0))
    assert contents(zipped(archive, FILES | {"pets/fox/3.jpg": b"three"})) == [*EXPECTED, ("fox", b"three")]
    assert len(list(cache.iterdir())) == 1


def test_two_processes_may_unpack_at_once(tmp_path, cache, monkeypatch):
    archive, unpack = zipped(tmp_path / "a.zip"), archives._unpack

    def overtaken(*arguments):
        monkeypatch.setattr(archives, "_unpack", unpack)
        archives.unpacked(archive)
        unpack(*arguments)

    monkeypatch.setattr(archives, "_unpack", overtaken)
    assert contents(archive) == EXPECTED
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../../../../../out.jpg", "pets\\..\\..\\out.jpg"])
def test_no_member_lands_outside(tmp_path, cache, pack, name):
    with pytest.raises(DataError, match="leads out of its folder"):
        read_dataset(pack(tmp_path / "a", FILES | {name: b"x"}))
    assert not list(tmp_path.rglob("*.jpg")) + list(cache.iterdir())


def test_links_are_followed_only_inside_the_archive(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/1.jpg").write_bytes(b"private")
    links = {
        "pets/dog/3.jpg": (tarfile.LNKTYPE, "pets/cat/1.jpg"),
        "pets/dog/4.jpg": (tarfile.SYMTYPE, "../cat/1.jpg"),
        "pets/dog/5.jpg": (tarfile.SYMTYPE, str(tmp_path / "private/1.jpg")),
        "pets/dog/6.jpg": (tarfile.FIFOTYPE, ""),
        "pets/fox": (tarfile.SYMTYPE, str(tmp_path / "private")),
        "pets/fox/1.jpg": b"fox",
    }
    found = contents(tarred(tmp_path / "a.tgz", FILES | links))
    assert found == [*EXPECTED, ("dog", b"one"), ("dog", b"one"), ("fox", b"fox")]
    assert (tmp_path / "private/1.jpg").read_bytes() == b"private"


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_what_an_archive_may_grow_to_is_bounded(tmp_path, cache, monkeypatch, pack):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    with pytest.raises(DataError, match="200 times its size"):
        read_dataset(pack(tmp_path / "a", FILES | {"pets/cat/2.jpg": bytes(4 << 20)}))
    assert not list(cache.iterdir())


@pytest.mark.parametrize(("pack", "name"), [(zipped, "a.zip"), (tarred, "a.tar.gz")])
@pytest.mark.parametrize("spoil", [lambda data: data[:-3000], lambda data: data[:9000] + b"bad" + data[9003:]])
def test_a_damaged_archive_is_called_so_and_leaves_nothing(tmp_path, cache, pack, name, spoil):
    archive = pack(tmp_path / name, FILES | {"pets/cat/2.jpg": random.Random(0).randbytes(50_000)})
    archive.write_bytes(spoil(archive.read_bytes()))
    with pytest.raises(DataError, match="truncated or damaged archive"):
        read_dataset(archive)
    assert not list(cache.iterdir())


@pytest.mark.parametrize(("offset", "value", "message"), [(8, 1, "needs a password"), (10, 9, "unpack it yourself")])
def test_an_encrypted_or_deflate64_zip_names_a_step(tmp_path, offset, value, message):
    data = bytearray(zipped(tmp_path / "a.zip").read_bytes())
    data[data.index(b"PK\1\2") + offset] = value
    (tmp_path / "a.zip").write_bytes(data)
    with pytest.raises(DataError, match=message):
        read_dataset(tmp_path / "a.zip")


def test_a_full_disk_leaves_nothing(tmp_path, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    archive = zipped(tmp_path / "a.zip")
    monkeypatch.setattr(shutil, "copyfileobj", full)
    with pytest.raises(DataError, match=r"free some space.*XDG_CACHE_HOME"):
        read_dataset(archive)
    assert not list(cache.iterdir())
