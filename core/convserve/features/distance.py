"""How far an embedding is from those of the training images, which tells foreign images where confidence cannot.

It is a Mahalanobis distance under a covariance of low rank. Each feature is standardised, the few directions in which
the training images vary most are discounted, and the length of the rest is the distance. That takes two small matrix
products whatever the number of classes, and needs no labels.

A network that was trained from scratch may give a blank frame features near their mean. Where it does, nearness to a
blank frame counts as distance too.
"""

import itertools
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from convserve.decisions.intervals import MARGIN_Z, Groups, group_numbers, wilson
from convserve.decisions.rule import Floats
from convserve.errors import ModelError
from convserve.features.embedding import add_embedding
from convserve.features.graph import Branch, keep_outputs
from convserve.imaging.decode import Pixels
from convserve.model.card import DISTANCE_NAME, EMBEDDING_NAME, OUTPUT_NAME, ResizeRule

RANK = 16  # more directions cost more, and told foreign images no better
FOLDS = 10
NEIGHBOURHOOD = 5  # images, on average, that stand in for a group where none are given
FEWEST_IMAGES, MOST_IMAGES = 10, 10_000  # to fit on
SHRINKAGE = 0.1  # of the mean variance, added to each feature's, so that one which barely varies cannot rule
# Of true images, this share is called unknown, or less if chance could then take it over the limit.
UNKNOWN_SHARE, UNKNOWN_LIMIT = 0.04, 0.05
ROUNDING = 0.05  # a change of this length in an embedding, as bf16 or int8 make, is never enough to be unknown
MOST_LIKE_A_BLANK = 0.97  # a blank frame is not set apart if true images have this cosine with it


