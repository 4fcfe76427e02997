"""Which version of each model is live: it answers the requests that name none. The others are staged."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from convserve.datasets.samples import loosely, some
from convserve.errors import ModelError
from convserve_service.models.discovery import LIVE_FILE, ModelFile, Pin, Rank, rank_of, read_pins
from convserve_service.models.store import Entry

MOST_NAMED = 100  # labels in each list of a log line

logger = logging.getLogger("convserve")


class NotPromotedError(ModelError):
    """The file is sound. It is tried again when its model's `live` file is written."""


class Rollout:
    """The watcher's knowledge of the `live` files, and of what is live."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._pins = self._last_read = self._read()
        self._unmet: dict[str, Pin] = {}
        self.just_pinned: set[str] = set()  # the models whose pins the last `poll` changed
        self.live: dict[str, Entry] = {}

    @property
    def failed(self) -> set[tuple[str, str]]:
        return {(name, LIVE_FILE) for name in self._unmet}

    def start(self, entries: Sequence[Entry]) -> None:
        """Choose afresh, as the order of loading must not decide. Raises if a model is left with no live version."""
        self.live = {}
        self.live = self.choose(entries)
        for entry in entries:
            if (name := entry.file.name) not in self.live:
                raise ModelError(_unmet(self._pins[name]))
            if self._is_held(entry):
                self.log_loaded(entry, self.live[name])

    def poll(self) -> None:
        """A `live` file counts once two polls in a row agree on it, as `echo` empties it before it writes."""
        now = self._read()
        before, self._last_read = self._last_read, now
        self.just_pinned = {
            name for name in now | self._pins if before.get(name) == now.get(name) != self._pins.get(name)
        }
        kept = {name: pin for name, pin in self._pins.items() if name not in self.just_pinned}
        self._pins = kept | {name: pin for name, pin in now.items() if name in self.just_pinned}

    def is_changing(self, name: str) -> bool:
        """Whether its `live` file may be about to say that a new version is to be staged."""
        return self._last_read.get(name) != self._pins.get(name)

    def choose(self, entries: Sequence[Entry]) -> dict[str, Entry]:
        """What would be live, were these all that is loaded."""
        versions: dict[str, list[Entry]] = {}
        for entry in entries:
            versions.setdefault(entry.file.name, []).append(entry)
        chosen = {name: _choose(each, self._pins.get(name), self.live.get(name)) for name, each in versions.items()}
        return {name: entry for name, entry in chosen.items() if entry}

    def check_pins(self, seen: Sequence[ModelFile]) -> int:
        """Log each `live` file that has come to name no version in the folder, and give their number."""
        before, names = self._unmet, {file.name for file in seen}
        met = {file.name for file in seen if _is_named(file, self._pins.get(file.name))}
        self._unmet = {name: pin for name, pin in self._pins.items() if name in names - met}
        new = [pin for name, pin in self._unmet.items() if pin != before.get(name)]
        for pin in new:
            logger.error("%s", _unmet(pin))
        return len(new)

    def check_replacement(self, entry: Entry) -> None:
        """A file that is written over the live one cannot be staged beside it, so an unrelated one is refused."""
        file, serving = entry.file, self.live.get(entry.file.name)
        promoted = file.name in self.just_pinned and _is_named(file, self._pins.get(file.name))
        if serving and _rank(serving) == _rank(entry) and not _share_a_label(serving, entry) and not promoted:
            labels = f"has the labels {some(entry.labels)} in place of {some(serving.labels)}"
            raise NotPromotedError(f"{file.path} {labels}, so it {self._how_to_promote(file)}")

    def log_loaded(self, entry: Entry, serving: Entry | None) -> None:
        """`serving` was live before it came."""
        runtime = {"device": entry.device, "engine": entry.engine, "precision": entry.precision, "notes": entry.notes}
        held = f", but staged: it {self._how_to_promote(entry.file)}" if self._is_held(entry) else ""
        _log(f"model loaded{held}", entry, serving, live=self.live.get(entry.file.name) == entry, **runtime)

    def log_switches(self, before: dict[str, Entry]) -> None:
        """Each promotion and roll-back since `before` was live."""
        for name, entry in self.live.items():
            if (old := before.get(name)) != entry:
                _log("model is live", entry, old, previous=old and old.file.version)

    def log_orphan(self, file: ModelFile) -> None:
        message = "model stays live without its file, until another may take over or %s names one"
        logger.warning(message, self._live_file(file), extra={"fields": {"model": file.name, "version": file.version}})

    def _read(self) -> dict[str, Pin]:
        return {name: pin for folder in self._folders for name, pin in read_pins(folder).items()}

    def _is_held(self, entry: Entry) -> bool:
        """Whether only its labels keep it from being live."""
        live = self.live.get(entry.file.name)
        return live is not None and entry.file.name not in self._pins and _rank(entry) > _rank(live)

    def _how_to_promote(self, file: ModelFile) -> str:
        return f"shares no label with the one serving; to promote it, write {file.version} into {self._live_file(file)}"

    def _live_file(self, file: ModelFile) -> Path:
        folder = next((folder for folder in self._folders if file.path.is_relative_to(folder)), self._folders[0])
        return self._pins[file.name].path if file.name in self._pins else folder / file.name / LIVE_FILE


def _choose(versions: Sequence[Entry], pin: Pin | None, serving: Entry | None) -> Entry | None:
    """Of one model's `versions`, of which `serving` has been live until now.

    With no pin, each higher version takes over if it shares a label with the last that did. So a server that starts
    on the folder comes to the same choice as one that watched it fill.
    """
    by_rank = {_rank(entry): entry for entry in sorted(versions, key=_rank)}
    chosen = by_rank.get(_rank(serving)) if serving else None
    if pin:
        pinned = rank_of(pin.version) or ()
        if found := by_rank.get(pinned) or chosen:
            return found
        ceiling = _rank(serving) if serving else pinned  # those above it are staged
        by_rank = {rank: entry for rank, entry in by_rank.items() if rank < ceiling}
    for rank, entry in by_rank.items():
        last = chosen or serving
        if (not chosen or rank > _rank(chosen)) and (not last or _share_a_label(last, entry)):
            chosen = entry
    return chosen


def _rank(entry: Entry) -> Rank:
    return rank_of(entry.file.version) or ()


def _is_named(file: ModelFile, pin: Pin | None) -> bool:
    return pin is not None and (rank_of(pin.version) or ()) == rank_of(file.version)


def _unmet(pin: Pin) -> str:
    return f"{pin.path} holds {pin.version[:40]!r}, which is no version that can be served; write one into it"


def _share_a_label(one: Entry, other: Entry) -> bool:
    return not _spellings(one.labels).isdisjoint(_spellings(other.labels))


@functools.lru_cache(maxsize=16)  # every poll asks
def _spellings(labels: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(loosely, labels))


def _log(message: str, entry: Entry, old: Entry | None, **more: object) -> None:
    """As a warning, if any index has another meaning than in `old`."""
    changes = _label_changes(old.labels, entry.labels) if old else {}
    fields = {"model": entry.file.name, "version": entry.file.version} | more | changes
    logger.log(logging.WARNING if changes else logging.INFO, "%s", message, extra={"fields": fields})


def _label_changes(old: Sequence[str], new: Sequence[str]) -> dict[str, list[str]]:
    before, after = _indices(old), _indices(new)
    moved = [label for label in before if label in after and before[label] != after[label]]
    changes = {
        "labels_added": [label for label in after if label not in before],
        "labels_removed": [label for label in before if label not in after],
        "labels_moved": [f"{label}: {before[label]} -> {after[label]}" for label in moved],
    }
    return {
        kind: names if len(names) <= MOST_NAMED else [*names[:MOST_NAMED], f"and {len(names) - MOST_NAMED} more"]
        for kind, names in changes.items()
        if names
    }


def _indices(labels: Sequence[str]) -> dict[str, str]:
    """A label may have several, as ImageNet's crane has."""
    indices: dict[str, str] = {}
    for index, label in enumerate(labels):
        indices[label] = f"{indices[label]}, {index}" if label in indices else str(index)
    return indices
