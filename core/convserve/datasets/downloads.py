"""Public data sets by name, fetched once from their authors' addresses."""

import hashlib
import http.client
import os
import re
import shutil
import urllib.error
import urllib.request
from pathlib import Path

from convserve.errors import DataError
from convserve.files import replacing
from convserve.terminal import note

# Name -> (address, {file: its published MD5}).
SOURCES = {
    "cifar10": ("https://www.cs.toronto.edu/~kriz/", {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
}
TIMEOUT_S = 60


def public_name(spelled: str) -> str | None:
    """The key in SOURCES for a name such as CIFAR-10 or FashionMNIST."""
    return {name.replace("-", ""): name for name in SOURCES}.get(re.sub("[-_ ]", "", spelled.lower()))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convserve"


def fetch(name: str) -> Path:
    """The folder in the user's cache that holds the data set's files. A file gets its name only once it is checked."""
    folder = cache_folder() / name
    address, checksums = SOURCES[name]
    for file, checksum in checksums.items():
        if not (folder / file).exists():
            note(f"Downloading {address}{file} to {folder}")
            _download(address + file, checksum, folder / file)
    return folder


def _download(url: str, checksum: str, path: Path) -> None:
    remedy = "try again, or fetch the files yourself and give their folder"
    with replacing(path) as draft, draft.open("w+b") as file:
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_S) as response:
                shutil.copyfileobj(response, file)
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError):
                error.close()
            raise DataError(f"cannot download {url}: {error}; {remedy}") from None
        file.seek(0)
        if (found := hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()) != checksum:
            raise DataError(f"{url} arrived with MD5 {found}, not {checksum}; {remedy}")
