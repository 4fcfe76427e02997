"""A trained network with its answers for the held-out images, which is all that the later choices go by."""

import random
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from convserve.datasets import truth_matrix
from convserve.decisions.rule import answers
from convserve.runtime.outputs import Probabilities
from convserve.terminal import note
from convserve_training.checkpoint import Checkpoint, Epoch, weights_of
from convserve_training.data.findings import repeated_shots
from convserve_training.data.splits import TrainingSplits, deal
from convserve_training.device_model import DeviceModel
from convserve_training.distributed import Distributed
from convserve_training.features import Features
from convserve_training.memo import Memo
from convserve_training.optim.head import PENALTIES, Head, HeldOutHeads, cross_validated_head, validated_head
from convserve_training.optim.objective import probabilities_of
from convserve_training.optim.temperature import Score
from convserve_training.planning import plan_second

ENOUGH_FOR_A_START = 2000
# Mending fewer than 5 of 5 mistakes would happen by chance more than once in 20 times.
MISTAKES_TO_SHOW_A_GAIN = 5
NOTABLE_GAP = 0.015


@dataclass
class Stage:
    checkpoint: Checkpoint
    heads: HeldOutHeads
    features: Tensor  # of the held-out images
    key: str | None = None  # of its backbone in the memo, unless epochs have changed that

    @property
    def name(self) -> str:
        return self.checkpoint.recipe.arch.removeprefix("timm/").partition(".")[0]

    def probabilities(self, features: Tensor | None = None, rows: Tensor | slice = slice(None)) -> Probabilities:
        """Of the held-out images, or of their `rows` from the `features` that a variant of the network gives."""
        logits = self.heads.logits(self.features if features is None else features, rows)
        return probabilities_of(logits, self.checkpoint.card.multi_label).numpy()


def fit_head(planned: Checkpoint, splits: TrainingSplits, model: DeviceModel, features: Features) -> Stage:
    """Set the head of a network whose backbone is of use as it is."""
    recipe, train, classes, started = planned.recipe, splits.train, len(planned.card.labels), time.monotonic()
    held_out = features.of(splits.held_out)
    if splits.folds is None:
        most = features.most_images
        if recipe.epochs != 0 and not recipe.early_stopping:  # epochs are sure to follow, and need only a start
            most = min(most, max(ENOUGH_FOR_A_START, 20 * classes))
        if len(train) > most:
            note(f"The head is fitted on {most:,} of the images")
            train = train.subset(sorted(random.Random(recipe.seed).sample(range(len(train)), most)))
        head, result = validated_head(features.of(train), train.targets, classes, (held_out, splits.val.targets))
        heads = HeldOutHeads([], torch.zeros(0, dtype=torch.int64))
    else:
        head, result, heads = cross_validated_head(features.of(train), train.targets, classes, splits.folds)
    for_val = torch.full((len(splits.val),), len(heads.heads))
    heads = HeldOutHeads([*heads.heads, head.cooled(result.temperature)], torch.cat([heads.choice, for_val]))
    head, result = model.distributed.broadcast((head, result))
    model.head.load_state_dict(head._asdict())
    history = (_fitted(planned, result, splits, time.monotonic() - started),)
    done = float(recipe.epochs == 0)
    fitted = replace(planned, weights=weights_of(model.network), history=history, kept=0, progress=done)
    return Stage(fitted, heads, held_out, features.key)


def after_epochs(finished: Checkpoint, splits: TrainingSplits, model: DeviceModel, memo: Memo) -> Stage:
    """`model` gets the weights that are exported."""
    model.network.load_state_dict(finished.source().network.state_dict())
    head = Head(model.head.weight.detach().cpu(), model.head.bias.detach().cpu())
    heads = HeldOutHeads([head], torch.zeros(len(splits.val), dtype=torch.int64))
    if finished.history[finished.kept].number:
        return Stage(finished, heads, model.outputs(splits.val, model.network[:-1]))
    features = Features(model, finished.recipe, memo)
    return Stage(finished, heads, features.of(splits.val), features.key)


def second_stage(first: Stage, splits: TrainingSplits, distributed: Distributed, memo: Memo) -> list[Stage]:
    """The larger network, if the run may choose and the first makes enough mistakes for a gain to show."""
    checkpoint, images = first.checkpoint, splits.held_out
    if not checkpoint.recipe.prefer:
        return []
    wrong = answers(checkpoint.card, first.probabilities()) != truth_matrix(images.samples, checkpoint.card)
    if (mistakes := int(wrong.any(axis=1).sum())) < MISTAKES_TO_SHOW_A_GAIN and checkpoint.recipe.prefer == "speed":
        note(f"No larger network is tried: with {mistakes} held-out images wrong, none could show a gain.")
        return []
    planned = plan_second(checkpoint)
    model = DeviceModel(planned.network(), planned.recipe, distributed)
    return [fit_head(planned, splits, model, Features(model, planned.recipe, memo))]


def note_leak(stage: Stage, splits: TrainingSplits) -> None:
    """Add a finding if cross-validation that ignores near-duplicates would state a clearly higher accuracy."""
    train, card = splits.train, stage.checkpoint.card
    if splits.folds is None or not repeated_shots([sample.group for sample in train.samples]):
        return
    features, truths = stage.features[: len(train)], truth_matrix(train.samples, card)
    at_random = deal(train.grouped(range(len(train))), stage.checkpoint.recipe.seed)
    *_, heads = cross_validated_head(features, train.targets, len(card.labels), at_random, PENALTIES[2:3])
    leaky = probabilities_of(heads.logits(features), card.multi_label).numpy()
    flattered, held = (
        (answers(card, each) == truths).all(axis=1).mean() for each in (leaky, stage.probabilities()[: len(train)])
    )
    if flattered - held >= NOTABLE_GAP:
        splits.findings.append(
            f"With near-duplicates on both sides of a split, {stage.name} would seem to get {flattered:.1%} of the "
            f"{len(train):,} images right. With them kept together it gets {held:.1%}."
        )
        note(splits.findings[-1])


def _fitted(planned: Checkpoint, result: Score, splits: TrainingSplits, seconds: float) -> Epoch:
    how = "validated" if splits.folds is None else f"cross-validated in {len(set(splits.folds))} folds"
    note(f"Head fitted on the features of {planned.recipe.arch} and {how}, {seconds:.0f} s")
    return Epoch.of(0, None, result, seconds)
