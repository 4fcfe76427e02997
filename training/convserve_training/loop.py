"""The training loop."""

import math
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from convserve.errors import DataError
from convserve.terminal import note, progress
from convserve_export.source import Normalise
from convserve_training.architectures import SMALL
from convserve_training.augmentation import augment
from convserve_training.checkpoint import Checkpoint, Recipe
from convserve_training.data import Tensors

WARM_UP_SHARE = 0.2
LABEL_SMOOTHING = 0.1


def fit(state: Checkpoint, train: Tensors, val: Tensors, device: torch.device, run: Path) -> None:
    """Train for the epochs that are left, and save `state` after each."""
    recipe = state.recipe
    # Channels-last is the pictures' own layout, and the faster one for convolutions.
    model = nn.Sequential(Normalise(recipe.mean, recipe.std), state.network)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = _optimiser(recipe, state.network)
    if state.optimiser:
        optimiser.load_state_dict(state.optimiser)
    steps = max(1, len(train) // recipe.batch_size)

    for epoch in range(len(state.history), recipe.epochs):
        started = time.perf_counter()
        torch.manual_seed(recipe.seed * 100_003 + epoch)  # so a resumed run draws what an unbroken one would
        batches = torch.randperm(len(train)).tensor_split(steps)
        total_loss = torch.zeros((), device=device)
        model.train()
        for step, batch in enumerate(progress(batches, steps, f"Epoch {epoch + 1}/{recipe.epochs}")):
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * _schedule((epoch + (step + 0.5) / steps) / recipe.epochs)
            logits = model(augment(train.images[batch], recipe.flip).to(device))
            loss = cross_entropy(logits, train.classes[batch].to(device), label_smoothing=LABEL_SMOOTHING)
            optimiser.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            total_loss += loss.detach()

        mean_loss = total_loss.item() / steps
        if not math.isfinite(mean_loss):
            raise DataError(f"training diverged in epoch {epoch + 1}; try another --seed or --arch")
        top1 = _top1(model, val, recipe.batch_size, device)
        seconds = time.perf_counter() - started
        state.history.append({"loss": mean_loss, "val_top1": top1, "seconds": seconds})
        state.optimiser = optimiser.state_dict()
        state.save(run)
        note(f"Epoch {epoch + 1}/{recipe.epochs}: loss {mean_loss:.3f}, validation top-1 {top1:.1%}, {seconds:.0f} s")


def _optimiser(recipe: Recipe, network: nn.Module) -> torch.optim.Optimizer:
    if recipe.arch != SMALL:  # pretrained weights need only a nudge
        return torch.optim.AdamW(network.parameters(), lr=1e-4)
    groups = [
        {"params": [weight for weight in network.parameters() if weight.ndim > 1], "weight_decay": 1e-3},
        {"params": [weight for weight in network.parameters() if weight.ndim <= 1]},
    ]
    return torch.optim.SGD(groups, lr=0.2 * recipe.batch_size / 256, momentum=0.9, nesterov=True)


def _schedule(done: float) -> float:
    """One cycle: the share of the peak learning rate, when `done` (0 to 1) of the run has passed."""
    return min(done / WARM_UP_SHARE, (1 - done) / (1 - WARM_UP_SHARE))


@torch.no_grad()
def _top1(model: nn.Module, data: Tensors, batch_size: int, device: torch.device) -> float:
    model.eval()
    answers = torch.cat([model(images.to(device)).argmax(dim=1).cpu() for images in data.images.split(batch_size)])
    return (answers == data.classes).float().mean().item()
