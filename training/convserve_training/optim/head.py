"""Fitting the last layer on features that are computed once."""

import random

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from convserve.terminal import note
from convserve_training.data.cache import CachedImages
from convserve_training.device_model import DeviceModel
from convserve_training.optim.temperature import Score, score
from convserve_training.recipe import Recipe

PENALTIES = (3.0, 0.3, 0.03, 0.003)  # from strong to weak, as each fit starts from the last
ENOUGH_FOR_A_START = 2000
MOST_VALUES = 250_000_000  # features and logits held in memory: 1 GB


def fit_head(model: DeviceModel, recipe: Recipe, train: CachedImages, val: CachedImages) -> Score:
    """Set the head to the logistic regression that does best on `val`, and return how well that is."""
    head, device = model.head, model.distributed.device
    most = MOST_VALUES // (head.in_features + head.out_features)
    if recipe.epochs != 0 and not recipe.early_stopping:  # epochs are sure to follow, and need only a start
        most = min(most, max(ENOUGH_FOR_A_START, 20 * head.out_features))
    if len(train) > most:
        note(f"The head is fitted on {most:,} of the images")
        train = train.subset(sorted(random.Random(recipe.seed).sample(range(len(train)), most)))
    features, val_features = (
        model.outputs(part, model.network[:-1], "Computing features").to(device) for part in (train, val)
    )
    # Centred, and of mean length 1, so that the same penalties suit every backbone.
    centre = features.mean(dim=0)
    scale = (features.sub_(centre).norm() / len(features) ** 0.5).clamp(min=1e-6)
    features /= scale

    weight, bias = torch.zeros_like(head.weight), torch.zeros_like(head.bias)
    fits = []
    for penalty in PENALTIES:
        weight, bias = _regression(features, train.classes.to(device), weight, bias, penalty)
        unscaled = {"weight": weight / scale, "bias": bias - weight @ centre / scale}
        fits.append((score(linear(val_features, **unscaled).cpu(), val.classes), unscaled))
    best, parameters = min(fits, key=lambda fit: fit[0].loss)
    head.load_state_dict(model.distributed.broadcast({name: value.cpu() for name, value in parameters.items()}))
    return model.distributed.broadcast(best)


def _regression(
    features: Tensor, classes: Tensor, weight: Tensor, bias: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    weight, bias = weight.clone().requires_grad_(), bias.clone().requires_grad_()
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = cross_entropy(linear(features, weight, bias), classes) + penalty * weight.square().sum() / len(classes)
        value.backward()  # type: ignore[no-untyped-call]
        return value.detach()

    optimiser.step(loss)  # type: ignore[no-untyped-call]
    return weight.detach(), bias.detach()
