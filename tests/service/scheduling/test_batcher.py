import asyncio
import threading
import weakref

import pytest

from convserve.runtime.outputs import Want
from convserve_service.errors import InternalError, OverloadedError
from kit import colour_model, colour_probabilities, plain
from service.scheduling.rig import Rig, on_a_loop

RED = plain("red")


def answers(jobs):
    return asyncio.gather(*(job.answer for job in jobs))


@on_a_loop
async def test_requests_that_come_together_share_a_batch_and_get_their_own_answers(colours):
    rig = Rig()
    model, sent = rig.model(colours), ["green", "red", "blue"]
    jobs = [rig.batcher.submit(model, [plain(colour)], top_k) for top_k, colour in enumerate(sent, 1)]
    for colour, (outcome,) in zip(sent, await answers(jobs), strict=True):
        assert (outcome[0].label, len(outcome)) == (colour, 3)
        assert outcome.probabilities == pytest.approx(colour_probabilities(colour), 1e-4)
    assert [size for _, size, *_ in rig.runs] == [3]


@on_a_loop
async def test_embeddings_share_a_batch_with_predictions_and_are_made_only_when_asked_for(tmp_path):
    rig = Rig()
    model = rig.model(colour_model(tmp_path / "m.onnx", features=True))
    jobs = [rig.batcher.submit(model, [RED], 1), rig.batcher.submit(model, [plain((0, 30, 40))], 1, Want.EMBEDDING)]
    (predicted,), (embedded,) = await answers(jobs)
    assert (predicted[0].label, predicted.distance) == ("red", pytest.approx(0.018, abs=0.001))
    assert embedded.embedding == pytest.approx([0, 0.6, 0.8])
    (alone,) = await rig.batcher.submit(model, [RED], 1).answer
    assert (alone.embedding, [size for _, size, *_ in rig.runs]) == (None, [2, 1])
    assert (model.metrics.embeddings(), sum(model.metrics.answers().values())) == (1, 2)


@pytest.mark.parametrize(("cost_s", "max_batch", "size"), [(0.003, 32, 32), (0.003, 5, 5), (0.03, 32, 5), (9, 32, 2)])
@on_a_loop
async def test_a_batch_holds_a_bounded_amount_of_work(colours, cost_s, max_batch, size):
    rig = Rig(max_batch=max_batch)
    await rig.batcher.submit(rig.model(colours, cost_s=cost_s), [RED] * 40, 1).answer
    assert rig.runs[0][1] == size


@on_a_loop
async def test_only_a_lone_batch_gets_all_cores_and_a_lane_leaves_the_others_their_share(colours):
    rig = Rig(lanes=2)
    model = rig.model(colours)
    await rig.batcher.submit(model, [RED], 1).answer
    rig.open.clear()
    job = rig.batcher.submit(model, [RED] * 8, 1)
    await rig.until_runs(3)
    assert sorted(run[1:3] for run in rig.runs) == [(1, True), (2, False), (4, False)]
    assert rig.batcher.depth == 2
    rig.open.set()
    await job.answer


@on_a_loop
async def test_models_get_equal_time_and_an_idle_one_earns_no_credit(colours):
    rig = Rig(max_batch=2)
    cheap, dear = (rig.model(colours, name, cost_s, takes_time=True) for name, cost_s in (("c", 1 / 64), ("d", 1 / 16)))
    await rig.batcher.submit(cheap, [RED] * 64, 1).answer
    rig.runs.clear()
    await answers([rig.batcher.submit(model, [RED] * 32, 1) for model in (dear, cheap)])
    assert "".join(name for name, *_ in rig.runs).startswith("dcccdccccdccccd")


@on_a_loop
async def test_only_small_jpegs_for_a_light_model_run_on_the_event_loop(colours):
    rig = Rig()
    light, heavy = rig.model(colours, cost_s=1e-4), rig.model(colours)
    small, large = plain("red", (32, 32), "JPEG"), plain("red", (500, 500), "JPEG")
    for model, image in ((light, small), (light, large), (light, RED), (heavy, small)):
        await rig.batcher.submit(model, [image], 1).answer
    assert [on_loop for *_, on_loop in rig.runs] == [True, False, False, False]


