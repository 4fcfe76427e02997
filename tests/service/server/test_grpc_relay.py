"""gRPC's share of the limits, through grpcio's own client."""

import contextlib
import os
import queue
import socket
import struct

import grpc
import pytest

from convserve_service.protocols.v2.grpc_schema import RESPONSES
from kit import plain, serving, wait_for
from service.protocols.test_grpc import INFER, outcome, request

STREAM = INFER.replace("ModelInfer", "ModelStreamInfer")
LARGE = request(plain("red", (1800, 1800), "BMP"))  # 10 MB


@pytest.fixture(scope="module")
def server(colours):
    with serving(colours, "--grpc-port", 0, "--cores", 1, "--max-body-mb", 12, "--upload-budget-mb", 24) as running:
        yield running


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield channel
    wait_for(lambda: server.metric("convserve_upload_bytes") == server.metric("convserve_connections") - 1 <= 0)


def resident_mb(server):
    return server.metric("convserve_process_resident_memory_bytes") / 1e6


def test_an_idle_stream_keeps_nothing_of_its_last_message(server, channel):
    readings, inboxes, streams = [], [queue.Queue() for _ in range(20)], []
    for inbox in inboxes:
        streams.append(channel.stream_stream(STREAM)(iter(inbox.get, None)))
        inbox.put(LARGE)
        assert not RESPONSES["ModelStreamInfer"].FromString(next(streams[-1])).error_message
        readings.append(resident_mb(server))
    for inbox in inboxes:
        inbox.put(None)
    assert readings[-1] - readings[2] < 100  # 17 messages are 165 MB


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_calls_beyond_the_budget_are_refused_unread_and_the_connection_goes_on(server, channel, compression):
    calls = [channel.unary_unary(INFER).future(LARGE, compression=compression) for _ in range(20)]
    refused = [call for call in calls if call.code() != grpc.StatusCode.OK]
    assert {call.code() for call in refused} <= {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert all("--upload-budget-mb" in call.details() for call in refused)
    assert channel.unary_unary(INFER)(LARGE, compression=compression)
    with pytest.raises(grpc.RpcError, match="--max-body-mb"):
        channel.unary_unary(INFER)(bytes(13_000_000), compression=compression)


@contextlib.contextmanager
def stalled_call(server, size):
    """A call whose message stops after 60,000 of its `size` bytes, which no stock client would do."""

    def frame(kind, flags, stream, payload):
        return struct.pack(">BHBBI", 0, len(payload), kind, flags, stream) + payload

    fields = {":method": "POST", ":scheme": "http", ":path": INFER, ":authority": "test", "te": "trailers"}
    fields["content-type"] = "application/grpc"
    headers = b"".join(b"\0%c%s%c%s" % (len(k), k.encode(), len(v), v.encode()) for k, v in fields.items())
    message = struct.pack(">BI", 0, size) + bytes(60_000)
    frames = [frame(4, 0, 0, b""), frame(1, 4, 1, headers)]
    frames += [frame(0, 0, 1, message[start : start + 16_000]) for start in range(0, len(message), 16_000)]
    with socket.create_connection(("127.0.0.1", int(server.grpc_address.rpartition(":")[2])), timeout=30) as client:
        client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"".join(frames))
        yield client


def test_an_unfinished_message_is_counted_and_gives_way(server):
    with stalled_call(server, 1_000_000) as client:
        wait_for(lambda: server.metric("convserve_upload_bytes") == 60_000)
        with contextlib.ExitStack() as others:
            for _ in range(2):  # over half of the budget
                upload = others.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                upload.sendall(b"POST /predict HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n" + bytes(8_000_000))
            heard = b""
            while b"the transfer stalled" not in heard:
                heard += client.recv(1000) or pytest.fail("the connection closed")
    assert server.metric("convserve_requests_total", route=INFER, status="408") == 1


def test_the_standard_health_service_needs_no_key_and_follows_readiness(colours):
    with (
        serving(colours, "--grpc-port", 0, "--cores", 1, env=os.environ | {"CONVSERVE_API_KEY": "secret"}) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        # As health.proto encodes them: the service's name, and SERVING or NOT_SERVING.
        liveness, serving_now, not_serving = b"\x0a\x08liveness", b"\x08\x01", b"\x08\x02"
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check(b"") == check(liveness) == serving_now
        assert outcome(channel, b"\x0a\x05other", [], "/grpc.health.v1.Health/Check") == "NOT_FOUND"
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        assert next(watch) == serving_now
        server.process.terminate()
        assert (list(watch), server.process.wait(30)) == ([not_serving], 0)
