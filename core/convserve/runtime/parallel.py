"""Work on several threads, in order and in bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_in_order(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """As `Executor.map`, which would take every item at once. Two for each thread are under way or waiting."""
    with ThreadPoolExecutor(threads) as pool:
        jobs = (pool.submit(work, item) for item in items)
        ahead = deque(itertools.islice(jobs, 2 * threads))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(jobs, 1))
