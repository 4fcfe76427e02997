"""How the load changes over a run."""

from collections.abc import Callable
from typing import Literal

Shape = Literal["steady", "ramp", "spike", "soak"]

SOAK_CLIMB = 0.05  # of the run
SPIKE = (0.4, 0.6)

# The share of the peak load, given the share of the run that has passed.
LEVELS: dict[Shape, Callable[[float], float]] = {
    "steady": lambda passed: 1.0,
    "ramp": lambda passed: passed,
    "spike": lambda passed: 1.0 if SPIKE[0] <= passed < SPIKE[1] else 0.2,
    "soak": lambda passed: min(1.0, passed / SOAK_CLIMB),
}
# The part of the run that is at the peak, or for a ramp within a tenth of it.
PEAKS: dict[Shape, tuple[float, float]] = {"steady": (0, 1), "ramp": (0.9, 1), "spike": SPIKE, "soak": (SOAK_CLIMB, 1)}
DEFAULT_DURATION_S: dict[Shape, float] = {"steady": 10, "ramp": 60, "spike": 60, "soak": 1800}
