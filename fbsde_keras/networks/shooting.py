"""Y stepped forward from its start, beside X."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fbsde_keras.networks.functions import Functions
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.rollout import Choice, End, Record, Step, rollout


def shoot(
    policy: Functions, scheme: Scheme, keep: Callable[[Point], Any], x0: Tensor = None
) -> End:
    """The end's state is the last Y, and its records are `keep` of the point at each node."""
    equation, look = scheme.equation, policy.stepper()

    def choose(moment: Moment, x: Tensor, y: Tensor) -> Choice:
        choice = at_node = look(moment, x, y)
        if equation.structure.reads_time:  # XLA drops this if `keep` has no use for it.
            at_node = look(moment._replace(reading=moment.t, lead=None), x, y)
        return choice._replace(notes=at_node.point._replace(y=y))

    def observe(step: Step, y: Tensor) -> Tensor:
        point, weights, *_ = step.choice
        driver = equation.driver(point)
        return y + scheme.backward(point, step.increments, driver, step.moment.dt, weights)

    x, t = scheme.start(x0).x, tf.zeros([scheme.batch, 1], equation.dtype)
    anywhere = equation.over_region or x0 is not None
    y = policy.value(t, x) if anywhere else tf.tile(policy.y0[None], [scheme.batch, 1])
    u = tf.zeros([scheme.batch, equation.controls], equation.dtype)
    record = Record(lambda step: keep(step.choice.notes), keep(equation.at_rest(t, x, y, u)))
    return rollout(scheme, choose, observe, y, record=record, x0=x)