@on_a_loop
async def test_work_that_waits_too_long_is_refused_and_work_that_runs_too_long_is_stuck(colours):
    rig = Rig(queue_timeout_s=5, run_timeout_s=60)
    model = rig.model(colours)
    rig.open.clear()
    running = rig.batcher.submit(model, [RED], 1)
    await rig.until_runs(1)
    waiting = rig.batcher.submit(model, [RED], 1)
    await asyncio.sleep(0)
    rig.clock.advance(4.9)
    assert not waiting.answer.done()
    rig.clock.advance(0.4)
    assert (type(waiting.answer.exception()), rig.batcher.depth, rig.watchdog.stuck) == (OverloadedError, 0, 0)
    rig.clock.advance(55)
    assert (type(running.answer.exception()), rig.watchdog.stuck) == (InternalError, 1)
    rig.open.set()
    await rig.batcher.submit(model, [RED], 1).answer
    assert rig.watchdog.stuck == 0


@on_a_loop
async def test_a_withdrawn_job_is_not_run_and_a_model_that_has_gone_is_not_kept(colours):
    rig = Rig()
    model = rig.model(colours, cost_s=1e-4)
    dropped, kept = (rig.batcher.submit(model, [plain("red", format="JPEG")], 1) for _ in range(2))
    rig.batcher.withdraw(model, dropped)
    await kept.answer
    assert ([size for _, size, *_ in rig.runs], dropped.answer.done()) == ([1], False)
    reference = weakref.ref(model)
    del model
    assert reference() is None


@on_a_loop
async def test_a_panic_costs_neither_an_answer_nor_the_lane(colours):
    def panic(*_, **__):
        raise BaseException("as a Rust library raises it")

    rig = Rig()
    broken = rig.model(colours)
    broken.classifier.infer = panic
    (failed,), (answered,) = await answers([rig.batcher.submit(m, [RED], 1) for m in (broken, rig.model(colours))])
    assert (type(failed), answered[0].label) == (InternalError, "red")


def hold_large_decodes(rig):
    """Until the first event is set. The second is set once one is being held."""
    release, holding, decode = threading.Event(), threading.Event(), rig.decoder.decode

    def held(rule, image, may_be_large):
        if may_be_large:
            holding.set()
            assert release.wait(30)
        return decode(rule, image, may_be_large)

    rig.decoder.decode = held
    return release, holding


@on_a_loop
async def test_large_images_hold_up_no_small_one_and_keep_their_places(colours):
    rig = Rig()
    model, (release, holding) = rig.model(colours), hold_large_decodes(rig)
    large = [plain(colour, (4000, 3000)) for colour in ("green", "blue")]
    mixed = rig.batcher.submit(model, [large[0], RED, b"", large[1]], 1)
    assert await asyncio.to_thread(holding.wait, 30)
    (small,) = await rig.batcher.submit(model, [RED], 1).answer
    assert (small[0].label, mixed.answer.done(), rig.batcher.depth) == ("red", False, 1)
    release.set()
    green, red, empty, blue = await mixed.answer
    assert [green[0].label, red[0].label, empty.code, blue[0].label] == ["green", "red", "empty_image", "blue"]
    assert [size for _, size, *_ in rig.runs] == [1, 1, 1, 1]


@on_a_loop
async def test_large_images_of_a_withdrawn_job_are_dropped(colours):
    rig = Rig()
    model, (release, holding) = rig.model(colours), hold_large_decodes(rig)
    job = rig.batcher.submit(model, [plain("red", (4000, 3000))] * 5, 1)
    assert await asyncio.to_thread(holding.wait, 30)
    assert rig.batcher.depth == 4
    rig.batcher.withdraw(model, job, gave_up=True)
    assert rig.batcher.depth == 0
    release.set()


@on_a_loop
async def test_a_batch_whose_images_decode_slower_than_expected_leaves_the_rest_to_the_next(colours):
    rig, sent = Rig(), ["red", "green", "blue"] * 3
    decode = rig.decoder.decode

    def slow(*arguments):
        rig.clock._now += 0.04
        return decode(*arguments)

    rig.decoder.decode = slow
    outcomes = await rig.batcher.submit(rig.model(colours, cost_s=0.003), [*map(plain, sent)], 1).answer
    assert [outcome[0].label for outcome in outcomes] == sent
    assert [size for _, size, *_ in rig.runs] == [3, 3, 3]
