"""Writing files so that a failure or a kill leaves the old one whole, and telling when one has changed."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]
Stamp = tuple[int, int, int]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a quota, a limit on the size of files


def stamp_of(path: Path) -> Stamp | None:
    """Changes when the file is written or replaced, or a link leads elsewhere. None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, which takes its place only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    except Exception as error:
        if full := full_disk(error, path):
            raise full from None
        raise
    finally:
        draft.unlink(missing_ok=True)


def full_disk(error: BaseException | None, path: Path | None = None) -> OSError | None:
    """A plain error if a lack of space lies behind `error`. torch.save, for one, buries it under a RuntimeError."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            remedy = f"{os.strerror(error.errno)}; free some space, or write to another disk"
            return OSError(error.errno, remedy, str(path) if path else error.filename)
        error = error.__context__
    return None
