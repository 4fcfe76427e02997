"""The guards. test_stock_clients.py checks the messages against other people's copies of the schema."""

import contextlib
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from convserve_service.protocols.v2.grpc_schema import DESCRIPTOR_SET, REQUESTS, RESPONSES
from kit import colour_probabilities, convserve, plain, serving, wait_for

KEY = [("authorization", "Bearer secret")]
INFER = "/inference.GRPCInferenceService/ModelInfer"


def request(*files, model="colours"):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(files)], "contents": {"bytes_contents": files}}
    return REQUESTS["ModelInfer"](model_name=model, inputs=[tensor]).SerializeToString()


def outcome(channel, data, metadata=KEY, method=INFER):
    try:
        channel.unary_unary(method)(data, metadata=metadata, timeout=60)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_the_key_limits_and_metrics_are_those_of_http(colours):
    options = ["--grpc-port", 0, "--max-body-mb", 1, "--max-images", 2, "--public-metrics"]
    with (
        serving(colours, *options, env=os.environ | {"CONVSERVE_API_KEY": "secret"}) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        answer = RESPONSES["ModelInfer"].FromString(channel.unary_unary(INFER)(request(plain("red")), metadata=KEY))
        assert np.frombuffer(answer.raw_output_contents[0], "<f4") == pytest.approx(colour_probabilities("red"), 1e-4)
        assert outcome(channel, request(plain("red")), []) == "UNAUTHENTICATED"
        assert outcome(channel, b"", [], INFER.replace("ModelInfer", "RepositoryIndex")) == "UNAUTHENTICATED"
        assert outcome(channel, b"", [], INFER.replace("ModelInfer", "ServerReady")) == "OK"
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(channel.stream_stream(INFER.replace("ModelInfer", "ModelStreamInfer"))(iter([b""])))
        assert outcome(channel, request(plain("red"), model="missing")) == "NOT_FOUND"
        for bad in (request(b"words"), request(*[plain("red")] * 3), b"\xff\xff", request()):
            assert outcome(channel, bad) == "INVALID_ARGUMENT"
        statuses = (200, 400, 401, 404, 413, 415)
        counts = [server.metric("convserve_requests_total", route=INFER, status=str(status)) for status in statuses]
        assert counts == [1, 2, 1, 1, 1, 1]
        assert outcome(channel, request(bytes(2_000_000))) == "RESOURCE_EXHAUSTED"
        assert server.metric("convserve_upload_bytes") == 0


def test_the_descriptor_set_is_the_proto_file_compiled(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={tmp_path / 'set'}"]
    subprocess.run([*protoc, "inference.proto"], cwd=DESCRIPTOR_SET.parent, check=True)
    assert (tmp_path / "set").read_bytes() == DESCRIPTOR_SET.read_bytes()


def test_only_what_classifies_counts_as_a_prediction_in_either_protocol(colours):
    with serving(colours, "--grpc-port", 0) as server, grpc.insecure_channel(server.grpc_address) as channel:
        for call in ("ServerLive", "ServerReady", "ServerMetadata"):
            assert outcome(channel, b"", method=INFER.replace("ModelInfer", call)) == "OK"
        assert outcome(channel, request(plain("red"))) == "OK"
        list(channel.stream_stream(INFER.replace("ModelInfer", "ModelStreamInfer"))(iter([request(plain("red"))])))
        for path in ("/predict", "/predict/batch", "/predictions/colours", "/models/colours/explain"):
            assert server.post(path, plain("red")).status == 200
        for path in ("/healthz", "/ping", "/v2/health/ready", "/models", "/inference"):
            server.get(path)
        for name in ("convserve_requests_total", "convserve_request_duration_seconds_count"):
            kinds = {kind: server.metric(name, kind=kind) for kind in ("prediction", "probe", "explain", "other")}
            assert kinds == {"prediction": 5, "probe": 5, "explain": 1, "other": 3}


def test_overload_is_not_retried_and_cancelled_work_is_dropped(slow):
    many = request(*[plain("red")] * 256, model="slow")
    with (
        serving(slow, "--grpc-port", 0, "--cores", 1, "--max-queue", 256) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        call = channel.unary_unary(INFER).future(many)
        wait_for(lambda: server.metric("convserve_queue_depth") > 0)
        assert outcome(channel, many) == "RESOURCE_EXHAUSTED"
        call.cancel()
        wait_for(lambda: server.metric("convserve_requests_total", status="499") == 1)
        assert server.metric("convserve_queue_depth") == 0
        assert server.metric("convserve_batch_size_sum") < 256


def test_sigterm_answers_what_was_accepted(slow):
    with (
        serving(slow, "--grpc-port", 0, "--cores", 1, "--drain-delay-s", 0) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        ThreadPoolExecutor(1) as other,
    ):
        accepted = other.submit(outcome, channel, request(*[plain("red")] * 128, model="slow"))
        wait_for(lambda: server.metric("convserve_queue_depth") > 0)
        server.process.terminate()
        assert (accepted.result(), server.process.wait(30)) == ("OK", 0)


def test_tls(colours, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-out", cert, "-keyout", key]
    subprocess.run(make, check=True, capture_output=True)
    with serving(colours, "--grpc-port", 0, "--tls-cert", cert, "--tls-key", key) as server:
        with grpc.secure_channel(server.grpc_address, grpc.ssl_channel_credentials(cert.read_bytes())) as channel:
            assert outcome(channel, request(plain("red"))) == "OK"
        with grpc.insecure_channel(server.grpc_address) as channel:
            assert outcome(channel, request(plain("red"))) == "UNAVAILABLE"


def test_several_processes_share_the_port(colours):
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    with serving(colours, "--grpc-port", 0, "--cores", 2) as server, contextlib.ExitStack() as channels:
        before = open_files(server)
        for _ in range(40):
            channel = channels.enter_context(grpc.insecure_channel(server.grpc_address, own_connection))
            assert outcome(channel, request(plain("red"))) == "OK"
        assert server.metric("convserve_requests_total", route=INFER, status="200") == 40
        assert [now - had > 1 for now, had in zip(open_files(server), before, strict=True)] == [True, True]


def open_files(server):
    return [sample.value for sample in server.samples() if sample.name == "convserve_process_open_fds"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_taken_port_stops_start_up_with_one_line(colours, workers):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:  # as another convserve holds it
        done = convserve(
            "serve", colours, "--port", 0, "--workers", workers, "--grpc-port", taken.getsockname()[1], status=1
        )
    (line,) = done.stderr.splitlines()
    assert "choose another --grpc-port" in line
