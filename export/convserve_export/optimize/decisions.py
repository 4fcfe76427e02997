"""Giving a variant the original's embedding, distance and thresholds, if they still mean there what the card says."""

import functools
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from convserve.decisions.cuts import Tradeoff
from convserve.decisions.intervals import MARGIN_Z, wilson
from convserve.decisions.rule import answers
from convserve.features.distance import add_distance, blank_frames, fit_unknown, matching_cut, read_score
from convserve.features.embedding import add_embedding
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import EMBEDDING_NAME, ModelCard, Thresholds
from convserve.runtime.agreement import LEAST_SIMILARITY, sample_pixels
from convserve.runtime.outputs import EVERYTHING, Floats, Outputs
from convserve.runtime.session import ModelSource, OnnxRuntimeSession
from convserve.terminal import note
from convserve_export.optimize.data import OptimizeData
from convserve_export.optimize.inference import BATCH, batches, in_parallel

MOST_IMAGES = 1000  # of the scoring images, to check the cuts on
LEAST_KEPT = 0.9  # of the original's accepted images, and of the foreign images that it plainly turns away
_PLAINLY = 1.2  # times the unknown cut


class DecisionsLostError(Exception):
    """The variant cannot stand in for the original. The message follows its name."""


class DecisionKeeper:
    """Variants are built with probabilities alone. This adds the rest to one, and checks it against the original."""

    def __init__(self, original: Path, card: ModelCard, splits: OptimizeData, required: float) -> None:
        self._original, self._card, self._splits, self._required = original, card, splits, required
        model = onnx.load(original)
        self._has_embedding = any(output.name == EMBEDDING_NAME for output in model.graph.output)
        self._score = read_score(model)
        self._rows = np.sort(np.random.default_rng(0).permutation(len(splits.scoring))[:MOST_IMAGES])
        self._truths = None if splits.truths is None or splits.may_be_trained_on else splits.truths[self._rows]

    def complete(self, model: onnx.ModelProto, same_first_stage: bool, exact: bool) -> Thresholds | None:
        """Add the outputs to `model`, and return its thresholds. Raises DecisionsLostError."""
        same_features = self._add_outputs(model, same_first_stage)
        cuts = self._card.thresholds
        if cuts is not None and not (exact and same_features):
            cuts, after = cuts.model_copy(), self._on_scoring_images(model.SerializeToString())
            if cuts.unknown is not None and self._score:
                cuts.unknown = self._unknown_cut(cuts.unknown, cuts.unknown_share or 0, model, after, same_features)
            self._check_labels(after.probabilities)
            self._check_accept(cuts, after)
        if not same_features:
            note("The new file's embeddings come from other features, so do not compare them with the original's.")
        if not same_features and self._score:
            note("Its unknown score was fitted again. Try it on foreign images, as those features may tell fewer.")
        return cuts

    def _add_outputs(self, model: onnx.ModelProto, same_first_stage: bool) -> bool:
        """Returns whether the embedding is still about the original's. If not, the distance is fitted again."""
        if not self._has_embedding:
            return True
        if add_embedding(model) is None:
            raise DecisionsLostError("has no pooled features to give as the embedding")
        pixels = self._splits.calibration
        theirs, ours = (_embeddings(each, pixels[: 2 * BATCH]) for each in (self._original, model.SerializeToString()))
        same = same_first_stage and theirs.shape == ours.shape and np.vdot(theirs, ours) / len(ours) >= LEAST_SIMILARITY
        if self._score and same:
            add_distance(model, self._score)
        elif self._score:
            # Calibration images may be of any kind, and the score must learn only what the original knows.
            known = pixels[~_are_unknown(self._card.thresholds, _infer(self._original, pixels))]
            both = np.concatenate([known, blank_frames(self._card.resize)])
            embeddings, blanks = np.split(_embeddings(model.SerializeToString(), both), [len(known)])
            if not (fitted := fit_unknown(embeddings, None, blanks)):
                raise DecisionsLostError("has other features, and too few known calibration images to fit a distance")
            add_distance(model, fitted.score)
        return bool(same)

    def _unknown_cut(
        self, old: float, share: float, model: onnx.ModelProto, after: Outputs, same_features: bool
    ) -> float:
        """The cut that still turns away about `share` of the true images, if it also turns away foreign ones."""
        before, distances = _distances(self._before), _distances(after)
        if same_features:
            cut = matching_cut(old, before, distances)
        else:
            cut = float(np.quantile(distances, 1 - max(share, float(np.mean(before > old))), method="higher"))
        probes = _foreign_images(self._card)
        theirs = np.append(before, _distances(_infer(self._original, probes)))
        ours = np.append(distances, _distances(_infer(model.SerializeToString(), probes)))
        caught = ours[theirs > _PLAINLY * old] > cut
        if caught.sum() < LEAST_KEPT * len(caught):
            raise DecisionsLostError(f"takes {np.sum(~caught)} of {len(caught)} plainly unknown images for known ones")
        return cut

    def _check_labels(self, probabilities: Floats) -> None:
        """Mean average precision takes no notice of the thresholds, which a variant's probabilities may not suit."""
        if (truths := self._truths) is not None and self._card.multi_label:
            given = (answers(self._card, each) for each in (self._before.probabilities, probabilities))
            theirs, ours = (2 * (each & truths).sum() / max(1, each.sum() + truths.sum()) for each in given)
            if ours < self._required * theirs:
                raise DecisionsLostError(
                    f"lowers the F1 score at the labels' thresholds from {theirs:.1%} to {ours:.1%}"
                )

    def _check_accept(self, cuts: Thresholds, after: Outputs) -> None:
        """With labels, this also restates the curve in `cuts`. Without, the original's answers stand in for them."""
        card, groups = self._card, [self._splits.scoring[row].group for row in self._rows]
        truths = answers(card, self._before.probabilities) if self._truths is None else self._truths
        old, new = (
            Tradeoff(card, outputs.probabilities, truths, groups, _are_unknown(thresholds, outputs))
            for thresholds, outputs in ((card.thresholds, self._before), (cuts, after))
        )
        theirs, ours = old.at(cuts.accept), new.at(cuts.accept)
        if theirs:
            if not ours or ours.coverage < LEAST_KEPT * theirs.coverage:
                coverage = ours.coverage if ours else 0
                raise DecisionsLostError(f"would accept {coverage:.1%} of the images, down from {theirs.coverage:.1%}")
            stated = next((point.precision for point in cuts.curve if point.confidence == cuts.accept), 1)
            needed = 1 - max(0, stated - cuts.target) if self._truths is None else min(cuts.target, theirs.precision)
            if ours.precision < needed:
                measure = "agreement" if self._truths is None else "precision"
                raise DecisionsLostError(f"has {ours.precision:.1%} {measure} where it accepts, under {needed:.1%}")
        if self._truths is not None:
            cuts.curve, cuts.images = new.curve(cuts.accept), len(truths)
            if ours:
                cuts.shown = float(wilson(ours.precision, ours.images, MARGIN_Z)[0])

    @functools.cached_property
    def _before(self) -> Outputs:
        return self._on_scoring_images(self._original)

    def _on_scoring_images(self, model: ModelSource) -> Outputs:
        session, splits = OnnxRuntimeSession(model), self._splits

        def infer(start: int) -> Outputs:
            rows = self._rows[start : start + BATCH]
            return session.infer(np.array([to_pixels(splits.scoring[row].source, splits.rule) for row in rows]))

        return Outputs.concatenate(list(in_parallel(infer, range(0, len(self._rows), BATCH))))


def _infer(model: ModelSource, pixels: Pixels) -> Outputs:
    infer = functools.partial(OnnxRuntimeSession(model).infer, want=EVERYTHING)
    return Outputs.concatenate(list(in_parallel(infer, batches(pixels))))


def _embeddings(model: ModelSource, pixels: Pixels) -> Floats:
    embeddings = _infer(model, pixels).embedding
    assert embeddings is not None
    return embeddings


def _distances(outputs: Outputs) -> Floats:
    assert outputs.distance is not None
    return outputs.distance


def _are_unknown(cuts: Thresholds | None, outputs: Outputs) -> NDArray[np.bool_]:
    if cuts is None or cuts.unknown is None or outputs.distance is None:
        return np.zeros(len(outputs.probabilities), bool)
    return outputs.distance > cuts.unknown


def _foreign_images(card: ModelCard) -> Pixels:
    """Blank frames, noise and the sample photos. Only those count that the original turns away."""
    noise = np.random.default_rng(0).integers(0, 256, (2, *card.resize.shape), np.uint8)
    return np.concatenate([blank_frames(card.resize)[::6], noise, sample_pixels(card.resize)])
