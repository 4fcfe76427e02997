"""The work on one batch: decode each image and run the model, so that an image that fails does so alone."""

from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, Generic, NamedTuple

import numpy as np
from typing_extensions import TypeVar

from convserve.errors import ModelError
from convserve.imaging.decode import Pixels

T = TypeVar("T")
R = TypeVar("R", default=Any)


class BatchResult(NamedTuple, Generic[R]):
    outcomes: list[R | Exception]  # for each image, its result or what went wrong
    decode_s: list[float]  # for each image
    inference_s: float
    inferred: int  # images that reached the model


def process_batch(
    images: Sequence[T], decode: Callable[[T], Pixels], run: Callable[[Pixels], Iterable[R]]
) -> BatchResult[R]:
    """`decode` gives one image's uint8 [H, W, C], and `run` takes a stack of them and gives a result for each."""
    decoded, failures, decode_s = [], {}, []
    mark = perf_counter()
    for position, image in enumerate(images):
        try:
            decoded.append(decode(image))
        except Exception as error:
            failures[position] = error
        mark, started = perf_counter(), mark
        decode_s.append(mark - started)
    outcomes = run_isolating(lambda some: run(np.array(some)), decoded) if decoded else []
    while failures:  # emptied, as each one's traceback leads back here, and the cycle would keep the images alive
        position = next(iter(failures))
        outcomes.insert(position, failures.pop(position))
    return BatchResult(outcomes, decode_s, perf_counter() - mark, len(decoded))


def run_isolating(run: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> list[R | Exception]:
    """`run`'s result for each item. If it raises ModelError, they run one by one, to find those that are to blame."""
    try:
        return list(run(items))
    except ModelError as error:
        if len(items) == 1:
            return [error]
    return [outcome for item in items for outcome in run_isolating(run, [item])]
