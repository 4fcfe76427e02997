"""The models that one process has loaded, by name and version. It holds what the watcher's catalog lists."""

import gc
import hashlib
import math
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from convserve.errors import ModelError
from convserve.files import stamp_of
from convserve.runtime.classifier import Classifier
from convserve.runtime.devices import Device, Engine
from convserve.runtime.memory import release_freed_memory
from convserve_service.errors import RequestError
from convserve_service.models.discovery import ModelFile, rank_of
from convserve_service.models.footprint import CODE_MB, loading_mb, resident_mb
from convserve_service.models.served_model import ServedModel
from convserve_service.settings import Settings
from convserve_service.telemetry.model_metrics import ModelMetrics
from convserve_service.telemetry.shared_counters import SharedCounters


class NotNowError(ModelError):
    """The file may well be sound, but there was no permission, no I/O or no memory to load it."""


class Entry(NamedTuple):
    """What the first process to load a file found. The others follow its choices, so that all answer alike."""

    file: ModelFile
    block: int  # of the shared counters
    device: Device
    engine: Engine
    precision: str
    seconds_per_image: float
    notes: tuple[str, ...]
    input_pixels: int
    resident_mb: float  # of the whole process, once it had loaded this file
    labels: tuple[str, ...]


class Catalog(NamedTuple):
    """All that a server offers at one moment."""

    number: int = 0
    default_name: str = ""
    entries: tuple[Entry, ...] = ()
    failed: tuple[tuple[str, str], ...] = ()  # the name and version of each file that cannot be served
    failures: int = 0  # ever
    live: frozenset[int] = frozenset()  # the block of each model's version that answers unless another is asked for


class _Table(NamedTuple):
    catalog: Catalog
    versions: dict[str, list[ServedModel]]  # highest first
    live: dict[str, ServedModel]


