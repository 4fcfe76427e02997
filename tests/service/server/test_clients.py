"""Real connections to an application in this process, with a sweep that runs when the test says."""

import asyncio
import contextlib
import functools
import itertools
import socket

import pytest
from uvicorn.server import ServerState

from convserve_service.errors import RequestError
from convserve_service.scheduling.memory_budget import Lease, MemoryBudget
from convserve_service.server.clients import SWEEP_S, Clients
from convserve_service.server.http_connection import HttpConnection
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters
from service.scheduling.rig import on_a_loop

GET = b"GET /2 HTTP/1.1\r\n\r\n"


def post(length, more=b"", path=b"/2"):
    return b"POST %s HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n" % (path, more, length)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


class Site(contextlib.AsyncExitStack):
    """Answers /N with N bytes, once it has read the body and `open` is set. /early is refused unread."""

    def __init__(self, places=100):
        super().__init__()
        self.budget = MemoryBudget(SharedCounters(), 1, "upload_budget_mb")
        self.clients, self.connections = Clients(Settings(), self.budget, places), []
        self.started, self.bodies, self.open = 0, [], asyncio.Event()
        self.open.set()

    async def app(self, scope, receive, send):
        self.started += 1
        early, body = scope["path"] == "/early", b""
        with Lease(self.budget) as lease:
            while not early and (message := await receive())["type"] == "http.request":
                body += message["body"]
                lease.set_to(len(body))
                if not message["more_body"]:
                    self.bodies.append(body)
                    await self.open.wait()
                    break
        size = 0 if early else int(scope["path"][1:])
        headers = [(b"content-length", b"%d" % size)]
        await send({"type": "http.response.start", "status": 401 if early else 200, "headers": headers})
        await send({"type": "http.response.body", "body": bytes(size)})

    async def connect(self, data=b""):
        ours, theirs = socket.socketpair()
        self.connections.append(connection := HttpConnection(self.clients, self.app, ServerState()))
        connection.adopt(theirs, None, None)
        reader, writer = await asyncio.open_connection(sock=ours)
        self.push_async_callback(until, lambda: connection not in connection.state.connections)
        self.callback(connection.abort)
        self.callback(writer.close)
        self.callback(writer.transport.abort)
        writer.write(data)
        await until(lambda: connection.is_open)
        return reader, writer

    def sweep_for(self, seconds):
        for _ in range(round(seconds / SWEEP_S)):
            self.clients.sweep()


async def answer(reader):
    """Its status, and its headers."""
    head = await reader.readuntil(b"\r\n\r\n")
    headers = dict(line.split(": ", 1) for line in head.decode().splitlines()[1:-1])
    await reader.readexactly(int(headers["content-length"]))
    return int(head.split()[1]), headers


def in_a_site(test):
    @functools.wraps(test)
    async def run(site, **fixtures):
        async with site:
            await test(site, **fixtures)

    return on_a_loop(run)


@pytest.fixture
def site():
    return Site()


@in_a_site
async def test_pipelined_requests_are_not_read_ahead_and_all_are_answered(site):
    site.open.clear()
    reader, writer = await site.connect(GET * 2000 + post(5_000_000) + bytes(5_000_000))
    await until(lambda: site.started and not site.connections[0].transport.is_reading())
    assert (site.started, site.connections[0].moved < 1_000_000) == (1, True)
    site.open.set()
    assert {(await answer(reader))[0] for _ in range(2001)} == {200}
    assert (site.budget.used, writer.transport.get_write_buffer_size()) == (0, 0)


@in_a_site
async def test_requests_are_told_apart_wherever_the_packets_end(site):
    chunked = b"POST /2 HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n4\r\n\r\n\r\n\r\n0\r\nTrailer: 1\r\n\r\n"
    stream = GET + chunked + b"\r\n" + post(5) + b"\r\n\r\nx" + GET
    reader, _ = await site.connect()
    for cut, step in itertools.product(range(1, len(stream)), (1, 1000)):
        for piece in (stream[:cut], stream[cut : cut + step], stream[cut + step :]):
            site.connections[0].data_received(piece)
            await asyncio.sleep(0)
        assert [(await answer(reader))[0] for _ in range(4)] == [200] * 4
        assert site.bodies[-4:] == [b"", b"\r\n\r\n", b"\r\n\r\nx", b""]


