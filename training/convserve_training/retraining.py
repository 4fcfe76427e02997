"""The plan of a run that starts from an earlier one: its classes, its network and what it has learnt."""

import dataclasses
import math
from pathlib import Path

from convserve.datasets import Dataset, label_names
from convserve.datasets.samples import some
from convserve.errors import DataError
from convserve.terminal import note
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import TrainOptions
from convserve_training.data.splits import training_samples
from convserve_training.planning import plan

EPOCH_SHARE = 0.25  # of the earlier run's epochs, for a network that goes on from its weights


def load_earlier(run: Path) -> Checkpoint:
    earlier = Checkpoint.load(run)
    if earlier.roles is None or earlier.progress < 1:
        why = "has not finished" if earlier.progress < 1 else "does not record which images it held out"
        raise DataError(f"{run} {why}; first run `convserve train ITS_DATA --out {run} --resume`")
    return earlier


def plan_from(earlier: Checkpoint, dataset: Dataset, options: TrainOptions, processes: int) -> Checkpoint:
    """Options that are not given are those of `earlier`."""
    old, labels = earlier.recipe, earlier.card.labels
    if absent := sorted(set(labels) - set(label_names(training_samples(dataset)))):
        raise DataError(
            f"the data has no training image of {some(absent)}, which the earlier run knows; give its data beside the "
            "new, or leave out --from to drop a class"
        )
    inherited = old.model_dump(include={"resize", "flip", "precision", "seed", "target"})
    same_network = options.arch in (None, old.arch) and options.pretrained in (None, old.pretrained)
    if same_network := same_network and (options.prefer is None or old.prefer is not None):
        choice = {"prefer"} if old.prefer and not options.arch else {"arch"}
        inherited |= old.model_dump(include={"pretrained", "size", *choice})
    given = {name: value for name, value in dataclasses.asdict(options).items() if value is not None}
    planned = plan(dataset, TrainOptions(**inherited | given), processes, labels)
    planned = dataclasses.replace(planned, earlier_roles=earlier.roles)
    if new := planned.card.labels[len(labels) :]:
        note(f"The {len(labels):,} earlier classes keep their indices, and {some(new)} follow.")
    if not same_network or (planned.card.resize, planned.recipe.depths) != (earlier.card.resize, old.depths):
        return planned

    trained = earlier.history[earlier.kept].number
    changes: dict[str, object] = {"warm": old.warm or trained > 0, "mean": old.mean, "std": old.std}
    if options.epochs is None and options.minutes is None:
        changes["epochs"] = trained if old.warm else math.ceil(EPOCH_SHARE * trained)
    if changes["warm"]:
        for name, weight in earlier.weights.items():  # the head's first rows are those of the earlier classes
            planned.weights[name].zero_()[tuple(map(slice, weight.shape))] = weight
    return dataclasses.replace(planned, recipe=planned.recipe.model_copy(update=changes))
