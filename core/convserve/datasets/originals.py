"""CIFAR-10 and Fashion-MNIST, from the files that their authors publish."""

import codecs
import gzip
import io
import pickle
import re
import tarfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from convserve.datasets.samples import Sample, Splits
from convserve.errors import DataError
from convserve.imaging.decode import Pixels

CIFAR10_LABELS = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
FASHION_LABELS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# MNIST and its other look-alikes have the same file names. The first labels tell Fashion-MNIST from them.
FASHION_OPENINGS = {"train": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5], "test": [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]}

_CIFAR_ARCHIVE = "cifar-10-*.tar.gz"
_CIFAR_BATCH = re.compile(r"(data_batch_\d|test_batch)(\.bin)?")
_IDX_IMAGES = re.compile(r"(train|t10k)-images[-.]idx3-ubyte(\.gz)?")
_INNER_FOLDERS = ("", "cifar-10-batches-bin", "cifar-10-batches-py", "raw", "FashionMNIST/raw")
_DAMAGE = (ValueError, LookupError, TypeError, EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError)


def read(path: Path) -> Splits:
    """The splits in an archive, or in a folder with the archive or the files. Empty if `path` is none of these."""
    try:
        if path.is_file():
            return _cifar(_members(path)) if path.match(_CIFAR_ARCHIVE) else {}
        for folder in (path / inner for inner in _INNER_FOLDERS if (path / inner).is_dir()):
            files = sorted(file for file in folder.iterdir() if file.is_file())
            batches = ((file, file.read_bytes()) for file in files if _CIFAR_BATCH.fullmatch(file.name))
            if splits := _cifar(batches) or _idx([file for file in files if _IDX_IMAGES.fullmatch(file.name)]):
                return splits
    except (*_DAMAGE, pickle.UnpicklingError) as error:
        raise DataError(f"{path} has a data file that is truncated or damaged ({error}); fetch it again") from None
    return next((read(archive) for archive in sorted(path.glob(_CIFAR_ARCHIVE))), {})


def _members(archive: Path) -> list[tuple[Path, bytes]]:
    """The batches in an archive. Nothing is unpacked to disk."""
    with tarfile.open(archive) as members:
        return sorted(
            (archive / Path(member.name).name, file.read())
            for member in members
            if _CIFAR_BATCH.fullmatch(Path(member.name).name) and (file := members.extractfile(member))
        )


def _cifar(batches: Iterable[tuple[Path, bytes]]) -> Splits:
    splits: Splits = {}
    for file, data in batches:
        if file.suffix == ".bin":
            records = np.frombuffer(data, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            planes, classes = records[:, 1:], records[:, 0].tolist()
        else:
            batch = _ArraysOnly(io.BytesIO(data), encoding="bytes").load()
            planes, classes = np.asarray(batch[b"data"], np.uint8), batch[b"labels"]
        images = np.ascontiguousarray(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
        split = "test" if file.name.startswith("test") else "train"
        splits.setdefault(split, []).extend(_samples(file, images, classes, CIFAR10_LABELS))
    return splits


def _idx(image_files: list[Path]) -> Splits:
    splits: Splits = {}
    # torchvision keeps each file both packed and unpacked.
    for split, file in {"train" if file.name.startswith("train") else "test": file for file in image_files}.items():
        classes = _idx_array(file.with_name(file.name.replace("images", "labels").replace("idx3", "idx1"))).tolist()
        names = FASHION_LABELS if classes[:10] == FASHION_OPENINGS[split] else [str(number) for number in range(256)]
        splits[split] = _samples(file, _idx_array(file)[..., None], classes, names)
    return splits


def _idx_array(file: Path) -> Pixels:
    """Two zeros, a type code, the number of axes, each axis's length as a big-endian int32, and the values."""
    data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(np.frombuffer(data, ">i4", data[3], offset=4))


def _samples(file: Path, images: Pixels, classes: Sequence[int], names: Sequence[str]) -> list[Sample]:
    if not len(images):
        raise ValueError(f"{file.name} is empty")
    folder, prefix = file.parent, f"{file.name}#"
    pairs = enumerate(zip(images, classes, strict=True))
    return [Sample(folder / f"{prefix}{position}", names[index], pixels) for position, (pixels, index) in pairs]


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10's Python version is pickled, and an unrestricted pickle can run any code."""

    def find_class(self, module: str, name: str) -> Any:
        rebuild = np.empty(0).__reduce__()[0]
        allowed = {"_reconstruct": rebuild, "ndarray": np.ndarray, "dtype": np.dtype, "encode": codecs.encode}
        if name not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return allowed[name]
