"""The check of every option that names a file to write. A slip of the keyboard must not cost anyone a file."""

import codecs
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from convserve.errors import ConvserveError, ModelError

Kind = Literal["model", "page", "embeddings file", "table of predictions"]

_PAGE_SIGNATURE = b"""<meta http-equiv="Content-Security-Policy" content="default-src 'none'"""

_TABLE_OPENINGS = (b"path,label,probability,index,", b'{"path":"')
_TABLE_HEADING = re.compile(rb"path\W+label\W+probability\W+index\W.*\berror\W+model\W")  # however it was saved since


def check_output(option: str, path: Path, kind: Kind, inputs: Iterable[Path | None] = ()) -> None:
    """Raise unless `path` can be written, and is new, empty, or an earlier output of this kind that is no input.

    Call it before the work, so that a refusal costs no time either.
    """
    if path.exists():
        if not path.is_file():
            what = "a folder" if path.is_dir() else "a device or a pipe"
            raise ConvserveError(f"{option} {path} is {what}; give the name of a file")
        if any(each is not None and each.exists() and each.samefile(path) for each in inputs):
            raise ConvserveError(f"{option} {path} is also an input, which would be lost; choose another name")
        if path.stat().st_size and not _RECOGNISERS[kind](path):
            raise ConvserveError(
                f"{option} {path} exists and is not a convserve {kind}, so it would be lost; "
                "choose another name, or remove it first"
            )
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ConvserveError(f"{option} {path} cannot be written in {nearest}: {error.strerror}") from None


def _is_model(path: Path) -> bool:
    from convserve.model.file import read_card, read_model  # onnx is slow to import

    try:
        return read_card(read_model(path)) is not None
    except ModelError:
        return False


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _PAGE_SIGNATURE in file.read(2048)


def _is_embeddings(path: Path) -> bool:
    try:
        rows = np.lib.format.open_memmap(path, "r")
    except ValueError:
        return False
    if rows.dtype != np.float32 or rows.ndim != 2:
        return False
    return not (abs(np.linalg.norm(rows[:100], axis=1) - 1) > 1e-4).any()  # the row of an unreadable image is NaN


def _is_table(path: Path) -> bool:
    """Every row names its model. A kill or a power cut may have left only a part of the first line."""
    with path.open("rb") as file:
        first = file.readline(1 << 24).removeprefix(codecs.BOM_UTF8)
    if _TABLE_HEADING.match(first.removeprefix(b'"')):
        return True
    if first.endswith(b"\n") and b"\0" not in first:
        return first.startswith(_TABLE_OPENINGS) and b'"model":"sha256:' in first
    torn = first.partition(b"\0")[0] or first.lstrip(b"\0")
    return any(torn[: len(opening)] == opening[: len(torn)] for opening in _TABLE_OPENINGS)


_RECOGNISERS = {
    "model": _is_model,
    "page": _is_page,
    "embeddings file": _is_embeddings,
    "table of predictions": _is_table,
}
