"""Fitting the last layer of a pretrained network on features that are computed once."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from convserve.errors import ModelError
from convserve.terminal import progress
from convserve_export.source import Normalise
from convserve_training.checkpoint import Checkpoint
from convserve_training.data import Tensors


def fit_head(state: Checkpoint, train: Tensors, device: torch.device) -> None:
    """Set the network's head to a logistic regression on the frozen backbone's features."""
    head = state.network.get_classifier()  # type: ignore[operator]
    if not isinstance(head, nn.Linear):
        raise ModelError(f"{state.recipe.arch} does not end in one linear layer; choose another --arch")
    features = _features(state, head, train, device)
    # Centred and scaled, so that one weight penalty suits every backbone.
    centre = features.mean(dim=0)
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-6)
    inputs, classes = (features - centre) / scale, train.classes.to(device)

    weight = torch.zeros_like(head.weight, requires_grad=True)
    bias = torch.zeros_like(head.bias, requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        penalty = weight.square().sum() * inputs.shape[1] / (100 * len(inputs))
        value = cross_entropy(inputs @ weight.T + bias, classes) + penalty
        value.backward()  # type: ignore[no-untyped-call]
        return value

    optimiser.step(loss)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        head.weight.copy_(weight / scale)
        head.bias.copy_(bias - weight @ centre / scale)


@torch.no_grad()
def _features(state: Checkpoint, head: nn.Linear, data: Tensors, device: torch.device) -> Tensor:
    """float32 [N, features]: what the head is given for each picture."""
    model = nn.Sequential(Normalise(state.recipe.mean, state.recipe.std), state.network).eval()
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    seen: list[Tensor] = []
    batches = data.images.split(state.recipe.batch_size)
    with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(1))):
        for images in progress(batches, len(batches), "Computing features"):
            model(images.to(device))
    return torch.cat(seen)
