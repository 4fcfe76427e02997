"""Zip and tar archives, unpacked once into the user's cache, so that their images are files like any others."""

import contextlib
import hashlib
import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from convserve.datasets.downloads import cache_folder
from convserve.errors import DataError
from convserve.files import full_disk, stamp_of
from convserve.terminal import note

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MOST_GROWTH = 200  # images hardly shrink in an archive; even bare bitmaps of a dark field stay below this
ALWAYS_ALLOWED_BYTES = 256 << 20
BLOCK_BYTES = 4096  # what even an empty file costs
KEPT_DAYS = 7

_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, UnicodeDecodeError)
_SPREADSHEETS = (".xlsx", ".xlsm", ".ods", ".numbers")  # zip files too
_ZIP_ENCRYPTED, _ZIP_UTF8 = 0x1, 0x800


class _Member(NamedTuple):
    name: str
    size: int  # neither library reads past it
    content: IO[bytes] | str  # for a link, the name of the member that it leads to


def is_archive(path: Path) -> bool:
    """By its name or its content, as a download may have no suffix."""
    if not path.is_file() or path.suffix.lower() in _SPREADSHEETS:
        return False
    with contextlib.suppress(*_DAMAGE):
        return path.name.lower().endswith(SUFFIXES) or zipfile.is_zipfile(path) or tarfile.is_tarfile(path)
    return True  # it opens as an archive does, and breaks off


def unpacked(archive: Path) -> Path:
    """The folder with the archive's files. It gets its name only once it is whole."""
    cache, source = cache_folder() / "archives", _digest(archive.resolve())
    folder = cache / f"{source}-{_digest(stamp_of(archive))}"
    try:
        if not folder.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            _drop_stale(cache, source, folder)
            note(f"Unpacking {archive} to {folder}")
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=cache) as scratch:
                draft = Path(scratch, "files")
                _unpack(archive, draft)
                try:
                    draft.rename(folder)
                except OSError:
                    if not folder.is_dir():  # else another process, as under torchrun, was sooner
                        raise
        os.utime(folder)
    except (*_DAMAGE, NotImplementedError, OSError) as error:
        if full := full_disk(error):
            raise DataError(f"cannot unpack {archive} to {cache}: {full.strerror} by setting XDG_CACHE_HOME") from None
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 report damage as an OSError without one
            remedy = "set XDG_CACHE_HOME to a folder that you can write to, or unpack it yourself and give the folder"
            raise DataError(f"cannot unpack {archive}: {error}; {remedy}") from None
        if isinstance(error, NotImplementedError):  # such as Deflate64, which Windows uses above 2 GB
            raise DataError(f"cannot unpack {archive}: {error}; unpack it yourself, and give the folder") from None
        cause = str(error).partition("\n")[0].rstrip(":")
        raise DataError(f"{archive} is a truncated or damaged archive ({cause}); fetch it again") from None
    return folder


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def _drop_stale(cache: Path, source: str, wanted: Path) -> None:
    """Earlier versions of this archive, and whatever has long lain unused, such as the draft of a killed process."""
    for entry in set(cache.iterdir()) - {wanted}:
        with contextlib.suppress(FileNotFoundError):  # another process was sooner
            if entry.name.startswith(source) or time.time() - entry.stat().st_mtime > KEPT_DAYS * 86400:
                # Renamed first, so that a kill cannot leave half of a folder under its name.
                shutil.rmtree(entry.rename(cache / f".stale-{_digest(entry)}"), ignore_errors=True)


def _unpack(archive: Path, folder: Path) -> None:
    """Write plain files only, with no symbolic link for a later member to escape through."""
    folder.mkdir()
    limit, total = max(ALWAYS_ALLOWED_BYTES, MOST_GROWTH * archive.stat().st_size), 0
    links = {}
    with contextlib.closing(_members(archive)) as members:
        for name, size, content in members:
            if (path := _inside(folder, name)) is None:
                raise DataError(f"{archive} holds {name!r}, which leads out of its folder; pack the data again")
            if (total := total + size + BLOCK_BYTES) > limit:
                raise DataError(
                    f"{archive} unpacks to over {limit >> 20:,} MB, at least {MOST_GROWTH} times its size; "
                    "if you trust it, unpack it yourself and give the folder"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                links[path] = _inside(folder, content)
            else:
                with content, path.open("wb") as file:
                    shutil.copyfileobj(content, file)
    for path, target in list(links.items()):
        if target and target.is_file() and not path.exists():
            path.hardlink_to(target)
            del links[path]
    if links:
        note(f"Skipped {len(links):,} links that lead to no file in {archive}; `tar -h` packs what links lead to")


def _inside(folder: Path, name: str) -> Path | None:
    """As tar does, this takes an absolute name to be relative. Some Windows tools write backslashes."""
    parts = posixpath.normpath(re.sub(r"^([A-Za-z]:)?/+", "", name.replace("\\", "/"))).split("/")
    path = folder.joinpath(*parts)
    return path if ".." not in parts and folder in path.parents else None


def _members(archive: Path) -> Generator[_Member, None, None]:
    # A plain tar whose last member is a zip passes for a zip too.
    if tarfile.is_tarfile(archive) or not (archive.suffix.lower() == ".zip" or zipfile.is_zipfile(archive)):
        yield from _tar_members(archive)
    else:
        yield from _zip_members(archive)


def _tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as members:
        while member := members.next():
            members.members.clear()  # type: ignore[attr-defined]  # tarfile would remember every member
            if member.islnk():
                yield _Member(member.name, 0, member.linkname)
            elif member.issym():
                yield _Member(member.name, 0, posixpath.join(posixpath.dirname(member.name), member.linkname))
            elif member.isfile() and (content := members.extractfile(member)):
                yield _Member(member.name, member.size, content)
        members.fileobj.read(1 << 20)  # the checksum of a compressed stream lies past the padding


def _zip_members(archive: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            name = member.filename
            if not member.flag_bits & _ZIP_UTF8:  # macOS writes UTF-8 without saying so
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if member.flag_bits & _ZIP_ENCRYPTED:
                raise DataError(f"{archive} needs a password; unpack it yourself, and give the folder")
            if stat.S_ISLNK(member.external_attr >> 16):
                with members.open(member) as link:
                    target = os.fsdecode(link.read(BLOCK_BYTES))
                yield _Member(name, 0, posixpath.join(posixpath.dirname(name), target))
            elif not name.endswith(("/", "\\")):
                with members.open(member) as content:
                    yield _Member(name, member.file_size, content)
