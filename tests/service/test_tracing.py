import http.server
import os
import subprocess
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from kit import plain, serving

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector():
    """An environment that points at a small OTLP receiver, and the list of the spans that it gets."""
    spans = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.02]).start()
        yield os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}"}, spans
        receiver.shutdown()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_request_continues_its_callers_trace_with_a_span_for_each_stage(colours, collector, workers):
    environment, spans = collector
    with serving(colours, "--traces", "--workers", workers, env=environment) as server:
        server.request("POST", "/predict", plain("red"), {"traceparent": f"00-{TRACE}-{PARENT}-01"})
        server.get("/healthz")
    *stages, request = spans
    assert (request.name, request.parent_span_id.hex()) == ("POST /predict", PARENT)
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert [(span.name, span.parent_span_id) for span in stages] == [
        (name, request.span_id) for name in ("queue", "decode", "inference")
    ]
    edges = [edge for span in stages for edge in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert edges == sorted(edges)
    assert request.start_time_unix_nano - 1e6 < edges[0] < edges[-1] < request.end_time_unix_nano + 1e6


def test_without_the_option_nothing_is_sent_and_the_sdk_is_not_loaded(colours, collector):
    environment, spans = collector
    with serving(colours, env=environment) as server:
        assert [server.post("/predict", plain("red")).status, server.get("/models").status] == [200, 200]
    assert not spans
    program = (
        "import sys, convserve_service as s; s.create_app(); print({'opentelemetry.sdk', 'grpc'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "set()\n"
