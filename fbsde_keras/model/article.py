"""Z and R in the layout of E, Han and Jentzen, as the source article extends it."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.equation.state import Point
from fbsde_keras.model.blocks import Block
from fbsde_keras.model.pilot import Scales
from fbsde_keras.model.policy import Features, Policy, Stepper, crowding, per_group
from fbsde_keras.runtime import Tensor


class ArticlePolicy(Policy):
    """An independent block for Z and for R at each step, reading X and Y."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        equation, sizes = self.equation, [self.equation.d + self.equation.n, self.width]
        z_entries = equation.rows.stored * equation.m
        for name, outputs in (("z", z_entries), ("r", equation.entries - z_entries)):
            block = Block(
                [*sizes, outputs],
                self.steps,
                self._random,
                independent=True,
                dtype=self.dtype,
                name=name,
            )
            self.blocks[name] = block
        # The article works in the problem's own units.
        self.set_scales(y0=self._random.uniform(size=equation.n), y_std=np.ones(equation.n))

    def stepper(self, steps: int) -> Stepper:
        # A gradient through gather would touch every step's weights at every step.
        tapes = [
            [tf.TensorArray(self.dtype, steps).unstack(kernel.value) for kernel in block.kernels]
            for block in (self.blocks["z"], self.blocks["r"])
        ]

        def look(step: Tensor, t: Tensor, x: Tensor, y: Tensor) -> tuple[Point, list[Tensor]]:
            point = Point(t, x, y)
            outputs = [
                block.apply(self._reading(point), [tape.read(step)[None] for tape in own])
                for block, own in zip((self.blocks["z"], self.blocks["r"]), tapes, strict=True)
            ]
            return self.equation.complete(self._filled(point, *outputs)), []

        return look

    def _integrands(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> tuple[Point, list[Tensor]]:
        point = point._replace(
            y=self._value(point.x, features, scales) if point.y is None else point.y
        )
        place = (1 - per_group(features.left, groups)[:, 0]) * self.steps + 1e-3
        step = tf.minimum(tf.cast(place, tf.int32), self.steps - 1)
        shares = tf.one_hot(step, self.steps, dtype=self.dtype)
        outputs = (
            b.blend(self._reading(point), shares) for b in (self.blocks["z"], self.blocks["r"])
        )
        return self._filled(point, *outputs), []

    def _anchor(self) -> Tensor:
        return tf.stop_gradient(self.y0)

    def _reading(self, point: Point) -> Tensor:
        inputs = tf.concat([point.x, point.y], 1)
        return inputs / crowding(inputs.shape[1])

    def _filled(self, point: Point, z: Tensor, r: Tensor) -> Point:
        equation = self.equation
        rest = equation.at_rest(point.t, point.x, point.y)
        # Small outputs keep an untrained R inside the range that coefficients are defined on.
        unit = 1 / (self.width * max(1, equation.entries // equation.rows.stored))
        parts = tf.split(r * unit, [math.prod(v.shape[1:]) for v in rest.r], 1) if rest.r else []
        r = tuple(tf.reshape(part, zero.shape) for part, zero in zip(parts, rest.r, strict=True))
        return point._replace(z=tf.reshape(z * unit, rest.z.shape), r=r)
