"""The models that a server offers, by name and version, kept in step with their folders."""

import gc
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from convserve.errors import ConvserveError, ModelError
from convserve.files import stamp_of
from convserve.runtime.classifier import BUNDLED_MODEL
from convserve.runtime.memory import release_freed_memory
from convserve_service.errors import RequestError
from convserve_service.models.discovery import ModelFile, model_files, rank_of
from convserve_service.models.served_model import ServedModel

logger = logging.getLogger("convserve")


class ModelStore:
    """Requests read `versions` without a lock: the watcher's thread replaces it whole, and never changes it."""

    def __init__(self, paths: Sequence[Path], load: Callable[[ModelFile], ServedModel]) -> None:
        """Raises if any name is left with no version that works."""
        self._load = load
        self._sources = [path if path.is_dir() else ModelFile.at(path, path.stem) for path in paths or [BUNDLED_MODEL]]
        self._served: dict[ModelFile, ServedModel] = {}
        self.versions: dict[str, list[ServedModel]] = {}  # highest first
        self.failed: dict[ModelFile, ConvserveError] = {}
        self.failures = 0
        self._stop = threading.Event()
        self._watcher: threading.Thread | None = None

        self._last_seen = self._scan()
        if not self._last_seen:
            raise ModelError(f"{paths[0]} has no model; it should hold NAME.onnx or NAME/VERSION/model.onnx")
        for file in self._last_seen:
            _check_unambiguous(file, self._last_seen)
            self._try(file, self._last_seen, warm=False)
        for file, error in self.failed.items():
            if file.name not in self.versions:
                raise error
        for file, error in self.failed.items():
            _log_failure(file, error)
        # Fixed, so that /predict never moves to another model because a file came or went.
        self.default_name = self._last_seen[0].name

    @property
    def default(self) -> ServedModel:
        return self.get(None)

    def every(self) -> list[ServedModel]:
        return [model for models in self.versions.values() for model in models]

    def versions_of(self, model: ServedModel) -> list[str]:
        """Lowest first."""
        return [each.version for each in reversed(self.versions.get(model.name, [model]))]

    def get(self, name: str | None, version: str | None = None) -> ServedModel:
        """With no name, the default model. With no version, the highest."""
        name = self.default_name if name is None else name
        if not (models := self.versions.get(name)):
            known = ", ".join(self.versions) or "none"
            raise RequestError("model_not_found", f"there is no model called {name[:100]!r}; the models are: {known}")
        if not version:
            return models[0]
        for model in models:
            if rank_of(model.version) == rank_of(version):
                return model
        known = ", ".join(model.version for model in models)
        raise RequestError("model_not_found", f"model {name!r} has no version {version[:100]!r}; it has: {known}")

    def watch(self, interval_s: float) -> None:
        """Polls, because network and bucket file systems send no change events."""

        def keep_in_step() -> None:
            unloaded, bad_scans = False, 0
            while not self._stop.wait(interval_s):
                if unloaded:  # a turn later, when the requests that were using it have ended
                    gc.collect()
                    release_freed_memory()
                try:
                    unloaded, bad_scans = self.refresh(), 0
                except OSError as error:  # an outage of the volume is no reason to stop serving
                    unloaded, bad_scans = False, bad_scans + 1
                    if bad_scans == 2:  # the first may only have met a folder that was being removed
                        logger.error("a model folder cannot be read, so the models stay as they are: %s", error)
                    self.failures += bad_scans >= 2

        if any(isinstance(source, Path) for source in self._sources):
            self._watcher = threading.Thread(target=keep_in_step, name="watcher", daemon=True)
            self._watcher.start()

    def stop_watching(self) -> None:
        self._stop.set()
        if self._watcher:
            self._watcher.join()

    def refresh(self) -> bool:
        """Act on what two scans in a row agree on, which passes over files in mid-copy. True if a model was let go."""
        seen, before, served = self._scan(), self._last_seen, set(self._served)
        self._last_seen = seen
        self.failed = {file: error for file, error in self.failed.items() if file in seen}
        for file in seen:
            if file in before and file not in self._served and (error := self._try(file, seen, warm=True)):
                _log_failure(file, error)
        for file in list(self._served):
            if not any(_same_version(file, other) for other in (*seen, *before)) and not self._awaits_heir(file, seen):
                self._publish({kept: model for kept, model in self._served.items() if kept != file})
                logger.info("model unloaded", extra={"fields": {"model": file.name, "version": file.version}})
        return bool(served - set(self._served))

    def _scan(self) -> list[ModelFile]:
        return [
            file for source in self._sources for file in (model_files(source) if isinstance(source, Path) else [source])
        ]

    def _try(self, file: ModelFile, seen: list[ModelFile], warm: bool) -> ConvserveError | None:
        """Serve `file` in place of any other of its name and version. Returns why not, the first time only."""
        try:
            if rank_of(file.version) is None:
                raise ModelError(f"{file.path}: a version's folder must be a number, such as 2 or 1.10")
            _check_unambiguous(file, seen)
            if isinstance(self.failed.get(file), _UnusableError):
                return None
            model = self._open(file, warm)
        except ConvserveError as error:
            is_new = file not in self.failed
            self.failures += is_new
            self.failed = self.failed | {file: type(error)(str(error))}  # a traceback would hold on to the weights
            return error if is_new else None
        if not warm or stamp_of(file.path) == file.stamp:
            self.failed = {other: error for other, error in self.failed.items() if other != file}
            others = {other: kept for other, kept in self._served.items() if not _same_version(file, other)}
            self._publish(others | {file: model})
            if warm:
                fields = {"model": file.name, "version": file.version, "device": model.classifier.device}
                logger.info("model loaded", extra={"fields": fields})
        return None

    def _open(self, file: ModelFile, warm: bool) -> ServedModel:
        try:
            model = self._load(file)
            if warm:
                model.classifier.warm_up()
        except Exception as error:  # whatever a file does, the watcher must outlive it
            if isinstance(error, ModuleNotFoundError) and not warm:  # at start-up, the command names the extra
                raise
            raise _UnusableError(str(error)) from None
        return model

    def _awaits_heir(self, file: ModelFile, seen: list[ModelFile]) -> bool:
        """Whether this is its name's last version, and what should follow it is still being copied, or is broken."""
        return self.versions[file.name] == [self._served[file]] and any(other.name == file.name for other in seen)

    def _publish(self, served: dict[ModelFile, ServedModel]) -> None:
        versions: dict[str, list[ServedModel]] = {file.name: [] for file in sorted(served)}
        for model in sorted(served.values(), key=lambda model: rank_of(model.version) or (), reverse=True):
            versions[model.name].append(model)
        self._served, self.versions = served, versions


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


def _log_failure(file: ModelFile, error: ConvserveError) -> None:
    logger.error("model not loaded: %s", error, extra={"fields": {"model": file.name, "version": file.version}})
