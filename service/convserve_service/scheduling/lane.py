"""The work on one batch: decode each image, run the model, rank. It may run on any thread."""

import functools
import logging
import threading
from collections.abc import Callable

from convserve.errors import ConvserveError, ModelError
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from convserve.runtime.answer import Answer
from convserve.runtime.batch import BatchResult, process_batch
from convserve.runtime.classifier import Classifier
from convserve.runtime.outputs import Outputs, Want
from convserve_service.errors import InternalError, OverloadedError
from convserve_service.scheduling.memory_budget import Lease, MemoryBudget
from convserve_service.settings import Settings

logger = logging.getLogger("convserve")


Input = bytes | Pixels  # an encoded image; or pixels, which the model gets as they are if they have its size
Outcome = Answer | ConvserveError  # an answer is at least as long as its request asked


class Decoder:
    """Decodes within the limit on pixels and the memory budget."""

    def __init__(self, settings: Settings, budget: MemoryBudget) -> None:
        self._max_megapixels = settings.max_megapixels
        self._budget, self._wait_s = budget, settings.queue_timeout_s

    def decode(self, rule: ResizeRule, tiny: bool, image: Input) -> Pixels:
        """A `tiny` image needs no room in the budget, so it never waits."""
        if not isinstance(image, bytes) and image.shape == rule.shape:
            return image
        if tiny:
            return to_pixels(image, rule, self._max_megapixels)
        with Lease(self._budget, self._wait_s) as lease:
            return to_pixels(image, rule, self._max_megapixels, lambda size, _: lease.grow_to(size))


class Lanes:
    """What the lanes of one process share. `is_alone` tells whether the batch under way is all the work there is."""

    def __init__(self, decoder: Decoder, is_alone: Callable[[], bool]) -> None:
        self._decoder, self._is_alone = decoder, is_alone
        self._all_cores = threading.Lock()

    def process(
        self, classifier: Classifier, images: list[Input], top_k: int, want: Want, tiny: bool
    ) -> tuple[list[Outcome], BatchResult]:
        """Each image's outcome, and what the stages took. It raises nothing, as no fault may cost us an answer."""
        try:
            decode = functools.partial(self._decoder.decode, classifier.card.resize, tiny)
            result = process_batch(
                images, decode, lambda pixels: classifier.answer(self._infer(classifier, pixels, want), top_k)
            )
            return [as_answer(each) if isinstance(each, Exception) else each for each in result.outcomes], result
        except BaseException as error:  # the resizer's panics are not Exceptions
            return [as_answer(error)] * len(images), BatchResult([], [], 0, 0)

    def _infer(self, classifier: Classifier, pixels: Pixels, want: Want) -> Outputs:
        if not classifier.gpus:
            # A lone run takes every core. A newcomer waits for it, as sharing the cores would slow both by more.
            with self._all_cores:
                if self._is_alone():
                    return classifier.infer(pixels, want, alone=True)
        return classifier.infer(pixels, want)


def as_answer(error: BaseException) -> ConvserveError:
    """What the client is told. A fault that is ours is logged."""
    if isinstance(error, MemoryError):
        return OverloadedError("the server is out of memory; try again shortly")
    if not isinstance(error, ConvserveError):
        logger.error("work on an image failed unexpectedly", exc_info=error)
        return InternalError()
    if error.code == ModelError.code:
        logger.error("%s", error)
    # A traceback would keep the image's bytes and pixels alive until the next garbage collection.
    error.__context__ = None
    return error.with_traceback(None)
