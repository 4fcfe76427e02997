"""A thread for each GPU, which runs whatever the decoding threads have made ready as one batch."""

import contextlib
import functools
import itertools
import operator
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from convserve.errors import ModelError, one_line
from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME
from convserve.runtime.batch import run_isolating
from convserve.runtime.outputs import Outputs, Want
from convserve.runtime.session import InferenceSession, Session, fetches

# A GPU plans its convolutions anew for each shape that it meets, so batches are padded to these few.
BATCH_SIZES = (1, 4, 16, 32)


class _Job(NamedTuple):
    pixels: Pixels
    want: Want
    answer: Future[Outputs]


class Gpus(Session):
    """One session for each GPU. `infer` may be called from any number of threads."""

    def __init__(
        self, sessions: Sequence[InferenceSession], shape: tuple[int, int, int], precision: str = "fp32"
    ) -> None:
        self._sessions, self._shape, self.precision = sessions, shape, precision
        self._fetches = fetches(sessions[0])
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
                self._run_blank(session, size)
        self._run_sizes.clear()

    def infer(self, pixels: Pixels, want: Want = Want.ANSWER) -> Outputs:
        most = BATCH_SIZES[-1]
        jobs = [_Job(pixels[start : start + most], want, Future()) for start in range(0, len(pixels), most)]
        for job in jobs:
            self._jobs.append(job)
            self._threads.submit(self._take_turn)
        return Outputs.concatenate([job.answer.result() for job in jobs])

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
        def run_joined(some: Sequence[_Job]) -> list[Outputs]:
            names = self._fetches[functools.reduce(operator.or_, (job.want for job in some))]
            outputs = _run_padded(session, names, [job.pixels for job in some])
            edges = [0, *itertools.accumulate(len(job.pixels) for job in some)]
            self._run_sizes.append(edges[-1])
            return [outputs.rows(*span, job.want) for job, span in zip(some, itertools.pairwise(edges), strict=True)]

        for job, outcome in zip(jobs, run_isolating(run_joined, jobs), strict=True):
            if isinstance(outcome, Exception):
                self.lost = not self._works(session)
                job.answer.set_exception(outcome)
            else:
                job.answer.set_result(outcome)

    def _works(self, session: InferenceSession) -> bool:
        with contextlib.suppress(ModelError):
            self._run_blank(session, 1)
            return True
        return False

    def _run_blank(self, session: InferenceSession, size: int) -> None:
        _run_padded(session, self._fetches[Want.ANSWER], [np.zeros((size, *self._shape), np.uint8)])


def _run_padded(session: InferenceSession, names: Sequence[str], parts: Sequence[Pixels]) -> Outputs:
    """The outputs called `names`. Their last rows may be padding."""
    try:
        pixels = np.concatenate(parts)
        size = next(size for size in BATCH_SIZES if size >= len(pixels))
        padded = np.resize(pixels, (size, *pixels.shape[1:])) if size > len(pixels) else pixels
        binding = session.io_binding()
        binding.bind_cpu_input(INPUT_NAME, padded)  # copies the bytes, a quarter of what floats would be, to the GPU
        for name in names:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        return Outputs.named(names[1:], binding.copy_outputs_to_cpu())
    except Exception as error:  # onnxruntime's errors share no base class
        raise ModelError(one_line(error)) from None
