"""What a reader is told first: failures, whether the server kept up, and up to what rate."""

import asyncio
import dataclasses
import json

import pytest
from aiohttp import web

from convserve_loadtests.formatting import cautions, findings, headline, latency_parts, tables, went_wrong
from convserve_loadtests.server_time import ServerTime, Timing


def one_at_a_time(per_s):
    """A server that queues whatever it cannot do at once."""
    turn = asyncio.Lock()

    async def answer(number):
        async with turn:
            await asyncio.sleep(1 / per_s)

    return answer


def test_refusals_lead(stub, load):
    async def refuse_most(number):
        return web.Response(status=503) if number % 10 else None

    stub.answer = refuse_most
    report = load(stub.url, rate=100, duration_s=1)
    assert (
        headline(report) == "90 of 100 requests failed (90.0%). The server did not keep up with 100.0 requests a second"
    )
    assert findings(report)[0] == "The most common failure was HTTP 503 (90)."
    figures = json.loads(report.json())
    assert (figures["failed"], figures["good_per_s"], figures["keeping_up"]["kept_up"]) == (90, 10, False)


@pytest.mark.parametrize("loop", [{"rate": 20}, {"concurrency": 2}])
def test_a_server_that_dies_is_reported_with_the_time(stub, load, virtual_time, loop):
    async def die(number):
        return web.Response(status=502) if virtual_time.now > 2 else None

    stub.answer, stub.delay_s = die, 0.05
    report = load(stub.url, duration_s=5, **loop)
    assert headline(report).startswith(f"{report.summary.errors} of {report.summary.requests} requests failed")
    assert report.summary.last_good_s == pytest.approx(1.85, abs=0.15)
    assert f"No request after {report.summary.last_good_s:.1f} s got a good answer." in findings(report)


@pytest.mark.parametrize(("shape", "words"), [("ramp", "a ramp to "), ("spike", "a spike to "), ("soak", "")])
def test_a_shape_that_is_held_is_headlined_with_its_peak(stub, load, shape, words):
    stub.answer = one_at_a_time(100)
    report = load(stub.url, rate=60, shape=shape, duration_s=5)
    assert headline(report).startswith(f"The server kept up with {words}60.0 requests a second, p99 ")
    assert (went_wrong(report), findings(report)) == (False, [])


def test_a_growing_queue_is_not_keeping_up_though_nothing_fails(stub, load):
    stub.answer = one_at_a_time(20)
    report = load(stub.url, rate=25, duration_s=10)
    assert (report.summary.failed, report.summary.keeping_up.up_to_per_s, went_wrong(report)) == (0, None, True)
    assert headline(report).startswith("The server did not keep up with 25.0 requests a second")


@pytest.mark.parametrize(("shape", "held"), [("ramp", 20), ("spike", 8)])
def test_a_shape_that_passes_the_limit_gives_the_rate_that_was_held(stub, load, shape, held):
    stub.answer = one_at_a_time(20)
    report = load(stub.url, rate=40, shape=shape, duration_s=30)
    assert report.summary.keeping_up.up_to_per_s == pytest.approx(held, rel=0.1)
    assert "The server fell behind above about" in headline(report)


def test_a_slow_server_without_a_queue_keeps_up(stub, load):
    stub.delay_s = 2
    assert load(stub.url, rate=20, duration_s=3).summary.keeping_up.kept_up


def test_a_closed_ramp_is_headlined_with_its_peak(stub, load):
    stub.delay_s = 0.1
    report = load(stub.url, concurrency=4, shape="ramp", duration_s=10)
    assert headline(report).startswith("40.0 good answers a second at the peak of the ramp")


@pytest.mark.parametrize(
    ("timeouts", "timed", "queue_ms", "are_parts"),
    [(0, 20, 60, True), (1, 20, 60, False), (0, 30, 60, False), (0, 20, 900, False)],
)
def test_the_latency_is_split_only_if_the_server_timed_the_same_requests(
    stub, load, timeouts, timed, queue_ms, are_parts
):
    stub.delay_s = 0.1
    report = load(stub.url, rate=100)
    server = ServerTime({"queue": Timing(timed, queue_ms, None, None)}, None, None, None)
    report = dataclasses.replace(report, summary=dataclasses.replace(report.summary, server=server, timeouts=timeouts))
    parts = {"queue": 60, "elsewhere": pytest.approx(report.summary.latency_ms["mean"] - 60)}
    assert latency_parts(report.summary) == (parts if are_parts else None)
    assert ("Where the time went, ms" in tables(report), not cautions(report)) == (are_parts, are_parts)
