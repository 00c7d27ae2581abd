"""Makes Z die out with the noise, as it must towards a boundary.

A hedge is Z over sigma. A block's own errors don't shrink with sigma, so they would swamp it.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.layout import Loading
from fbsde_keras.runtime import Tensor

LARGEST = 3.0  # Far from the boundary the factor levels off here, so rare paths stay tame.


class Fade(keras.layers.Layer):
    """For each component of W, how much it moves X here, over how much it usually does."""

    def __init__(self, equation: Equation, scales: Scales) -> None:
        super().__init__(dtype=equation.dtype, name="fade")
        sigma = equation.diffusion(equation.probe_at(scales.x_mean)).finite()
        usual = _strength(sigma, tf.cast(scales.x_std, equation.dtype))[0]
        self.usual = self.add_weight(
            usual.shape, lambda *_, **__: usual, trainable=False, name="usual"
        )
        self.built = True

    def at(self, sigma: Loading, x_std: Tensor) -> Tensor:
        """[B, m]. It is 1 for a component whose usual strength is zero."""
        ratio = tf.math.divide_no_nan(_strength(sigma, x_std), self.usual.value)
        return tf.stop_gradient(
            tf.where(self.usual.value > 0, LARGEST * tf.tanh(ratio / LARGEST), 1)
        )

    def load_own_variables(self, store: Any) -> None:
        """As in Keras, but weights from format 1 were trained with no fade."""
        if len(store.keys()):
            super().load_own_variables(store)
        else:
            self.usual.assign(np.zeros(self.usual.shape, self.dtype))


def _strength(sigma: Loading, x_std: Tensor) -> Tensor:
    if sigma.diagonal:
        return tf.abs(sigma.values / x_std)
    return tf.norm(sigma.values / x_std[:, None], axis=1)
