"""Every variant on the same scoring images, run as a loaded server runs them, and the choice among them."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.decisions.intervals import wilson
from convserve.decisions.rule import answers
from convserve.errors import DataError, ModelError
from convserve.evaluation.held_out import FEWEST_IMAGES
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import Accuracy, ModelCard, VariantResult
from convserve.runtime.agreement import divergences
from convserve.runtime.devices import Device, Engine
from convserve.runtime.engines import CLEARLY_FASTER
from convserve.terminal import note, progress
from convserve_export.optimize.comparison import kept_precision, kept_share, mean_average_precision
from convserve_export.optimize.data import OptimizeData
from convserve_export.optimize.inference import Engines, batches_for, in_parallel, sessions_for
from convserve_export.optimize.variants import Variant

SAFE_MARGIN_IMAGES = 2  # a variant that passes by fewer gives way to a safer one
_TURN = 16  # images; variants take turns, so that other work on the machine hits all alike


def score(
    variants: Sequence[Variant],
    card: ModelCard,
    splits: OptimizeData,
    device: Device = "cpu",
    engines: Engines = ("onnxruntime",),
) -> tuple[list[VariantResult], int]:
    """A trial for each variant on each engine that can run it, and the number of images that were scored.

    The first is the original on onnxruntime. A variant whose output is not finite for some image has no trial, as a
    server would refuse that image.
    """
    entries, sessions = [], []
    for variant in variants:
        found = sessions_for(variant.model, engines, splits.calibration, device, is_cascade=bool(variant.stages))
        if len(found) < len(engines):
            note(f"OpenVINO cannot run {variant.name}, or gives other answers, so a server would not use it for that.")
        for engine, session in found.items():
            session.run(batches_for(splits.calibration, device)[0])  # a first run sets up memory
            entries.append((variant, engine))
            sessions.append(session)

    def turn(start: int) -> tuple[NDArray[Any], ...]:
        """Each as [variants, images, ...]. Whole outputs are kept only where mean average precision needs them."""
        usable = [to_pixels(sample.source, splits.rule) for sample in splits.scoring[start : start + _TURN]]
        work, outputs, seconds = batches_for(np.array(usable), device), [], []
        for session in sessions:
            began = time.perf_counter()
            outputs.append(np.concatenate([session.run(batch) for batch in work])[: len(usable)])
            seconds.append([(time.perf_counter() - began) / sum(map(len, work))] * len(usable))
        given = np.array([answers(card, each) for each in outputs])
        return (
            np.argmax(outputs, axis=2),
            np.max(outputs, axis=2),
            (given == given[0]).all(axis=2),
            np.array([divergences(outputs[0], each, card.multi_label) for each in outputs]),
            np.array(seconds),
            np.array([each if card.multi_label else each[:, :0] for each in outputs]),
        )

    images = len(splits.scoring)
    starts = range(0, images, _TURN)
    turns = progress(in_parallel(turn, starts, device), len(starts), "Scoring")
    best, sureness, same, apart, seconds, probabilities = (np.hstack(parts) for parts in zip(*turns, strict=True))
    right = None if splits.truths is None else splits.truths[np.arange(images), best]
    if right is not None and not right[0].any():
        raise DataError(f"the original gets no image in {splits.scoring_name} right; check the folders' names")

    trials, broken = [], set()
    for row, (variant, engine) in enumerate(entries):
        if overflows := np.count_nonzero(~np.isfinite(apart[row])):
            fault = f"{variant.name} gives no finite probabilities for {overflows} of the images"
            if not row:
                raise ModelError(f"the original in {fault}")
            note(f"{fault}, so it is ruled out.")
            broken.add(variant.name)
            continue
        agreement = float(same[row].mean())
        low, high = wilson(agreement, images)
        top1, mean_precision, kept, interval = None, None, None, (float(low), float(high))
        if right is not None and splits.truths is not None:
            top1, (kept, interval) = float(right[row].mean()), kept_share(right[0], right[row])
            if card.multi_label:
                mean_precision = mean_average_precision(probabilities[row], splits.truths)
                kept, interval = kept_precision(probabilities[0], probabilities[row], splits.truths)
        trials.append(
            VariantResult(
                name=variant.name,
                engine=engine,
                recipe=variant.recipe,
                ms_per_image=1e3 * seconds[row].mean(),
                divergence=apart[row].mean(),
                agreement=agreement,
                confidence=sureness[row].mean(),
                top1=top1,
                map=mean_precision,
                kept=kept,
                interval=interval if row else (1, 1),
            )
        )
    return [trial for trial in trials if trial is trials[0] or trial.name not in broken], images


def choose(
    trials: Sequence[VariantResult], exact: set[str], required: float, images: int, force: bool, engine: Engine = "auto"
) -> tuple[VariantResult, str]:
    """The fastest trial that is accurate enough, or else the original, and the reason in words.

    A variant has to reach `required` on every engine, as any may serve it. Only the times on `engine` count.
    """
    original = trials[0]
    figure = "top-1" if original.map is None else "mean average precision"
    measure = "agreement with the original" if original.kept is None else f"of the original's {figure}"
    unchanged = "fp32" if original.name == "fp32" else "the model"
    can_tell = force or images >= FEWEST_IMAGES

    def share(trial: VariantResult) -> float:
        return min(each.share for each in ([trial] if trial.name in exact else trials) if each.name == trial.name)

    def is_safe(trial: VariantResult) -> bool:
        return (share(trial) - required) * (original.top1 or 1) * images >= SAFE_MARGIN_IMAGES

    timed = sorted((each for each in trials if engine in ("auto", each.engine)), key=lambda each: each.ms_per_image)
    # An exact variant is only exact in float32. The card keeps a server off an engine on which it fell short.
    timed = [
        trial
        for trial in timed
        if trial.name not in exact or trial.engine == original.engine or trial.share >= required
    ]
    baseline = next((trial for trial in timed if trial.name == original.name), original)
    faster = [trial for trial in timed if trial.ms_per_image < CLEARLY_FASTER * baseline.ms_per_image]
    passed = [trial for trial in faster if trial.name in exact or (can_tell and share(trial) >= required)]
    best, remark = next(iter(passed), baseline), ""
    if best.name not in exact and not is_safe(best):
        close = {trial.name: trial for trial in reversed(passed) if trial.name not in exact}
        safest = min(close.values(), key=lambda trial: trial.divergence)
        safer = next((trial for trial in passed if trial.name in close and is_safe(trial)), safest)
        if safer.name != best.name:
            best, remark = safer, f" {best.name} is faster, but passes by no more than an image."
    if not can_tell:
        return best, (
            f"It cannot tell from {images} scoring images whether accuracy holds, so {unchanged} is kept. "
            f"Give it at least {FEWEST_IMAGES}, or pass --force."
        )
    if best is baseline:
        return (
            best,
            f"No variant is both faster and accurate enough ({required:.1%} {measure}), so {unchanged} is kept.",
        )
    gain = baseline.ms_per_image / best.ms_per_image
    reason = f"{best.name} is {gain:.2f}x as fast as the original at its best, at {share(best):.1%} {measure}.{remark}"
    if best.interval[0] < required:
        reason += f" The interval reaches below {required:.1%}; more scoring images would narrow it."
    return best, reason


def stated_accuracy(
    card: ModelCard, best: VariantResult, original: VariantResult, exact: bool, splits: OptimizeData
) -> Accuracy | None:
    """What the card says of a chosen variant. Only new evidence replaces what it said of the original.

    That takes more images than the old figure had, and a model that knows them not to be its training images.
    Otherwise the old figure loses what the variant lost, and gains nothing.
    """
    before, images = card.accuracy, len(splits.scoring)
    if best.top1 is None or best.kept is None:
        return before if exact else None
    if not splits.may_be_trained_on and (before is None or (card.trained_on and images > before.images)):
        low, high = wilson(best.top1, len({sample.group or row for row, sample in enumerate(splits.scoring)}))
        return Accuracy(
            top1=best.top1,
            images=images,
            data=splits.scoring_name,
            confidence=best.confidence,
            interval=(float(low), float(high)),
            map=best.map,
        )
    if before is None or exact:
        return before
    change = (best.confidence or 1) / (original.confidence or 1)
    confidence = before.confidence and min(1.0, before.confidence * change)
    kept = min(1, best.kept)
    top1_kept = kept if best.map is None else min(1, best.top1 / (original.top1 or 1))
    lowered = {
        "top1": before.top1 * top1_kept,
        "interval": before.interval and (before.interval[0] * top1_kept, before.interval[1] * top1_kept),
        "map": before.map and before.map * kept,
        "balanced": None,  # the loss may all lie in a rare class
    }
    return before.model_copy(update={**lowered, "confidence": confidence})
