import threading

import pytest

from convserve_service.errors import OverloadedError
from convserve_service.scheduling.memory_budget import Lease, MemoryBudget
from convserve_service.telemetry.shared_counters import SharedCounters
from kit import plain
from service.scheduling.rig import Rig, on_a_loop


def test_a_taker_may_wait_for_room():
    budget = MemoryBudget(SharedCounters(), 1, "decode_budget_mb")
    budget.take(700_000)
    with pytest.raises(OverloadedError, match="--decode-budget-mb"):
        budget.take(400_000)
    threading.Timer(0.05, budget.count, [-700_000]).start()
    budget.take(400_000, wait_s=30)
    assert budget.used == 400_000


def test_an_image_larger_than_the_budget_may_have_it_alone():
    budget = MemoryBudget(SharedCounters(), 1, "decode_budget_mb")
    with Lease(budget) as lease:
        lease.grow_to(2_000_000)
        lease.grow_to(3_000_000)
        with pytest.raises(OverloadedError):
            budget.take(1)
    assert budget.used == 0


@on_a_loop
async def test_an_image_that_finds_no_room_is_refused_alone(colours):
    rig = Rig(decode_budget_mb=1, queue_timeout_s=0.01)
    rig.budget.take(900_000)
    large, small = await rig.batcher.submit(
        rig.model(colours), [plain("red", (2000, 2000), "BMP"), plain("blue")], 1
    ).answer
    assert (type(large), small[0].label, rig.budget.used) == (OverloadedError, "blue", 900_000)


def test_large_holders_leave_room_for_small_ones():
    budget = MemoryBudget(SharedCounters(), 256, "upload_budget_mb")
    for _ in range(31):
        budget.take(8_000_000)
    with pytest.raises(OverloadedError):
        budget.take(8_000_000)
    budget.take(5_000_000)
    budget.take(100_000)


@on_a_loop
async def test_an_image_that_waits_for_memory_holds_up_no_other(colours):
    rig = Rig(decode_budget_mb=1, queue_timeout_s=30)
    model = rig.model(colours)
    rig.budget.take(900_000)
    waiting = rig.batcher.submit(model, [plain("red", (2000, 2000), "BMP")], 1)
    (small,) = await rig.batcher.submit(model, [plain("blue")], 1).answer
    assert (small[0].label, waiting.answer.done()) == ("blue", False)
    rig.budget.count(-900_000)
    assert (await waiting.answer)[0][0].label == "red"


@on_a_loop
async def test_under_a_memory_limit_no_image_may_exceed_the_budget(colours):
    rig = Rig(decode_budget_mb=20, memory_mb=300)
    images = [plain("red", (3000, 3000), format) for format in ("BMP", "JPEG")]
    refused, answered = await rig.batcher.submit(rig.model(colours), images, 1).answer
    assert (refused.code, answered[0].label) == ("image_too_large", "red")
    assert "the limit is 20 (--decode-budget-mb)" in str(refused)
