"""A model file, loaded and checked, that turns images into ranked labels."""

import contextlib
import copy
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar, overload

import numpy as np
from PIL import Image

from convserve.cpus import cpu_budget
from convserve.decisions.rule import decide
from convserve.errors import DataError, ImageError, ModelError, NotAModelFileError, UnavailableViewError
from convserve.files import stamp_of
from convserve.imaging.decode import MAX_MEGAPIXELS, Pixels
from convserve.imaging.preprocess import ImageSource, to_pixels
from convserve.model.card import METADATA_KEY, ModelCard
from convserve.model.paths import model_file
from convserve.runtime.agreement import sample_pixels
from convserve.runtime.answer import Answer as Answer
from convserve.runtime.answer import Answers, answers_from, named
from convserve.runtime.answer import Prediction as Prediction
from convserve.runtime.batch import process_batch
from convserve.runtime.devices import Device, Engine
from convserve.runtime.engines import choose_backend, seconds_per_image
from convserve.runtime.gpus import Gpus
from convserve.runtime.memory import release_freed_memory
from convserve.runtime.output_checks import check_outputs, check_probabilities
from convserve.runtime.outputs import EVERYTHING, Floats, Outputs, Probabilities, Want
from convserve.runtime.parallel import map_in_order
from convserve.runtime.session import OnnxRuntimeSession, Session

R = TypeVar("R")
Decode = Callable[[ImageSource], Pixels]

BUNDLED_MODEL = Path(__file__).parents[1] / "bundled" / "cifar10.onnx"

# Below this cost for one image, more threads save too little of a run to be worth a second session.
WORTH_THREADS_S = 0.001
# A batch holds about this much work, so that one thread never hoards images while another is free.
BATCH_WORK_S = 0.15
MAX_BATCH = 32
# Below this, threads that decode at once mostly hand the GIL to and fro, so they take turns, a batch each.
QUICK_DECODE_S = 0.00008
_ONE_IMAGE = (bytes, bytearray, memoryview, str, os.PathLike, Image.Image)


