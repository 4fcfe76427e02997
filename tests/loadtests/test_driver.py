import asyncio

import numpy as np
import pytest
from aiohttp import web

from convserve_loadtests.driver import TIMER_STEP_S, Driver, arrivals


def ms(seconds):
    """An open loop may send one step of its timer late."""
    return pytest.approx(seconds * 1000, abs=TIMER_STEP_S * 1001)


def test_arrivals_are_poisson_at_the_exact_rate():
    times = arrivals(1000, 50, "steady", seed=0)
    gaps, counts = np.diff(times), np.histogram(times, 2000, (0, 50))[0]
    assert len(times) == 50_000
    assert 0 <= times[0] < times[-1] < 50
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.03)  # as for exponential gaps
    assert counts.var() == pytest.approx(counts.mean(), rel=0.1)  # as for Poisson counts
    assert np.array_equal(times, arrivals(1000, 50, "steady", seed=0))
    assert not np.array_equal(times, arrivals(1000, 50, "steady", seed=1))


@pytest.mark.parametrize(
    ("shape", "levels"),
    [("ramp", [0.1, 0.3, 0.5, 0.7, 0.9]), ("spike", [0.2, 0.2, 1, 0.2, 0.2]), ("soak", [0.875, 1, 1, 1, 1])],
)
def test_arrivals_follow_the_shape(shape, levels):
    counts = np.histogram(arrivals(5000, 50, shape, seed=0), 5, (0, 50))[0]
    assert counts / 50_000 == pytest.approx(levels, rel=0.05)


@pytest.mark.parametrize("max_connections", [1000, 1])
def test_a_stall_of_one_second_raises_p99_to_about_one_second(stub, load, max_connections):
    """With one connection the server sees a single slow request, and only the planned times show the others' wait."""
    running = asyncio.Event()

    async def stall_once(number):
        if number == 20:
            await asyncio.sleep(1)
            running.set()
        elif number > 20:
            await running.wait()

    stub.answer = stall_once
    summary = load(stub.url, rate=100, duration_s=2, max_connections=max_connections).summary
    assert summary.good == summary.requests == 200
    # The requests that are planned during the stall wait for what is left of it.
    planned = arrivals(100, 2, "steady", seed=0)[19:]
    waits = planned[0] + 1 - planned
    assert [summary.latency_ms[name] for name in ("max", "p99", "p90")] == [ms(1), ms(waits[2]), ms(waits[20])]


def test_an_open_loop_sends_without_waiting_for_answers(stub, load):
    all_here = asyncio.Event()

    async def answer_all_at_the_end(number):
        if number == 30:
            all_here.set()
        elif number:
            await all_here.wait()

    stub.answer = answer_all_at_the_end
    summary = load(stub.url, rate=150).summary
    assert (summary.good, summary.offered_per_s) == (30, 150)


def test_a_closed_loop_keeps_exactly_its_number_in_flight(stub, load):
    inside, seen = set(), []

    async def count(number):
        inside.add(number)
        seen.append(len(inside))
        await asyncio.sleep(0.2)
        inside.remove(number)

    stub.answer = count
    summary = load(stub.url, concurrency=3, duration_s=0.5).summary
    assert max(seen) == 3
    assert summary.good == len(stub.posts) - 1 == 9
    assert summary.latency_ms == pytest.approx(dict.fromkeys(summary.latency_ms, 200))
    assert summary.good_per_s == 6 / 0.5  # the last three came in after the end


def test_a_closed_spike_has_a_fifth_of_its_connections_before_the_spike(stub, load):
    async def hang(number):
        await asyncio.sleep(60 if number else 0)

    stub.answer = hang
    timeline = load(stub.url, concurrency=10, shape="spike", duration_s=2, timeout_s=2.5).summary.timeline
    assert [window.offered_per_s * 0.4 for window in timeline] == pytest.approx([2, 0, 8, 0, 0])


