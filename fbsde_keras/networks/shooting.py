"""Y stepped forward from its start, beside X."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from fbsde_keras.networks.functions import Functions
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.life import Life
from fbsde_keras.simulate.rollout import Choice, End, Record, Step, rollout


class Shot(NamedTuple):
    """Y [B, n] at a node, and with events the contract's `Life`, before those of the node."""

    y: Tensor
    life: Any


def shoot(
    policy: Functions, scheme: Scheme, keep: Callable[[Point], Any], y0: Tensor, x0: Tensor = None
) -> End:
    """From `y0` [1, n]. The end's state is a `Shot`, and it records `keep` of each node's point.

    Once a contract has ended, X and Y stay as they were, and Z and R are zero.
    """
    equation, look, contract = scheme.equation, policy.stepper(), scheme.equation.contract

    def choose(moment: Moment, x: Tensor, shot: Shot) -> Choice:
        choice = at_node = look(moment, x, shot.y)
        if equation.structure.reads_time:  # XLA drops this if `keep` has no use for it.
            at_node = look(moment._replace(reading=moment.t, lead=None), x, shot.y)
        return choice._replace(notes=(at_node.point._replace(y=shot.y), shot.life))

    def observe(step: Step, shot: Shot) -> Shot:
        point, weights, *_ = step.choice
        driver = equation.driver(point)
        change = scheme.backward(point, step.increments, driver, step.moment.dt, weights)
        if not (contract and step.passage):
            return Shot(shot.y + change, ())
        life = shot.life.through(equation, step.passage, point.y)
        change += point.y - contract.before(step.passage, point.y)
        return Shot(tf.where(life.is_open, shot.y + change, shot.y), life)

    def take(step: Step) -> Any:
        point, life = step.choice.notes
        if step.passage:
            life = life.through(equation, step.passage, step.choice.point.y)
            point = point.only_where(life.is_open)._replace(x=life.x)
        return keep(point)

    x, t = scheme.start(x0).x, tf.zeros([scheme.batch, 1], equation.dtype)
    y, u = tf.tile(y0, [scheme.batch, 1]), tf.zeros([scheme.batch, equation.controls], t.dtype)
    first = Shot(y, Life.at_start(equation, scheme.batch) if contract else ())
    record = Record(take, keep(equation.at_rest(t, x, y, u)))
    return rollout(scheme, choose, observe, first, record=record, x0=x)
