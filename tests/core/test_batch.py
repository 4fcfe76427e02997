import threading

import numpy as np

from convserve.errors import ImageError, ModelError
from convserve.runtime.batch import process_batch
from convserve.runtime.parallel import map_in_order


def test_each_failure_stays_with_its_own_image():
    def decode(level):
        if level < 0:
            raise ImageError(str(level))
        return np.full((1, 1, 1), level, np.uint8)

    def run(pixels):
        if (pixels == 13).any():
            raise ModelError("unlucky")
        return pixels.reshape(-1, 1) / 2

    result = process_batch([-1, 2, 13, -4, 6], decode, run)
    assert [str(outcome) for outcome in result.outcomes] == ["-1", "[1.]", "unlucky", "-4", "[3.]"]
    assert (len(result.decode_s), result.inferred) == (5, 3)


def test_results_keep_their_order_and_work_runs_only_a_little_ahead():
    taken, second_is_done = [], threading.Event()

    def work(number):
        if number == 0:
            assert second_is_done.wait(30)
        second_is_done.set()
        return -number

    results = map_in_order(work, (taken.append(number) or number for number in range(100)), threads=2)
    assert (next(results), len(taken)) == (0, 4)
    assert list(results) == [-number for number in range(1, 100)]
