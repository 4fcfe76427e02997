"""What a model gives for a batch of images, and which of it a caller wants."""

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.model.card import DISTANCE_NAME, EMBEDDING_NAME, OUTPUT_NAME

Floats = NDArray[np.float32]
Probabilities = Floats


class Want(enum.IntFlag):
    ANSWER = 1  # the probabilities, and the distance if the model has one
    EMBEDDING = 2

    def extras(self, offered: Collection[str]) -> list[str]:
        """The names of the optional outputs to fetch, from a graph that has those `offered`."""
        wanted = ((DISTANCE_NAME, Want.ANSWER), (EMBEDDING_NAME, Want.EMBEDDING))
        return [name for name, flag in wanted if flag in self and name in offered]


EVERYTHING = Want.ANSWER | Want.EMBEDDING
WANTS = (Want.ANSWER, Want.EMBEDDING, EVERYTHING)


class Outputs(NamedTuple):
    """Each field is named as its graph output is, and has a row for each image."""

    probabilities: Probabilities  # [N, classes]. Where no answer is wanted, a cascade may give its first stage's.
    distance: Floats | None = None  # [N]
    embedding: Floats | None = None  # [N, features]

    @classmethod
    def named(cls, extras: Sequence[str], values: Sequence[Floats]) -> "Outputs":
        """From a graph's first output, followed by those called `extras`."""
        return cls(values[0], **dict(zip(extras, values[1:], strict=True))) if extras else cls(values[0])

    @classmethod
    def concatenate(cls, parts: Sequence["Outputs"]) -> "Outputs":
        """It has the outputs that all `parts` have."""
        if len(parts) == 1:
            return parts[0]
        columns = zip(*parts, strict=True)
        return cls._make(None if any(part is None for part in column) else np.concatenate(column) for column in columns)

    def rows(self, start: int, stop: int, want: Want = EVERYTHING) -> "Outputs":
        extras = want.extras([name for name, values in self._asdict().items() if values is not None])
        return Outputs.named(extras, [getattr(self, name)[start:stop] for name in (OUTPUT_NAME, *extras)])
