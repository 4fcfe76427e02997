"""From trained networks to the graph that is served: optimised under `optimize`'s rule, joined, with its decisions.

Every head has learnt all the images, so a variant is scored through the held-out heads, on its own features.
"""

import itertools
import platform
from dataclasses import dataclass

import numpy as np

from convserve.cpus import cpu_budget
from convserve.datasets import truth_matrix
from convserve.decisions.rule import answers
from convserve.evaluation.held_out import FEWEST_IMAGES
from convserve.model.card import ModelCard, Optimization, VariantResult
from convserve.runtime.agreement import divergences
from convserve.runtime.outputs import Probabilities
from convserve.terminal import note
from convserve_export.optimize.comparison import kept_precision, kept_share, mean_average_precision
from convserve_export.optimize.scoring import choose
from convserve_export.optimize.variants import Variant
from convserve_training.cascading import Bools, Routing
from convserve_training.data.cache import CachedImages
from convserve_training.stage_graphs import CALIBRATION_IMAGES, StageGraphs, engines_present

REQUIRED = 0.99


@dataclass
class Assembly:
    """A variant of each stage, and their held-out answers on onnxruntime."""

    variants: list[Variant]
    answers: list[Probabilities]
    record: Optimization


def optimise(graphs: list[StageGraphs], routing: Routing, images: CachedImages, card: ModelCard, name: str) -> Assembly:
    """The fastest choice of variants that keeps 99% of the float model's accuracy on the held-out `images`."""
    truths, everything = truth_matrix(images.samples, card), np.ones(len(images), bool)
    trials, exact = [], set[str]()
    built: dict[str, tuple[list[Variant], list[Probabilities]]] = {}
    reference = None
    for choice in itertools.product(*(range(len(each.variants)) for each in graphs)):
        variants = [each.variants[at] for each, at in zip(graphs, choice, strict=True)]
        title = ", then ".join(each.name for each in variants)
        exact |= {title} if all(each.exact for each in variants) else set()
        for engine in engines_present():
            outputs = [graphs[0].probabilities(variants[0], engine, images, everything)]
            ms, combined = graphs[0].ms[choice[0]][engine], outputs[0]
            if len(graphs) > 1:
                unsure = routing.unsure(outputs[0], card.multi_label)
                outputs.append(graphs[1].probabilities(variants[1], engine, images, unsure))
                ms += unsure.mean() * graphs[1].ms[choice[1]][engine]
                combined = routing.combine(outputs[0], outputs[1], card.multi_label)
            reference = combined if reference is None else reference
            built.setdefault(title, (variants, outputs))
            if np.isfinite(combined).all():
                steps = [step for each in variants for step in each.recipe]
                figures = _compared(reference, combined, truths, card)
                trials.append(VariantResult(name=title, recipe=steps, engine=engine, ms_per_image=ms, **figures))
    best, reason = choose(trials, exact, REQUIRED, len(images), force=False)
    if len(images) < FEWEST_IMAGES:
        reason = f"It takes {FEWEST_IMAGES} held-out images to tell whether int8 keeps the accuracy, so fp32 is kept."
    note(reason)
    record = Optimization(
        source=graphs[-1].stage.name,
        chosen=best.name,
        reason=reason,
        criterion="kept",
        required=REQUIRED,
        data=name,
        images=len(images),
        calibration_data=name,
        calibration_images=min(len(images), CALIBRATION_IMAGES),
        machine=f"{platform.machine()}, {cpu_budget()} cores",
        engine=best.engine,
        trials=trials,
    )
    return Assembly(*built[best.name], record)


def _compared(reference: Probabilities, ours: Probabilities, truths: Bools, card: ModelCard) -> dict[str, object]:
    theirs_right, right = (truths[np.arange(len(truths)), each.argmax(axis=1)] for each in (reference, ours))
    kept, interval = 1.0, (1.0, 1.0)
    if ours is not reference and theirs_right.any():
        kept, interval = (
            kept_precision(reference, ours, truths) if card.multi_label else kept_share(theirs_right, right)
        )
    return {
        "divergence": float(divergences(reference, ours, card.multi_label).mean()),
        "agreement": float((answers(card, reference) == answers(card, ours)).all(axis=1).mean()),
        "confidence": float(ours.max(axis=1).mean()),
        "top1": float(right.mean()),
        "map": mean_average_precision(ours, truths) if card.multi_label else None,
        "kept": kept,
        "interval": interval,
    }
