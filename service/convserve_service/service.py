"""Everything that one serving process holds, put together."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from prometheus_client.core import Metric

from convserve.cpus import cpu_budget
from convserve_service.capture.writer import CaptureWriter, capture_family
from convserve_service.errors import RequestError
from convserve_service.models.footprint import SESSION_COPIES
from convserve_service.models.store import ModelStore
from convserve_service.models.watcher import ModelWatcher
from convserve_service.scheduling.batcher import Batcher
from convserve_service.scheduling.clock import Clock
from convserve_service.scheduling.explainer import Explainer
from convserve_service.scheduling.lane import Decoder
from convserve_service.scheduling.memory_budget import MemoryBudget
from convserve_service.scheduling.memory_plan import plan_memory
from convserve_service.scheduling.watchdog import Watchdog
from convserve_service.settings import Settings
from convserve_service.telemetry.access_log import AccessLog
from convserve_service.telemetry.metrics import Metrics
from convserve_service.telemetry.model_metrics import live_family, load_families, model_families
from convserve_service.telemetry.shared_counters import SharedCounters


class Service:
    """For one process. `settings` are those of a MemoryPlan. `store` holds its models already, and they are warm."""

    def __init__(self, settings: Settings, counters: SharedCounters, store: ModelStore) -> None:
        self.settings, self.store, self._counters = settings, store, counters
        self.stopping = False
        self.tracing = None
        if settings.traces:
            from convserve_service.telemetry.tracing import Tracing

            self.tracing = Tracing()

        self.lanes = max((model.classifier.threads for model in store.every()), default=store.cores or 1)
        lanes_slot = counters.new_gauge()
        counters.own[lanes_slot] = self.lanes

        self.uploads = MemoryBudget(counters, settings.upload_budget_mb, "upload_budget_mb")
        decoding = MemoryBudget(counters, settings.decode_budget_mb, "decode_budget_mb")
        if settings.memory_mb:
            store.make_room = functools.partial(_room_for_models, decoding, settings, store.file_bytes)
        decoder, clock = Decoder(settings, decoding), Clock()
        self._watchdog = Watchdog(settings.run_timeout_s, counters, clock)
        self.batcher = Batcher(settings, self.lanes, counters, decoder, self._watchdog, clock, self.tracing)
        self.explainer = Explainer(store, settings.queue_timeout_s, decoder, self._watchdog, clock, self.tracing)

        self.metrics = Metrics(counters, self._model_families)
        self.metrics.add_gauge("queue_depth", "Images waiting for a lane.", lambda: self.batcher.depth)
        self.metrics.add_gauge("lanes", "Batches that can run at once.", lambda: counters.total(lanes_slot))
        self.metrics.add_gauge("upload_bytes", "Request bodies and answers in flight.", lambda: self.uploads.used)
        self._connections_slot = connections_slot = counters.new_gauge()
        self.metrics.add_gauge("connections", "Connections, and gRPC calls.", lambda: counters.total(connections_slot))
        self.metrics.add_gauge("decode_bytes", "Memory reserved for decoding.", lambda: decoding.used)
        self.capture = CaptureWriter(settings.capture, settings, counters) if settings.capture else None
        self.keeps_records = settings.access_log or self.capture is not None
        self.access_log = AccessLog(self.metrics, self.tracing, settings.access_log, self.keeps_records)

    def count_connections(self, count: int) -> None:
        self._counters.own[self._connections_slot] = count

    def flush(self) -> None:
        if self.capture:
            self.capture.flush()
        if self.tracing:
            self.tracing.flush()

    def check_live(self) -> None:
        """Raises if only a restart will help."""
        if self._watchdog.stuck:
            raise RequestError("not_ready", "a batch is stuck (--run-timeout-s); restart the server")
        if any(model.classifier.gpus.lost for model in self.store.every() if model.classifier.gpus):
            raise RequestError("not_ready", "a GPU has stopped working; restart the server")

    def check_ready(self) -> None:
        if self.stopping:
            raise RequestError("not_ready", "the server is shutting down")
        self.check_live()

    def _model_families(self) -> Iterator[Metric]:
        yield from model_families({(model.name, model.version): model.metrics for model in self.store.every()})
        catalog = self.store.catalog
        yield from load_families(catalog.failed, catalog.failures)
        yield live_family({(each.file.name, each.file.version): each.block in catalog.live for each in catalog.entries})
        yield capture_family(self.capture)


def _room_for_models(decoding: MemoryBudget, settings: Settings, planned_bytes: int, file_bytes: int) -> float:
    """Models that come after start-up get their memory from the decode budget. Each process loads them."""
    workers = settings.workers or 1
    sessions = workers if (settings.cores or 1) <= workers else 2 * workers
    decoding.limit = settings.decode_budget_mb * 1e6 - sessions * SESSION_COPIES * max(0, file_bytes - planned_bytes)
    return decoding.limit / 1e6 / workers


def single_process(paths: Sequence[Path], settings: Settings) -> tuple[Service, ModelWatcher, tuple[str, ...]]:
    """A service with its models loaded and warm; their watcher, which has started; and the memory plan's notes."""
    counters = SharedCounters()
    store = ModelStore(settings, counters)
    watcher = ModelWatcher(paths, store, settings.poll_s)
    watcher.load_all()
    settings, notes = plan_memory(settings, watcher.catalog.entries, settings.cores or cpu_budget(), lambda _: 1)
    store.warm_up(settings.cores or 1)
    service = Service(settings, counters, store)
    watcher.start()
    return service, watcher, notes
