"""A model file, loaded and checked, that turns images into ranked labels."""

import contextlib
import itertools
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np
from PIL import Image

from convserve.cpus import cpu_budget
from convserve.errors import ImageError, ModelError
from convserve.files import stamp_of
from convserve.imaging.decode import MAX_MEGAPIXELS, Pixels
from convserve.imaging.preprocess import ImageSource, to_pixels
from convserve.model.card import INPUT_NAME, OUTPUT_NAME, ModelCard
from convserve.runtime.devices import Device, gpu_count
from convserve.runtime.gpus import Gpus
from convserve.runtime.session import (
    InferenceSession,
    Probabilities,
    device_of,
    one_line,
    open_session,
    then_free_scratch_memory,
)

BUNDLED_MODEL = Path(__file__).parents[1] / "bundled" / "cifar10.onnx"

# Below this cost for one image, waking more threads for a run takes longer than they save.
LIGHT_MODEL_S = 0.002
# A batch holds about this much work, so that one thread never hoards images while another is free.
BATCH_WORK_S = 0.15
MAX_BATCH = 32
# Below this, threads that decode at once mostly hand the GIL to and fro, so they take turns, a batch each.
QUICK_DECODE_S = 0.00008


@dataclass
class Prediction:
    index: int
    label: str
    probability: float


