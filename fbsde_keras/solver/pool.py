"""Running batches of paths side by side, since XLA keeps one batch on one core."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

WORKERS = min(4, os.cpu_count() or 1)
JOBS_AT_ONCE = 12  # Between two looks at whether a signal has come.


def side_by_side(
    function: Callable[[Any], Any], jobs: Iterable[Any], pause: Callable[[], None] = lambda: None
) -> Iterator[Any]:
    """Like `map`. `pause` is called every few jobs."""
    jobs = list(jobs)
    with ThreadPoolExecutor(WORKERS) as pool:
        for first in range(0, len(jobs), JOBS_AT_ONCE):
            pause()
            yield from pool.map(function, jobs[first : first + JOBS_AT_ONCE])
