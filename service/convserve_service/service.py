"""Everything that a running server holds, put together."""

import sys
from collections.abc import Sequence
from pathlib import Path

from convserve_service.batcher import Batcher
from convserve_service.budget import Budget
from convserve_service.ledger import Ledger
from convserve_service.memory import release_freed_memory
from convserve_service.metrics import Metrics
from convserve_service.settings import Settings, SettingsError
from convserve_service.store import Store
from convserve_service.turns import Turns


class Service:
    """Models are loaded here but no thread is started, so the process can still fork into `workers`."""

    def __init__(self, paths: Sequence[Path], settings: Settings) -> None:
        self.settings = settings
        self.store = Store(paths, settings)
        self.ready = True
        self._classifiers = [model.classifier for model in self.store.models.values()]
        cores = self.store.default.classifier.cores
        self.workers = self._choose_workers(cores, any(path.is_dir() for path in paths))
        self.lanes = max(1, cores // self.workers)
        for classifier in self._classifiers:
            classifier.cores = self.lanes

        self.ledger = Ledger(self.workers)
        self.metrics = Metrics(self.ledger, self.store.models.values())
        self.uploads = Budget(self.ledger, settings.upload_budget_mb, "upload_budget_mb")
        decoding = Budget(self.ledger, settings.decode_budget_mb, "decode_budget_mb")
        self.batcher = Batcher(settings, self.lanes, self.ledger, self.metrics, decoding)
        self.turns = Turns(self.store, settings.queue_timeout_s)
        self.metrics.add_gauge("queue_depth", "Images waiting for a lane.", self.batcher.queue.depth)
        self.metrics.add_gauge("lanes", "Batches that can run at once.", lambda: self.lanes * self.workers)
        self.metrics.add_gauge("upload_bytes", "Request bodies in flight.", lambda: self.uploads.used)
        self.metrics.add_gauge("decode_bytes", "Memory reserved for decoding.", lambda: decoding.used)

    def warm_up(self) -> None:
        """Open and run each model's all-cores session, so that the first request is as fast as any. Starts threads."""
        for classifier in self._classifiers:
            classifier.warm_up()
        release_freed_memory()

    def _choose_workers(self, cores: int, serves_folder: bool) -> int:
        """Threads share one queue and are the rule. Only for light models is Python's GIL the limit."""
        can_fork = sys.platform == "linux" and all(classifier.device == "cpu" for classifier in self._classifiers)
        if self.settings.workers is None:
            light = all(classifier.is_light for classifier in self._classifiers)
            return cores if light and can_fork and not serves_folder else 1
        if self.settings.workers > 1 and not can_fork:
            raise SettingsError(f"--workers is {self.settings.workers}, but more than 1 needs Linux and --device cpu")
        return self.settings.workers
