import functools
import gzip
import hashlib
import http.server
import pickle
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from convserve.datasets import downloads, read_dataset
from convserve.datasets.originals import FASHION_OPENINGS
from convserve.errors import DataError

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)


def cifar(folder, version):
    folder.mkdir(parents=True)
    planes = IMAGES.transpose(0, 3, 1, 2).reshape(10, -1)
    for name, rows in {"data_batch_1": range(4), "data_batch_2": range(4, 8), "test_batch": range(8, 10)}.items():
        if version == "bin":
            (folder / f"{name}.bin").write_bytes(b"".join(bytes([row]) + planes[row].tobytes() for row in rows))
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": planes[rows], b"labels": list(rows)}, protocol=2))
    return folder


def packed(folder, archive):
    with tarfile.open(archive, "w:gz") as members:
        members.add(folder, folder.name)
    return archive


def idx(folder, labels=FASHION_OPENINGS):
    folder.mkdir(parents=True, exist_ok=True)
    for split, prefix in (("train", "train"), ("test", "t10k")):
        for kind, array in (("images", IMAGES[:, :28, :28, 0]), ("labels", np.uint8(labels[split]))):
            data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes() + array.tobytes()
            (folder / f"{prefix}-{kind}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(data))
    return folder


@pytest.mark.parametrize("version", ["bin", "py"])
def test_cifar10_from_its_archive_or_its_unpacked_files(tmp_path, version):
    folder = cifar(tmp_path / "unpacked" / f"cifar-10-batches-{version}", version)
    for data in (folder, folder.parent, packed(folder, tmp_path / "cifar-10-x.tar.gz"), tmp_path):
        splits = read_dataset(data).splits
        assert np.array_equal([sample.pixels for sample in splits["train"] + splits["test"]], IMAGES)
        assert [sample.name for sample in splits["test"]] == ["ship", "truck"]


def test_a_pickled_batch_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(DataError, match="it asks for"):
        read_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_only_fashion_mnist_gets_its_class_names(tmp_path):
    sample = read_dataset(idx(tmp_path / "fashion")).splits["train"][1]
    assert (sample.name, sample.path.name) == ("T-shirt/top", "train-images-idx3-ubyte.gz#1")
    assert np.array_equal(sample.pixels, IMAGES[1, :28, :28, :1])
    digits = idx(tmp_path / "digits", dict.fromkeys(("train", "test"), range(10)))
    assert read_dataset(digits).splits["train"][1].name == "1"


def test_a_truncated_file_is_an_error(tmp_path):
    file = idx(tmp_path) / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(DataError, match="truncated or damaged"):
        read_dataset(tmp_path)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of made-up files that a loopback server offers in place of the authors' sites."""
    folder = idx(tmp_path / "site")
    packed(cifar(tmp_path / "batches", "bin"), folder / "cifar-10-binary.tar.gz")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        for name, (_, files) in list(downloads.SOURCES.items()):
            checksums = {file: hashlib.md5((folder / file).read_bytes()).hexdigest() for file in files}
            monkeypatch.setitem(downloads.SOURCES, name, (f"http://127.0.0.1:{server.server_port}/", checksums))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder
        server.shutdown()


@pytest.mark.parametrize(("name", "first"), [("CIFAR-10", "airplane"), ("FashionMNIST", "Ankle boot")])
def test_a_data_set_by_name_is_downloaded_once(site, name, first):
    assert read_dataset(Path(name)).splits["train"][0].name == first
    for file in site.iterdir():
        file.unlink()
    assert read_dataset(Path(name)).splits["train"][0].name == first


@pytest.mark.parametrize(("spoil", "message"), [(Path.unlink, "404"), (lambda file: file.write_text("x"), "MD5")])
def test_a_failed_download_leaves_nothing(site, tmp_path, spoil, message):
    spoil(site / "cifar-10-binary.tar.gz")
    with pytest.raises(DataError, match=message):
        read_dataset(Path("cifar10"))
    assert list((tmp_path / "cache/convserve/cifar10").iterdir()) == []
