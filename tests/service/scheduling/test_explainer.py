import asyncio
import threading

import pytest

from convserve.errors import ImageError
from convserve_service.errors import InternalError, OverloadedError, RequestError
from kit import plain
from service.scheduling.rig import Rig, on_a_loop


async def started_view(rig, finish):
    began = threading.Event()
    view = asyncio.create_task(rig.explainer.run(lambda: began.set() or finish.wait(30)))
    await asyncio.to_thread(began.wait, 30)
    return view


@on_a_loop
async def test_a_view_takes_no_lane_and_keeps_its_turn_while_it_is_stuck(colours):
    rig, finish = Rig(queue_timeout_s=0.01), threading.Event()
    view = await started_view(rig, finish)
    (outcome,) = await rig.batcher.submit(rig.model(colours), [plain("blue")], 1).answer
    assert outcome[0].label == "blue"
    rig.clock.advance(61)
    with pytest.raises(InternalError, match="--run-timeout-s"):
        await view
    with pytest.raises(OverloadedError, match="looking inside"):
        await rig.explainer.run(int)
    assert rig.watchdog.stuck == 1
    finish.set()
    while rig.watchdog.stuck:
        await asyncio.sleep(0.001)
    assert await rig.explainer.run(int) == 0


@on_a_loop
async def test_a_view_whose_client_left_while_it_waited_is_not_made():
    rig, finish, made, left = Rig(), threading.Event(), [], asyncio.get_running_loop().create_future()
    view = await started_view(rig, finish)
    waiting = asyncio.create_task(rig.explainer.run(lambda: made.append(1), left))
    left.set_result(None)
    finish.set()
    with pytest.raises(RequestError, match="the client left"):
        await waiting
    assert (await view, made, await rig.explainer.run(int)) == (True, [], 0)


@on_a_loop
async def test_a_views_image_is_decoded_within_the_budget_and_counted_if_it_is_bad(colours):
    rig = Rig(decode_budget_mb=1, queue_timeout_s=0.01)
    model = rig.model(colours)
    rig.budget.take(900_000)
    assert await rig.explainer.run_on_image(model, plain("red"), lambda pixels: pixels.shape) == (8, 8, 3)
    with pytest.raises(OverloadedError, match="--decode-budget-mb"):
        await rig.explainer.run_on_image(model, plain("red", (2000, 2000), "BMP"), len)
    with pytest.raises(ImageError):
        await rig.explainer.run_on_image(model, b"", len)
    assert model.metrics.rejections()["empty_image"] == 1
