"""The training loop. The live network and optimisers stay in here; what comes out is checkpoints."""

import hashlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from convserve.errors import DataError
from convserve.terminal import note, progress
from convserve_training.checkpoint import Checkpoint, Epoch, weights_of
from convserve_training.data.augmentation import mirrored_in
from convserve_training.data.cache import CachedImages
from convserve_training.data.splits import TrainingSplits
from convserve_training.device_model import DeviceModel
from convserve_training.features import Features
from convserve_training.optim.objective import loss_of, prior_of
from convserve_training.optim.optimisers import Optimisers
from convserve_training.optim.temperature import Score, score
from convserve_training.stages import MISTAKES_TO_SHOW_A_GAIN, fit_head

PATIENCE_EPOCHS = 2


def start(planned: Checkpoint, splits: TrainingSplits, model: DeviceModel, features: Features) -> Checkpoint:
    """Set the weights that can be computed from the data outright, such as a head on fixed features."""
    recipe, train = planned.recipe, splits.train

    def sample(pixels: int) -> Tensor:
        return model.inputs(train, torch.arange(0, len(train), math.ceil(len(train) * math.prod(recipe.size) / pixels)))

    if not recipe.warm:
        planned.family.initialise(model.network, sample)
    if not planned.family.starts_from_features:
        return replace(planned, weights=weights_of(model.network))
    fitted = fit_head(planned, splits, model, features).checkpoint
    mistakes = round((1 - fitted.history[0].val_top1) * len(splits.val))
    if recipe.early_stopping and mistakes < MISTAKES_TO_SHOW_A_GAIN:
        note(f"No fine-tuning: with {mistakes} wrong, validation could not show a gain. --epochs tries it anyway.")
        return replace(fitted, progress=1.0)
    return fitted


def epochs(last: Checkpoint, splits: TrainingSplits, model: DeviceModel) -> Iterator[Checkpoint]:
    """Train for what is left of the schedule. Save each checkpoint before the next: it shares the optimisers' state."""
    recipe, family, distributed = last.recipe, last.family, model.distributed
    dtype = distributed.number_type(recipe.precision)
    own = family.optimisers(model.network, recipe.learning_rate, dtype, len(splits.train))
    optimisers = Optimisers(own, family.warm_up, distributed.device, dtype)
    optimisers.restore(last.optimisers)
    synchronised = distributed.synchronised(model.network)
    while last.progress < 1:
        number, started = last.epochs_done + 1, time.monotonic()
        loss, done = _one_epoch(last, splits.train, model, synchronised, optimisers)
        distributed.share_buffers(model.network)
        result = distributed.broadcast(score(model.outputs(splits.val), splits.val.targets))
        if not math.isfinite(loss + result.loss):
            raise DataError(
                f"training diverged in epoch {number}; try a --learning-rate below {recipe.learning_rate:.2g}"
            )
        history = (*last.history, _epoch(last, number, loss, result, started))
        kept, kept_weights, best = last.kept, None, history[last.kept]
        if not family.starts_from_features or (result.loss < best.val_loss and result.top1 >= best.val_top1):
            kept = len(history) - 1
        else:
            kept_weights = last.kept_weights or last.weights
            if recipe.early_stopping and number - best.number >= PATIENCE_EPOCHS:
                done = 1.0
        last = replace(last, weights=weights_of(model.network), history=history, progress=done, kept=kept)
        if done < 1:
            last = replace(last, optimisers=optimisers.states(), kept_weights=kept_weights)
        else:  # a finished run keeps only what it exports
            last = replace(last, weights=kept_weights or last.weights, optimisers=[], kept_weights=None)
        yield last


def _one_epoch(
    last: Checkpoint, train: CachedImages, model: DeviceModel, synchronised: nn.Module, optimisers: Optimisers
) -> tuple[float, float]:
    """The mean loss, and the share of the schedule that is then done. It stops early when the time is up."""
    recipe, family, distributed = last.recipe, last.family, model.distributed
    epoch, done = last.epochs_done, last.progress
    clock_zero = time.monotonic() - sum(entry.seconds for entry in last.history if entry.number)
    # All that is random in an epoch comes from these seeds, so a resumed run draws what an unbroken one would.
    torch.manual_seed(_mixed(recipe.seed, epoch))
    batches = torch.randperm(len(train)).tensor_split(max(1, len(train) // recipe.batch_size))
    torch.manual_seed(_mixed(recipe.seed, epoch, distributed.rank))
    mirrored = mirrored_in(epoch, len(train), recipe.seed) & recipe.flip
    family.set_training_mode(synchronised)

    losses, prior = [], prior_of(train.targets, len(last.card.labels)).to(distributed.device) * recipe.balance
    for step, batch in enumerate(progress(batches, len(batches), f"Epoch {epoch + 1}")):
        mine = batch[distributed.rank :: distributed.size]
        images = family.augment(model.inputs(train, mine), mirrored[mine], recipe, epoch + step / len(batches), done)
        with distributed.autocast(recipe.precision):
            logits = synchronised(images)
        targets = train.targets[mine].to(distributed.device)
        loss = loss_of(logits.float() + prior, targets, family.label_smoothing)
        optimisers.step(loss, done)
        losses.append(loss.detach())

        done = (epoch + (step + 1) / len(batches)) / (recipe.epochs or math.inf)
        if recipe.training_s:
            done = distributed.broadcast(max(done, (time.monotonic() - clock_zero) / recipe.training_s))
        if done >= 1:
            break
    return sum(distributed.gather(torch.stack(losses).mean().item())) / distributed.size, done


def _epoch(last: Checkpoint, number: int, loss: float, result: Score, started: float) -> Epoch:
    """Tell the user how an epoch went, and return its entry for the history."""
    seconds, total = time.monotonic() - started, last.recipe.epochs
    figure = "every label right in" if last.card.multi_label else "top-1"
    title = f"Epoch {number}{f'/{total}' if total else ''}: loss {loss:.3f},"
    note(f"{title} validation loss {result.loss:.3f} and {figure} {result.top1:.1%}, {seconds:.0f} s")
    return Epoch.of(number, loss, result, seconds)


def _mixed(*numbers: int) -> int:
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4])
