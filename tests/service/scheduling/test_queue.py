import pytest

from convserve_service.errors import OverloadedError
from convserve_service.scheduling.queue import Job, Queue
from convserve_service.settings import Settings
from service.scheduling.rig import SetClock, on_a_loop


def queue_with(clock=None, **settings):
    return Queue(Settings(**settings), clock or SetClock(), cost_s=0.125, count_depth=int)


def add(queue, images=1, tiny=False, arrived=0):
    job = Job([b""] * images, 1, tiny, arrived)
    queue.add(job, list(reversed(range(images))))
    return job


def refused(job):
    return job.answer.done() and isinstance(job.answer.exception(), OverloadedError)


@on_a_loop
async def test_requests_take_turns_and_a_batch_has_one_kind_of_work():
    queue = queue_with()
    large, single, other = add(queue, 100), add(queue), add(queue, tiny=True)
    assert queue.take(8) == [(large, 0), (single, 0)]
    assert queue.take(8) == [(other, 0)]
    assert queue.take(3) == [(large, 1), (large, 2), (large, 3)]
    assert queue.images == 96


@on_a_loop
async def test_the_bound_counts_images():
    queue = queue_with(max_queue=10)
    add(queue, 8)
    with pytest.raises(OverloadedError, match="--max-queue"):
        add(queue, 3)
    add(queue, 2)
    assert queue.images == 10


@on_a_loop
async def test_a_burst_waits_but_lasting_overload_keeps_the_queue_short():
    clock = SetClock()
    queue = queue_with(clock, queue_timeout_s=5)
    queue.learn_cost(0.125, lanes=1)
    burst = [add(queue) for _ in range(41)]
    assert not any(map(refused, burst))

    with pytest.raises(OverloadedError):
        add(queue)
    assert [refused(job) for job in burst] == [True] * 37 + [False] * 4
    add(queue)
    with pytest.raises(OverloadedError):
        add(queue)

    queue.take(5)
    clock.advance(1.6)
    assert not any(refused(add(queue)) for _ in range(30))


@on_a_loop
async def test_a_request_that_has_not_started_in_time_is_refused_whatever_the_estimate():
    clock = SetClock()
    queue = queue_with(clock, queue_timeout_s=5)
    started, old = add(queue, 2), add(queue)
    queue.take(1)
    clock.advance(5.1)
    new = add(queue, arrived=clock.now())
    queue.expire()
    assert [refused(job) for job in (started, old, new)] == [False, True, False]
