"""What becomes of a contract along a path: what is still held, and when and why it ended."""

from typing import NamedTuple

import tensorflow as tf

from fbsde_keras.problem.contract import NO_EVENT, Passage
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.schedule import EXIT
from fbsde_keras.runtime import Tensor


class Life(NamedTuple):
    """The contracts on a batch of paths. One is open until nothing is held of any component.

    Attributes:
        held: What the owner of each component now holds of each one, [B, n, n]. An `Exercise` whose
            payoff reads `s.y` turns one component into another.
        ended: When the contract ended, or else the horizon, [B, 1].
        reason: The number of the event that ended it, or `NO_EVENT`, [B, 1].
        x, y: At the latest node that it reached, before the events there.
    """

    held: Tensor
    ended: Tensor
    reason: Tensor
    x: Tensor
    y: Tensor

    @classmethod
    def at_start(cls, equation: Equation, batch: int) -> "Life":
        x, y = (tf.zeros([batch, size], equation.dtype) for size in (equation.d, equation.n))
        held, ended = equation.rows.identity(batch, equation.dtype), x[:, :1] + equation.end.tensor
        return cls(held, ended, tf.fill([batch, 1], NO_EVENT), x, y)

    @property
    def is_open(self) -> Tensor:
        """[B, 1]."""
        return tf.reduce_any(self.held != 0, [1, 2])[:, None]

    def worth(self, values: Tensor) -> Tensor:
        """Of what is held, from an amount for each component, [B, n]."""
        return tf.reduce_sum(tf.math.multiply_no_nan(values[:, None], self.held), 2)

    def through(self, equation: Equation, passage: Passage, y: Tensor) -> "Life":
        """After a node's events, where the continuation value is y."""
        contract, was_open = equation.contract, self.is_open
        assert contract is not None
        rule, reason = contract.rule(passage, y), tf.fill(self.reason.shape, NO_EVENT)
        for k, stage in reversed(passage.stages.items()):
            event = contract.events[k]
            if event.kind == EXIT or k in rule:
                ends = tf.reduce_any(rule.get(k, stage.applies), 1, keepdims=True)
                if "y" in event.value.reads:  # It may only swap components, so an Exit comes first.
                    ends &= reason == NO_EVENT
                reason = tf.where(ends, event.number, reason)
        after = self._replace(held=equation.rows.product(self.held, contract.kept(passage, y)))
        ends = was_open & ~after.is_open
        return Life(
            after.held,
            tf.where(ends, passage.arrival.t, self.ended),
            tf.where(ends, reason, self.reason),
            tf.where(was_open, passage.arrival.x, self.x),
            tf.where(was_open, contract.before(passage, y), self.y),
        )
