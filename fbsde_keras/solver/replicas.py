"""What `solve` needs to know about a `tf.distribute` strategy."""

from typing import Any

import tensorflow as tf

STRATEGIES = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)


def check_strategy(strategy: Any) -> None:
    if tf.distribute.has_strategy():
        raise ValueError(
            "solve can't run inside strategy.scope(), since only some of its variables are shared. "
            "Call solve(problem, strategy=strategy) outside the scope, which it enters itself."
        )
    if strategy is not None and not isinstance(strategy, STRATEGIES):
        raise TypeError(
            "strategy must be a tf.distribute.MirroredStrategy or MultiWorkerMirroredStrategy; "
            f"got {type(strategy).__name__}."
        )


def is_chief(strategy: Any) -> bool:
    """Whether this process is the one that writes files."""
    return strategy is None or bool(strategy.extended.should_checkpoint)


def check_in_step(strategy: Any, iterations: int) -> None:
    """Refuses workers that would resume from different places, and so wait for ever."""
    if strategy is None:
        return
    counts = strategy.gather(strategy.run(lambda: tf.constant([float(iterations)])), 0).numpy()
    if (counts != iterations).any():
        raise ValueError(
            f"The workers found different iterations to resume at, {counts.astype(int).tolist()}. "
            "To resume, every worker must be able to read the chief's directory."
        )
