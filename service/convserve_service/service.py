"""Everything that a running server holds, put together."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from convserve.cpus import cpu_budget
from convserve.runtime.classifier import Classifier
from convserve.runtime.memory import release_freed_memory
from convserve_service.errors import RequestError
from convserve_service.models.discovery import ModelFile
from convserve_service.models.served_model import ServedModel
from convserve_service.models.store import ModelStore
from convserve_service.scheduling.batcher import Batcher
from convserve_service.scheduling.explainer import ExplainSlot
from convserve_service.scheduling.memory_budget import MemoryBudget
from convserve_service.scheduling.queue import Queue
from convserve_service.settings import Settings, SettingsError
from convserve_service.telemetry.access_log import AccessLog
from convserve_service.telemetry.metrics import Metrics
from convserve_service.telemetry.model_metrics import ModelMetrics
from convserve_service.telemetry.shared_counters import SharedCounters

if TYPE_CHECKING:
    from convserve_service.telemetry.tracing import Tracing


class Service:
    """Models are loaded here, but on the CPU no thread is started, so the process can still fork into `workers`."""

    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self.settings = settings
        self.stopping = False
        self.tracing: Tracing | None = None
        if settings.traces:
            from convserve_service.telemetry import tracing

            self.tracing = tracing.Tracing()

        self._cores = settings.cores or cpu_budget()
        self._may_fork = sys.platform == "linux" and settings.grpc_port is None and not any(map(Path.is_dir, paths))
        self.counters = SharedCounters((settings.workers or self._cores) if self._may_fork else 1)
        self._depth_slot = self.counters.new_gauge()
        self.store = ModelStore(paths, self._load)
        classifiers = [model.classifier for model in self.store.every()]
        self.workers = self._choose_workers(classifiers)
        self.counters.keep_rows(self.workers)
        self._cores = max(1, self._cores // self.workers)
        for classifier in classifiers:
            classifier.cores = self._cores
        self.lanes = max(classifier.threads for classifier in classifiers)

        self.metrics = Metrics(self.counters, self.store)
        self.access_log = AccessLog(self.metrics, self.tracing, settings.access_log)
        self.uploads = MemoryBudget(self.counters, settings.upload_budget_mb, "upload_budget_mb")
        decoding = MemoryBudget(self.counters, settings.decode_budget_mb, "decode_budget_mb")
        self.batcher = Batcher(settings, self.lanes, self.counters, decoding, self.tracing)
        self.explain_slot = ExplainSlot(self.store, settings.queue_timeout_s)
        self.metrics.add_gauge(
            "queue_depth", "Images waiting for a lane.", lambda: self.counters.total(self._depth_slot)
        )
        self.metrics.add_gauge("lanes", "Batches that can run at once.", lambda: self.lanes * self.workers)
        self.metrics.add_gauge("upload_bytes", "Request bodies in flight.", lambda: self.uploads.used)
        self.metrics.add_gauge("decode_bytes", "Memory reserved for decoding.", lambda: decoding.used)

    def start(self) -> None:
        """Warm every model, so that the first request is as fast as any, and start the threads. After any fork."""
        for model in self.store.every():
            model.classifier.warm_up()
        release_freed_memory()
        self.store.watch(self.settings.poll_s)

    def stop(self) -> None:
        self.store.stop_watching()
        if self.tracing:
            self.tracing.flush()

    def check_live(self) -> None:
        """Raises if only a restart will help."""
        if self.batcher.stuck_lanes():
            raise RequestError("not_ready", "a batch is stuck (--run-timeout-s); restart the server")
        if any(model.classifier.gpus.lost for model in self.store.every() if model.classifier.gpus):
            raise RequestError("not_ready", "a GPU has stopped working; restart the server")

    def check_ready(self) -> None:
        if self.stopping:
            raise RequestError("not_ready", "the server is shutting down")
        self.check_live()

    def _load(self, file: ModelFile) -> ServedModel:
        classifier = Classifier(file.path, self.settings.device, self._cores)
        # Models that come and go keep their counts in counters of their own, which go with them.
        metrics = ModelMetrics(self.counters if self._may_fork else SharedCounters(), classifier)
        return ServedModel(
            file.name, file.version, classifier, Queue(self.settings, self.counters, self._depth_slot), metrics
        )

    def _choose_workers(self, classifiers: list[Classifier]) -> int:
        """Threads share one queue and are the rule. Only for light models is Python's GIL the limit."""
        can_fork = self._may_fork and not any(classifier.gpus for classifier in classifiers)
        if self.settings.workers is None:
            return self._cores if can_fork and all(classifier.is_light for classifier in classifiers) else 1
        if self.settings.workers > 1 and not can_fork:
            raise SettingsError(
                f"--workers is {self.settings.workers}, but more than 1 needs Linux, --device cpu, "
                "model files rather than folders, and no --grpc-port"
            )
        return self.settings.workers
