"""The folder that `serve --capture` fills: how its files are named, and which of them have labels.

    DIR/captures.jsonl
    DIR/MODEL/guessed/CLASS/DIGEST-GUESS.jpg
    DIR/MODEL/reviewed/CLASS/

An image is a guess until a person moves it under `reviewed`, or into the folder of another class. Its class folder is
then its label. Its name tells what was guessed, so the rule holds wherever it is copied.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from convserve.datasets.folders import SYSTEM_FOLDERS, image_files, subfolders
from convserve.datasets.samples import UNSPLIT, Sample, Splits, UnlabelledError, composed, some
from convserve.errors import DataError
from convserve.terminal import note

LOG, GUESSED, REVIEWED = "captures.jsonl", "guessed", "reviewed"
FULL_NAME = ".name"  # in a folder whose name had to be shortened
AND, NO_LABELS = " + ", "(no labels)"  # in the folder names of a multi-label model

_PLACES = GUESSED, REVIEWED
_LONGEST_NAME = 200  # bytes; file systems take 255
_FILE_NAME = re.compile(r"([0-9a-f]{24})-([0-9a-f]{8})\.[a-z]+")
# What a file system refuses or alters, what hides a folder, and what would be read as AND.
_UNSAFE = re.compile(r'[%/\\:*?"<>|\x00-\x1f\x7f-\x9f\ud800-\udfff]|^[. ]|[. ]\Z|(?<![^ ])\+(?![^ ])')
_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|\Z)")  # on Windows
_RESERVED = {name.casefold() for name in (LOG, GUESSED, REVIEWED, NO_LABELS, *SYSTEM_FOLDERS)}


def spelled(labels: Sequence[str]) -> str:
    """The labels as one name that any file system takes, if it is short enough."""
    return AND.join(map(_escaped, labels)) if labels else NO_LABELS


def shortened(name: str) -> str:
    """A spelled name as a folder's. Where that changes it, the folder keeps the whole in its file FULL_NAME."""
    if 0 < len(name.encode()) <= _LONGEST_NAME:
        return name
    return f"{name[:40]}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def file_name(content: bytes, folder: str, suffix: str) -> str:
    """For an image that the server puts into the class folder called `folder`."""
    return f"{hashlib.sha256(content).hexdigest()[:24]}-{_mark(folder)}{suffix}"


def digest_in(name: str) -> str | None:
    """What the names of all captures of one image share. None for any other file."""
    return match[1] if (match := _FILE_NAME.fullmatch(name)) else None


def is_guess(path: Path) -> bool:
    match = _FILE_NAME.fullmatch(path.name)
    if not match:
        return False
    folder = _class_folder(path, Path(path.anchor))
    return folder.parent.name != REVIEWED and match[2] in (_mark(folder.name), _mark(path.parent.name))


def holds_captures(folder: Path) -> bool:
    """Whether it is DIR, MODEL, `guessed` or `reviewed`, or a wrapper around one, as archives have."""
    children = subfolders(folder)
    if (folder / LOG).is_file():
        return True
    places = [folder, *children, *(child / name for child in children for name in _PLACES)]
    for place in places:
        if place.resolve().name in _PLACES and any(digest_in(file.name) for file in place.glob("*/*")):
            return True
    return len(children) == 1 and not children[0].is_symlink() and holds_captures(children[0])


