"""The datasets that the Keras model reads: batches of path numbers, all of one size."""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array, brief, finite_array, whole

FRESH = -1  # In place of a path number: the next path that the model has not seen.
FILLER = -2  # And this, less a path number: a repeat that only fills up the last batch.


def fresh(size: Any, count: Any) -> Any:
    """`count` batches of new paths."""
    batch = np.full(whole("batch_size", size, 1, 2**27), FRESH, np.int64)
    return tf.data.Dataset.from_tensors(batch).repeat(whole("steps_per_epoch", count))


def fixed(paths: Any, size: Any, shuffle_seed: int | None = None) -> Any:
    """Each of a fixed set of paths once; in a new order on each pass, if given a seed."""
    chosen = numbers(paths)
    size = min(whole("batch_size", size), len(chosen))
    data = tf.data.Dataset.from_tensor_slices(chosen)
    if shuffle_seed is not None:
        data = data.shuffle(len(chosen), seed=shuffle_seed + 1)
    filler = tf.data.Dataset.from_tensor_slices(FILLER - chosen[: -len(chosen) % size])
    return data.concatenate(filler).batch(size, drop_remainder=True)


def numbers(paths: Any) -> Array:
    """The path numbers that a count, or a list of them, stands for."""
    given = finite_array("x", paths)
    if given.ndim == 0:
        return np.arange(whole("x", given.item(), 1, 2**27))
    if given.ndim != 1 or not given.size or (given % 1).any() or (given < 0).any():
        raise ValueError(
            f"x must be a count of paths or a list of their numbers; got {brief(paths)}."
        )
    return given.astype(np.int64)
