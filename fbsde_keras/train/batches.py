"""The datasets that the Keras model reads: batches of path numbers, all of one size."""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array, brief, finite_array, positive, whole
from fbsde_keras.simulate.noise import VALIDATION

FRESH = -1  # In place of a path number: the next path that the model has not seen.
FILLER = -2  # And this, less a path number: a repeat that only fills up the last batch.
USUAL_SIZE = 256


def fresh(size: Any, count: Any) -> Any:
    """`count` batches of new paths."""
    batch = np.full(_checked(size), FRESH, np.int64)
    return tf.data.Dataset.from_tensors(batch).repeat(whole("steps_per_epoch", count))


def fixed(paths: Any, size: Any, shuffle_seed: int | None = None, first: int = 0) -> Any:
    """Each of a fixed set of paths once; in a new order on each pass, if given a seed.

    A count stands for the numbers from `first` on. A dataset keeps its own order.
    """
    if isinstance(paths, tf.data.Dataset):
        return _evened(paths, size)
    chosen = _numbers(paths, first)
    data = tf.data.Dataset.from_tensor_slices(chosen)
    if shuffle_seed is not None:
        data = data.shuffle(len(chosen), seed=shuffle_seed + 1)
    return _evened(data, min(_checked(size), len(chosen)))


def unseen(paths: Any, size: Any) -> Any:
    """The same, but a count stands for paths that no training draws."""
    return fixed(paths, size, first=VALIDATION)


def split(paths: Any, share: Any) -> tuple[Array, Array]:
    """The paths to train on, and the last `share` of them to validate on."""
    if paths is None or isinstance(paths, tf.data.Dataset):
        raise ValueError(
            "validation_split needs x to be a count of paths or a list of their numbers. "
            "Give validation_data instead."
        )
    chosen = _numbers(paths, 0)
    kept = int(len(chosen) * (1 - positive("validation_split", share)))
    if not 0 < kept < len(chosen):
        raise ValueError(f"validation_split must leave paths on both sides; got {brief(share)}.")
    return chosen[:kept], chosen[kept:]


def counted(data: Any) -> Array:
    """Which of a dataset's paths are no filler."""
    return np.concatenate([batch > FILLER for batch in data.as_numpy_iterator()])


def _evened(data: Any, size: Any) -> Any:
    """In batches of one known size, which XLA needs. Short ones are filled up."""
    spec = data.element_spec
    if not (isinstance(spec, tf.TensorSpec) and spec.dtype.is_integer and spec.shape.rank < 2):
        raise ValueError(f"A dataset must hold path numbers, or batches of them; got {spec}.")
    if spec.shape.rank and spec.shape[0] and spec.dtype == tf.int64:
        return data
    if spec.shape.rank:
        size = max((len(batch) for batch in data.take(1)), default=0)
        data = data.rebatch(_checked(size))
    else:
        data = data.batch(_checked(size))
    places = np.arange(_checked(size), dtype=np.int32)

    def filled(batch: Any) -> Any:
        repeated = tf.gather(tf.cast(batch, tf.int64), places % tf.size(batch))
        return tf.where(places < tf.size(batch), repeated, FILLER - repeated)

    return data.map(tf.autograph.experimental.do_not_convert(filled))


def _checked(size: Any) -> int:
    return USUAL_SIZE if size is None else whole("batch_size", size, 1, 2**27)


def _numbers(paths: Any, first: int) -> Array:
    given = finite_array("x", paths)
    if given.ndim == 0:
        return first + np.arange(whole("x", given.item(), 1, 2**27))
    if given.ndim != 1 or not given.size or (given % 1).any() or (given < 0).any():
        raise ValueError(
            f"x must be a count of paths or a list of their numbers; got {brief(paths)}."
        )
    return given.astype(np.int64)