def read_captures(folder: Path, multi_label: bool | None) -> Splits:
    """The reviewed images. Says how many others it leaves out."""
    root, guesses, strays = folder.resolve(), list[Path](), list[Path]()
    copies: dict[object, list[Path]] = {}
    for path in image_files(root):
        if is_guess(path):
            guesses.append(path)
        elif _is_sorted(path, root):
            copies.setdefault(digest_in(path.name) or path, []).append(path)
        else:
            strays.append(path)
    guesses = [path for path in guesses if digest_in(path.name) not in copies]  # it was copied, not moved
    advice = f"move each image from {GUESSED}/CLASS/ to {REVIEWED}/CLASS/, under its true class"
    if not copies:
        raise UnlabelledError(
            f"{folder} has no reviewed images, and its {len(guesses):,} guesses are not labels; {advice}"
        )
    places = {path: _class_folder(path, root) for same in copies.values() for path in same}
    models = sorted({place.parents[1] for place in places.values() if place.parent.name in _PLACES} - {root})
    if len(models) > 1:
        raise DataError(f"{folder} has reviewed images of several models; give one of {some(models)}")
    if guesses:
        note(f"Left out {len(guesses):,} in {folder} that nobody has reviewed. To use them, {advice}")
    if strays:
        note(f"Left out {len(strays):,} that are in no class folder under {REVIEWED}/: {some(strays, 3)}")
    labels = {place: _labels_of(place, multi_label) for place in set(places.values())}
    multi_label = multi_label or any(len(names) != 1 for names in labels.values())
    samples = []
    for same in copies.values():
        names = sorted({name for path in same for name in labels[places[path]]})
        if len(names) > 1 and not multi_label:
            raise DataError(f"{some(same)} are one image in different classes; delete those that are wrong")
        samples.append(Sample(same[0], "").tagged(names) if multi_label else Sample(same[0], names[0]))
    return {UNSPLIT: samples}


def without_guesses(splits: Splits, folder: Path) -> Splits:
    """For other data, into which a capture folder has been copied."""

    def is_label(sample: Sample) -> bool:
        return not (is_guess(sample.path) and sample.name in sample.path.parts)  # a table's label is a person's

    kept = {split: labelled for split, samples in splits.items() if (labelled := list(filter(is_label, samples)))}
    if not kept:
        raise UnlabelledError(f"{folder} has only guesses of a model; move those that are right to {REVIEWED}/CLASS/")
    if count := sum(map(len, splits.values())) - sum(map(len, kept.values())):
        note(f"Left out {count:,} in {folder} that lie under a model's guess; confirm them in {REVIEWED}/CLASS/")
    return kept


def _is_sorted(path: Path, root: Path) -> bool:
    """Whether it lies in a class folder. A capture may be in any; other files must be under `reviewed`."""
    place = _class_folder(path, root)
    if place != root and place.parent.name in _PLACES:
        return place.parent.name == REVIEWED or digest_in(path.name) is not None
    is_structure = place == root or place.name in _PLACES or (place / GUESSED).is_dir()
    return not is_structure and digest_in(path.name) is not None


def _class_folder(path: Path, root: Path) -> Path:
    """`mv guessed/cat reviewed/cat` leaves the images a level further down."""
    inside = path.parents[: len(path.parts) - len(root.parts) - 1]
    return next((folder for folder in inside if folder.parent.name in _PLACES), path.parent)


def _labels_of(folder: Path, multi_label: bool | None) -> list[str]:
    name, kept = composed(folder.name), folder / FULL_NAME
    if kept.is_file() and composed(shortened(whole := kept.read_text("utf-8"))) == name:  # or it has been renamed
        name = whole
    if multi_label is False:
        return [_unescaped(name)]
    return [] if name == NO_LABELS else [_unescaped(part) for part in name.split(AND)]


def _escaped(label: str) -> str:
    def percent(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))

    name = _UNSAFE.sub(percent, label)
    if composed(name) != name:  # macOS would respell it
        name = re.sub(r"[^\x00-\x7f]", percent, name)
    return re.sub("^.", percent, name) if name.casefold() in _RESERVED or _DEVICE.match(name) else name


def _unescaped(name: str) -> str:
    """A person's own "50%-off" or "100%cotton" stays as it is."""
    try:
        return unquote(name, errors="surrogatepass")
    except UnicodeDecodeError:
        return name


def _mark(folder: str) -> str:
    """The same for all names that macOS or Windows takes for one folder."""
    return hashlib.sha256(composed(folder).casefold().encode(errors="surrogatepass")).hexdigest()[:8]
