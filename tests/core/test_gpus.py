"""The GPU lanes' logic, on CPU sessions. tests/service/test_webgpu.py runs it on a real GPU provider."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convserve.errors import ModelError
from convserve.runtime.gpus import BATCH_SIZES, Gpus
from convserve.runtime.session import open_session
from kit import colour_probabilities, wait_for


class Watched:
    """A real session that notes its batch sizes, waits for `go`, and refuses pure white."""

    def __init__(self, path):
        self._session, self.sizes, self.go, self.dead = open_session(path), [], threading.Event(), False
        self.get_outputs = self._session.get_outputs
        self.go.set()

    def io_binding(self):
        binding = self._session.io_binding()
        bind = binding.bind_cpu_input

        def bind_and_note(name, pixels):
            self.sizes.append(len(pixels))
            self.go.wait(30)
            if self.dead or pixels.max() == 255:
                raise RuntimeError("the device failed")
            bind(name, pixels)

        binding.bind_cpu_input = bind_and_note
        return binding

    def run_with_iobinding(self, binding):
        self._session.run_with_iobinding(binding)


def reds(*levels):
    return np.array([np.full((8, 8, 3), (level, 0, 0)) for level in levels], np.uint8)


def expected(*levels):
    return pytest.approx(np.array([colour_probabilities((level, 0, 0)) for level in levels]), 1e-4)


def test_a_gpu_only_ever_sees_the_sizes_that_were_warmed_up(colours):
    session = Watched(colours)
    gpus = Gpus([session], (8, 8, 3))
    gpus.warm_up()
    assert session.sizes == list(BATCH_SIZES)
    for count in range(1, 70):
        assert gpus.run(reds(*range(count))) == expected(*range(count))
    assert set(session.sizes) == set(BATCH_SIZES)


def test_every_gpu_works_and_what_waits_is_joined_into_one_batch(colours):
    sessions = [Watched(colours), Watched(colours)]
    gpus = Gpus(sessions, (8, 8, 3))
    with ThreadPoolExecutor(7) as callers:
        answers = []
        for level, session in enumerate(sessions):
            session.go.clear()
            answers.append(callers.submit(gpus.run, reds(level)))
            wait_for(lambda session=session: session.sizes)
        answers += [callers.submit(gpus.run, reds(level)) for level in range(2, 7)]
        wait_for(lambda: len(gpus._jobs) == 5)
        for session in sessions:
            session.go.set()
        assert np.concatenate([answer.result() for answer in answers]) == expected(*range(7))
    assert sorted(gpus.take_run_sizes()) == [1, 1, 5]


def test_a_failure_is_the_culprits_alone_unless_the_gpu_is_lost(colours):
    session = Watched(colours)
    gpus = Gpus([session], (8, 8, 3))
    session.go.clear()
    with ThreadPoolExecutor(3) as callers:
        callers.submit(gpus.run, reds(1))
        wait_for(lambda: session.sizes)
        good, bad = (callers.submit(gpus.run, reds(level)) for level in (9, 255))
        wait_for(lambda: len(gpus._jobs) == 2)
        session.go.set()
        assert (good.result(), str(bad.exception()), gpus.lost) == (expected(9), "the device failed", False)
    session.dead = True
    with pytest.raises(ModelError, match="the device failed"):
        gpus.run(reds(9))
    assert gpus.lost
