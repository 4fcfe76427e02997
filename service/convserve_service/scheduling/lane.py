"""The work on one batch: decode each image, run the model, rank. It may run on any thread."""

import functools
import logging
import threading
from collections.abc import Callable

from convserve.errors import ConvserveError, ImageTooLargeError, ModelError
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from convserve.runtime.answer import Answer
from convserve.runtime.batch import BatchResult, process_batch
from convserve.runtime.classifier import Classifier
from convserve.runtime.outputs import Outputs, Want
from convserve_service.errors import InternalError, OutOfMemoryError, OverloadedError
from convserve_service.scheduling.clock import Clock
from convserve_service.scheduling.memory_budget import Lease, MemoryBudget
from convserve_service.scheduling.memory_plan import SMALL_DECODE_MB
from convserve_service.settings import Settings

LARGE_S = 0.05  # to decode one image, by its estimate
DECODING_S = 0.1  # for all the images of a batch, by the clock

logger = logging.getLogger("convserve")

Input = bytes | Pixels  # an encoded image; or pixels, which the model gets as they are if they have its size
Outcome = Answer | ConvserveError  # an answer is at least as long as its request asked


class Postponed(ConvserveError):
    """No answer yet: the image's batch has used up its time, and it goes into the next."""


class Large(Postponed):
    """It would hold up its batch, so it goes to the lanes for large images."""


class Decoder:
    """Decodes within the limit on pixels and the memory budget."""

    def __init__(self, settings: Settings, budget: MemoryBudget) -> None:
        self._max_megapixels, self._wait_s = settings.max_megapixels, settings.queue_timeout_s
        self.settings, self.budget = settings, budget

    def decode(self, rule: ResizeRule, image: Input, may_be_large: bool) -> Pixels:
        """Unless it `may_be_large`, this raises Large for an image that would take long, or must wait for memory."""

        def reserve(size: int, seconds: float) -> None:
            if self.settings.memory_mb and size > max(self.budget.limit, SMALL_DECODE_MB * 1e6):
                raise ImageTooLargeError(
                    f"an image of this size and format takes {size / 1e6:.0f} MB to decode; the limit is "
                    f"{self.budget.limit / 1e6:.0f} (--decode-budget-mb). Send it smaller, or as a baseline JPEG"
                )
            if seconds > LARGE_S and not may_be_large:
                raise Large
            try:
                lease.grow_to(size if size > SMALL_DECODE_MB * 1e6 else 0)
            except OverloadedError:
                if may_be_large:
                    raise
                raise Large from None

        if not isinstance(image, bytes) and image.shape == rule.shape:
            return image
        with Lease(self.budget, self._wait_s if may_be_large else 0) as lease:
            return to_pixels(image, rule, self._max_megapixels, reserve)

    def decode_tiny(self, rule: ResizeRule, image: Input) -> Pixels:
        return to_pixels(image, rule, self._max_megapixels) if isinstance(image, bytes) else image


class Lanes:
    """What the lanes of one process share. `is_alone` tells whether the batch under way is all the work there is."""

    def __init__(self, decoder: Decoder, clock: Clock, is_alone: Callable[[], bool]) -> None:
        self._decoder, self._clock, self._is_alone = decoder, clock, is_alone
        self._all_cores = threading.Lock()

    def process(
        self, classifier: Classifier, images: list[Input], top_k: int, want: Want, tiny: bool, large: bool
    ) -> tuple[list[Outcome], BatchResult[Answer]]:
        """Each image's outcome, and what the stages took. It raises nothing, as no fault may cost us an answer."""
        rule, deadline = classifier.card.resize, 0.0

        def decode_in_time(image: Input) -> Pixels:
            nonlocal deadline
            now = self._clock.now()
            deadline = deadline or now + DECODING_S
            if now > deadline:
                raise Postponed
            return self._decoder.decode(rule, image, large)

        try:
            decode = functools.partial(self._decoder.decode_tiny, rule) if tiny else decode_in_time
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
        return OutOfMemoryError()
    if not isinstance(error, ConvserveError):
        logger.error("work on an image failed unexpectedly", exc_info=error)
        return InternalError()
    if error.code == ModelError.code:
        logger.error("%s", error)
    # A traceback would keep the image's bytes and pixels alive until the next garbage collection.
    error.__context__ = None
    return error.with_traceback(None)
