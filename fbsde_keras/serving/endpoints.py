"""A trained policy as functions of any number of states, for `Solution` and for the SavedModel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.data import at_once
from fbsde_keras.errors import Array
from fbsde_keras.networks.functions import Functions, Wanted
from fbsde_keras.networks.shooting import shoot
from fbsde_keras.problem.contract import NO_EVENT, Arrival, Passage
from fbsde_keras.problem.equation import LEARNED
from fbsde_keras.problem.schedule import EXERCISE
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.serving.region import Region, regions_of
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import SIMULATION


class Anchor(NamedTuple):
    """What fresh paths add to the blocks' gradient at the start, where all paths leave one point.

    Attributes:
        slope: [n, d].
        bend: To that gradient's own, [n, d, d]; or [n, d, 0] if it was not measured.
        lengths: Over which that fades, [d].
    """

    slope: Array
    bend: Array
    lengths: Array


class Endpoints:
    """Functions of t [B, 1] and x [B, d], for a batch of known size.

    On a date, Y and its gradient are those before the events, and Z and R those after them.
    """

    def __init__(self, policy: Functions, grid: Grid) -> None:
        self.policy, self.equation, self.grid = policy, policy.equation, grid
        self.anchor: Anchor | None = None
        equation = self.equation
        widest = equation.n * (equation.d + equation.m + equation.l) + equation.breadth
        # About two megabytes of outputs at a time, which stay in the cache.
        self.chunk = int(np.clip(2 ** int(np.log2(2**19 / widest)), 2, 1024))

    @property
    def has_exercise(self) -> bool:
        return self.equation.contract is not None and self.equation.contract.schedule.has(*EXERCISE)

    @functools.cached_property
    def regions(self) -> tuple[Region, Region]:
        """Where training paths went, and the wider one in which the blocks still answer."""
        with at_once():
            return regions_of(self.policy, self.grid)

    def visited(self, t: float, x: Array) -> bool:
        """Whether paths go about there, or the contract has ended there."""
        time, state = (tf.constant(v, self.equation.dtype) for v in ([[t]], x[None]))
        return bool(self.inside(time, state, self.regions[0])["inside"][0])

    def inside(self, t: Tensor, x: Tensor, region: Region | None = None) -> dict[str, Tensor]:
        """Whether the functions can be trusted, [B]. Where a path ends, Y is known exactly."""
        known = (region or self.regions[1]).holds(t, x) | (t[:, 0] >= self.equation.end.tensor)
        if contract := self.equation.contract:
            t, row = contract.schedule.locate(t)
            known |= ~contract.meet(Arrival.at(t, x, row)).running[:, 0]
        return {"inside": known}

    def anchored_gradient(self, t: Tensor, x: Tensor) -> dict[str, Tensor]:
        """`gradient`, bent near the start to agree with the `anchor`."""
        found = self.gradient(t, x)["gradient"]
        if self.anchor is None:
            return {"gradient": found}
        slope, bend, lengths = (tf.constant(v, x.dtype) for v in self.anchor)
        away = x - self.equation.start.tensor
        near = tf.nn.relu(1 - t / self.grid.data.tensor[0, 1])
        near *= tf.exp(-tf.reduce_sum(tf.square(away / lengths), 1, keepdims=True))
        change = slope + tf.einsum("nde,be->bnd", bend, away) if bend.shape[-1] else slope
        return {"gradient": found + near[..., None] * change}

    def y0(self) -> Tensor:
        return self.policy.y0

    def point(self, t: Tensor, x: Tensor, wanted: Wanted = LEARNED) -> Point:
        if not self.equation.contract:
            return self.policy.point(t, x, wanted, None)
        passage, point = self._met(t, x, wanted | {"y"})
        return point.only_where(passage.running)._replace(y=self.before(passage, point.t, point.y))

    def fields(self, t: Tensor, x: Tensor, names: str = "yzru") -> dict[str, Tensor]:
        found = self._named(self.point(t, x, self.equation.needs(frozenset(names))), names)
        return found | {"y": self.in_range(found["y"])} if "y" in found else found

    def exercise(
        self, t: Tensor, x: Tensor, sides: tuple[str, ...] = EXERCISE
    ) -> dict[str, Tensor]:
        """Whether the learned rule has one of these sides exercise each component, [B, n]."""
        contract = self.equation.contract
        assert contract is not None
        passage, point = self._met(t, x, {"y"})
        rule = contract.rule(passage, point.y)
        taken = [each for k, each in rule.items() if contract.events[k].kind in sides]
        return {"exercise": tf.reduce_any([tf.zeros_like(point.y, tf.bool), *taken], 0)}

    def before(self, passage: Passage, t: Tensor, y: Tensor) -> Tensor:
        """Y before the events, from the value block's after them; bent to pass through Y0."""
        contract, policy = self.equation.contract, self.policy
        assert contract is not None
        near = policy.near_start(t / self.grid.data.tensor[0, 1], passage.arrival.x)
        bent = y + near * (policy.y0 - policy.value_at_start())
        return contract.before(passage, bent, contract.rule(passage, y))

    def in_range(self, y: Tensor) -> Tensor:
        """Near a price of zero, the value block's small errors could make it negative."""
        return tf.nn.relu(y) if self.equation.structure.non_negative else y

    def r_at(self, t: Tensor, x: Tensor, w: Tensor) -> dict[str, Tensor]:
        return {"r": self.equation.state(self.point(t, x, {"r"})).r_at(w)}

    def gradient(self, t: Tensor, x: Tensor) -> dict[str, Tensor]:
        contract, rows = self.equation.contract, self.equation.rows
        if not contract:
            return {"gradient": self.slope(t, x)}
        passage, point = self._met(t, x, {"y"})
        slope = self.slope(point.t, point.x)
        arrival, y, slope = tf.nest.map_structure(rows.copies, (passage.arrival, point.y, slope))

        def through_events(copies: Tensor) -> Tensor:
            met = contract.meet(arrival._replace(x=copies))
            linear = y + tf.reduce_sum(slope * (met.x - tf.stop_gradient(met.x))[:, None], 2)
            return contract.before(met, self._or_terminal(met, linear))

        return {"gradient": self.equation.jacobian(through_events, x)}

    def slope(self, t: Tensor, x: Tensor) -> Tensor:
        """The value block's gradient, corrected to agree with Z in the directions that W moves."""
        equation, rows, policy = self.equation, self.equation.rows, self.policy
        times = rows.copies(t)
        slope = equation.jacobian(lambda copies: policy.value(times, copies, None), x)
        if equation.m:
            point = policy.point(t, x, groups=None)
            sigma = equation.diffusion(point)
            slope += sigma.unpull(point.z - sigma.pull(slope))
        return rows.full(slope)

    def simulate(self, paths: Tensor, seed: Tensor, x0: Any = None) -> dict[str, Tensor]:
        """For paths [B]: the fields of `Paths`, and a fault code."""
        equation = self.equation
        scheme = Scheme(equation, seed, SIMULATION + paths, self.grid.fixed())
        start = equation.start.tensor if x0 is None else x0
        y0 = self.point(tf.zeros([1, 1], equation.dtype), start[None], {"y"}).y
        end = shoot(self.policy, scheme, lambda point: self._named(point, "xyzru"), y0, start)
        ended, reason = (
            tf.fill([scheme.batch], equation.end.tensor),
            tf.fill([scheme.batch], NO_EVENT),
        )
        x, payoff = end.x, end.payoff
        if end.passage:
            life = end.state.life.through(equation, end.passage, end.after)
            ended, reason, x, payoff = life.ended[:, 0], life.reason[:, 0], life.x, life.y
        by_path = {
            name: tf.einsum(
                "sb...->bs...", tf.reshape(v, [scheme.steps, scheme.batch, *v.shape[1:]])
            )
            for name, v in end.records.items()
        }
        for name, value in (("x", x), ("y", end.state.y)):
            by_path[name] = tf.concat([by_path[name], value[:, None]], 1)
        ending = {"ended": ended, "reason": reason, "payoff": payoff}
        return {**by_path, **ending, "fault": tf.fill([scheme.batch], end.fault)}

    def any_size(
        self, function: Callable[..., dict[str, Tensor]], *inputs: Tensor, chunk: int = 0
    ) -> dict[str, Tensor]:
        """The function on inputs of unknown length, a chunk at a time.

        The scheme and the blocks need a known batch size, and memory stays bounded.
        """
        chunk, count = chunk or self.chunk, tf.shape(inputs[0])[0]
        chunks = tf.maximum(1, (count + chunk - 1) // chunk)

        def split(value: Tensor) -> Tensor:
            # The padding repeats the last row, which is known to be a valid state.
            padded = tf.concat([value, tf.zeros([1, *value.shape[1:]], value.dtype)], 0)
            rows = tf.minimum(tf.range(chunks * chunk), tf.maximum(count - 1, 0))
            return tf.reshape(tf.gather(padded, rows), [chunks, chunk, *value.shape[1:]])

        specs = [tf.TensorSpec([chunk, *value.shape[1:]], value.dtype) for value in inputs]
        traced = tf.function(function, autograph=False).get_concrete_function(*specs)
        shapes = {k: tf.TensorSpec(v.shape, v.dtype) for k, v in traced.structured_outputs.items()}
        outputs = tf.map_fn(
            lambda parts: traced(*parts), tuple(map(split, inputs)), fn_output_signature=shapes
        )
        return {
            name: tf.reshape(value, [chunks * chunk, *shapes[name].shape[1:]])[:count]
            for name, value in outputs.items()
        }

    @functools.cached_property
    def compiled_simulate(self) -> Any:
        return Compiled(self.simulate, [*self.equation.data, self.grid.data], self.policy.weights)

    def _met(self, t: Tensor, x: Tensor, wanted: Wanted) -> tuple[Passage, Point]:
        """The way through the events of t, and the policy after them."""
        contract = self.equation.contract
        assert contract is not None
        t, row = contract.schedule.locate(t)
        passage = contract.meet(Arrival.at(t, x, row))
        point = self.policy.point(t, passage.x, wanted, None)
        return passage, point._replace(y=self._or_terminal(passage, point.y))

    def _or_terminal(self, passage: Passage, y: Tensor) -> Tensor:
        at_horizon = passage.arrival.t >= self.equation.end.tensor
        return tf.where(at_horizon, self.equation.terminal(passage.x), y)

    def _named(self, point: Point, names: str) -> dict[str, Tensor]:
        state = self.equation.state(point)
        return {
            name: getattr(state, name) for name in names if name != "u" or self.equation.controls
        }