def test_refusals_timeouts_and_errors_are_counted_apart(stub, load):
    async def misbehave(number):
        if number == 1:
            await asyncio.sleep(60)
        if number == 2:
            return web.Response(text="<html>maintenance</html>")
        if status := {3: 503, 4: 503, 5: 429, 6: 500, 7: 302}.get(number):
            return web.Response(status=status, headers={"Location": "/elsewhere"})
        return None

    stub.answer = misbehave
    summary = load(stub.url, rate=100, timeout_s=1.5).summary
    assert (summary.requests, summary.good, summary.refused, summary.timeouts, summary.errors) == (20, 13, 3, 1, 3)
    assert summary.faults == {
        **{"HTTP 503": 2, "HTTP 429": 1, "HTTP 500": 1, "HTTP 302": 1},
        **{"no answer within --timeout": 1, "no prediction in the answer": 1},
    }
    assert summary.latency_ms["max"] == pytest.approx(1500)  # the time-out is among the latencies
    assert len(stub.posts) == 21  # nothing is sent twice, and no redirect is followed


def test_quick_refusals_do_not_improve_latency(stub, load):
    async def refuse_most(number):
        return web.Response(status=503) if number % 10 else await asyncio.sleep(0.2)

    stub.answer = refuse_most
    summary = load(stub.url, rate=100).summary
    assert (summary.good, summary.refused) == (2, 18)
    assert summary.latency_ms["p50"] == ms(0.2)


def test_a_dropped_connection_is_an_error(stub, load):
    async def drop(number):
        if number == 2:
            raise asyncio.CancelledError  # aiohttp then closes the connection without a word

    stub.answer = drop
    summary = load(stub.url, rate=25).summary
    assert (summary.good, summary.errors, summary.faults) == (4, 1, {"ServerDisconnectedError": 1})


def test_a_dead_server_cannot_hold_a_run_beyond_the_timeout(stub, load):
    async def hang(number):
        await asyncio.sleep(60 if number else 0)

    stub.answer = hang
    summary = load(stub.url, rate=500, timeout_s=1, max_connections=2).summary
    assert summary.timeouts + summary.unsent == summary.requests == 100
    assert summary.latency_ms["max"] == pytest.approx(1000)  # with a time-out from each send, it would take 50 s
    assert "--max-connections" in summary.generator.bottleneck


def test_a_generator_that_falls_behind_its_plan_says_so(stub, load, virtual_time, monkeypatch):
    send = Driver._send

    async def send_after_a_pause(self, number):
        virtual_time.now += 0.3 if number == 0 else 0  # as when another process has the core
        return await send(self, number)

    monkeypatch.setattr(Driver, "_send", send_after_a_pause)
    generator = load(stub.url, rate=50).summary.generator
    assert generator.send_lag_ms["max"] == ms(0.3)
    assert "left 300 ms late" in generator.bottleneck


@pytest.mark.parametrize(("cpu_share", "reason"), [(1, "100% of its one core"), (0.5, "25% of each round trip")])
def test_a_closed_loop_that_its_own_work_slows_says_so(stub, load, virtual_time, cpu_share, reason):
    stub.delay_s, virtual_time.cpu_share = 0.01, cpu_share
    assert reason in load(stub.url, concurrency=2).summary.generator.bottleneck


def test_a_slow_server_is_not_blamed_on_the_generator(stub, load):
    stub.delay_s = 2
    assert load(stub.url, rate=20).summary.generator.bottleneck is None


def test_a_soak_shows_a_server_that_slows_down(stub, load):
    async def age(number):
        await asyncio.sleep(0.7 if number > 300 else 0.1)

    stub.answer = age
    drift = load(stub.url, rate=1, shape="soak", duration_s=600).summary.drift
    assert [(part.start_s, part.end_s, part.latency_ms["p50"]) for part in drift.values()] == [
        (30, 144, ms(0.1)),
        (486, 600, ms(0.7)),
    ]
