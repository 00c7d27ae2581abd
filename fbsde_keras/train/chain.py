"""How the steps of a training batch follow each other, through any events between them."""

import tensorflow as tf

from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.rollout import End


class Chain:
    """Carries amounts from later steps back to earlier ones. They are [steps, B * n].

    Nothing passes back through an `Exit`, nor through an `Exercise` that the learned rule takes.

    Attributes:
        running: 1 on the steps that a path takes, and 0 after its exit.
    """

    def __init__(self, scheme: Scheme, end: End, y: Tensor) -> None:
        """`y` is the value block's on each step, [steps * B, n]."""
        equation, self._end, self._y = scheme.equation, end, y
        self._batch, self._n, self._contract = scheme.batch, equation.n, equation.contract
        self._shape = [scheme.steps, scheme.batch * equation.n]
        self._values, self.running = y, 1.0
        if contract := self._contract:
            passages = contract.meet(end.records.arrival)
            self._values, self._slopes = (
                contract.before(passages, y),
                contract.response(passages, y),
            )
            self.running = self._flat(tf.ones_like(y) * tf.cast(passages.running, y.dtype))

    def misses(self, predicted: Tensor) -> Tensor:
        """The value that each step led to, less the `predicted` one [steps * B, n]."""
        return self._flat(self._following(self._values) - predicted) * self.running

    def ahead(self, amounts: Tensor) -> Tensor:
        """For each step, the sum of the later ones' amounts. It has no gradient."""
        if not self._contract:
            return tf.cumsum(amounts, exclusive=True, reverse=True)
        shape = [self._shape[0], self._batch, self._n]
        slopes = tf.reshape(self._slopes, [*shape, self._n])

        def back(later: Tensor, step: tuple[Tensor, Tensor]) -> Tensor:
            return _times(step[0], step[1] + later)

        amounts = tf.stop_gradient(tf.reshape(amounts, shape))
        sums = tf.scan(back, (slopes, amounts), tf.zeros_like(amounts[0]), reverse=True)
        return self._flat(tf.stop_gradient(tf.concat([sums[1:], tf.zeros_like(sums[:1])], 0)))

    def total(self, amounts: Tensor) -> Tensor:
        """The sum of all steps' amounts, [B, n]."""
        total = amounts[0] + self.ahead(amounts)[0] if self._contract else tf.reduce_sum(amounts, 0)
        return tf.reshape(total, [self._batch, self._n])

    def payoffs(self, gains: Tensor) -> Tensor:
        """What each path pays from each step on, given the driver's `gains`."""
        cash = self._values - (_times(self._slopes, self._y) if self._contract else self._y)
        amounts = gains + self._flat(self._following(cash))
        return amounts + self.ahead(amounts)

    def first_value(self, misses: Tensor) -> Tensor:
        """Samples of Y before the events at time 0, [B, n]."""
        return self._values[: self._batch] + _times(self._slopes[: self._batch], self.total(misses))

    def _following(self, values: Tensor) -> Tensor:
        return tf.concat([values[self._batch :], self._end.payoff], 0)

    def _flat(self, values: Tensor) -> Tensor:
        return tf.reshape(values, self._shape)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return tf.reduce_sum(matrices * vectors[:, None], 2)
