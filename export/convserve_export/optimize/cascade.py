"""Planning a cascade on calibration images: what its first stage sees, which stages to pair, and the threshold."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.decisions.rule import answers
from convserve.errors import ModelError
from convserve.imaging.decode import Pixels
from convserve.model.card import ModelCard
from convserve.report import layer_report
from convserve.runtime.cascade import margins
from convserve.runtime.session import Probabilities
from convserve.terminal import note
from convserve_export.graph_edits import Floats, input_shape, serialised
from convserve_export.optimize.cascade_graph import HeightWidth, join, seen_by
from convserve_export.optimize.inference import BATCH, predict, predict_with, sessions_for, time_models
from convserve_export.optimize.passes.tokens import at_resolution, patch_size
from convserve_export.optimize.sources import AS_GIVEN, Part
from convserve_export.optimize.variants import Network, Variant

# The part of the allowed loss that each cascade may spend on the calibration images. They are few: the more
# thresholds are scored, the likelier it is that one passes by luck.
_BUDGETS = {"cautious cascade": 1 / 3, "middling cascade": 2 / 3, "cascade": 1.0}
# When two models differ, the original is not always the right one. The other's opinion counts for this much.
_SECOND_OPINION = 0.25


# The shares of the input's side at which a network is tried as its own first stage: 128 to 176 pixels of 224.
_SIDE_SHARES = (8 / 14, 9 / 14, 10 / 14, 11 / 14)
_SMALLEST_SIDE = 96  # a smaller input has too little detail to spare, and costs little anyway


class _View(NamedTuple):
    """A first stage on one crop of the calibration images."""

    first: Part
    crop: HeightWidth
    seen: Pixels
    guesses: Probabilities


@dataclass
class _Measured:
    variant: Variant
    seconds: float
    outputs: Probabilities


def smaller(name: str, model: ir.Model, side: int) -> Part:
    """The network at a shorter side of `side` pixels, in whole patches. Raises ModelError if it cannot run so."""
    *full, channels = input_shape(model)
    height, width = (
        size * side // min(full) // step * step for size, step in zip(full, patch_size(model), strict=True)
    )
    if not height * width:
        raise ModelError("that is less than one patch")
    small = at_resolution(model, (height, width))
    content = serialised(small)
    layer_report(content)  # first, as a layer with no output can crash onnxruntime
    predict(small, np.zeros((2, height, width, channels), np.uint8))
    return Part(f"{name} at {min(height, width)} px", small, content)


def lower_resolutions(name: str, model: ir.Model) -> list[Part]:
    """The first stages to try when none is given."""
    shorter, found = min(input_shape(model)[:2]), {}
    for share in _SIDE_SHARES if shorter >= _SMALLEST_SIDE else ():
        with contextlib.suppress(ModelError):  # the network is tied to one size
            first = smaller(name, model, 16 * round(share * shorter / 16))
            found[first.name] = first
    return list(found.values())


def cascades(
    firsts: list[Part],
    second: Part,
    network: Network,
    later: list[Variant],
    card: ModelCard,
    required: float,
    labelled: bool,
    average: bool = False,
) -> list[Variant]:
    """Cascades from the best of `firsts` to one of `later`, planned to keep `required`.

    `network` is that of `second`, and `later` are its variants. Where the two stages `average`, the loss is that
    against averaging them for every image.
    """
    # A threshold rests on a handful of mistakes, so mirror images make up a larger sample.
    mirrored = np.ascontiguousarray(network.pixels[:, :, ::-1])
    pixels = np.concatenate([network.pixels, mirrored])
    reference = np.concatenate([network.reference, predict(network.model, mirrored)])
    doubled = replace(network, pixels=pixels, reference=reference)

    def joint(guesses: Probabilities, outputs: Probabilities) -> Probabilities:
        return (guesses + outputs) / 2 if average else outputs

    def rough_cost(view: _View) -> float:
        """As a share of the full network's, if time follows the number of pixels."""
        losses = expected_losses(card, joint(view.guesses, reference), view.guesses, labelled)
        cut = lowest_threshold(margins(view.guesses, card.multi_label), losses, 0 * losses, (1 - required) * 2 / 3)
        return view.seen.size / pixels.size + (cut[1] if cut else 1)

    first, crop, seen, guesses = min((view for each in firsts for view in _views(each, doubled)), key=rough_cost)
    note(f"Calibrating the first stage, {first.name}")

    def measured(variants: list[Variant], inputs: Pixels, exact: Probabilities) -> list[_Measured]:
        times = time_models([variant.model for variant in variants], network.engines, inputs).min(axis=1)
        outputs = [exact if variant.exact else predict(variant.model, inputs) for variant in variants]
        return list(map(_Measured, variants, times, outputs))

    def cut(one: _Measured, two: _Measured, allowed: float) -> tuple[float, float] | None:
        alone, both = (
            expected_losses(card, joint(guesses, reference), outputs, labelled)
            for outputs in (one.outputs, joint(one.outputs, two.outputs))
        )
        return lowest_threshold(margins(one.outputs, card.multi_label), alone, both, allowed)

    def cost(one: _Measured, two: _Measured, threshold: float, share: float) -> float:
        return one.seconds + max(share, 1 / len(pixels)) * two.seconds  # a share of 0 is only a small sample's

    half = seen[: len(mirrored)]
    front = replace(network, model=first.model, pixels=half, reference=predict(first.model, half))
    openers, closers = measured(first.variants(front, None), seen, guesses), measured(later, pixels, reference)
    first_stage, second_stage = first.stage(), second.stage()
    plans: dict[tuple[str, str, float], Variant] = {}
    for name, part in _BUDGETS.items():
        pairs = itertools.product(openers, closers)
        options = [(one, two, *found) for one, two in pairs if (found := cut(one, two, part * (1 - required)))]
        one, two, threshold, share = min(options, key=lambda plan: cost(*plan))
        then, later_stage = "averaged with" if average else "then", _described(second, two.variant)
        recipe = [
            f"first {_described(first, one.variant)}, on the middle {crop[1]}x{crop[0]}",
            f"under a margin of {threshold:.3f} ({share:.0%} of calibration images), {then} {later_stage}",
        ]
        model = join(
            one.variant.model, crop, threshold, two.variant.model, average=average, multi_label=card.multi_label
        )
        stages = [first_stage, second_stage.model_copy(update={"share": share})]
        plans[one.variant.name, two.variant.name, threshold] = Variant(name, model, recipe, stages=stages)
    return list(plans.values())


