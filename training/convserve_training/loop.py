"""The training loop."""

import hashlib
import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from convserve.errors import DataError
from convserve.terminal import note, progress
from convserve_training.checkpoint import Checkpoint, Epoch
from convserve_training.data.augmentation import augment, erase, mirrored_in, relight
from convserve_training.data.cache import CachedImages
from convserve_training.data.splits import TrainingSplits
from convserve_training.device_model import DeviceModel
from convserve_training.networks import family, whitened
from convserve_training.optim.head import fit_head
from convserve_training.optim.optimisers import Optimisers
from convserve_training.optim.temperature import Score, score

# Mending fewer than 5 of 5 mistakes would happen by chance more than once in 20 times.
MISTAKES_TO_SHOW_A_GAIN = 5
PATIENCE_EPOCHS = 2
# Distortions guard against learning images by heart, which takes some epochs. The end is spent on true images.
EPOCHS_BEFORE_DISTORTING, DISTORTING_UNTIL = 6, 0.9
SHORT_RUN_EPOCHS = 16  # a shorter run loses more by them than it gains
WHITENING_PIXELS = 1_000_000


def start(state: Checkpoint, splits: TrainingSplits, device_model: DeviceModel) -> None:
    """Set what can be computed from the data outright: a whitening stem, or a head."""
    recipe, started = state.recipe, time.monotonic()
    if family(recipe.arch) == "whitened":
        every = math.ceil(len(splits.train) * math.prod(recipe.size) / WHITENING_PIXELS)
        whitened.whiten(state.network, device_model.inputs(splits.train, torch.arange(0, len(splits.train), every)))
    if recipe.starts_from_features:
        result = fit_head(device_model, splits.train, splits.val)
        _record(state, 0, None, result, started)
        state.kept = 0
        if recipe.epochs == 0:
            state.progress = 1.0
        elif (
            recipe.early_stopping and (mistakes := round((1 - result.top1) * len(splits.val))) < MISTAKES_TO_SHOW_A_GAIN
        ):
            note(f"No fine-tuning: with {mistakes} wrong, validation could not show a gain. --epochs tries it anyway.")
            state.progress = 1.0


def epochs(state: Checkpoint, splits: TrainingSplits, device_model: DeviceModel) -> Iterator[None]:
    """Train for what is left of the schedule. Yields after each epoch, when `state` is ready to be saved."""
    recipe = state.recipe
    optimisers = Optimisers(device_model, len(splits.train))
    optimisers.restore(state.optimisers)
    model = device_model.distributed.synchronised(state.network)
    while state.progress < 1:
        number, started = state.epochs_done + 1, time.monotonic()
        if recipe.starts_from_features and state.kept_weights is None:
            state.kept_weights = {name: value.cpu().clone() for name, value in state.network.state_dict().items()}
        loss = _one_epoch(state, splits.train, device_model, model, optimisers)
        device_model.distributed.share_buffers(state.network)
        result = device_model.distributed.broadcast(score(device_model.outputs(splits.val), splits.val.classes))
        if not math.isfinite(loss + result.loss):
            raise DataError(
                f"training diverged in epoch {number}; try a --learning-rate below {recipe.learning_rate:.2g}"
            )
        _record(state, number, loss, result, started)

        kept = state.history[state.kept]
        if not recipe.starts_from_features or (result.loss < kept.val_loss and result.top1 >= kept.val_top1):
            state.kept, state.kept_weights = len(state.history) - 1, None
        elif recipe.early_stopping and number - kept.number >= PATIENCE_EPOCHS:
            state.progress = 1.0
        state.optimisers = optimisers.states()
        if state.progress >= 1:  # a finished run keeps only what it exports
            state.network.load_state_dict(state.kept_weights or state.network.state_dict())
            state.optimisers, state.kept_weights = [], None
        yield


def _one_epoch(
    state: Checkpoint, train: CachedImages, device_model: DeviceModel, model: nn.Module, optimisers: Optimisers
) -> float:
    """Return the mean loss. It stops early when the time is up."""
    recipe, distributed, epoch = state.recipe, device_model.distributed, state.epochs_done
    clock_zero = time.monotonic() - sum(entry.seconds for entry in state.history if entry.number)
    # All that is random in an epoch comes from these seeds, so a resumed run draws what an unbroken one would.
    torch.manual_seed(_mixed(recipe.seed, epoch))
    batches = torch.randperm(len(train)).tensor_split(max(1, len(train) // recipe.batch_size))
    torch.manual_seed(_mixed(recipe.seed, epoch, distributed.rank))
    mirrored = mirrored_in(epoch, len(train), recipe.seed) & recipe.flip
    model.train()
    if recipe.pretrained:  # the head was fitted under the published statistics, and small batches give worse ones
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()

    losses = []
    for step, batch in enumerate(progress(batches, len(batches), f"Epoch {epoch + 1}"), start=1):
        mine = batch[distributed.rank :: distributed.size]
        images = _varied(device_model.inputs(train, mine), mirrored[mine], state, epoch + (step - 1) / len(batches))
        with distributed.autocast(recipe.precision):
            logits = model(images)
        classes = train.classes[mine].to(distributed.device)
        loss = cross_entropy(logits.float(), classes, label_smoothing=optimisers.label_smoothing)
        optimisers.step(loss, state.progress)
        losses.append(loss.detach())

        state.progress = (epoch + step / len(batches)) / (recipe.epochs or math.inf)
        if recipe.training_s:
            state.progress = distributed.broadcast(
                max(state.progress, (time.monotonic() - clock_zero) / recipe.training_s)
            )
        if state.progress >= 1:
            break
    return sum(distributed.gather(torch.stack(losses).mean().item())) / distributed.size


def _varied(images: Tensor, mirrored: Tensor, state: Checkpoint, epochs_done: float) -> Tensor:
    recipe = state.recipe
    if family(recipe.arch) != "whitened":
        return augment(images, mirrored, recipe.shift, recipe.zoom)
    is_short = epochs_done < SHORT_RUN_EPOCHS * state.progress  # the clock may set the length
    if is_short or epochs_done < EPOCHS_BEFORE_DISTORTING or state.progress >= DISTORTING_UNTIL:
        return augment(images, mirrored, recipe.shift, zoom=1)
    return erase(relight(augment(images, mirrored, recipe.shift, recipe.zoom), recipe.lighting), recipe.erase)


def _record(state: Checkpoint, number: int, loss: float | None, result: Score, started: float) -> None:
    seconds, total = time.monotonic() - started, state.recipe.epochs
    scores = {"val_top1": result.top1, "val_loss": result.loss, "temperature": result.temperature}
    state.history.append(Epoch(number=number, loss=loss, seconds=seconds, **scores))
    title = f"Epoch {number}{f'/{total}' if total else ''}: loss {loss:.3f}," if number else "Head fitted on features:"
    note(f"{title} validation loss {result.loss:.3f} and top-1 {result.top1:.1%}, {seconds:.0f} s")


def _mixed(*numbers: int) -> int:
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4])
