"""A first guess at Y that has no steps, where a payoff has them.

Y is a mean of payoffs, so it is smooth until the payoff is due. A smooth block can't take a step
back out of a guess that has one.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras.capture.blur import has_steps
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.layout import Loading
from fbsde_keras.problem.schedule import RESET
from fbsde_keras.runtime import Tensor, finite


def needs_blur(equation: Equation) -> bool:
    """Whether a payoff compares something of x, and a diffusion will smooth that."""
    if isinstance(equation, Adjoint) or not equation.m:
        return False
    events = equation.contract.events if equation.contract else ()
    last = equation.terms["terminal_reward" if equation.controls else "terminal"]
    payoffs = [last, *(e.value for e in events if e.kind != RESET)]
    return any(has_steps(term.graph) for term in payoffs)


class Blur(keras.layers.Layer):
    """Gives the equation as it looks through the diffusion that is still to come."""

    def __init__(self, equation: Equation) -> None:
        super().__init__(dtype=equation.dtype, name="blur")
        self._equation = equation
        self.strength = self.add_weight((), "ones", trainable=False, name="strength")
        self.built = True

    def over(self, left: Tensor, t: Tensor, x: Tensor) -> Equation:
        """For states that have the time `left`, [B, 1]."""
        equation = self._equation
        rest = equation.at_rest(t, x, finite(equation.final(x)))
        sigma = equation.diffusion(rest).finite().values
        root = tf.sqrt(tf.nn.relu(left)) * self.strength.value
        return equation.blurred(Loading(tf.stop_gradient(sigma)), tf.stop_gradient(root))

    def load_own_variables(self, store: Any) -> None:
        """As in Keras, but weights from format 1 were trained with no blur."""
        if len(store.keys()):
            super().load_own_variables(store)
        else:
            self.strength.assign(np.zeros((), self.dtype))
