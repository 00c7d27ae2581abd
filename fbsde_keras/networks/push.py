"""A first guess at a control that drives X's drift, where Y is the value."""

import math

import tensorflow as tf

from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite, gradient


def is_pushed(equation: Equation) -> bool:
    return isinstance(equation, Bellman) and equation.m > 0 and "u" in equation.terms["drift"].reads


def best_push(equation: Equation, point: Point, scales: Scales) -> Tensor:
    """A guess at u, [B, controls]: the way in which its drift raises the value, as long as Z.

    Under a quadratic cost the best u is just that, also beside a step, where Z is unbounded.
    """
    rest = equation.at_rest(point.t, point.x, point.y, scales.u_mean + 0 * point.x[:, :1])
    slope = equation.diffusion(rest).finite().unpull(point.z)[:, 0]
    force = gradient(lambda u: equation.drift(rest._replace(u=u)) * slope, rest.u) * scales.u_std
    usual = scales.spread * equation.per_root_horizon.tensor / math.sqrt(equation.controls)
    length = tf.math.divide_no_nan(tf.norm(point.z, axis=2), usual)
    return tf.stop_gradient(finite(force / tf.norm(force, axis=1, keepdims=True) * length))
