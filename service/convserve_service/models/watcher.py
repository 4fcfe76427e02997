"""Decides what is served, and keeps that in step with the model folders. One watcher serves all processes."""

import itertools
import logging
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from convserve.errors import ModelError
from convserve.files import stamp_of
from convserve.runtime.classifier import BUNDLED_MODEL
from convserve_service.models.discovery import ModelFile, model_files, rank_of
from convserve_service.models.rollout import NotPromotedError, Rollout
from convserve_service.models.store import Catalog, Entry, NotNowError
from convserve_service.telemetry.shared_counters import BLOCKS

RETRY_POLLS = 3  # between attempts at a file that could not be read

logger = logging.getLogger("convserve")


class WorkerEndedError(ModelError):
    """The process that was loading a file died. The file may be the cause, or the process was killed for another."""


class Store(Protocol):
    """A ModelStore, or the supervisor of several."""

    def load(self, file: ModelFile, block: int) -> Entry: ...
    def publish(self, catalog: Catalog) -> None: ...
    def free_memory(self) -> None: ...


class ModelWatcher:
    """It polls, because network and bucket file systems send no change events."""

    def __init__(self, paths: Sequence[Path], store: Store, interval_s: float) -> None:
        self._sources = [path if path.is_dir() else ModelFile.at(path, path.stem) for path in paths or [BUNDLED_MODEL]]
        self._folders = [source for source in self._sources if isinstance(source, Path)]
        self.has_folders = bool(self._folders)
        self._store, self._interval_s = store, interval_s
        self.catalog, self._numbers = Catalog(), itertools.count(1)
        self._failed: dict[ModelFile, Exception] = {}
        self._orphans: set[ModelFile] = set()  # live, although their files are gone
        self._failures, self._bad_scans, self._polls, self._unloaded = 0, 0, 0, False
        self._blocks = itertools.cycle(range(BLOCKS))  # in turn, as requests under way may still count in an old one
        self._stop, self._thread = threading.Event(), threading.Thread()

    def load_all(self) -> None:
        """Raises if any name is left with no version that works."""
        seen = self._last_seen = self._scan()
        self._rollout = Rollout(self._folders)
        if not seen:
            raise ModelError(f"{self._sources[0]} has no model; it should hold NAME.onnx or NAME/VERSION/model.onnx")
        # Fixed, so that /predict never moves to another model because a file came or went.
        self._default_name, self._failed = seen[0].name, {}
        for file in seen:
            _check_unambiguous(file, seen)
            self._try(file, seen)
        for file, error in self._failed.items():
            if all(entry.file.name != file.name for entry in self.catalog.entries):
                raise error
        for file, error in self._failed.items():
            _log_failure(file, error)
        self._rollout.start(self.catalog.entries)
        self._failures += self._rollout.check_pins(seen)
        self._publish(self.catalog.entries)

    def start(self) -> None:
        """Poll on a thread. After `close`, the models are loaded again."""

        def keep_polling() -> None:
            while not self._stop.wait(self._interval_s):
                self.poll()

        if self._stop.is_set():
            self._stop.clear()
            self.load_all()
        if self.has_folders and not self._thread.is_alive():
            self._thread = threading.Thread(target=keep_polling, name="watcher", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Let the thread end. It waits for nothing, so a finaliser may call it."""
        self._stop.set()

    def close(self) -> None:
        """End the thread, and free the models."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        self._publish(())
        self._store.free_memory()

    def poll(self) -> None:
        if self._unloaded:  # a turn later, when the requests that were using the model have ended
            self._store.free_memory()
        before = set(self.catalog.entries)
        self._polls += 1
        try:
            self._follow(self._scan())
            self._bad_scans = 0
        except OSError as error:  # an outage of the volume is no reason to stop serving
            self._bad_scans += 1
            if self._bad_scans == 2:  # the first may only have met a folder that was being removed
                logger.error("a model folder cannot be read, so the models stay as they are: %s", error)
            self._failures += self._bad_scans >= 2
        self._publish(self.catalog.entries)
        self._unloaded = not before <= set(self.catalog.entries)

    def _scan(self) -> list[ModelFile]:
        return [
            file for source in self._sources for file in (model_files(source) if isinstance(source, Path) else [source])
        ]

    def _follow(self, seen: list[ModelFile]) -> None:
        """Act on what two scans in a row agree on, which passes over files in mid-copy."""
        rollout = self._rollout
        rollout.poll()  # after the scan, so that no file is seen before the pin that was written ahead of it
        self._switch(self.catalog.entries)
        before, self._last_seen, self._worker_ended = self._last_seen, seen, False
        self._failed = {
            file: error
            for file, error in self._failed.items()
            if file in seen and not (isinstance(error, NotPromotedError) and file.name in rollout.just_pinned)
        }
        served = {entry.file for entry in self.catalog.entries}
        for file in sorted(seen, key=lambda file: (file.name, rank_of(file.version) or (math.inf,))):
            if file in before and file not in served and not rollout.is_changing(file.name):
                serving, outcome = rollout.live.get(file.name), self._try(file, seen)
                if isinstance(outcome, Entry):
                    rollout.log_loaded(outcome, serving)
                elif outcome:
                    _log_failure(file, outcome)
                if self._worker_ended:  # the other files wait for its replacement
                    break
        self._unload_removed(before, seen)
        self._failures += rollout.check_pins(seen)

    def _unload_removed(self, before: list[ModelFile], seen: list[ModelFile]) -> None:
        known, self._orphans = self._orphans, set()
        for entry in self.catalog.entries:
            file, others = entry.file, [other for other in self.catalog.entries if other is not entry]
            if any(_same_version(file, other) for other in (*seen, *before)):
                continue
            if self._awaits_heir(entry, others, seen):
                self._orphans.add(file)
                if file not in known:
                    self._rollout.log_orphan(file)
            else:
                self._switch(others)
                logger.info("model unloaded", extra={"fields": {"model": file.name, "version": file.version}})

    def _try(self, file: ModelFile, seen: list[ModelFile]) -> Entry | Exception | None:
        """Serve `file` in place of any other of its name and version. Returns why not, the first time only."""
        earlier = self._failed.get(file)
        try:
            if rank_of(file.version) is None:
                raise ModelError(f"{file.path}: a version's folder must be a number, such as 2 or 1.10")
            _check_unambiguous(file, seen)
            is_final = isinstance(earlier, _UnusableError | NotPromotedError)
            if is_final or (isinstance(earlier, NotNowError) and self._polls % RETRY_POLLS):
                return None
            return self._serve(file)
        except ModelError as error:
            is_new = not earlier or isinstance(earlier, NotNowError) != isinstance(error, NotNowError)
            is_new = is_new and stamp_of(file.path) == file.stamp  # or it was being replaced
            self._failures += is_new
            self._failed[file] = type(error)(str(error))  # a traceback would hold on to the weights
            return self._failed[file] if is_new else None

    def _serve(self, file: ModelFile) -> Entry:
        taken = {entry.block for entry in self.catalog.entries}
        if len(taken) == BLOCKS:
            raise ModelError(f"{file.path} would be one more than the {BLOCKS} models that a server can hold")
        try:
            entry = self._store.load(file, next(block for block in self._blocks if block not in taken))
            self._rollout.check_replacement(entry)
            self._failed.pop(file, None)
            self._publish([*(kept for kept in self.catalog.entries if not _same_version(file, kept.file)), entry])
        except (ModelError, ModuleNotFoundError) as error:
            if isinstance(error, ModuleNotFoundError) and not self.catalog.entries:  # the command names the extra
                raise
            self._worker_ended = isinstance(error, WorkerEndedError)
            second_chance = self._worker_ended and file not in self._failed
            if second_chance or isinstance(error, NotNowError | NotPromotedError):
                raise
            raise _UnusableError(str(error)) from None
        return entry

    def _awaits_heir(self, entry: Entry, others: list[Entry], seen: list[ModelFile]) -> bool:
        """Whether it is live, and all that could follow it is still being copied, or is broken or staged."""
        name = entry.file.name
        is_last = self._rollout.live.get(name) == entry and name not in self._rollout.choose(others)
        return is_last and any(other.name == name for other in seen)

    def _switch(self, entries: Sequence[Entry]) -> None:
        before = self._rollout.live
        self._publish(entries)
        self._rollout.log_switches(before)

    def _publish(self, entries: Sequence[Entry]) -> None:
        failed = tuple(sorted({(file.name, file.version) for file in self._failed} | self._rollout.failed))
        live = self._rollout.choose(entries)
        blocks = frozenset(entry.block for entry in live.values())
        catalog = Catalog(self.catalog.number, self._default_name, tuple(entries), failed, self._failures, blocks)
        if catalog != self.catalog:
            catalog = catalog._replace(number=next(self._numbers))
            self._store.publish(catalog)
            self.catalog = catalog
        self._rollout.live = live


class _UnusableError(ModelError):
    """The fault is in the file's contents, so it is not tried again until they change."""


def _same_version(file: ModelFile, other: ModelFile) -> bool:
    return file.name == other.name and (file.version == other.version or _same_rank(file.version, other.version))


def _same_rank(version: str, other: str) -> bool:
    return (rank := rank_of(version)) is not None and rank == rank_of(other)


def _check_unambiguous(file: ModelFile, seen: list[ModelFile]) -> None:
    if len(rivals := [other.path for other in seen if _same_version(file, other)]) > 1:
        raise ModelError(
            f"{rivals[0]} and {rivals[1]} would both be served as {file.name!r}, version {file.version}; rename one"
        )


def _log_failure(file: ModelFile, error: Exception) -> None:
    outlook = " yet, and will be tried again" if isinstance(error, NotNowError) else ""
    logger.error(
        "model not loaded%s: %s", outlook, error, extra={"fields": {"model": file.name, "version": file.version}}
    )
