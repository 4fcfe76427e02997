"""OpenTelemetry traces: a span for each request, and under it one for each stage. Imported only with --traces."""

import contextlib
import os
import time
import weakref
from collections.abc import Mapping

from opentelemetry import context, propagate
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, get_current_span

from convserve.runtime.batch import BatchResult


class Tracing:
    """The standard OTEL_ variables say where spans go and how many are sampled."""

    def __init__(self) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME", "convserve")
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}), shutdown_on_exit=False)
        weakref.finalize(self, self._provider.shutdown)  # which ends its thread
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("convserve")

    def request(self, headers: Mapping[bytes, bytes]) -> contextlib.AbstractContextManager[Span]:
        """A span that continues the caller's trace. `describe_request` completes it."""
        return self._tracer.start_as_current_span(
            "request",
            propagate.extract({name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}),
            SpanKind.SERVER,
            record_exception=False,
            set_status_on_exception=False,
        )

    @staticmethod
    def describe_request(method: str, route: str, status: int) -> None:
        span = get_current_span()
        span.update_name(f"{method} {route}")
        span.set_attributes({"http.request.method": method, "http.route": route, "http.response.status_code": status})
        if status >= 500:
            span.set_status(StatusCode.ERROR)

    @staticmethod
    def current() -> context.Context:
        return context.get_current()

    def record_stages(
        self, request: context.Context, model: Mapping[str, str], arrived: float, started: float, batch: BatchResult
    ) -> None:
        """Spans for a batch that has ended, in the trace of a request that had images in it."""
        to_epoch, decoded = time.time() - time.perf_counter(), started + sum(batch.decode_s)
        about: dict[str, str | int] = {**model, "convserve.batch_size": len(batch.decode_s)}
        stages = {"queue": (arrived, started), "decode": (started, decoded)}
        if batch.inferred:
            stages["inference"] = decoded, decoded + batch.inference_s
        for stage, (start, end) in stages.items():
            span = self._tracer.start_span(stage, request, attributes=about, start_time=int((start + to_epoch) * 1e9))
            span.end(int((end + to_epoch) * 1e9))

    def flush(self) -> None:
        self._provider.force_flush()
