"""Choosing what to serve from the networks that were trained, and writing it as one model file."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from convserve.datasets import truth_matrix
from convserve.decisions.cuts import fit_thresholds
from convserve.decisions.intervals import group_numbers
from convserve.evaluation import Evaluation, summarise
from convserve.evaluation.held_out import FEWEST_IMAGES
from convserve.features.distance import Unknown, add_distance, blank_frames, fit_unknown
from convserve.features.embedding import add_embedding
from convserve.model.card import EMBEDDING_NAME, ModelCard
from convserve.model.file import read_card, save_model
from convserve.runtime.outputs import Floats, Probabilities
from convserve_export.graph_edits import editable, up_to
from convserve_export.optimize.cascade_graph import join
from convserve_export.optimize.inference import predict
from convserve_export.optimize.variants import Variant, stage_of
from convserve_training.assembly import optimise
from convserve_training.cascading import EVERY_IMAGE, FIRST_ALONE, Answers, Routing, routes_of_others
from convserve_training.data.cache import CachedImages
from convserve_training.data.splits import FOLDS
from convserve_training.memo import Memo
from convserve_training.stage_graphs import StageGraphs
from convserve_training.stages import Stage


class Trial(NamedTuple):
    name: str
    result: Evaluation  # on the held-out images
    ms: float  # for an image on one core, on the faster engine


@dataclass
class Selection:
    card: ModelCard
    trials: list[Trial]  # the last is the one that is served
    probabilities: Probabilities  # of the held-out images, as it answers them
    distances: Floats | None


def select(stages: list[Stage], images: CachedImages, name: str, memo: Memo, out: Path) -> Selection:
    """Write the model to `out`. `images` are the held-out ones, and `name` says how they were held out."""
    graphs = [StageGraphs.of(each, out.with_name(f"{number}.onnx"), memo) for number, each in enumerate(stages)]
    recipe, card = stages[0].checkpoint.recipe, read_card(onnx.load(graphs[0].path))
    assert card
    floats, truths = [stage.probabilities() for stage in stages], truth_matrix(images.samples, card)
    groups = group_numbers([sample.group for sample in images.samples], len(images))
    routing, both = FIRST_ALONE, Answers(floats[0], floats[-1], truths, card.multi_label)
    if recipe.prefer and len(stages) > 1:
        routing = both.route(recipe.prefer)
    used = graphs[: 1 if routing == FIRST_ALONE else 2]
    for each in graphs:
        if recipe.prefer and each in used:
            each.optimise(images, exact_only=recipe.prefer == "accuracy" or len(images) < FEWEST_IMAGES)
        each.time(images)

    def trial(title: str, probabilities: Probabilities, ms: float) -> Trial:
        return Trial(title, summarise(card, images.samples, probabilities), ms)

    trials = [trial(each.stage.name, p, min(each.ms[0].values())) for each, p in zip(graphs, floats, strict=True)]
    if len(stages) > 1:
        averaged = Routing(EVERY_IMAGE, True).combine(floats[0], floats[1], card.multi_label)
        trials.append(trial("both, averaged", averaged, trials[0].ms + trials[1].ms))
    variants, probabilities = graphs[0].variants[:1], floats[0]
    if recipe.prefer:
        assembly = optimise(used, routing, images, card, name)
        variants, probabilities, card.optimization = assembly.variants, assembly.answers[0], assembly.record
        share = float(routing.unsure(probabilities, card.multi_label).mean())
        card.stages = [stage_of(each.stage.name, each.path, part) for each, part in zip(used, (1, share), strict=False)]
        title = stages[0].name
        if len(used) > 1:
            first, second = assembly.answers
            probabilities, title = first.copy(), f"{title}, and {stages[1].name} for {share:.0%} of images"
            for rows, theirs in routes_of_others(both, groups % FOLDS, recipe.prefer):
                probabilities[rows] = theirs.combine(first[rows], second[rows], card.multi_label)
        ms = min(each.ms_per_image for each in assembly.record.trials if each.name == assembly.record.chosen)
        trials.append(trial(f"{title}; {assembly.record.chosen}", probabilities, ms))

    for each, chosen in itertools.zip_longest(graphs, variants):
        each.remember(chosen)
    model, unknown = _with_distance(graphs[0], variants[0], images, card)
    if len(variants) > 1:
        sides = card.resize.height, card.resize.width
        options = {"average": routing.average, "multi_label": card.multi_label}
        model = ir.to_proto(join(editable(model), sides, routing.threshold, variants[1].model, **options))
    distances, cut = (unknown.distances, unknown.cut) if unknown else (None, None)
    card.thresholds = fit_thresholds(card, probabilities, truths, groups, recipe.target, distances, cut)
    save_model(model, card, out)
    return Selection(card, trials, probabilities, distances)


def _with_distance(
    graphs: StageGraphs, variant: Variant, images: CachedImages, card: ModelCard
) -> tuple[onnx.ModelProto, Unknown | None]:
    """The embeddings come from the very graph that is served, so its rounding is part of what counts as usual."""
    if not add_embedding(model := ir.to_proto(variant.model)):
        return model, None
    embedder = up_to(editable(model), [EMBEDDING_NAME])
    embeddings = graphs.outputs(variant, EMBEDDING_NAME, images, lambda pixels: predict(embedder, pixels)).numpy()
    groups = [sample.group for sample in images.samples]
    if unknown := fit_unknown(embeddings, groups, predict(embedder, blank_frames(card.resize))):
        add_distance(model, unknown.score)
    return model, unknown