class Classifier:
    """A convserve model file, ready to use. With no path, the bundled CIFAR-10 model.

    Loading runs the model and checks its output, so a Classifier that exists works. It may be shared by threads.
    `cores` defaults to all that the process may use.
    """

    def __init__(
        self, path: str | os.PathLike[str] = BUNDLED_MODEL, device: Device = "auto", cores: int | None = None
    ) -> None:
        self.path = Path(path)
        self.cores = cores or cpu_budget()
        self._stamp = stamp_of(self.path)
        self._session = open_session(self.path, device, threads=1)
        self.device = device_of(self._session)
        self.card = ModelCard.from_metadata(self._session.get_modelmeta().custom_metadata_map, self.path)
        self.gpus: Gpus | None = None
        if self.device != "cpu":
            others = [open_session(self.path, self.device, gpu=gpu) for gpu in range(1, gpu_count(self.device))]
            self.gpus = Gpus([self._session, *others], self.card.resize.shape)
        self.seconds_per_image = self._check()
        self._decoding_turn, self._decodes_are_quick = threading.Lock(), False
        self.is_light = not self.gpus and self.seconds_per_image < LIGHT_MODEL_S
        self.batch_size = max(2, min(MAX_BATCH, int(BATCH_WORK_S / self.seconds_per_image)))

    @property
    def threads(self) -> int:
        """Threads that keep it busy. One that waits for a GPU leaves its core to a second, which decodes ahead."""
        return self.cores * (2 if self.gpus else 1)

    @overload
    def predict(self, images: ImageSource, top_k: int = 5) -> list[Prediction]: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, images: Iterable[ImageSource], top_k: int = 5) -> list[list[Prediction]]: ...
    def predict(
        self, images: ImageSource | Iterable[ImageSource], top_k: int = 5
    ) -> list[Prediction] | list[list[Prediction]]:
        """The `top_k` likeliest classes of one image, or of each of many, best first.

        An image is encoded bytes, a path, a Pillow image or uint8 pixels. The first bad one raises ImageError.
        """
        if top_k < 1:
            raise ValueError(f"top_k is {top_k}; it must be at least 1")
        if isinstance(images, bytes | str | os.PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        ):
            return self.predict([images], top_k)[0]
        sources = list(images)
        ranked = []
        for position, (source, outcome) in enumerate(zip(sources, self.classify(sources, top_k), strict=True)):
            if isinstance(outcome, ImageError):
                name = source if isinstance(source, str | os.PathLike) else f"image {position}"
                raise type(outcome)(f"{name}: {outcome}")
            ranked.append(outcome)
        return ranked

    def classify(
        self, images: Sequence[ImageSource], top_k: int, max_megapixels: float = MAX_MEGAPIXELS
    ) -> Iterator[list[Prediction] | ImageError]:
        """As `score`, but ranked."""
        outcomes = self.score(images, max_megapixels)
        while some := list(itertools.islice(outcomes, self.batch_size)):
            rows = [outcome for outcome in some if not isinstance(outcome, ImageError)]
            rankings = iter(self.rank(np.array(rows), top_k) if rows else ())
            yield from (outcome if isinstance(outcome, ImageError) else next(rankings) for outcome in some)

    def score(
        self, images: Sequence[ImageSource], max_megapixels: float = MAX_MEGAPIXELS
    ) -> Iterator[Probabilities | ImageError]:
        """Each image's float32 [classes], or what is wrong with it, in order. Uses every core, in bounded memory."""
        if len(images) == 1:
            yield from self._score_batch(images, max_megapixels, alone=True)
            return
        size = max(1, min(self.batch_size, len(images) // (4 * self.threads)))
        with ThreadPoolExecutor(self.threads) as pool:
            starts = range(0, len(images), size)
            jobs = (pool.submit(self._score_batch, images[at : at + size], max_megapixels) for at in starts)
            ahead: deque[Future[list[Probabilities | ImageError]]] = deque(itertools.islice(jobs, 2 * self.threads))
            while ahead:
                yield from ahead.popleft().result()
                ahead.extend(itertools.islice(jobs, 1))

    def run(self, pixels: Pixels, alone: bool = False) -> Probabilities:
        """uint8 [N, H, W, C] to float32 [N, classes], always finite.

        It uses one core, as that gives most images a second when every core has its own batch. With `alone` the
        caller has nothing else to run, and this run takes all cores.
        """
        spread = alone and self.cores > 1 and not self.gpus and not self.is_light
        return self._run(self._wide_session if spread else self._session, pixels)

    def rank(self, probabilities: Probabilities, top_k: int) -> list[list[Prediction]]:
        """The `top_k` best of each row of float32 [N, classes]. Equal probabilities keep the labels' order."""
        order = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
        best = probabilities[np.arange(len(order))[:, None], order]
        labels = self.card.labels
        return [
            [Prediction(index, labels[index], value) for index, value in zip(indices, values, strict=True)]
            for indices, values in zip(order.tolist(), best.tolist(), strict=True)
        ]

    def warm_up(self) -> None:
        """Prepare what the first runs would otherwise have to. This starts threads."""
        self.run(self._noise(1), alone=True)
        if self.gpus:
            with self._as_model_error():
                self.gpus.warm_up()

    def file_is_unchanged(self) -> bool:
        """Whether `path` still holds the model that was loaded."""
        return stamp_of(self.path) == self._stamp

    @cached_property
    def _wide_session(self) -> InferenceSession:
        """onnxruntime fixes the thread count for each session, so a lone run needs a second one.

        One session for both would serve 7 to 20% fewer images a second under load.
        """
        return open_session(self.path, "cpu", threads=self.cores) if self.file_is_unchanged() else self._session

    def _score_batch(
        self, images: Sequence[ImageSource], max_megapixels: float, alone: bool = False
    ) -> list[Probabilities | ImageError]:
        decoded: list[Pixels | ImageError] = []
        with self._decoding_turn if self._decodes_are_quick else contextlib.nullcontext():
            started = time.perf_counter()
            for image in images:
                try:
                    decoded.append(to_pixels(image, self.card.resize, max_megapixels))
                except ImageError as error:
                    decoded.append(error)
            self._decodes_are_quick = time.perf_counter() - started < QUICK_DECODE_S * len(images)
        good = [pixels for pixels in decoded if not isinstance(pixels, ImageError)]
        rows = iter(self.run(np.array(good), alone) if good else ())
        return [outcome if isinstance(outcome, ImageError) else next(rows) for outcome in decoded]

    def _run(self, session: InferenceSession, pixels: Pixels, options: object = None) -> Probabilities:
        with self._as_model_error():
            probabilities: Probabilities = (
                self.gpus.run(pixels) if self.gpus else session.run([OUTPUT_NAME], {INPUT_NAME: pixels}, options)[0]
            )
        if probabilities.shape != (len(pixels), len(self.card.labels)):
            raise ModelError(
                f"{self.path.name} gave an output of shape {list(probabilities.shape)} "
                f"for {len(pixels)} images and {len(self.card.labels)} labels"
            )
        if not np.isfinite(probabilities).all():
            raise ModelError(f"{self.path.name} gave a probability that is not a finite number")
        return probabilities

    @contextlib.contextmanager
    def _as_model_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # onnxruntime's errors share no base class
            raise ModelError(f"{self.path.name} failed to run: {one_line(error)}") from None

    def _noise(self, count: int) -> Pixels:
        shape = (count, *self.card.resize.shape)
        return np.frombuffer(random.Random(0).randbytes(math.prod(shape)), np.uint8).reshape(shape)

    def _check(self) -> float:
        """Check the output on a batch of noise, and return the seconds that one image takes on one core."""
        noise = self._noise(2)
        total = self._run(self._session, noise, then_free_scratch_memory()).sum(axis=1)
        if not np.allclose(total, 1, atol=0.01):
            raise ModelError(f"{self.path.name} gave probabilities that sum to {total[0]:.4g}, not 1")
        times: list[float] = []
        while len(times) < 10 and sum(times) < 0.03:  # the fastest run is the one that nothing disturbed
            start = time.perf_counter()
            self._run(self._session, noise[:1])
            times.append(time.perf_counter() - start)
        return min(times)
