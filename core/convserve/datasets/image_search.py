"""Finding the image that a table's cell names: a path, a bare name, an id, or a path or URL from another machine."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote

from convserve.datasets.folders import image_files
from convserve.datasets.samples import IMAGE_SUFFIXES, composed, split_called
from convserve.errors import DataError

_SUFFIXES = tuple(IMAGE_SUFFIXES - {""})
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # what Label Studio puts before the name of an upload
_TABLE_FOLDER = re.compile(r"(?i)annotations?|labels?|meta(data)?|csvs?|splits?|lists?")

# A cell, and the words that tell between files of one name: its row's split and labels, and the table's name.
Mention = tuple[str, frozenset[str]]


def has_image_suffix(cell: str) -> bool:
    return _plain(cell).lower().endswith(_SUFFIXES)


def is_table_folder(folder: Path) -> bool:
    """A folder such as annotations/, whose tables are about the images beside it."""
    return bool(_TABLE_FOLDER.fullmatch(folder.name))


def hint(word: str) -> str:
    """The same for a folder and for a cell or a table that means it, such as train_images and Training."""
    return split_called(word) or _key(word)


class ImageSearch:
    """The images around one table. Folders are walked only if the paths as they are written do not suffice."""

    def __init__(self, table: Path) -> None:
        self._table = table
        folder = table.parent
        self.root = folder.resolve().parent if is_table_folder(folder.resolve()) else folder
        self._bases = (folder, folder / table.stem, folder / "images", self.root)
        self._by_name: dict[str, dict[Path, list[Path]]] = {}

    def count_as_written(self, cells: Sequence[str]) -> int:
        return max(self._hits(cells).values(), default=0)

    def has_name(self, cell: str) -> bool:
        return bool(cell and self._named(_parts(cell)[-1]))

    def find(self, mentions: Sequence[Mention]) -> list[Path]:
        """A path for each. That of an image that is not there is the one written, for a later reader to report."""
        cells = [cell for cell, _ in mentions]
        base = next(iter(self._hits(cells).most_common(1)), (self._bases[0], 0))[0]
        written = {cell: base / cell.replace("\\", "/") for cell in cells}
        present = {cell: path for cell, path in written.items() if _exists(path)}
        if len(present) == len(written):
            return [present[cell] for cell in cells]

        folders = {hint(part) for folder in self._folders.values() for part in folder}
        places = [(_parts(cell)[:-1], hints & folders) for cell, hints in mentions]
        together: dict[tuple[tuple[str, ...], frozenset[str]], dict[str, Path | None]] = {}
        for cell, place in zip(cells, places, strict=True):
            together.setdefault(place, {})[cell] = present.get(cell)
        for (folder, hints), paths in together.items():
            self._place(paths, folder, hints)
        found = [together[place][cell] for cell, place in zip(cells, places, strict=True)]
        owners = self._owners(zip(cells, found, strict=True), present)
        return [
            path if path and (cell in present or owners[path] == _identity(cell)) else written[cell]
            for cell, path in zip(cells, found, strict=True)
        ]

    def _hits(self, cells: Sequence[str]) -> Counter[Path]:
        tried = [cell.replace("\\", "/") for cell in cells[:: len(cells) // 200 * 2 + 1]]
        return Counter(base for base in dict.fromkeys(self._bases) for cell in tried if _exists(base / cell))

    def _place(self, paths: dict[str, Path | None], written: tuple[str, ...], hints: frozenset[str]) -> None:
        """Fill in the paths of cells that were in one folder where the table was written.

        They may now lie in several. But a folder that repeats a name of a likelier one, as test/ and masks/ do, holds
        other images, and cannot stand in for one that is missing.
        """
        held: dict[Path, dict[str, list[Path]]] = {}
        for cell in paths:
            for folder, files in self._named(_parts(cell)[-1]).items():
                held.setdefault(folder, {})[cell] = files

        def rank(folder: Path) -> tuple[int, int, bool]:
            words = set(map(hint, self._folders[folder]))
            return _shared_ending(written, self._folders[folder]), len(hints & words), bool(words & {"train", "images"})

        ranks: dict[str, tuple[int, int, bool]] = {}
        placed = {path.parent for path in paths.values() if path}
        least = max((_shared_ending(written, folder.parts) for folder in placed), default=0)
        for folder in sorted(held, key=rank, reverse=True):
            if (own := rank(folder))[0] < least:
                break
            least = own[0]
            if rival := next((cell for cell in held[folder] if ranks.get(cell) == own), None):
                raise self._unclear(f"{rival} could be {paths[rival]} or {held[folder][rival][0]}")
            if any(paths[cell] and paths[cell] not in files for cell, files in held[folder].items()):
                continue
            for cell, (path, *others) in held[folder].items():
                if not paths[cell]:
                    if others:
                        raise self._unclear(f"{cell} could be {path} or {others[0]}")
                    paths[cell], ranks[cell] = path, own

    def _owners(self, found: Iterable[tuple[str, Path | None]], present: dict[str, Path]) -> dict[Path, object]:
        """Where cells for different images end at one file, it is the image of the cell that matches more of it."""
        claims: dict[Path, dict[object, str]] = {}
        for cell, path in found:
            if path:
                claims.setdefault(path, {})[_identity(cell)] = cell
        for path, rivals in claims.items():
            if len(rivals) > 1:
                ranked = ((cell in present, _shared_ending(_parts(cell), path.parts), cell) for cell in rivals.values())
                (as_written, length, best), (_, next_length, other), *_ = sorted(ranked, reverse=True)
                if not as_written and length == next_length:
                    raise self._unclear(f"{path} could be {other} or {best}")
                claims[path] = {_identity(best): best}
        return {path: next(iter(rivals)) for path, rivals in claims.items()}

    def _unclear(self, doubt: str) -> DataError:
        return DataError(f"in {self._table}, {doubt}; write each path in full, starting from {self.root.resolve()}")

    def _named(self, name: str) -> dict[Path, list[Path]]:
        """Each folder's files of this name or id. If it has some in this very spelling, only those."""
        if name not in self._by_name:
            key, folders = _key(name), dict[Path, list[Path]]()
            for path in self._index.get(key) or self._index.get(_UPLOAD_PREFIX.sub("", key), []):
                folders.setdefault(path.parent, []).append(path)
            self._by_name[name] = {
                folder: [path for path in paths if name in (path.name, path.stem)] or paths
                for folder, paths in folders.items()
            }
        return self._by_name[name]

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for path in image_files(self.root, strict=False):
            for key in {_key(path.name), _key(path.stem)}:
                index.setdefault(key, []).append(path)
        return index

    @cached_property
    def _folders(self) -> dict[Path, tuple[str, ...]]:
        """Each folder that has images, and its names from the root's own on."""
        folders, top = {path.parent for paths in self._index.values() for path in paths}, self.root.resolve().name
        return {folder: (top, *folder.relative_to(self.root).parts) for folder in folders}


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  # Path.is_file raises on a name that is too long, as a signed URL is


def _plain(cell: str) -> str:
    """A path, out of a URL with a signature or of Label Studio's /data/local-files/?d=PATH."""
    if "?d=" in cell:
        return cell.partition("?d=")[2]
    return cell.partition("?")[0] if "://" in cell else cell


def _parts(cell: str) -> tuple[str, ...]:
    return tuple(part for part in unquote(_plain(cell)).replace("\\", "/").split("/") if part not in ("", ".")) or ("",)


def _identity(cell: str) -> object:
    return tuple(map(_key, _parts(cell)))


@lru_cache(maxsize=1 << 16)
def _key(name: str) -> str:
    """Windows and macOS ignore case, uploads turn spaces into underscores, and spreadsheets drop an id's zeros."""
    key = composed(unquote(name)).casefold().replace(" ", "_")
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", key)


def _shared_ending(one: Sequence[str], other: Sequence[str]) -> int:
    same = [_key(left) == _key(right) for left, right in zip(reversed(one), reversed(other), strict=False)]
    return [*same, False].index(False)
