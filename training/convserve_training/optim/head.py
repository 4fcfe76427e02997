"""Fitting the last layer on features that are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from convserve_training.optim.objective import loss_of, prior_of
from convserve_training.optim.temperature import Score, score

PENALTIES = (0.3, 0.03, 0.003, 0.0003)  # from strong to weak, as each fit starts from the last


class Head(NamedTuple):
    weight: Tensor  # [classes, features]
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return linear(features, self.weight, self.bias)

    def cooled(self, temperature: float) -> "Head":
        return Head(self.weight / temperature, self.bias / temperature)


@dataclass
class HeldOutHeads:
    """For each held-out image, a head that has not learnt it, at its temperature."""

    heads: list[Head]
    choice: Tensor  # int64 [images], into `heads`

    def logits(self, features: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """[N, classes], from the [N, features] of the held-out images `rows`."""
        logits, choice = torch.empty(len(features), len(self.heads[0].bias)), self.choice[rows]
        for number, head in enumerate(self.heads):
            logits[choice == number] = head(features[choice == number])
        return logits


def validated_head(features: Tensor, targets: Tensor, classes: int, val: tuple[Tensor, Tensor]) -> tuple[Head, Score]:
    """The regression that does best on `val`, which is features and targets, and how well that is."""
    fits = [(head, score(head(val[0]), val[1])) for head in regressions(features, targets, classes)]
    return min(fits, key=lambda fit: fit[1].loss)


def cross_validated_head(
    features: Tensor, targets: Tensor, classes: int, folds: Sequence[int], penalties: Sequence[float] = PENALTIES
) -> tuple[Head, Score, HeldOutHeads]:
    """The regression on all images, its score, and the heads of the folds.

    Each fold's head has the penalty that did best on the other folds, so no answer helped to choose its own head.
    """
    _, fold_of = torch.unique(torch.tensor(folds), return_inverse=True)
    masks = [fold_of == fold for fold in range(len(set(folds)))]
    paths = [regressions(features[~held], targets[~held], classes, penalties) for held in masks]
    logits = [HeldOutHeads(list(heads), fold_of).logits(features) for heads in zip(*paths, strict=True)]
    scores = [score(each, targets) for each in logits]

    def best_penalty(rows: Tensor) -> int:
        losses = [
            loss_of(each[rows] / result.least_loss_at, targets[rows]).item()
            for each, result in zip(logits, scores, strict=True)
        ]
        return losses.index(min(losses))

    choices = [best_penalty(~held) for held in masks]
    heads = [path[best].cooled(scores[best].temperature) for path, best in zip(paths, choices, strict=True)]
    best = best_penalty(fold_of >= 0)
    return (
        regressions(features, targets, classes, penalties[: best + 1])[-1],
        scores[best],
        HeldOutHeads(heads, fold_of),
    )


def regressions(features: Tensor, targets: Tensor, classes: int, penalties: Sequence[float] = PENALTIES) -> list[Head]:
    """A logistic regression for each penalty."""
    # Standardised, and of mean length 1, so that the same penalties suit every backbone and every depth.
    centre, deviation = features.mean(dim=0), features.std(dim=0, correction=0)
    scale = (deviation.square() + 0.01 * deviation.median().square() + 1e-8).sqrt() * features.shape[1] ** 0.5
    standard, prior = (features - centre) / scale, prior_of(targets, classes)
    weight = torch.zeros(classes, features.shape[1], requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    heads = []
    for penalty in penalties:
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=40, history_size=10, line_search_fn="strong_wolfe")

        def loss(penalty: float = penalty) -> Tensor:
            weight.grad = bias.grad = None
            value = loss_of(linear(standard, weight, bias) + prior, targets)
            (value := value + penalty * weight.square().sum() / len(targets)).backward()  # type: ignore[no-untyped-call]
            return value.detach()

        optimiser.step(loss)  # type: ignore[no-untyped-call]
        unscaled = weight.detach() / scale
        heads.append(Head(unscaled, bias.detach() - unscaled @ centre))
    return heads
