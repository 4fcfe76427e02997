"""Prometheus metrics, summed over the worker processes. Every series is fixed at start-up, whatever clients send."""

import itertools
import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from convserve_service.errors import STATUSES
from convserve_service.ledger import Ledger
from convserve_service.store import Model

SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)
BATCH_SIZES = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
STAGES = ("queue", "decode", "inference")
OTHER = "other"  # the label for any path that is not a route, and any status that we do not send ourselves
_STATUSES = (200, 307, *sorted(set(STATUSES.values())))


class Histogram:
    """A count for each bucket and for +Inf, then the sum. Observed on the event loop only."""

    def __init__(self, ledger: Ledger, bounds: Sequence[float]) -> None:
        self._ledger, self._bounds = ledger, bounds
        self._first = ledger.counters(len(bounds) + 2)
        self._sum = self._first + len(bounds) + 1

    def observe(self, value: float, times: int = 1) -> None:
        cells = self._ledger.own
        cells[self._first + bisect_left(self._bounds, value)] += times
        cells[self._sum] += value * times

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        counts = itertools.accumulate(self._ledger.total(cell) for cell in range(self._first, self._sum))
        buckets = list(zip([*map(str, self._bounds), "+Inf"], counts, strict=True))
        family.add_metric(labels, buckets, self._ledger.total(self._sum))


class RouteMetrics:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.duration = Histogram(ledger, SECONDS)
        self.status_cells: dict[int | str, int] = {status: ledger.counters(1) for status in (*_STATUSES, OTHER)}

    def observe(self, status: int, seconds: float) -> None:
        self._ledger.own[self.status_cells.get(status) or self.status_cells[OTHER]] += 1
        self.duration.observe(seconds)


class ModelMetrics:
    def __init__(self, ledger: Ledger) -> None:
        self.queue, self.decode, self.inference = (Histogram(ledger, SECONDS) for _ in STAGES)
        self.batch_size = Histogram(ledger, BATCH_SIZES)


class Metrics(Collector):
    def __init__(self, ledger: Ledger, models: Iterable[Model]) -> None:
        self._ledger = ledger
        self.models = {model: ModelMetrics(ledger) for model in models}
        self.routes = {OTHER: RouteMetrics(ledger)}
        self._gauges: list[tuple[str, str, Callable[[], float]]] = []

    def add_route(self, template: str) -> None:
        self.routes[template] = RouteMetrics(self._ledger)

    def add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        self._gauges.append((name, description, read))

    def exposition(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_routes()
        yield from self._of_models()
        for name, description, read in self._gauges:
            yield GaugeMetricFamily(f"convserve_{name}", description, value=read())
        yield from self._of_processes()

    def _of_routes(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("convserve_requests", "Requests answered.", labels=("route", "status"))
        durations = HistogramMetricFamily(
            "convserve_request_duration_seconds", "From a request's headers to its answer.", labels=("route",)
        )
        for template, route in self.routes.items():
            route.duration.add_to(durations, template)
            for status, cell in route.status_cells.items():
                # The statuses worth an alert start at 0, or rate() would miss their first rise.
                if (count := self._ledger.total(cell)) or ("predict" in template and status in (200, 500, 503)):
                    requests.add_metric((template, str(status)), count)
        yield from (requests, durations)

    def _of_models(self) -> Iterator[Metric]:
        info = GaugeMetricFamily("convserve_model_info", "Models served.", labels=("model", "version", "device"))
        stages = HistogramMetricFamily(
            "convserve_stage_duration_seconds", "Time that an image spent in each stage.", labels=("model", "stage")
        )
        batches = HistogramMetricFamily("convserve_batch_size", "Images in each run of a model.", labels=("model",))
        for model, metrics in self.models.items():
            info.add_metric((model.name, model.version, model.classifier.device), 1)
            metrics.batch_size.add_to(batches, model.name)
            for stage in STAGES:
                getattr(metrics, stage).add_to(stages, model.name, stage)
        yield from (info, stages, batches)

    def _of_processes(self) -> Iterator[Metric]:
        """Prometheus' usual process figures (Linux only), for each worker."""
        families: dict[str, Metric] = {}
        pids = self._ledger.pids() if len(self._ledger.rows) > 1 else [os.getpid()]
        for worker, pid in enumerate(pids):
            for found in ProcessCollector("convserve", pid.__int__, registry=None).collect():
                family = families.setdefault(found.name, Metric(found.name, found.documentation, found.type))
                family.samples += [sample._replace(labels={"worker": str(worker)}) for sample in found.samples]
        yield from families.values()
