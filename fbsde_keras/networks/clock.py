"""Time as the blocks read it, where coefficients break, spike or cycle."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.timeline import MOST_DATES, PATTERNS, Timeline

PIECES = MOST_DATES + 1
CLOCK_INPUTS = PATTERNS  # For each block.


class Clock(keras.layers.Layer):
    """The business time that is left, and the coefficients' patterns, as functions of t.

    With these inputs a smooth block can follow a payment that lasts five days, or a control that
    changes on a date. The table is a weight, so that saved blocks keep the time they learned in.
    """

    def __init__(self, timeline: Timeline) -> None:
        super().__init__(dtype=timeline.dtype, name="clock")
        self._horizon, table = timeline.times[-1], _table(timeline)
        self.table = self.add_weight(
            table.shape, lambda *_, **__: table, trainable=False, name="table"
        )
        self.built = True

    def read(self, t: Tensor) -> Tensor:
        """Times [G, 1] to the business time left, the levels and the integrals, side by side."""
        ends, pace, steps, ramps = tf.split(self.table.value, [1, 1, PATTERNS, 1 + PATTERNS], 1)
        to_come = tf.transpose(ends) - t
        left, integrals = tf.split(
            tf.clip_by_value(to_come * tf.transpose(pace), 0, 1) @ ramps, [1, PATTERNS], 1
        )
        return tf.concat([left, tf.cast(to_come > 0, t.dtype) @ steps, integrals], 1)

    def load_own_variables(self, store: Any) -> None:
        """As in Keras, but weights from format 1 have no clock: they read calendar time."""
        if len(store.keys()):
            super().load_own_variables(store)
        else:
            self.table.assign(_table(Timeline.uniform(self._horizon, self.dtype)))


def _table(timeline: Timeline) -> Array:
    """For each piece of time: its end, 1 / its length, and how far each output falls over it."""
    nodes = timeline.without_events.grid(PIECES).nodes
    levels, integrals = np.zeros((PIECES, PATTERNS)), np.zeros((PIECES + 1, PATTERNS))
    if timeline.patterns is not None:
        cells = np.searchsorted(timeline.times, (nodes[:-1] + nodes[1:]) / 2) - 1
        levels = timeline.patterns[cells, :PATTERNS]
        series = timeline.patterns[:, PATTERNS:].T
        integrals = np.column_stack([np.interp(nodes, timeline.times[1:], each) for each in series])
    columns = [
        nodes[1:],
        1 / np.diff(nodes),
        -np.diff(levels, axis=0, append=levels[-1:]),
        np.diff(timeline.elapsed(nodes)),
        -np.diff(integrals, axis=0),
    ]
    return np.column_stack(columns).astype(timeline.dtype)
