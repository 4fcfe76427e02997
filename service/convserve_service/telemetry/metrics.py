"""Prometheus metrics, summed over the worker processes. Nothing that a client sends can add a series."""

import os
from collections.abc import Callable, Iterator
from typing import Literal

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from convserve_service.errors import STATUSES
from convserve_service.telemetry.histogram import SECONDS, Histogram
from convserve_service.telemetry.shared_counters import SharedCounters

OTHER = "other"  # the label for any path that is not a route, and any status that we do not send ourselves
_STATUSES: tuple[int | str, ...] = (200, 307, *sorted(set(STATUSES.values())), OTHER)

# What a route is for. Alerts, the dashboard and the page select requests by it, and a probe needs no key.
Kind = Literal["prediction", "explain", "probe", "scrape", "other"]


class RouteMetrics:
    def __init__(self, counters: SharedCounters, kind: Kind) -> None:
        self._counters, self.kind = counters, kind
        self.duration = Histogram(counters, SECONDS)
        self.status_slots = {status: counters.new_counters(1) for status in _STATUSES}

    def observe(self, status: int, seconds: float) -> None:
        self._counters.own[self.status_slots.get(status) or self.status_slots[OTHER]] += 1
        self.duration.observe(seconds)


class Metrics(Collector):
    def __init__(self, counters: SharedCounters, of_models: Callable[[], Iterator[Metric]]) -> None:
        self._counters, self._of_models = counters, of_models
        self.routes = {OTHER: RouteMetrics(counters, "other")}
        self._gauges: list[tuple[str, str, Callable[[], float]]] = []

    def add_route(self, template: str, kind: Kind) -> None:
        self.routes[template] = RouteMetrics(self._counters, kind)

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
        labels = ("route", "kind")
        requests = CounterMetricFamily("convserve_requests", "Requests answered.", labels=(*labels, "status"))
        durations = HistogramMetricFamily(
            "convserve_request_duration_seconds", "From a request's headers to its answer.", labels=labels
        )
        for template, route in self.routes.items():
            classifies = route.kind == "prediction"
            if classifies or route.duration.has_counts():
                route.duration.add_to(durations, template, route.kind)
            for status, slot in route.status_slots.items():
                # The statuses worth an alert start at 0, or rate() would miss their first rise.
                if (count := self._counters.total(slot)) or (classifies and status in (200, 500, 503)):
                    requests.add_metric((template, route.kind, str(status)), count)
        yield from (requests, durations)

    def _of_processes(self) -> Iterator[Metric]:
        """Prometheus' usual process figures (Linux only), for each worker."""
        families: dict[str, Metric] = {}
        pids = (
            self._counters.pids() if len(self._counters.rows) > 1 else {0: os.getpid()}
        )  # create_app's may have forked
        for worker, pid in pids.items():
            for found in ProcessCollector("convserve", pid.__int__, registry=None).collect():
                family = families.setdefault(found.name, Metric(found.name, found.documentation, found.type))
                family.samples += [sample._replace(labels={"worker": str(worker)}) for sample in found.samples]
        yield from families.values()
