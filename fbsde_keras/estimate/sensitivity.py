"""How errors in the learned Y, Z and R reach Y0.

Write Y = u(t, X). An error acts through f, and in a coupled problem also through X's generator
applied to u. Their sum is the effective driver, in which the value block stands in for u.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Increments, Moment, Scheme
from fbsde_keras.simulate.jumps import draw_marks
from fbsde_keras.simulate.noise import SPARE

PROBE, SOURCE, MARK, SHAKE_Y, SHAKE_Z, SHAKE_R, STRETCH = range(SPARE, SPARE + 7)
ALIGNMENT = 0.25  # The correlation allowed for between errors in different blocks.
RIDGE = 1e-3  # Caps a step of the feedback's solution at about 16 times its residual.
Map = Callable[[Tensor], Tensor]


class Slopes(NamedTuple):
    """The effective driver's derivatives in y, z and r, each with two leading axes [B, stored]."""

    y: Tensor
    z: Tensor
    r: tuple[Tensor, ...]


class Sensitivity:
    """The effective driver around one step's `point`, to first and second order."""

    def __init__(self, policy: Policy, scheme: Scheme, point: Point, moment: Moment) -> None:
        self.policy, self.scheme, self.point, self.moment = policy, scheme, point, moment
        self.equation = equation = scheme.equation
        self.rows = equation.rows
        self.coupled = bool(equation.forward_reads & set("yzr"))
        if self.coupled:
            self._gradient = equation.jacobian(self._value, point.x)

    def driver(self, point: Point) -> Tensor:
        """f, as `Equation.driver_under` the learned control."""
        return self.equation.driver_under(point, lambda x: self._learned(x, "u"))

    def slopes(self) -> Slopes:
        equation, rows = self.equation, self.rows
        copies = self.point.map(rows.copies)
        if copies.y is None:
            copies = copies._replace(y=tf.zeros([copies.x.shape[0], rows.n], copies.x.dtype))

        def effective(fields: Slopes) -> Tensor:
            point = copies._replace(**fields._asdict())
            return self._effective(point, rows.copies, rows.own, rows.stack, lambda v: v)

        fields = Slopes(copies.y, copies.z, copies.r)
        found = tf.nest.map_structure(runtime.finite, runtime.gradient(effective, fields))
        if equation.needs(equation.structure.noise_reads) & set("yzr"):
            found = self._with_feedback(copies, fields, found)
        return tf.nest.map_structure(rows.stack, found)

    def _with_feedback(self, copies: Point, fields: Slopes, direct: Slopes) -> Slopes:
        """Adds what comes of Z and R themselves depending, through sigma and gamma, on y, z and r.

        That takes the solution of total = direct + (d(Z, R) / d(z, r))^T total on each path,
        which a few steps of least residual give; one is exact for a scalar.
        """
        equation, rows, nest = self.equation, self.rows, tf.nest.map_structure
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(fields)
            point = equation.complete(copies._replace(**fields._asdict()))
            implied = nest(tf.identity, equation.exposures(point, rows.copies(self._gradient)))

        def fed_back(weights: Any) -> Slopes:
            found = tape.gradient(implied, fields, weights, unconnected_gradients="zero")
            return nest(lambda v: runtime.finite(tf.convert_to_tensor(v)), found)

        def inner(left: Any, right: Any) -> Tensor:
            """[B, 1, 1], or [B, 1, n] where the components are apart."""
            products = [left[0] * right[0]] * bool(equation.m)
            products += [tf.reduce_sum(a * b, 2) for a, b in zip(left[1], right[1], strict=True)]
            return sum(p if rows.separable else tf.reduce_sum(p, [1, 2], True) for p in products)

        def scaled(factor: Tensor, parts: Any) -> Any:
            z = parts[0] * factor if equation.m else parts[0]
            return z, tuple(part * factor[:, :, None] for part in parts[1])

        left, y = tuple(direct[1:]), direct.y
        total = nest(tf.zeros_like, left)
        for _ in range(2 if rows.separable else 3):
            echo = fed_back(left)
            image = nest(tf.subtract, left, tuple(echo[1:]))
            # Where the solution isn't unique the system is singular, and the ridge holds it.
            step = tf.math.divide_no_nan(
                inner(left, image), inner(image, image) + RIDGE * inner(left, left)
            )
            total = nest(tf.add, total, scaled(step, left))
            left = nest(tf.subtract, left, scaled(step, image))
        return Slopes(y + fed_back(total).y, *total)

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

        dt = increments.duration(self.moment.dt)
        factor = unit + slopes.y * (dt[..., None] if dt.shape.rank else dt)
        if tilt is not None and rows.stored > 1:
            surprise = increments.brownian - tilt * dt
            factor += response(slopes.z * surprise[:, None, None])
            factor -= unit * tf.reduce_sum(tilt * surprise, 1)[:, None, None]
        if "r" in self.equation.reads:
            for family, slope, jumps in zip(
                self.equation.families, slopes.r, increments.jumps, strict=True
            ):
                scores = tf.math.divide_no_nan(jumps.basis, family.rate(point)[:, None])
                factor += response(tf.reduce_sum(slope * scores[:, None, None], 3))
        if self.equation.known.any():  # Their misses are noise alone, and tell the others nothing.
            factor *= ~self.equation.known | np.eye(rows.n, dtype=bool)
        return factor

    def curvature(self, y_error: Tensor, residual: Tensor) -> list[Tensor]:
        """What errors do to the effective driver at second order, as three terms [B, n].

        Y's errors have the size `y_error` [n]. Z's and R's have the size that would leave a
        terminal mismatch of `residual` [n], half as noise in each entry and half as a wrong scale.
        The terms are the mean change under each of the two, and an allowance for errors that
        go together.
        """
        equation, rows, point = self.equation, self.rows, self.point
        batch, noise = point.x.shape[0], self.scheme.noise
        y_signs, z_signs = [0, 1, -1, 0, 0, 1], [0, 0, 0, 1, -1, 1]

        def shake(stream: int, like: Tensor) -> Tensor:
            width = int(np.prod(like.shape[1:]))
            return tf.reshape(noise.normal(stream, self.moment.index, width), like.shape)

        def shaken(value: Tensor, change: Tensor, signs: list[int]) -> Tensor:
            signed = value + tf.tensordot(tf.constant(signs, value.dtype), change, 0)
            return tf.reshape(signed, [len(signs) * batch, *value.shape[1:]])

        def repeat(value: Tensor) -> Tensor:
            return tf.concat([value] * len(y_signs), 0)

        relative = tf.minimum(tf.math.divide_no_nan(residual, self.policy.scales.spread), 1)
        share = (2 if equation.m and equation.l else 1) ** -0.5
        stretch = (
            rows.across(noise.normal(STRETCH, self.moment.index, rows.n) * relative) * 0.5**0.5
        )
        local = self.policy.envelope(self.moment.t, point.x)
        y_error, residual = y_error * local, residual * local
        size = rows.across(residual) * (share * 0.5**0.5) * equation.per_root_horizon.tensor
        many = point.map(repeat)
        if point.y is not None:
            many = many._replace(y=shaken(point.y, shake(SHAKE_Y, point.y) * y_error, y_signs))
        if equation.m:
            change = shake(SHAKE_Z, point.z) * size / (1 if rows.separable else equation.m) ** 0.5
            many = many._replace(z=shaken(point.z, change + stretch * point.z, z_signs))
        r = []
        for family, value in zip(equation.families, point.r, strict=True):
            count = family.basis.size * (1 if rows.separable else equation.l)
            scale = tf.math.divide_no_nan(size, tf.sqrt(count * family.rate(point))[:, None])
            change = shake(SHAKE_R, value) * scale[:, :, None] + stretch[:, :, None] * value
            r.append(shaken(value, change, z_signs))
        values = self._effective(
            many._replace(r=tuple(r)), repeat, lambda v: v, lambda v: v[:, None], repeat
        )
        values = tf.reshape(values, [len(y_signs), batch, rows.n])
        y_up, y_down, z_up, z_down, both = tf.unstack(runtime.finite(values[1:] - values[0]))
        together = tf.abs(both - y_up - z_up)
        if self.coupled:  # The slopes lean on the value block's gradient, which has errors too.
            together += relative * (tf.abs(y_up - y_down) + tf.abs(z_up - z_down)) / 2
        return [(y_up + y_down) / 2, (z_up + z_down) / 2, ALIGNMENT * together]

    def _value(self, x: Tensor) -> Tensor:
        return self._learned(x, "y")

    def _learned(self, x: Tensor, field: str) -> Tensor:
        """A block at the step's start, for any number of states."""
        t = tf.tile(self.moment.t[:1], [x.shape[0], 1])
        return getattr(self.policy.point(t, x, {field}), field)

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
        if equation.needs(equation.terms["diffusion"].reads) & set("yzr"):
            probe = repeat(noise.normal(PROBE, self.moment.index, equation.m)) * tf.sqrt(
                self.moment.dt
            )
            move = equation.diffusion(point).move(probe)
            ahead, behind = tf.split(self._value(tf.concat([point.x + move, point.x - move], 0)), 2)
            total += own(ahead + behind - 2 * here) / (2 * self.moment.dt)
        for family in equation.families:
            if not equation.needs(family.reads) & set("yzr"):
                continue
            # One source at one mark, drawn at random; all sources where they can't interact.
            w = draw_marks(family, noise, MARK, self.moment.index, family.any_mark)[0]
            chosen, rate = tf.ones([1, family.sources], equation.dtype), family.rate(point)
            if not rows.separable:
                place = tf.cast(
                    noise.uniform(SOURCE, self.moment.index, 1)[:, 0] * family.sources, tf.int32
                )
                chosen = repeat(tf.one_hot(place, family.sources, dtype=equation.dtype))
                rate = tf.reduce_sum(rate * chosen, 1, keepdims=True) * family.sources
            move = family.size(point, repeat(w) if w.shape.rank > 1 else w).move(chosen)
            change = own(rate * (self._value(point.x + move) - here))
            total += change - along(rate * move)
        return total