def expected_losses(
    card: ModelCard, reference: Probabilities, outputs: Probabilities, labelled: bool
) -> NDArray[np.float64]:
    """What each answer is expected to cost; the mean is the share of right answers, or else of agreement, that is lost.

    Labels play no part. Calibration images often have none, or are training images that the original has learnt.
    """
    theirs, ours = answers(card, reference), answers(card, outputs)
    if not labelled:
        return np.asarray((theirs != ours).any(axis=1), np.float64)
    belief = (1 - _SECOND_OPINION) * reference + _SECOND_OPINION * outputs
    if card.multi_label:  # a label that flips costs as much as its yes or no led by
        lost = np.abs(2 * belief - 1) * (theirs != ours)
        return np.asarray(lost.sum(axis=1) / belief.sum(axis=1).mean(), np.float64)
    return np.asarray((belief[theirs] - belief[ours]) / belief[theirs].mean(), np.float64)


def lowest_threshold(
    sureness: Floats, first_losses: NDArray[np.float64], second_losses: NDArray[np.float64], allowed: float
) -> tuple[float, float] | None:
    """The margin down to which the first stage can answer within the allowed mean loss, and the share that goes on.

    None if the second stage alone loses more than is allowed.
    """
    order = np.argsort(-sureness, kind="stable")
    extra = np.cumsum((first_losses - second_losses)[order]) / len(order)
    too_much = second_losses.mean() + np.array([0, *extra]) > allowed
    if too_much[0]:
        return None
    answered = int(too_much.argmax()) - 1 if too_much.any() else len(order)
    # Halfway to the next image; no margin is above 1 or below 0.
    edges = [2.0, *sureness[order].tolist(), 0.0]
    threshold = float(np.float32((edges[answered] + edges[answered + 1]) / 2))
    if answered and edges[answered] == edges[answered + 1]:  # equal margins cannot be told apart, so all go on
        threshold = float(np.nextafter(np.float32(threshold), np.float32(2)))
    return threshold, float(np.mean(sureness < threshold))


def _described(part: Part, variant: Variant) -> str:
    return f"{part.name} {AS_GIVEN}" if variant.name == AS_GIVEN else f"{part.name} in {variant.name}"


def _views(first: Part, network: Network) -> Iterator[_View]:
    """`first` on a crop of its own size, on the whole image, and between the two.

    Shrinking keeps all of an image; cropping keeps the scale that the network has learnt.
    """
    full = np.array(network.pixels.shape[1:3])
    least = np.minimum(input_shape(first.model)[:2], full)
    probes = seen_by(first.model, (full[0], full[1]), network.pixels[:BATCH])
    *_, quickest = sessions_for(first.model, network.engines, probes).values()
    for height, width in sorted({tuple(size.tolist()) for size in (least, (least + full) // 2, full)}, reverse=True):
        seen = seen_by(first.model, (height, width), network.pixels)
        yield _View(first, (height, width), seen, predict_with(quickest, seen))
