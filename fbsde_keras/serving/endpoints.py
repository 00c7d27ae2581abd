"""A trained policy as functions of any number of states, for `Solution` and for the SavedModel."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.compiled import Compiled
from fbsde_keras.networks.functions import Functions
from fbsde_keras.networks.shooting import shoot
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import SIMULATION


class Endpoints:
    """Functions of t [B, 1] and x [B, d], for a batch of known size."""

    def __init__(self, policy: Functions, grid: Grid) -> None:
        self.policy, self.equation, self.grid = policy, policy.equation, grid
        equation = self.equation
        widest = equation.n * (equation.d + equation.m + equation.l) + equation.breadth
        # About two megabytes of outputs at a time, which stay in the cache.
        self.chunk = int(np.clip(2 ** int(np.log2(2**19 / widest)), 2, 1024))

    def fields(self, t: Tensor, x: Tensor, names: str = "yzru") -> dict[str, Tensor]:
        wanted = self.equation.needs(frozenset(names))
        found = self._named(self.policy.point(t, x, wanted, None), names)
        return found | {"y": self.in_range(found["y"])} if "y" in found else found

    def in_range(self, y: Tensor) -> Tensor:
        """Near a price of zero, the value block's small errors could make it negative."""
        return tf.nn.relu(y) if self.equation.structure.non_negative else y

    def r_at(self, t: Tensor, x: Tensor, w: Tensor) -> dict[str, Tensor]:
        return {"r": self.equation.state(self.policy.point(t, x, {"r"}, None)).r_at(w)}

    def gradient(self, t: Tensor, x: Tensor) -> dict[str, Tensor]:
        """The value block's gradient, corrected to agree with Z in the directions that W moves."""
        equation, rows, policy = self.equation, self.equation.rows, self.policy
        times = rows.copies(t)
        slope = equation.jacobian(lambda copies: policy.value(times, copies, None), x)
        if equation.m:
            point = policy.point(t, x, groups=None)
            sigma = equation.diffusion(point)
            slope += sigma.unpull(point.z - sigma.pull(slope))
        return {"gradient": rows.full(slope)}

    def simulate(self, paths: Tensor, seed: Tensor, x0: Any = None) -> dict[str, Tensor]:
        """For paths [B]: x and y [B, steps + 1, .]; z, r and u [B, steps, ...]; a fault code."""
        scheme = Scheme(self.equation, seed, SIMULATION + paths, self.grid.fixed())
        start = self.equation.start.tensor if x0 is None else x0
        end = shoot(self.policy, scheme, lambda point: self._named(point, "xyzru"), start)
        by_path = {
            name: tf.einsum(
                "sb...->bs...", tf.reshape(v, [scheme.steps, scheme.batch, *v.shape[1:]])
            )
            for name, v in end.records.items()
        }
        for name, value in (("x", end.x), ("y", end.state)):
            by_path[name] = tf.concat([by_path[name], value[:, None]], 1)
        return {**by_path, "fault": tf.fill([scheme.batch], end.fault)}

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

    def _named(self, point: Point, names: str) -> dict[str, Tensor]:
        state = self.equation.state(point)
        return {
            name: getattr(state, name) for name in names if name != "u" or self.equation.controls
        }
