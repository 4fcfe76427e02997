"""How much of a time budget the epochs may have."""

import time

from convserve.evaluation.shifts import DISTANCES_PX, images_tried
from convserve.terminal import note
from convserve_training.checkpoint import Checkpoint
from convserve_training.config import TrainOptions
from convserve_training.data.splits import TrainingSplits
from convserve_training.device_model import DeviceModel
from convserve_training.recipe import Recipe

# Rough costs of what follows the last epoch.
FINISHING_S = 4.0  # starting the exporter, drawing the report
EXPORT_S_PER_MODULE = 0.025
EXPORT_S_PER_MILLION_WEIGHTS = 0.1
SCORING_SLOWDOWN = 1.5  # onnxruntime in float32, against validation
DECODE_S = 0.0001
LEAST_SHARE = 0.1


def fit_to_clock(
    planned: Checkpoint, splits: TrainingSplits, model: DeviceModel, options: TrainOptions, started: float
) -> Recipe:
    """The recipe with the seconds that `minutes` leaves for the epochs. `started` is by time.monotonic."""
    recipe, budget_s = planned.recipe, 60 * (planned.recipe.minutes or 0)
    tried = images_tried(planned.card.resize)
    probe = splits.val.subset(list(range(min(len(splits.val), 2 * model.batch_size))))
    for _ in range(2):  # the first pass prepares kernels
        before = time.monotonic()
        model.outputs(probe)
    image_s = (time.monotonic() - before) / len(probe)
    scored = len(splits.scored or ()) + len(splits.val)
    scored += (1 + len(DISTANCES_PX)) * min(tried, scored)
    reserve_s = (
        FINISHING_S
        + EXPORT_S_PER_MODULE * len(list(model.network.modules()))
        + EXPORT_S_PER_MILLION_WEIGHTS * sum(weight.numel() for weight in model.network.parameters()) / 1e6
        + image_s * (len(splits.train) + 2 * len(splits.val) + SCORING_SLOWDOWN * scored)
        + DECODE_S * scored
    )
    overhead_s = time.monotonic() - started + reserve_s
    if overhead_s > (1 - LEAST_SHARE) * budget_s:
        note(f"Reading, exporting and scoring take about {overhead_s:.0f} s, so the run may overrun --minutes")
    seconds = max(budget_s - overhead_s, LEAST_SHARE * budget_s)
    steps = seconds / (3 * image_s * recipe.batch_size)  # backward costs twice what forward does
    is_given = options.learning_rate or options.epochs
    rate = recipe.learning_rate if is_given else planned.family.learning_rate(recipe.batch_size, steps)
    return recipe.model_copy(update={"training_s": seconds, "learning_rate": rate})
