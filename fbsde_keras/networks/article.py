"""Z and R in the layout of E, Han and Jentzen, as the source article extends it."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.networks.blocks import Block
from fbsde_keras.networks.functions import Stepper
from fbsde_keras.networks.policy import Features, Policy, per_group
from fbsde_keras.networks.scales import Scales, width_divisor
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Moment
from fbsde_keras.simulate.rollout import Choice


class ArticlePolicy(Policy):
    """An independent block for Z and for R at each step, reading X and Y."""

    def __init__(self, *args: Any, steps: int) -> None:
        super().__init__(*args)
        self.steps = steps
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

    def stepper(self) -> Stepper:
        # A gradient through gather would touch every step's weights at every step.
        tapes = [
            [
                tf.TensorArray(self.dtype, self.steps).unstack(kernel.value)
                for kernel in block.kernels
            ]
            for block in (self.blocks["z"], self.blocks["r"])
        ]

        def look(moment: Moment, x: Tensor, y: Tensor) -> Choice:
            point, step = moment.at(x)._replace(y=y), moment.index
            outputs = [
                block.apply(self._reading(point), [tape.read(step)[None] for tape in own])
                for block, own in zip((self.blocks["z"], self.blocks["r"]), tapes, strict=True)
            ]
            return Choice(self.equation.complete(self._filled(point, *outputs)))

        return look

    def _exposures(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> Choice:
        point = point._replace(
            y=self._value(point.x, features, scales) if point.y is None else point.y
        )
        nodes = self.timeline.grid(self.steps).nodes
        # A time that rounding has left just short of a node belongs to the step from it.
        starts = (nodes[1:-1] - 1e-3 * np.diff(nodes)[:-1]).astype(self.dtype)
        step = tf.reduce_sum(tf.cast(per_group(point.t, groups) >= starts, tf.int32), 1)
        shares = tf.one_hot(step, self.steps, dtype=self.dtype)
        outputs = (
            b.blend(self._reading(point), shares) for b in (self.blocks["z"], self.blocks["r"])
        )
        return Choice(self._filled(point, *outputs))

    def _blank(self) -> Policy:
        parts = self.equation, self.scales, self.timeline, self.design, 0
        return ArticlePolicy(*parts, steps=self.steps)

    def _anchor(self) -> Tensor:
        return tf.stop_gradient(self.y0)

    def _reading(self, point: Point) -> Tensor:
        inputs = tf.concat([point.x, point.y], 1)
        return inputs / width_divisor(inputs.shape[1])

    def _filled(self, point: Point, z: Tensor, r: Tensor) -> Point:
        equation = self.equation
        rest = equation.at_rest(point.t, point.x, point.y)
        # Small outputs keep an untrained R inside the range that coefficients are defined on.
        unit = 1 / (self.width * max(1, equation.entries // equation.rows.stored))
        parts = tf.split(r * unit, [math.prod(v.shape[1:]) for v in rest.r], 1) if rest.r else []
        r = tuple(tf.reshape(part, zero.shape) for part, zero in zip(parts, rest.r, strict=True))
        return point._replace(z=tf.reshape(z * unit, rest.z.shape), r=r)
