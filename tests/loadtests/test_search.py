import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from convserve_loadtests.driver import TICK_S, arrivals
from convserve_loadtests.formatting import cautions
from convserve_loadtests.search import Trial, conclude, next_rate


def limit_each_run(stub, requests):
    """Refuse all but the first `requests` of a run. Each run starts by reading the metrics."""
    served = []

    async def answer(number):
        served.append(number)
        return web.Response(status=503) if len(served) > requests else None

    def reset():
        served.clear()
        return web.Response(status=404)

    stub.answer, stub.pages["/metrics"] = answer, reset


@pytest.mark.parametrize(("guess", "most_trials"), [(90, 5), (110, 5), (50, 8), (300, 8), (2, 11), (5000, 11)])
def test_the_search_closes_in_on_the_limit(guess, most_trials):
    trials, rate, summary = [], guess, SimpleNamespace(generator=SimpleNamespace(bottleneck=None))
    while rate:
        trials.append(Trial(rate, rate <= 100, [], summary))
        rate = next_rate(search := conclude([], trials), lowest=1, highest=10_000)
    assert search.converged
    assert 100 / 1.05 <= search.rate <= 100 < search.failed_rate
    assert len(trials) <= most_trials


@pytest.mark.parametrize("guess", [60, 200, None])
def test_it_finds_the_rate_at_which_a_server_starts_to_refuse(stub, load, guess):
    limit_each_run(stub, 20)
    stub.delay_s = 0.01
    report = load(stub.url, slo=["p99=5s"], rate=guess, trials=15)
    assert report.passed
    assert report.slo.converged
    assert round(report.slo.rate * 0.2) <= 20 < round(report.slo.failed_rate * 0.2)
    assert (report.summary.load.rate, report.summary.refused) == (report.slo.rate, 0)


def test_the_trial_cap_ends_the_search_and_the_report_says_so(stub, load):
    report = load(stub.url, slo=["p99=5s"], rate=40, trials=2)
    assert [trial.rate for trial in report.slo.trials] == [40, 50]
    assert (report.slo.rate, report.slo.failed_rate, report.slo.converged) == (50, None, False)
    assert any("ended before it came within 5%" in caution for caution in cautions(report))
    assert any("10 requests are too few" in caution for caution in cautions(report))


def test_a_trial_stops_once_it_cannot_pass_even_while_the_answers_are_still_out(stub, load):
    async def slow(number):
        await asyncio.sleep(1 if number > 1 else 0)

    stub.answer = slow
    report = load(stub.url, slo=["p99.9=50ms"], rate=50, duration_s=60, trials=1)
    assert (report.slo.rate, report.passed) == (None, False)
    # Of 3,000 requests 3 may miss. It stops at the first tick after the fourth has been out for 50 ms.
    assert 0 < report.summary.duration_s - (arrivals(50, 60, "steady", seed=0)[3] + 0.05) <= TICK_S
    assert report.summary.good == report.summary.requests  # all were awaited


def test_a_trial_stops_on_refusals_without_waiting_for_the_bound(stub, load):
    limit_each_run(stub, 5)
    summary = load(stub.url, slo=["p99.9=9s"], rate=50, duration_s=60, trials=1).summary
    assert summary.good == 5
    assert 0 < summary.duration_s - arrivals(50, 60, "steady", seed=0)[5 + 3] <= TICK_S  # the fourth refusal


def test_a_trial_with_just_the_allowed_misses_runs_to_its_end_and_passes(stub, load):
    limit_each_run(stub, 18)
    report = load(stub.url, slo=["p90=5s"], rate=100, trials=1)
    assert (report.slo.rate, report.summary.requests, report.summary.refused) == (100, 20, 2)


def test_a_bound_that_no_rate_meets_ends_at_the_lowest_rate(stub, load):
    limit_each_run(stub, 0)
    search = load(stub.url, slo=["p99=5s"], rate=40).slo
    assert search.rate is None
    assert [trial.rate for trial in search.trials] == [40, 32, 25]
