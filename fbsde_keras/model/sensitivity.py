"""How errors in the learned Y, Z and R reach Y0.

Write Y = u(t, X). An error acts through f, and in a coupled problem also through X's generator
applied to u. Their sum is the effective driver, in which the value block stands in for u.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.equation.adjoint import Adjoint
from fbsde_keras.equation.state import Point
from fbsde_keras.model.policy import Policy
from fbsde_keras.runtime import Tensor
from fbsde_keras.scheme.euler import SPARE, Increments, Scheme
from fbsde_keras.scheme.jumps import draw_marks

PROBE, SOURCE, MARK, SHAKE_Y, SHAKE_Z, SHAKE_R = range(SPARE, SPARE + 6)
Map = Callable[[Tensor], Tensor]


class Slopes(NamedTuple):
    """The effective driver's derivatives in y, z and r, each with two leading axes [B, stored]."""

    y: Tensor
    z: Tensor
    r: tuple[Tensor, ...]


class Sensitivity:
    """The effective driver around one step's `point`, to first and second order."""

    def __init__(self, policy: Policy, scheme: Scheme, point: Point, step: Tensor) -> None:
        self.policy, self.scheme, self.point, self.step = policy, scheme, point, step
        self.equation = equation = scheme.equation
        self.rows = equation.rows
        self.coupled = bool(equation.forward_reads & set("yzr"))
        if self.coupled:
            self._gradient = equation.jacobian(self._value, point.x)

    def driver(self, point: Point) -> Tensor:
        """f. For a learned control it gains a term that is zero where u maximises H.

        With it Y is the exact marginal value of that policy, and so right to second order.
        """
        equation = self.equation
        driver = equation.driver(point)
        if isinstance(equation, Adjoint) and equation.learns_control:
            descent = -equation.ascent(point)
            driver -= runtime.gradient(
                lambda x: descent * self.policy.point(point.t, x, {"u"}).u, point.x + 0
            )
        return driver

    def slopes(self) -> Slopes:
        rows = self.rows
        copies = self.point.map(rows.copies)
        if copies.y is None:
            copies = copies._replace(y=tf.zeros([copies.x.shape[0], rows.n], copies.x.dtype))

        def effective(fields: Slopes) -> Tensor:
            point = copies._replace(**fields._asdict())
            return self._effective(point, rows.copies, rows.own, rows.stack, lambda v: v)

        found = runtime.gradient(effective, Slopes(copies.y, copies.z, copies.r))
        return tf.nest.map_structure(lambda v: rows.stack(runtime.finite(v)), found)

    def tilt(self, slopes: Slopes) -> Tensor:
        """The drift for W, [B, m], under which Z's error matters least.

        It cancels the first-order effect entirely where Z has one stored row.
        """
        return tf.einsum("biim->bm", slopes.z) / self.rows.stored

    def growth(self, slopes: Slopes, increments: Increments, tilt: Tensor) -> Tensor:
        """One step's factor [B, stored, n] of the weight that carries errors back to Y0."""
        rows, point = self.rows, self.point
        unit = rows.identity(point.x.shape[0], self.equation.dtype)

        def response(slope: Tensor) -> Tensor:
            return slope[:, 0] if rows.separable else tf.reduce_sum(slope, 3)

        factor = unit + slopes.y * self.scheme.dt
        if tilt is not None and rows.stored > 1:
            surprise = increments.brownian - tilt * self.scheme.dt
            factor += response(slopes.z * surprise[:, None, None])
            factor -= unit * tf.reduce_sum(tilt * surprise, 1)[:, None, None]
        if "r" in self.equation.driver_reads | self.equation.forward_reads:
            for family, slope, jumps in zip(
                self.equation.families, slopes.r, increments.jumps, strict=True
            ):
                scores = tf.math.divide_no_nan(jumps.basis, family.rate(point)[..., None])
                factor += response(tf.reduce_sum(slope * scores[:, None, None], 4))
        return factor

    def curvature(self, y_error: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The effective driver's mean change [B, n] under random errors: in Y, and in Z and R.

        Y's errors have the size `y_error` [n]. Z's and R's each have the size that would leave a
        terminal mismatch of `residual` [n].
        """
        equation, rows, point = self.equation, self.rows, self.point
        batch = point.x.shape[0]

        def shake(stream: int, like: Tensor) -> Tensor:
            width = int(np.prod(like.shape[1:]))
            return tf.reshape(self.scheme.noise.normal(stream, self.step, width), like.shape)

        def shaken(value: Tensor, change: Tensor, signs: list[int]) -> Tensor:
            return tf.concat([value + sign * change for sign in signs], 0)

        def fivefold(value: Tensor) -> Tensor:
            return tf.concat([value] * 5, 0)

        size = rows.across(residual[None]) / equation.horizon**0.5
        five, signs = point.map(fivefold), [0, 0, 0, 1, -1]
        if point.y is not None:
            five = five._replace(
                y=shaken(point.y, shake(SHAKE_Y, point.y) * y_error, [0, 1, -1, 0, 0])
            )
        if equation.m:
            change = shake(SHAKE_Z, point.z) * size / (1 if rows.separable else equation.m) ** 0.5
            five = five._replace(z=shaken(point.z, change, signs))
        r = []
        for family, value in zip(equation.families, point.r, strict=True):
            count = family.basis.size * (1 if rows.separable else equation.l)
            scale = tf.math.divide_no_nan(size, tf.sqrt(count * family.rate(point))[:, None])
            r.append(shaken(value, shake(SHAKE_R, value) * scale[..., None], signs))
        values = self._effective(
            five._replace(r=tuple(r)), fivefold, lambda v: v, lambda v: v[:, None], fivefold
        )
        base, *moved = tf.unstack(tf.reshape(values, [5, batch, rows.n]))
        return tuple(runtime.finite((a + b) / 2 - base) for a, b in (moved[:2], moved[2:]))  # type: ignore[return-value]

    def _value(self, x: Tensor) -> Tensor:
        return self.policy.value(tf.tile(self.point.t[:1], [x.shape[0], 1]), x)

    def _effective(self, point: Point, repeat: Map, own: Map, stack: Map, widen: Map) -> Tensor:
        """The parts of the effective driver that depend on y, z and r, on a repeated batch.

        `repeat` repeats per-path values as `point` does, `own` and `stack` undo that for outputs
        and for moves of X, and `widen` matches the value block's gradient to the result.
        """
        equation, rows, noise = self.equation, self.rows, self.scheme.noise
        point = equation.complete(point)
        total = own(self.driver(point))
        if not self.coupled:
            return total

        def along(move: Tensor) -> Tensor:
            return rows.total(widen(self._gradient) * stack(tf.broadcast_to(move, point.x.shape)))

        total += along(equation.mean_drift(point))
        here = repeat(tf.stop_gradient(self.point.y))
        if equation.needs(equation.diffusion_term.reads) & set("yzr"):
            probe = repeat(noise.normal(PROBE, self.step, equation.m)) * tf.sqrt(self.scheme.dt)
            move = equation.diffusion(point).move(probe)
            ahead, behind = tf.split(self._value(tf.concat([point.x + move, point.x - move], 0)), 2)
            total += own(ahead + behind - 2 * here) / (2 * self.scheme.dt)
        for family in equation.families:
            if not equation.needs(family.reads) & set("yzr"):
                continue
            # One source at one mark, drawn at random; all sources where they can't interact.
            w = draw_marks(family, noise, MARK, self.step, family.law.weights)[0]
            chosen, rate = tf.ones([1, family.sources], equation.dtype), family.rate(point)
            if not rows.separable:
                place = tf.cast(
                    noise.uniform(SOURCE, self.step, 1)[:, 0] * family.sources, tf.int32
                )
                chosen = repeat(tf.one_hot(place, family.sources, dtype=equation.dtype))
                rate = tf.reduce_sum(rate * chosen, 1, keepdims=True) * family.sources
            move = family.size(point, repeat(w) if tf.is_tensor(w) else w).move(chosen)
            bend = own(rate * (self._value(point.x + move) - here))
            total += bend - along(rate * move)
        return total
