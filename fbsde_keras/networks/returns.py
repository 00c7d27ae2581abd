"""An index of log-returns, for assets that jumps with vector marks drive far apart.

A payoff may follow their mean price or their mean return, and those two then differ.
"""

import tensorflow as tf

from fbsde_keras.networks.scales import Scales
from fbsde_keras.runtime import Tensor

LEAST_RATIO = 0.1  # Of a price to its mean. Below it the logarithm is cut off.


def log_index(x: Tensor, scales: Scales) -> tuple[Tensor, Tensor]:
    """Its value [B, n] and gradient [B, n, d]. At X's mean, that gradient is g's mean one.

    Only components that stay well away from zero are in it.
    """
    is_price = tf.cast(tf.abs(scales.x_mean) > scales.x_std, x.dtype)
    ratio = tf.maximum(x * tf.math.divide_no_nan(is_price, scales.x_mean), LEAST_RATIO)
    slope = scales.slope * is_price
    value = tf.matmul(tf.math.log(ratio), slope * scales.x_mean, transpose_b=True)
    return value, slope / ratio[:, None]
