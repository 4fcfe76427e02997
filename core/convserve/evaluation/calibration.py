"""Giving a model file its thresholds and its unknown score, from labelled images."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from convserve.datasets import Sample
from convserve.datasets.samples import some
from convserve.decisions.cuts import describe, fit_thresholds
from convserve.errors import DataError
from convserve.evaluation.accuracy import truths_of
from convserve.evaluation.recording import rewrite
from convserve.evaluation.scoring import score
from convserve.features.distance import FEWEST_IMAGES, add_distance, blank_frames, fit_unknown
from convserve.features.embedding import add_embedding
from convserve.features.graph import keep_outputs
from convserve.model.card import DEFAULT_PRECISION, EMBEDDING_NAME, OUTPUT_NAME
from convserve.model.file import save_model
from convserve.runtime.classifier import Classifier
from convserve.runtime.outputs import EVERYTHING


def calibrate(
    classifier: Classifier, samples: Sequence[Sample], out: Path, target: float = DEFAULT_PRECISION
) -> list[str]:
    """Write the model to `out` with cuts that are fitted on `samples`, and return what there is to say of them.

    Its probabilities stay as they are.
    """
    model, card = onnx.load_model_from_string(classifier.path.read_bytes()), classifier.card
    keep_outputs(model, (OUTPUT_NAME, EMBEDDING_NAME))
    with tempfile.TemporaryDirectory() as folder:
        scorer = classifier
        if classifier.embedding_size is None and add_embedding(model):
            save_model(model, card, path := Path(folder, classifier.path.name))
            scorer = Classifier(path, classifier.device, engine=classifier.engine)
        scored, (probabilities, _, embeddings), left_out = score(scorer, samples, want=EVERYTHING)
        blanks = None if embeddings is None else scorer.embed(blank_frames(card.resize))
    if len(scored) < FEWEST_IMAGES:
        raise DataError(f"{len(scored)} images cannot place a cut; give at least {FEWEST_IMAGES}, and better hundreds")
    notes = replace(left_out, trained_on=0).notes()
    if left_out.trained_on:
        notes.append(f"Left out {left_out.trained_on:,} images that the model was trained on")
    truths, groups = truths_of(scored, card), [sample.group for sample in scored]
    if absent := np.flatnonzero(~truths.any(axis=0)).tolist():
        names = some([card.labels[index] for index in absent])
        notes.append(f"The images have none of {names}, so the cuts may not hold for those, or may call them unknown")
    if embeddings is not None and (unknown := fit_unknown(embeddings, groups, blanks)):
        add_distance(model, unknown.score)
        cuts = fit_thresholds(card, probabilities, truths, groups, target, unknown.distances, unknown.cut)
    else:
        notes.append("No answer will be unknown, as the graph has no pooled features to measure a distance in")
        cuts = fit_thresholds(card, probabilities, truths, groups, target)
    rewrite(classifier, model, card.model_copy(update={"thresholds": cuts}), out)
    return [*notes, *describe(cuts)]