class Images(Protocol):
    """A list, or anything else that knows its length."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[ImageSource]: ...


class Classifier:
    """A convserve model file, or the one in a run folder, ready to use. With no path, the bundled CIFAR-10 model.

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
        self.path = model_file(path)
        self.cores = cores or cpu_budget()
        self._name, self._stamp = self.path.name, stamp_of(self.path)
        reference, self.card = _open(self.path)
        samples = sample_pixels(self.card.resize)
        outputs = self._checked(functools.partial(reference.infer, free_scratch_memory=True), samples[:2], EVERYTHING)
        check_probabilities(outputs.probabilities, self.card, self._name)
        self.has_distance = outputs.distance is not None
        self.embedding_size: int | None = None if outputs.embedding is None else outputs.embedding.shape[1]

        backend = choose_backend(self.path, self.card, reference, device, engine, self.cores)
        self.device, self.engine, self.notes = backend.device, backend.engine, backend.notes
        self._session, self._with_threads = backend.session, backend.with_threads
        self.precision, self.group = self._session.precision, self._session.group
        self.gpus = self._session if isinstance(self._session, Gpus) else None
        self.seconds_per_image = seconds_per_image([self._session], samples[:1], 0.03)[0]
        self.batch_size = self.in_whole_groups(max(2, min(MAX_BATCH, int(BATCH_WORK_S / self.seconds_per_image))))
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

    def in_whole_groups(self, size: int) -> int:
        """The largest batch up to `size` that leaves no image outside the engine's groups, if it has room for one."""
        return size // self.group * self.group or size

    @overload
    def predict(  # type: ignore[overload-overlap]
        self, images: ImageSource, top_k: int = 5, min_confidence: float | None = None, *, keep_going: bool = False
    ) -> Answer: ...
    @overload
    def predict(
        self,
        images: Iterable[ImageSource],
        top_k: int = 5,
        min_confidence: float | None = None,
        *,
        keep_going: bool = False,
    ) -> Answers: ...
    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        top_k: int = 5,
        min_confidence: float | None = None,
        *,
        keep_going: bool = False,
    ) -> Answer | Answers:
        """The `top_k` likeliest classes of one image, or of each of many, with its `decision` and `labels`.

        An image is a path, encoded bytes, a binary file, a Pillow image or uint8 pixels. A folder or an archive stands
        for all of its images. The first bad one raises ImageError; with `keep_going` its answer is empty, and has an
        `error`. `min_confidence` takes the place of the model's own cut between `accept` and `review`.
        """
        if top_k < 1:
            raise ValueError(f"top_k is {top_k}; it must be at least 1")
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise ValueError(f"min_confidence is {min_confidence}; it must be from 0 to 1")
        paths, sources, is_one = _gather(images)
        outcomes = self.answers(sources, None, top_k, min_confidence)
        answers = Answers(map(named, paths, outcomes if keep_going else _raising(paths, outcomes)))
        return answers[0] if is_one else answers

    def embed(self, images: ImageSource | Iterable[ImageSource]) -> Floats:
        """float32 [features] of length 1 for one image, or [N, features] for many. It takes what `predict` takes."""
        size, (paths, sources, is_one) = self.need_embedding(), _gather(images)
        rows = self._map(sources, None, Want.EMBEDDING, lambda outputs: np.asarray(outputs.embedding))
        return np.array(list(_raising(paths, rows)), np.float32).reshape(size if is_one else (-1, size))

    def need_embedding(self) -> int:
        """The size of an embedding. Raises, with the remedy, if the file has none."""
        if self.embedding_size is None:
            raise UnavailableViewError(
                f"{self._name} has no embedding output; `convserve export` adds one to a model that has pooled "
                "features, so export it again"
            )
        return self.embedding_size

    def classify(
        self,
        images: Images,
        top_k: int,
        max_megapixels: float = MAX_MEGAPIXELS,
        min_confidence: float | None = None,
        want: Want = Want.ANSWER,
    ) -> Iterator[Answer | ImageError]:
        """As `answers`, within a limit on each image's size."""
        decode = functools.partial(to_pixels, rule=self.card.resize, max_megapixels=max_megapixels)
        return self.answers(images, decode, top_k, min_confidence, want)

    def answers(
        self,
        images: Images,
        decode: Decode | None = None,
        top_k: int = 1,
        min_confidence: float | None = None,
        want: Want = Want.ANSWER,
    ) -> Iterator[Answer | ImageError]:
        """Each image's answer, or what `decode` finds wrong with it, in order. It uses all cores, in bounded memory."""
        return self._map(images, decode, want, lambda outputs: self.answer(outputs, top_k, min_confidence))

    def score(
        self, images: Sequence[ImageSource], decode: Decode | None = None
    ) -> Iterator[Probabilities | ImageError]:
        """As `answers`, but only float32 [classes]."""
        return self._map(images, decode, Want.ANSWER, lambda outputs: outputs.probabilities)

    def infer(self, pixels: Pixels, want: Want = Want.ANSWER, alone: bool = False) -> Outputs:
        """uint8 [N, H, W, C] to the model's outputs, always finite.

        It uses one core, as that gives most images a second when every core has its own batch. With `alone` the
        caller has nothing else to run, and this run takes all cores.
        """
        spread = alone and self.cores > 1 and self.seconds_per_image >= WORTH_THREADS_S and self._wide_session.done()
        return self._checked((self._wide_session.result() if spread else self._session).infer, pixels, want)

    def run(self, pixels: Pixels, alone: bool = False) -> Probabilities:
        """As `infer`, but only float32 [N, classes]."""
        return self.infer(pixels, Want.ANSWER, alone).probabilities

    def answer(self, outputs: Outputs, top_k: int, min_confidence: float | None = None) -> list[Answer]:
        """Rank and decide each row of what `infer` gave."""
        return answers_from(self.card, outputs, top_k, min_confidence)

    def rank(self, probabilities: Probabilities, top_k: int) -> list[list[Prediction]]:
        """The `top_k` best of each row of float32 [N, classes]."""
        return [list(answer) for answer in self.answer(Outputs(probabilities), top_k)]

    def decide(self, answer: Answer, min_confidence: float | None) -> Answer:
        """A copy of `answer`, with the decision that another cut gives."""
        other = copy.copy(answer)
        distances = None if answer.distance is None else np.array([answer.distance], np.float32)
        other.decision = decide(self.card, answer.probabilities[None], distances, min_confidence)[0].decision
        return other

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

    def _map(
        self, images: Images, decode: Decode | None, want: Want, rows: Callable[[Outputs], Iterable[R]]
    ) -> Iterator[R | ImageError]:
        """`rows` turns the outputs of a batch into a result for each of its images."""
        decode, alone = decode or functools.partial(to_pixels, rule=self.card.resize), len(images) == 1

        def process(batch: Sequence[ImageSource]) -> list[R | ImageError]:
            return self._process(batch, decode, lambda pixels: rows(self.infer(pixels, want, alone)))

        if alone:
            return iter(process(list(images)))
        size = self.in_whole_groups(max(1, min(self.batch_size, len(images) // (4 * self.threads))))
        remaining = iter(images)
        batches = iter(lambda: list(itertools.islice(remaining, size)), [])
        return itertools.chain.from_iterable(map_in_order(process, batches, self.threads))

    def _process(
        self, images: Sequence[ImageSource], decode: Decode, run: Callable[[Pixels], Iterable[R]]
    ) -> list[R | ImageError]:
        with contextlib.ExitStack() as decoding:
            if self._decodes_are_quick:
                decoding.enter_context(self._decoding_turn)

            def run_decoded(pixels: Pixels) -> Iterable[R]:
                decoding.close()
                return run(pixels)

            result = process_batch(images, decode, run_decoded)
        self._decodes_are_quick = sum(result.decode_s) < QUICK_DECODE_S * len(images)
        outcomes: list[R | ImageError] = []
        for outcome in result.outcomes:
            if isinstance(outcome, Exception) and not isinstance(outcome, ImageError):
                raise outcome
            outcomes.append(outcome)
        return outcomes

    def _checked(self, infer: Callable[[Pixels, Want], Outputs], pixels: Pixels, want: Want) -> Outputs:
        try:
            outputs = infer(pixels, want)
        except ModelError as error:
            raise ModelError(f"{self._name} failed to run: {error}") from None
        check_outputs(outputs, len(pixels), self.card, self._name)
        if (embedding := outputs.embedding) is not None:  # bf16 and fp16 leave its length off in the third digit
            embedding /= np.maximum(np.linalg.norm(embedding, axis=1, keepdims=True), 1e-12)
        return outputs


def _gather(images: Any) -> tuple[list[str | None], list[ImageSource], bool]:
    """The path, if any, and the source of each image that a user gives, and whether that was one image alone."""
    from convserve.datasets.file_lists import files_of  # which a server does without

    is_one, paths, sources = _is_one_image(images), list[str | None](), list[ImageSource]()
    for image in [images] if is_one else images:
        path = os.fsdecode(image) if isinstance(image, str | os.PathLike) else None
        if not (found := [(path, image)] if path is None else list(files_of(path))) and is_one:
            raise DataError(f"there are no images in {path}")
        is_one = is_one and found[0][0] == path
        paths += (name for name, _ in found)
        sources += (source for _, source in found)
    return paths, sources, is_one


def _raising(paths: Sequence[str | None], outcomes: Iterable[R | ImageError]) -> Iterator[R]:
    for position, (path, outcome) in enumerate(zip(paths, outcomes, strict=True)):
        if isinstance(outcome, ImageError):
            raise type(outcome)(f"{path or f'image {position}'}: {outcome}")
        yield outcome


def _is_one_image(images: object) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim < 4
    return isinstance(images, _ONE_IMAGE) or hasattr(images, "read")


def _open(path: Path) -> tuple[OnnxRuntimeSession, ModelCard]:
    try:
        session = OnnxRuntimeSession(path)
        if METADATA_KEY not in session.metadata:
            raise NotAModelFileError(f"{path} has no convserve model card")
    except NotAModelFileError as error:
        from convserve.model.export_advice import export_advice  # it needs onnx, which a server otherwise does without

        raise ModelError(f"{error}; {export_advice(path)}") from None
    return session, ModelCard.from_metadata(session.metadata, path)
