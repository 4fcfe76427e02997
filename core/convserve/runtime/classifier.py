"""A model file, loaded and checked, that turns images into ranked labels."""

import contextlib
import copy
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self, overload

import numpy as np
from PIL import Image

from convserve.cpus import cpu_budget
from convserve.errors import ImageError, ModelError, NotAModelFileError
from convserve.files import stamp_of
from convserve.imaging.decode import MAX_MEGAPIXELS, Pixels
from convserve.imaging.preprocess import ImageSource, to_pixels
from convserve.model.card import METADATA_KEY, ModelCard
from convserve.runtime.agreement import sample_pixels
from convserve.runtime.batch import process_batch
from convserve.runtime.devices import Device, Engine
from convserve.runtime.engines import choose_backend, seconds_per_image
from convserve.runtime.gpus import Gpus
from convserve.runtime.memory import release_freed_memory
from convserve.runtime.parallel import map_in_order
from convserve.runtime.session import OnnxRuntimeSession, Probabilities, Session

BUNDLED_MODEL = Path(__file__).parents[1] / "bundled" / "cifar10.onnx"

# Below this cost for one image, more threads save too little of a run to be worth a second session.
WORTH_THREADS_S = 0.001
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
    `cores` defaults to all that the process may use. `notes` explains what `auto` chose, where that may surprise.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = BUNDLED_MODEL,
        device: Device = "auto",
        cores: int | None = None,
        engine: Engine = "auto",
    ) -> None:
        self.path = Path(path)
        self.cores = cores or cpu_budget()
        self._stamp = stamp_of(self.path)
        reference, self.card = _open(self.path)
        samples = sample_pixels(self.card.resize)
        total = self._run(functools.partial(reference.run, free_scratch_memory=True), samples[:2]).sum(axis=1)
        if not np.allclose(total, 1, atol=0.01):
            raise ModelError(f"{self.path.name} gave probabilities that sum to {total[0]:.4g}, not 1")

        backend = choose_backend(self.path, self.card, reference, device, engine, self.cores)
        self.device, self.engine, self.notes = backend.device, backend.engine, backend.notes
        self._session, self._with_threads = backend.session, backend.with_threads
        self.precision = self._session.precision
        self.gpus = self._session if isinstance(self._session, Gpus) else None
        self.seconds_per_image = seconds_per_image([self._session], samples[:1], 0.03)[0]
        self.batch_size = max(2, min(MAX_BATCH, int(BATCH_WORK_S / self.seconds_per_image)))
        self._decoding_turn, self._decodes_are_quick = threading.Lock(), False

    def with_cores(self, cores: int) -> Self:
        """The same loaded model, for a process that has only this many cores."""
        other = copy.copy(self)
        other.cores = cores
        vars(other).pop("_wide_session", None)
        return other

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
        outcomes = self.score(images, lambda image: to_pixels(image, self.card.resize, max_megapixels))
        while some := list(itertools.islice(outcomes, self.batch_size)):
            rows = [outcome for outcome in some if not isinstance(outcome, ImageError)]
            rankings = iter(self.rank(np.array(rows), top_k) if rows else ())
            yield from (outcome if isinstance(outcome, ImageError) else next(rankings) for outcome in some)

    def score(
        self, images: Sequence[ImageSource], decode: Callable[[ImageSource], Pixels] | None = None
    ) -> Iterator[Probabilities | ImageError]:
        """Each image's float32 [classes], or what `decode` finds wrong with it, in order.

        It uses every core, in bounded memory.
        """
        decode = decode or functools.partial(to_pixels, rule=self.card.resize)
        if len(images) == 1:
            return iter(self._score_batch(images, decode, alone=True))
        size = max(1, min(self.batch_size, len(images) // (4 * self.threads)))
        batches = (images[start : start + size] for start in range(0, len(images), size))
        scored = map_in_order(lambda batch: self._score_batch(batch, decode), batches, self.threads)
        return itertools.chain.from_iterable(scored)

    def run(self, pixels: Pixels, alone: bool = False) -> Probabilities:
        """uint8 [N, H, W, C] to float32 [N, classes], always finite.

        It uses one core, as that gives most images a second when every core has its own batch. With `alone` the
        caller has nothing else to run, and this run takes all cores.
        """
        spread = alone and self.cores > 1 and self.seconds_per_image >= WORTH_THREADS_S and self._wide_session.done()
        return self._run((self._wide_session.result() if spread else self._session).run, pixels)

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
        self.run(sample_pixels(self.card.resize)[:1], alone=True)
        if self.gpus:
            self.gpus.warm_up()

    def file_is_unchanged(self) -> bool:
        """Whether `path` still holds the model that was loaded."""
        return stamp_of(self.path) == self._stamp

    @functools.cached_property
    def _wide_session(self) -> Future[Session]:
        """Engines fix the thread count for each session, so a lone run needs a second one. No run waits for it.

        One session for both would serve 7 to 20% fewer images a second under load.
        """

        def open_wide() -> Session:
            if self._with_threads and self.file_is_unchanged():
                with contextlib.suppress(ModelError, OSError, MemoryError):  # lone runs then stay on one core
                    session = self._with_threads(self.cores)
                    session.run(sample_pixels(self.card.resize)[:1])
                    if self.file_is_unchanged():
                        return session
            return self._session

        opener = ThreadPoolExecutor(1, "wide-session")
        opening = opener.submit(open_wide)
        opening.add_done_callback(lambda _: release_freed_memory())
        opener.shutdown(wait=False)
        return opening

    def _score_batch(
        self, images: Sequence[ImageSource], decode: Callable[[ImageSource], Pixels], alone: bool = False
    ) -> list[Probabilities | ImageError]:
        with contextlib.ExitStack() as decoding:
            if self._decodes_are_quick:
                decoding.enter_context(self._decoding_turn)

            def run(pixels: Pixels) -> Probabilities:
                decoding.close()
                return self.run(pixels, alone)

            result = process_batch(images, decode, run)
        self._decodes_are_quick = sum(result.decode_s) < QUICK_DECODE_S * len(images)
        outcomes: list[Probabilities | ImageError] = []
        for outcome in result.outcomes:
            if not isinstance(outcome, np.ndarray | ImageError):
                raise outcome
            outcomes.append(outcome)
        return outcomes

    def _run(self, run: Callable[[Pixels], Probabilities], pixels: Pixels) -> Probabilities:
        try:
            probabilities = run(pixels)
        except ModelError as error:
            raise ModelError(f"{self.path.name} failed to run: {error}") from None
        if probabilities.shape != (len(pixels), len(self.card.labels)):
            raise ModelError(
                f"{self.path.name} gave an output of shape {list(probabilities.shape)} "
                f"for {len(pixels)} images and {len(self.card.labels)} labels"
            )
        if not np.isfinite(probabilities).all():
            raise ModelError(f"{self.path.name} gave a probability that is not a finite number")
        return probabilities


def _open(path: Path) -> tuple[OnnxRuntimeSession, ModelCard]:
    try:
        session = OnnxRuntimeSession(path)
        if METADATA_KEY not in session.metadata:
            raise NotAModelFileError(f"{path} has no convserve model card")
    except NotAModelFileError as error:
        from convserve.model.export_advice import export_advice  # it needs onnx, which a server otherwise does without

        raise ModelError(f"{error}; {export_advice(path)}") from None
    return session, ModelCard.from_metadata(session.metadata, path)
