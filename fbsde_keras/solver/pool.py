"""Running batches of paths side by side: on every core, and on every replica of a strategy."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.simulate.jumps import RateError

THREADS = os.cpu_count() or 1  # XLA keeps one batch on one core.
JOBS_AHEAD = 3  # For each thread, so that none waits while a slow job's result is awaited.
# Between two exchanges of results. Each worker then waits for the slowest, for about one job.
JOBS_PER_EXCHANGE = 96
Pause = Callable[[], None]


def side_by_side(
    function: Callable[[Any], Any], jobs: Iterable[Any], pause: Pause = lambda: None
) -> Iterator[Any]:
    """Like `map`. `pause` is called between jobs."""
    running: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(THREADS) as pool:
        try:
            for job in jobs:
                pause()
                running.append(pool.submit(function, job))
                if len(running) >= JOBS_AHEAD * THREADS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def shared(
    strategy: Any, function: Callable[[Any], Array], jobs: Iterable[Any], pause: Pause
) -> Iterator[Array]:
    """The same, with each job run by one replica. Every worker gets all results, in order.

    The results must be arrays of one shape.
    """
    devices, remaining = strategy.extended.worker_devices, iter(jobs)
    replicas = strategy.num_replicas_in_sync

    def on_device(placed: tuple[str, Any]) -> Array:
        with tf.device(placed[0]):
            return function(placed[1])

    def here(own: list[Any]) -> Iterator[Array]:
        return side_by_side(on_device, zip(itertools.cycle(devices), own), pause)

    workers = replicas // len(devices)
    if workers == 1:
        yield from here(list(remaining))
        return
    first_replica = strategy.experimental_local_results(
        strategy.run(lambda: tf.distribute.get_replica_context().replica_id_in_sync_group)
    )[0]
    worker = int(first_replica) // len(devices)
    while due := list(itertools.islice(remaining, JOBS_PER_EXCHANGE * workers)):
        if len(due) < workers:
            yield from here(due)
            continue
        own, found = np.array_split(range(len(due)), workers)[worker], None
        with contextlib.suppress(DivergenceError, RateError):
            found = np.array(list(here([due[index] for index in own])), float)
        if _gathered(strategy, np.array([found is None], float)).any():
            yield from here(due)  # Each worker then meets the same error.
        else:
            yield from _gathered(strategy, found)


def _gathered(strategy: Any, rows: Any) -> Array:
    """Each worker's rows in turn. Only the first of its replicas brings any."""
    parts = iter([rows, *[rows[:0]] * (len(strategy.extended.worker_devices) - 1)])
    values = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant(next(parts))
    )
    return strategy.gather(values, 0).numpy()
