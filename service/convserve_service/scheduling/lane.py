"""The work on one batch: decode each image, run the model, rank. It may run on any thread."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np
from pydantic import BaseModel

from convserve.errors import ConvserveError, ModelError
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.runtime.classifier import Classifier, Prediction
from convserve.runtime.session import Probabilities
from convserve_service.errors import InternalError, OverloadedError
from convserve_service.scheduling.memory_budget import Lease, MemoryBudget
from convserve_service.settings import Settings

Input = bytes | Pixels  # an encoded image; or pixels, which the model gets as they are if they have its size
View = Callable[[Pixels], BaseModel]  # work on one image's pixels that takes the place of a plain prediction
Outcome = list[Prediction] | Probabilities | BaseModel | ConvserveError

logger = logging.getLogger("convserve")


@dataclass
class BatchResult:
    outcomes: list[Outcome]  # one for each image, in order
    probabilities: dict[int, Probabilities] = field(default_factory=dict)  # by position, beside each ranking
    decode_s: list[float] = field(default_factory=list)
    inference_s: float = 0
    inferred: int = 0  # images that reached the model


class Lanes:
    """What the lanes of one process share."""

    def __init__(self, settings: Settings, decode_budget: MemoryBudget) -> None:
        self._max_megapixels = settings.max_megapixels
        self._budget, self._budget_wait_s = decode_budget, settings.queue_timeout_s
        self._all_cores = threading.Lock()
        self.lone_batch = False  # kept up to date by the batcher: one batch is under way, and none is waiting

    def process(
        self, classifier: Classifier, images: list[Input], top_k: int, tiny: bool, view: View | None = None
    ) -> BatchResult:
        """Whatever goes wrong with an image becomes that image's outcome. `tiny` ones need no memory budget."""
        result = BatchResult([[]] * len(images))
        decoded: dict[int, Pixels] = {}
        rule = classifier.card.resize
        mark = perf_counter()
        for position, data in enumerate(images):
            try:
                if not isinstance(data, bytes) and data.shape == rule.shape:
                    decoded[position] = data
                elif tiny:
                    decoded[position] = to_pixels(data, rule, self._max_megapixels)
                else:
                    with Lease(self._budget, self._budget_wait_s) as lease:
                        decoded[position] = to_pixels(data, rule, self._max_megapixels, lease.grow_to)
            except Exception as error:
                result.outcomes[position] = _as_outcome(error)
            mark, started = perf_counter(), mark
            result.decode_s.append(mark - started)
        if view:
            for position, pixels in decoded.items():
                try:
                    result.outcomes[position] = view(pixels)
                except Exception as error:
                    result.outcomes[position] = _as_outcome(error)
        elif decoded:
            self._infer(classifier, decoded, top_k, result)
            result.inference_s, result.inferred = perf_counter() - mark, len(decoded)
        return result

    def _infer(self, classifier: Classifier, decoded: dict[int, Pixels], top_k: int, result: BatchResult) -> None:
        try:
            probabilities = self._run(classifier, np.array(list(decoded.values())))
        except ModelError as error:
            for position, pixels in decoded.items():
                if len(decoded) > 1:  # find out which images are to blame
                    self._infer(classifier, {position: pixels}, top_k, result)
                else:
                    logger.error("%s", error)
                    result.outcomes[position] = _as_outcome(error)
            return
        for position, row, ranking in zip(decoded, probabilities, classifier.rank(probabilities, top_k), strict=True):
            result.outcomes[position], result.probabilities[position] = ranking, row

    def _run(self, classifier: Classifier, pixels: Pixels) -> Probabilities:
        if classifier.gpus:
            return classifier.run(pixels)
        # A lone run takes every core. A newcomer waits for it, as sharing the cores would slow both by more.
        with self._all_cores:
            if self.lone_batch:
                return classifier.run(pixels, alone=True)
        return classifier.run(pixels)


def _as_outcome(error: Exception) -> ConvserveError:
    if isinstance(error, MemoryError):
        return OverloadedError("the server is out of memory; try again shortly")
    if not isinstance(error, ConvserveError):
        logger.error("an image failed unexpectedly", exc_info=error)
        return InternalError()
    # A traceback would keep the image's bytes and pixels alive until the next garbage collection.
    error.__context__ = None
    return error.with_traceback(None)
