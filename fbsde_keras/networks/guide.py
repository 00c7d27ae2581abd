"""First guesses at u and Y from linear feedback around the best paths without noise."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.problem.equation import Equation
from fbsde_keras.runtime import Tensor


class Regulator(NamedTuple):
    """The solution of a linear-quadratic problem, as a path at J + 1 times.

    Attributes:
        value: Along the path, [J + 1].
        y, bend: Its gradient [J + 1, d] and its Hessian.
        u, gain: The control [J + 1, controls], and its gradient in x.
        rates: The fastest at which the feedback undoes a deviation, on each step, [J].
        y_units: The change in each component of Y that would move u by its own size, [d].
    """

    x: Array
    value: Array
    y: Array
    bend: Array
    u: Array
    gain: Array
    rates: Array
    y_units: Array


class Regulators(NamedTuple):
    """One for each peak of the objective, the best first.

    Where u steers against the noise at a quadratic cost, exp(value / temperature) solves a linear
    equation. So the peaks' own add up, and each feedback counts by its share of that sum.
    """

    times: Array
    peaks: tuple[Regulator, ...]
    temperature: float


class Guess(NamedTuple):
    """u at the states, the part of it that is feedback, and Y as a function of copies of them."""

    u: Tensor
    feedback: Tensor
    y: Callable[[Tensor], Tensor]


class Guide(keras.layers.Layer):
    """Reads `Regulators` at any time. Its table is a weight, as a `Clock`'s is."""

    def __init__(self, equation: Equation, regulators: Regulators) -> None:
        super().__init__(dtype=equation.dtype, name="guide")
        (times, peaks, self._temperature), self._equation = regulators, equation
        tables = []
        for peak in peaks:
            sizes = np.linalg.norm(peak.bend, axis=(1, 2)) + 1e-300
            # What is not linear in g fades as the feedback does, and in any case by t = 0.
            kept = np.minimum(sizes / sizes[-1], times / times[-1])
            columns = times, kept, peak.x, peak.value - peaks[0].value, *peak[2:6]
            parts = [np.reshape(each, (len(times), -1)) for each in columns]
            tables.append(np.hstack(parts))
        self._widths, table = (
            [part.shape[1] for part in parts],
            np.stack(tables, 1).astype(self.dtype),
        )
        self.table = self.add_weight(
            table.shape, lambda *_, **__: table, trainable=False, name="table"
        )
        self.built = True

    def read(self, t: Tensor, x: Tensor) -> Guess:
        """For states [B, d] in G equal runs, at the times [G, 1]."""
        table = self.table.value
        place = tf.reduce_sum(tf.cast(t >= table[1:-1, 0, 0], tf.int32), 1)
        before, after = tf.gather(table, place), tf.gather(table, place + 1)
        start, end = before[:, :1, :1], after[:, :1, :1]
        now = before + tf.math.divide_no_nan(t[:, None] - start, end - start) * (after - before)

        def y(x: Tensor) -> Tensor:
            linear, kept, _, _ = self._mixed(now, x)
            return linear + kept * (self._equation.final(x) - self._mixed(table[-1:], x)[0])

        _, _, level, feedback = self._mixed(now, x)
        return Guess(level + feedback, feedback, y)

    def _mixed(self, rows: Tensor, x: Tensor) -> list[Tensor]:
        """Y, the part of g's bends that is kept, u on the path and its feedback; [B, .] each."""
        (groups, peaks, _), d = rows.shape, self._equation.d
        _, kept, centre, value, y, bend, u, gain = tf.split(rows[:, :, None], self._widths, 3)
        away = tf.reshape(x, [groups, 1, -1, d]) - centre
        change, feedback = (
            tf.matmul(away, tf.reshape(slope, [groups, peaks, -1, d]), transpose_b=True)
            for slope in (bend, gain)
        )
        value += tf.reduce_sum((y + change / 2) * away, 3, keepdims=True)
        shares = tf.nn.softmax(value / self._temperature, 1) if peaks > 1 else tf.ones_like(value)
        parts = y + change, kept, u, feedback
        return [tf.reshape(tf.reduce_sum(shares * v, 1), [x.shape[0], -1]) for v in parts]
