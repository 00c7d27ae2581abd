"""Random numbers as a pure function of (seed, path, stream, position).

A path is then the same in any batch, on any device or replica, compiled or not, and after a
restart. The function is the SplitMix64 finaliser (Steele, Lea and Flood, 2014), which XLA
vectorises: a normal costs under a third of one from TensorFlow's stateless samplers.
"""

import math

import numpy as np
import tensorflow as tf

from fbsde_keras.runtime import Tensor

# The first path number of each use, so that no two uses share paths. Users' own start at 0.
TRAINING, PILOT, AUDIT, ESTIMATE, SURFACE, SCORE, SIMULATION, SCOUT, DUAL, VALIDATION = (
    k << 48 for k in range(1, 11)
)

# Streams: each use of random numbers within a path has its own. The estimate's checks take those
# from SPARE on, and each jump family takes four from JUMPS on.
START, BROWNIAN, SPARE, BRIDGE, PUSH, PROPOSAL, READING, JUMPS = 0, 1, 2, 12, 13, 14, 15, 16
SCATTER = BRIDGE - 1

_STRIDE = 0x9E3779B97F4A7C15


def _word(value: Tensor) -> Tensor:
    return tf.cast(value, tf.uint64) if tf.is_tensor(value) else tf.constant(value, tf.uint64)


def _top(bits: Tensor, count: int) -> Tensor:
    return tf.bitwise.right_shift(bits, _word(64 - count))


def _mix(key: Tensor, position: Tensor) -> Tensor:
    z = key + _word(position) * _word(_STRIDE)
    z = tf.bitwise.bitwise_xor(z, _top(z, 34)) * _word(0xBF58476D1CE4E5B9)
    z = tf.bitwise.bitwise_xor(z, _top(z, 37)) * _word(0x94D049BB133111EB)
    return tf.bitwise.bitwise_xor(z, _top(z, 33))


class Noise:
    """The random numbers of a batch of paths, in named streams.

    `at` is a draw's place in its stream. A scalar gives [B, width]. A place for each number,
    [B * width], gives them flat, which a loop should prefer: XLA doesn't vectorise a last axis as
    short as 5 or 10, and a normal then costs seven times as much.
    """

    def __init__(self, seed: Tensor, paths: Tensor, dtype: str) -> None:
        self.dtype = dtype
        self.batch = paths.shape[0]
        self._keys = _mix(_mix(_word(0), seed + 1), paths)[:, None]

    def bits(self, stream: int, at: Tensor, width: int) -> Tensor:
        columns = np.arange(width, dtype=np.uint64) + np.uint64((stream + 1) << 52)
        keys, at = self._keys + columns * np.uint64(_STRIDE), _word(at)
        return _mix(tf.reshape(keys, [-1]) if at.shape.rank else keys, at * _word(width))

    def uniform(self, stream: int, at: Tensor, width: int) -> Tensor:
        """In (0, 1), and symmetric about a half."""
        digits, integer = (23, tf.int32) if self.dtype == "float32" else (52, tf.int64)
        whole = tf.cast(_top(self.bits(stream, at, width), digits), integer)
        return (tf.cast(whole, self.dtype) + 0.5) * 2.0**-digits

    def normal(self, stream: int, at: Tensor, width: int) -> Tensor:
        return tf.math.erfinv(2 * self.uniform(stream, at, width) - 1) * math.sqrt(2)

    def exponential(self, stream: int, at: Tensor, width: int) -> Tensor:
        """With mean 1. Small values keep their relative precision, and so do rare jumps."""
        whole = tf.cast(_top(self.bits(stream, at, width), 63), tf.int64)
        fraction = (tf.cast(whole, self.dtype) + 0.5) * 2.0**-63
        return -tf.math.log1p(-fraction * (1 - float(np.finfo(self.dtype).eps)))

    def choice(self, stream: int, at: Tensor, width: int, alias: tuple[Tensor, Tensor]) -> Tensor:
        """Indices drawn from an `alias_table`."""
        thresholds, others = alias
        bits, digits = self.bits(stream, at, width), others.shape[0].bit_length() - 1
        column = tf.cast(_top(bits, digits), tf.int32)
        stays = tf.cast(tf.bitwise.bitwise_and(bits, _word(2**40 - 1)), tf.int64)
        return tf.where(stays < tf.gather(thresholds, column), column, tf.gather(others, column))

    def beside_choice(self, stream: int, at: Tensor, width: int) -> Tensor:
        """In (-1/2, 1/2), from the bits that `choice` leaves unused in any table under 2^16."""
        bits = tf.bitwise.bitwise_and(_top(self.bits(stream, at, width), 24), _word(255))
        return (tf.cast(tf.cast(bits, tf.int32), self.dtype) - 127.5) / 256