@in_a_site
async def test_an_unread_answer_is_counted_starts_no_further_request_and_is_not_kept_for_ever(site):
    await site.connect(b"GET /3000000 HTTP/1.1\r\n\r\n" * 50)
    await until(lambda: site.budget.used >= 3_000_000)
    assert site.started == 1
    site.budget.limit = 100e6
    site.sweep_for(59)
    assert site.connections[0].is_open
    await until(lambda: site.sweep_for(2) or not site.budget.used)
    assert not site.connections[0].is_open


@in_a_site
async def test_no_more_of_a_long_answer_is_made_once_its_client_has_left(site):
    ended = asyncio.Event()

    async def endless(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        with pytest.raises(RequestError, match="the client left"):  # noqa: PT012
            while True:
                await send({"type": "http.response.body", "body": b"piece", "more_body": True})
        ended.set()

    site.app = endless
    reader, writer = await site.connect(GET)
    assert (await reader.readuntil(b"piece\r\n")).endswith(b"transfer-encoding: chunked\r\n\r\n5\r\npiece\r\n")
    writer.close()
    await ended.wait()


@in_a_site
async def test_stalled_and_trickling_uploads_give_way_only_when_memory_is_short(site):
    uploads = [await site.connect(post(900_000) + bytes(150_000)) for _ in range(3)]
    (stalled, _), (trickling, trickle), (live, flow) = uploads
    await until(lambda: site.budget.used == 450_000)
    site.sweep_for(30)
    assert [connection.held() for connection in site.connections] == [150_000] * 3
    for step in range(1, 7):
        trickle.write(b".")
        flow.write(bytes(60_000))
        await until(lambda: site.connections[2].held() == 150_000 + 60_000 * step)  # noqa: B023
        site.sweep_for(SWEEP_S)
    flow.write(bytes(390_000))
    assert [(await answer(reader))[0] for reader in (stalled, trickling, live)] == [408, 408, 200]
    await until(lambda: not site.budget.used)


@pytest.mark.parametrize(
    ("sent", "seconds", "status"),
    [
        (b"POST / HTTP/1.1\r\nX-Request-ID: mine\r\nA: 1\r\nB", 10, 408),
        (post(9, b"X-Request-ID: mine\r\n"), 60, 408),
        (b"GET / HTTP/1.1\r\nX-Request-ID: mine\r\nA: 1\r\nno colon\r\n\r\n", 0, 400),
        (b"GET / HTTP/1.1\r\nX-Request-ID: mine\r\n" + b"A: 1\r\n" * 300, 0, 431),
        (
            b"POST /2 HTTP/1.1\r\nX-Request-ID: mine\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"1" * 70_000,
            0,
            431,
        ),
    ],
    ids=["slow headers", "slow body", "not HTTP", "many headers", "endless trailer"],
)
@in_a_site
async def test_the_connections_own_refusals_carry_the_request_id(site, sent, seconds, status):
    reader, _ = await site.connect(sent)
    await until(lambda: site.connections[0].moved >= len(sent))
    site.sweep_for(seconds + SWEEP_S)
    found, headers = await answer(reader)
    assert (found, headers["x-request-id"], await reader.read()) == (status, "mine", b"")


@pytest.mark.parametrize("header", [b"Connection: close\r\n", b"Expect: 100-continue\r\n"])
@in_a_site
async def test_a_client_that_is_refused_early_may_finish_sending(site, header):
    reader, writer = await site.connect(post(6_000_000, header, b"/early") + bytes(6_000_000))
    await writer.drain()
    status, headers = await answer(reader)
    assert (status, headers["connection"], await reader.read(), site.budget.used) == (401, "close", b"", 0)
    site.sweep_for(61)
    assert not site.connections[0].is_open


@on_a_loop
async def test_the_quietest_connections_make_room_and_that_is_logged_once(caplog):
    async with Site(places=16) as site:
        site.open.clear()
        working, _ = await site.connect(GET)
        await until(lambda: site.started)
        for _ in range(40):
            newest, writer = await site.connect()
        assert site.clients.taken <= 16
        assert [connection.is_open for connection in site.connections[:3]] == [True, False, False]
        site.open.set()
        writer.write(GET)
        assert [(await answer(reader))[0] for reader in (working, newest)] == [200, 200]
    assert ["all 16 connections" in message for message in caplog.messages] == [True]


@on_a_loop
async def test_requests_that_await_answers_leave_places_for_probes():
    async with Site(places=16) as site:
        site.open.clear()
        for _ in range(13):
            await site.connect(post(0))
        await until(lambda: site.started == 13)
        site.sweep_for(SWEEP_S)
        (refused, _), (probe, _) = await site.connect(post(0)), await site.connect(GET)
        assert (await answer(refused))[0] == 503
        site.open.set()
        assert (await answer(probe))[0] == 200
