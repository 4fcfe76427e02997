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
    large, small = await rig.batcher.submit(rig.model(colours), [plain("red", (2000, 2000), "BMP"), plain("blue")], 1).answer
    assert (type(large), small[0].label, rig.budget.used) == (OverloadedError, "blue", 900_000)
