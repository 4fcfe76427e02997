"""How the load changes over a run."""

from collections.abc import Callable
from typing import Literal

Shape = Literal["steady", "ramp", "spike", "soak"]

SOAK_CLIMB = 0.05  # of the run

# The share of the peak load, given the share of the run that has passed.
LEVELS: dict[Shape, Callable[[float], float]] = {
    "steady": lambda passed: 1.0,
    "ramp": lambda passed: passed,
    "spike": lambda passed: 1.0 if 0.4 <= passed < 0.6 else 0.2,
    "soak": lambda passed: min(1.0, passed / SOAK_CLIMB),
}
DEFAULT_DURATION_S: dict[Shape, float] = {"steady": 10, "ramp": 60, "spike": 60, "soak": 1800}