@dataclass(frozen=True)
class UnknownScore:
    mean: Floats  # [features]
    scale: Floats  # [features]
    directions: Floats  # [features, rank], orthogonal; the longer one is, the less it counts
    blanks: Floats | None = None  # [features, frames], the weights of a linear score for each blank frame
    offsets: Floats | None = None  # [frames]

    def __call__(self, embeddings: Floats) -> Floats:
        """[N, features] to [N], as the graph computes it."""
        centred = (embeddings - self.mean) * self.scale
        distances = np.asarray(np.linalg.norm(centred - centred @ self.directions @ self.directions.T, axis=1))
        if self.blanks is None or self.offsets is None:
            return distances
        return np.asarray(np.maximum(distances, (embeddings @ self.blanks + self.offsets).max(axis=1)))

    @classmethod
    def fit(cls, embeddings: Floats) -> Self:
        random = np.random.default_rng(0)
        embeddings = embeddings[random.permutation(len(embeddings))[:MOST_IMAGES]]
        images, features = embeddings.shape
        mean, variance = embeddings.mean(axis=0), embeddings.var(axis=0)
        scale = (variance + SHRINKAGE * max(variance.mean(), ROUNDING**2 / features)) ** -0.5
        centred = (embeddings - mean) * scale
        # Subspace iteration finds the leading directions in a fraction of the time of a whole decomposition.
        basis = random.standard_normal((features, min(RANK, features, images // 2 + 1)), np.float32)
        for _ in range(6):
            basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
        variances, turn = np.linalg.eigh(np.atleast_2d(np.cov(centred @ basis, rowvar=False, bias=True)))
        rest = max((centred.var(axis=0).sum() - variances.sum()) / max(1, features - len(variances)), SHRINKAGE)
        discount = np.sqrt(1 - np.sqrt(rest / np.maximum(variances, rest)))
        return cls(mean, scale.astype(np.float32), (basis @ turn * discount).astype(np.float32))


@dataclass(frozen=True)
class Unknown:
    score: UnknownScore
    cut: float  # for `Thresholds.unknown`
    distances: Floats  # of each image, by a score that was fitted without its fold; their median is about 1


def blank_frames(rule: ResizeRule) -> Pixels:
    """uint8 [N, H, W, C], each of one grey or colour."""
    greys = {(level,) * rule.channels for level in (0, 8, 32, 64, 96, 128, 160, 192, 224, 255)}
    colours = np.array(sorted(greys.union(itertools.product((0, 128, 255), repeat=rule.channels))), np.uint8)
    return np.tile(colours[:, None, None], (1, rule.height, rule.width, 1))


def fit_unknown(embeddings: Floats, groups: Groups = None, blanks: Floats | None = None) -> Unknown | None:
    """From the [N, features] embeddings of true images, or None if they are too few.

    `groups` gives near-duplicates, or whole folds, one value: an image beside its twin looks nearer than a new one.
    Without any, images that are nearest to the same one of a few others stay together. `blanks` are the embeddings
    of `blank_frames`.
    """
    embeddings = np.asarray(embeddings, np.float32)
    numbers = group_numbers(groups, len(embeddings))
    if len(embeddings) < FEWEST_IMAGES:
        return None
    if numbers.max() + 1 in (1, len(numbers)):
        numbers = _neighbourhoods(embeddings)
    distances = np.empty(len(embeddings), np.float32)
    for fold in np.unique(folds := numbers % FOLDS):
        distances[folds == fold] = UnknownScore.fit(embeddings[folds != fold])(embeddings[folds == fold])
    score = UnknownScore.fit(embeddings)
    cut = max(_cut(distances), ROUNDING * float(np.sqrt(np.mean(score.scale**2))))
    unit = max(float(np.median(distances)), cut / 10)
    score, cut = replace(score, scale=score.scale / np.float32(unit)), cut / unit
    if blanks is not None:
        score = _against_blanks(score, cut, embeddings, blanks)
    return Unknown(score, cut, distances / np.float32(unit))


def matching_cut(cut: float, before: Floats, after: Floats) -> float:
    """The cut for a rewritten graph, from the distances of the same true images before and after the rewrite."""
    high_before, high_after = np.quantile([before, after], 0.9, axis=1)
    return float(np.sqrt(cut**2 + max(0, high_after**2 - high_before**2)))  # the rewrite's error adds in squares


def add_distance(model: onnx.ModelProto, score: UnknownScore) -> None:
    """Give `model` the output, in place of any that it has, and the embedding that it is computed from."""
    keep_outputs(model, (OUTPUT_NAME, EMBEDDING_NAME))
    if (features := add_embedding(model)) != len(score.mean):
        raise ModelError(f"the unknown score is for {len(score.mean)} features, and the model has {features or 0}")
    branch = Branch(model, DISTANCE_NAME)
    weights = {name: branch.constant(name, values) for name, values in vars(score).items() if values is not None}
    mean, scale, directions, *blanks = weights.values()
    centred = branch.node("Mul", branch.node("Sub", EMBEDDING_NAME, mean), scale)
    # The rest itself, and not a difference of squared lengths, of which bf16 would keep too few digits.
    usual = branch.node("MatMul", branch.node("MatMul", centred, directions), branch.node("Transpose", directions))
    distance = branch.reduce("ReduceL2", branch.node("Sub", centred, usual), [1])
    if blanks:
        branch.node("Max", distance, branch.reduce("ReduceMax", branch.node("Gemm", EMBEDDING_NAME, *blanks), [1]))
    branch.finish()


def read_score(model: onnx.ModelProto) -> UnknownScore | None:
    """What `add_distance` put into `model`."""
    weights = {weight.name: weight for weight in model.graph.initializer}
    names = (f"{DISTANCE_NAME}/{field.name}" for field in fields(UnknownScore))
    parts = [numpy_helper.to_array(weights[name]) for name in names if name in weights]
    return UnknownScore(*parts) if parts else None


def _against_blanks(score: UnknownScore, cut: float, embeddings: Floats, blanks: Floats) -> UnknownScore:
    """Each blank's score is 0 at the true images most like it, and reaches the cut a quarter of the way from there."""
    nearest = np.quantile(embeddings @ blanks.T, 0.999, axis=0)
    apart = nearest < MOST_LIKE_A_BLANK
    if (score(blanks[apart]) > (1 + ROUNDING) * cut).all():
        return score
    slopes = 4 * cut / (1 - nearest[apart])
    weights, offsets = blanks[apart].T * slopes, -nearest[apart] * slopes
    return replace(score, blanks=weights.astype(np.float32), offsets=offsets.astype(np.float32))


def _neighbourhoods(embeddings: Floats) -> NDArray[np.int64]:
    count = min(len(embeddings), MOST_IMAGES) // NEIGHBOURHOOD
    chosen = np.random.default_rng(0).choice(len(embeddings), count, replace=False)
    centres = embeddings[chosen].T
    nearest = np.concatenate([(part @ centres).argmax(axis=1) for part in np.array_split(embeddings, count // 100 + 1)])
    nearest[chosen] = np.arange(count)  # so that equal images give several folds too
    return nearest


def _cut(distances: NDArray[np.float32]) -> float:
    images = len(distances)
    beyond = np.arange(int(UNKNOWN_SHARE * images) + 1)
    safe = beyond[wilson(beyond / images, images, MARGIN_Z)[1] <= UNKNOWN_LIMIT]
    if len(safe):
        return float(np.sort(distances)[-1 - safe[-1]])
    return float(distances.max() * (1 + 2 / images))  # the farthest of a few says little about the tail
