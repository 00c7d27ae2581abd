"""The FBSDE of a control problem under exponential utility, in which Y is the utility's exponent.

The value itself spans many powers of ten along a path, and a block can't follow it to the relative
accuracy that u needs. The exponent is a multiple of the certainty equivalent, and is tame.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.capture.graph import INPUT, Graph, Node
from fbsde_keras.capture.linearity import is_affine
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.captured import Captured
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.schedule import RESET
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor


class Utility(NamedTuple):
    """G(x) = level + factor exp(exponent(x))."""

    level: float
    factor: float
    exponent: Coefficient


def utility_of(problem: Captured) -> Utility | None:
    """If the terminal reward has that form, as its graph shows, and there is no other reward."""
    term, reward = problem.terms["terminal_reward"], problem.terms["reward"]
    events, nodes = problem.schedule.events if problem.schedule else (), list(term.graph.nodes)
    places = [index for index, node in enumerate(nodes) if node.op == "Exp"]
    paid = reward.reads or any(each.array.any() for each in reward.graph.data)
    if paid or not places or any(event.kind != RESET for event in events):
        return None
    inner = Graph(nodes, nodes[places[-1]].sources)
    nodes[places[-1]] = Node(INPUT, {}, {"name": "power"})
    outer = Graph(nodes, term.graph.outputs)
    if outer.reads != {"power"} or not is_affine(outer, {"power"}):
        return None
    (exponents,) = inner(lambda _: tf.zeros([2, problem.sizes.d], problem.dtype), 2)
    if exponents.shape not in ([2], [2, 1]):
        return None
    powers = tf.reshape(tf.constant([0, 1], exponents.dtype), exponents.shape)
    level, at_one = np.ravel(outer(lambda _: powers, 2)[0]).tolist()
    exponent = dataclasses.replace(term, graph=inner)
    return Utility(level, at_one - level, exponent) if at_one != level else None


class Entropic(Bellman):
    """The value is level + factor exp(Y). It is a martingale, which gives the driver."""

    def __init__(self, problem: Captured, *args: Any, **named: Any) -> None:
        utility = utility_of(problem)
        assert utility is not None
        self.utility, self.sense = utility, float(np.sign(utility.factor))
        super().__init__(problem, *args, **named)

    @property
    def integrates(self) -> bool:
        return any(jumps.marked for jumps in self.problem.jumps)

    @property
    def driver_reads(self) -> frozenset[str]:
        return self.needs(frozenset("zr"))

    def driver(self, point: Point) -> Tensor:
        total = tf.reduce_sum(tf.square(point.z), 2) / 2
        if self.l:
            total += self.state(point).integrate(lambda w, r: tf.math.expm1(r) - r)
        return total

    def terminal(self, x: Tensor) -> Tensor:
        return tf.cast(self.evaluate(self.utility.exponent, Point(None, x)), self.dtype)

    def value(self, y: Tensor) -> Tensor:
        return self.utility.level + self.value_slope(y)

    def value_slope(self, y: Tensor) -> Tensor:
        return self.utility.factor * tf.exp(y)

    def gain(self, change: Tensor) -> Tensor:
        return self.sense * tf.math.expm1(change)