class ModelStore:
    """Requests read it without a lock: another thread replaces its tables whole, and never changes them.

    Processes that are forked from it share its switch. Each prepares a catalog, and then all change over at once, so a
    client that has met a new version never meets the old one again.
    """

    def __init__(self, settings: Settings, counters: SharedCounters) -> None:
        self._settings, self._counters = settings, counters
        self.cores: int | None = None  # this process's, once it is known
        self._loaded: dict[int, ServedModel] = {}  # by block
        self._sizes: dict[int, int] = {}  # of their files
        # Told the bytes of all loaded files, it gives the megabytes that this process may take to load another.
        self.make_room: Callable[[int], float] = self._room_at_start
        self._next = self._current = _Table(Catalog(), {}, {})
        self._switch = memoryview(mmap.mmap(-1, 8)).cast("q")

    @property
    def catalog(self) -> Catalog:
        return self._table().catalog

    @property
    def versions(self) -> dict[str, list[ServedModel]]:
        return self._table().versions

    @property
    def live(self) -> dict[str, ServedModel]:
        return self._table().live

    @property
    def file_bytes(self) -> int:
        return sum(self._sizes[block] for block in self._loaded)

    def every(self) -> list[ServedModel]:
        return [model for models in self.versions.values() for model in models]

    def versions_of(self, model: ServedModel) -> list[str]:
        """Lowest first."""
        return [each.version for each in reversed(self.versions.get(model.name, [model]))]

    def get(self, name: str | None, version: str | None = None) -> ServedModel:
        """With no name, the default model. With no version, the live one."""
        catalog, versions, live = self._table()
        name = catalog.default_name if name is None else name
        if not version and name in live:
            return live[name]
        if not (models := versions.get(name)):
            known = ", ".join(versions) or "none"
            raise RequestError("model_not_found", f"there is no model called {name[:100]!r}; the models are: {known}")
        known = ", ".join(model.version for model in models)
        if not version:
            raise RequestError("model_not_found", f"model {name!r} has no live version; ask for one of: {known}")
        for model in models:
            if rank_of(model.version) == rank_of(version):
                return model
        raise RequestError("model_not_found", f"model {name!r} has no version {version[:100]!r}; it has: {known}")

    def warm_up(self, cores: int) -> None:
        """Make the first request as fast as any, for these models and for all that follow."""
        self.cores = cores
        for model in self._loaded.values():
            model.classifier = model.classifier.with_cores(cores)
            _warm_up(model.classifier)

    def load(self, file: ModelFile, block: int) -> Entry:
        """As the first process to load `file`. It is served once a catalog lists it."""
        self.drop_unlisted()  # what another process failed to load
        self._counters.block(block).clear()
        engine, notes = self._settings.engine, []
        if engine == "auto" and loading_mb(file.size, with_openvino=True) > self.make_room(self.file_bytes):
            engine, notes = "onnxruntime", ["There is too little memory to try any engine but onnxruntime."]
        found = self._open(file, block, self._settings.device, engine)
        release_freed_memory()
        runtime = found.device, found.engine, found.precision, found.seconds_per_image, (*found.notes, *notes)
        pixels = found.card.resize.height * found.card.resize.width
        return Entry(file, block, *runtime, pixels, resident_mb(), tuple(found.card.labels))

    def publish(self, catalog: Catalog) -> None:
        """All three steps, for a process that is the only one."""
        self.prepare(catalog)
        self.switch_to(catalog)
        self.drop_unlisted()

    def prepare(self, catalog: Catalog) -> None:
        versions: dict[str, list[ServedModel]] = {name: [] for name in sorted(e.file.name for e in catalog.entries)}
        for entry in sorted(catalog.entries, key=lambda entry: rank_of(entry.file.version) or (), reverse=True):
            if entry.block not in self._loaded:
                self._open(entry.file, entry.block, entry.device, entry.engine)
            versions[entry.file.name].append(self._loaded[entry.block])
        live = {self._loaded[block].name: self._loaded[block] for block in catalog.live}
        self._next = _Table(catalog, versions, live)

    def switch_to(self, catalog: Catalog) -> None:
        self._switch[0] = catalog.number

    def drop_unlisted(self) -> None:
        self._current = self._table()
        self._loaded = {entry.block: self._loaded[entry.block] for entry in self._current.catalog.entries}
        self.make_room(self.file_bytes)

    def free_memory(self) -> None:
        gc.collect()
        release_freed_memory()

    def _table(self) -> _Table:
        upcoming = self._next
        return upcoming if upcoming.catalog.number <= self._switch[0] else self._current

    def _room_at_start(self, _: int) -> float:
        return (self._settings.memory_mb or math.inf) - resident_mb() - CODE_MB

    def _open(self, file: ModelFile, block: int, device: Device, engine: Engine) -> Classifier:
        needed_mb, room_mb = loading_mb(file.size, engine == "openvino"), self.make_room(self.file_bytes)
        if needed_mb > room_mb:
            raise NotNowError(
                f"{file.path} does not fit: loading it takes {needed_mb:.0f} MB of memory, and {max(0, room_mb):.0f} "
                "are free; raise the container's limit or --memory-mb, or serve fewer or smaller models"
            )
        try:
            sha256 = _sha256(file.path)
            classifier = Classifier(file.path, device, self.cores or self._settings.cores, engine)
            if self.cores:
                _warm_up(classifier)
        except ModuleNotFoundError:  # the command names the extra
            raise
        except MemoryError:
            raise NotNowError(f"there is not enough memory to load {file.path}") from None
        except OSError as error:
            raise NotNowError(f"{file.path} cannot be read: {error.strerror or error}") from None
        except Exception as error:  # whatever a file does, the server must outlive it
            raise ModelError(str(error)) from None
        if stamp_of(file.path) != file.stamp:
            raise ModelError(f"{file.path} has changed since the server first saw it")
        metrics = ModelMetrics(self._counters.block(block), classifier)
        self._loaded[block] = ServedModel(file.name, file.version, classifier, metrics, sha256)
        self._sizes[block] = file.size
        return classifier


def _sha256(path: Path) -> str:
    """The engines call a file that they cannot read a bad model. After this they find it in the system's cache."""
    if not path.is_file():  # the Classifier says what is wrong
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _warm_up(classifier: Classifier) -> None:
    release_freed_memory()  # what loading left, such as the engine that lost, or the next session would add to it
    classifier.warm_up()
    release_freed_memory()
