"""A thread for each GPU, which runs whatever the decoding threads have made ready as one batch."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from convserve.errors import ModelError, one_line
from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME, OUTPUT_NAME
from convserve.runtime.batch import run_isolating
from convserve.runtime.session import InferenceSession, Probabilities

# A GPU plans its convolutions anew for each shape that it meets, so batches are padded to these few.
BATCH_SIZES = (1, 4, 16, 32)


class _Job(NamedTuple):
    pixels: Pixels
    answer: Future[Probabilities]


class Gpus:
    """One session for each GPU. `run` may be called from any number of threads."""

    def __init__(
        self, sessions: Sequence[InferenceSession], shape: tuple[int, int, int], precision: str = "fp32"
    ) -> None:
        self._sessions, self._shape, self.precision = sessions, shape, precision
        self._free: SimpleQueue[InferenceSession] = SimpleQueue()
        for session in sessions:
            self._free.put(session)
        self._threads = ThreadPoolExecutor(len(sessions), "gpu")
        self._jobs: deque[_Job] = deque()
        self._taking = threading.Lock()
        self._run_sizes: deque[int] = deque(maxlen=4096)
        self.lost = False  # a GPU can no longer run anything

    def warm_up(self) -> None:
        """Before any other use."""
        for session in self._sessions:
            for size in BATCH_SIZES:
                _run_padded(session, [np.zeros((size, *self._shape), np.uint8)])
        self._run_sizes.clear()

    def run(self, pixels: Pixels) -> Probabilities:
        most = BATCH_SIZES[-1]
        jobs = [_Job(pixels[start : start + most], Future()) for start in range(0, len(pixels), most)]
        for job in jobs:
            self._jobs.append(job)
            self._threads.submit(self._take_turn)
        return np.concatenate([job.answer.result() for job in jobs])

    def take_run_sizes(self) -> Iterator[int]:
        """The number of images in each run since the last call, without padding."""
        while self._run_sizes:
            yield self._run_sizes.popleft()

    def _take_turn(self) -> None:
        jobs: list[_Job] = []
        with self._taking:
            room = BATCH_SIZES[-1]
            while self._jobs and len(self._jobs[0].pixels) <= room:
                jobs.append(self._jobs.popleft())
                room -= len(jobs[-1].pixels)
        if jobs:  # else an earlier turn has taken this one's job along
            session = self._free.get()
            self._answer(session, jobs)
            self._free.put(session)

    def _answer(self, session: InferenceSession, jobs: list[_Job]) -> None:
        def run_joined(some: Sequence[_Job]) -> list[Probabilities]:
            rows = _run_padded(session, [job.pixels for job in some])
            self._run_sizes.append(len(rows))
            return np.split(rows, np.cumsum([len(job.pixels) for job in some[:-1]], dtype=int))

        for job, outcome in zip(jobs, run_isolating(run_joined, jobs), strict=True):
            if isinstance(outcome, Exception):
                self.lost = not self._works(session)
                job.answer.set_exception(outcome)
            else:
                job.answer.set_result(outcome)

    def _works(self, session: InferenceSession) -> bool:
        with contextlib.suppress(ModelError):
            _run_padded(session, [np.zeros((1, *self._shape), np.uint8)])
            return True
        return False


def _run_padded(session: InferenceSession, parts: Sequence[Pixels]) -> Probabilities:
    try:
        pixels = np.concatenate(parts)
        size = next(size for size in BATCH_SIZES if size >= len(pixels))
        padded = np.resize(pixels, (size, *pixels.shape[1:])) if size > len(pixels) else pixels
        binding = session.io_binding()
        binding.bind_cpu_input(INPUT_NAME, padded)  # copies the bytes, a quarter of what floats would be, to the GPU
        binding.bind_output(OUTPUT_NAME)
        session.run_with_iobinding(binding)
        probabilities: Probabilities = binding.copy_outputs_to_cpu()[0]
    except Exception as error:  # onnxruntime's errors share no base class
        raise ModelError(one_line(error)) from None
    return probabilities[: len(pixels)]
