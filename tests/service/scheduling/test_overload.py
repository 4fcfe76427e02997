"""Crowds of clients against a real queue, in simulated time. One lane takes 8 images at once, and 60 a second."""

import collections
import heapq
import itertools

import numpy as np
import pytest

from convserve_service.errors import OverloadedError
from convserve_service.scheduling.queue import Job, Queue
from convserve_service.settings import Settings
from service.scheduling.rig import SetClock, on_a_loop

PEAK, BATCH, SECONDS = 60, 8, 20


def outcomes(arrivals):
    """`arrivals` are pairs of a time and a patience. How many of each patience were answered, refused or gave up."""
    clock, order = SetClock(), itertools.count()
    queue = Queue(Settings(), clock, 1 / PEAK, count_depth=int)
    queue.learn_cost(1 / PEAK, lanes=1)
    events, ends, patiences, running = [], {}, {}, []

    def at(time, action, *arguments):
        heapq.heappush(events, (time, next(order), action, arguments))

    def arrive(patience):
        job = Job([b""], 1, False, clock.now())
        patiences[job] = patience
        try:
            queue.add(job, [0])
        except OverloadedError as error:
            job.fail(error)
        at(clock.now() + patience, give_up, job)

    def give_up(job):
        if job not in ends and not job.answer.done():
            ends[job] = "gave up"
            queue.remove(job)
            queue.note_departure(job)

    def finish():
        while running:
            ends.setdefault(running.pop(), "answered")

    for time, patience in arrivals:
        at(time, arrive, patience)
    while events:
        time, _, action, arguments = heapq.heappop(events)
        clock.advance(time - clock.now())
        action(*arguments)
        if queue.images and not running:
            queue.expire()
        if queue.images and not running:
            running += [job for job, _ in queue.take(BATCH)]
            at(time + len(running) / PEAK, finish)
    refused = {job for job in patiences if job.answer.done() and job.answer.exception()}
    return collections.Counter((patiences[job], "refused" if job in refused else ends[job]) for job in patiences)


def poisson(factor, patience):
    return [(time, patience) for time in np.random.default_rng(0).uniform(0, SECONDS, int(factor * PEAK * SECONDS))]


@pytest.mark.parametrize("patience", [0.5, 1, 2, 30])
@pytest.mark.parametrize("factor", [1.2, 3, 10])
@on_a_loop
async def test_work_goes_to_clients_that_are_still_there_and_the_rest_are_told(factor, patience):
    counts = outcomes(poisson(factor, patience))
    assert counts[patience, "answered"] >= 0.95 * PEAK * SECONDS
    assert counts[patience, "gave up"] <= 0.05 * counts.total()


@on_a_loop
async def test_clients_that_all_send_on_the_second_keep_the_lane_busy():
    counts = outcomes([(second + client / 3000, 2) for second in range(SECONDS) for client in range(300)])
    assert counts[2, "answered"] >= 0.95 * PEAK * SECONDS


@on_a_loop
async def test_a_patient_burst_completes_soon_after_an_overload():
    assert outcomes([*poisson(3, 1), *[(SECONDS + 2, 60)] * 256])[60, "answered"] == 256


@on_a_loop
async def test_a_patient_burst_completes_although_others_leave():
    interrupted, hasty = [(0, 0.5)] * 40, [(step / 20, 0.01) for step in range(60)]
    assert outcomes([*[(0, 60)] * 256, *interrupted, *hasty])[60, "answered"] == 256
