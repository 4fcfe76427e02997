"""How many processes serve, and how they share the cores."""

import math
from collections.abc import Sequence

from convserve_service.models.store import Entry
from convserve_service.settings import SettingsError

# How long a web-sized JPEG's request holds Python's GIL, whatever the model. `py-spy record --gil` on a
# saturated process of an AMD Zen 5 gave 0.34 ms with MobileNetV3 and 0.35 ms with ResNet-18.
GIL_S = 0.00035
# Of the time, if decoding took none. On two cores, this is about where one process catches up with two.
MOST_GIL_SHARE = 0.5


def process_count(entries: Sequence[Entry], cores: int, asked: int | None) -> int:
    """As few as leave the GIL mostly free, since each has its own queues and its own copy of every model.

    For that reason too, the slowest model decides.
    """
    on_cpu = all(entry.device == "cpu" for entry in entries)
    if asked and asked > 1 and not on_cpu:
        raise SettingsError(f"--workers is {asked}, but more than 1 needs --device cpu")
    if asked or not on_cpu:
        return asked or 1
    request_s = GIL_S + max(entry.seconds_per_image for entry in entries)
    return math.ceil(cores / max(1, int(MOST_GIL_SHARE * request_s / GIL_S)))


def cores_of(worker: int, workers: int, cores: int) -> int:
    """The first workers get what is left over."""
    return max(1, len(range(worker, cores, workers)))
