"""The Euler step of X and of Y, and the loop over steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.equation.state import Point
from fbsde_keras.equation.system import Equation
from fbsde_keras.runtime import Tensor
from fbsde_keras.scheme.jumps import Clocks, Moves, Sampler
from fbsde_keras.scheme.noise import Noise

START, BROWNIAN, SPARE = range(3)
FIRST_JUMP_STREAM = 16  # Streams from SPARE up to here are free for the estimator.


class Walker(NamedTuple):
    """A batch of paths between two steps: X [B, d], the jump clocks, and a fault code."""

    x: Tensor
    clocks: tuple[Clocks, ...]
    fault: Tensor


class Increments(NamedTuple):
    """One step's noise: dW [B, m], and each family's jumps."""

    brownian: Tensor
    jumps: tuple[Moves, ...]


class Scheme:
    """A batch of paths on a uniform grid.

    With `refine` = k, each Brownian increment is the sum of k finer ones, so grids with equal
    `steps * refine` follow the same paths. Both may be tensors.
    """

    def __init__(
        self, equation: Equation, seed: Tensor, paths: Tensor, steps: Tensor, refine: Tensor = 1
    ) -> None:
        self.equation, self.steps, self._refine = equation, steps, refine
        self.noise = Noise(seed, paths, equation.dtype)
        self.batch = self.noise.batch
        self.dt = equation.horizon / tf.cast(steps, equation.dtype)
        self._samplers = [
            Sampler(family, self.noise, FIRST_JUMP_STREAM + 4 * index)
            for index, family in enumerate(equation.families)
        ]

    def time(self, step: Tensor) -> Tensor:
        """[B, 1]."""
        return tf.fill([self.batch, 1], tf.cast(step, self.equation.dtype) * self.dt)

    def times(self) -> Tensor:
        """The time of each step and path, [steps * B, 1]."""
        t = tf.range(self.steps, dtype=self.equation.dtype) * self.dt
        return tf.reshape(tf.broadcast_to(t[:, None], [self.steps, self.batch]), [-1, 1])

    def start(self, x: Tensor = None) -> Walker:
        """Paths at `x`, [d] or [B, d]; by default at x0, or spread over its box."""
        equation, box = self.equation, self.equation.box
        if x is None and equation.over_region:
            # Denser towards the faces, where a fit has data on one side only.
            place = tf.sin(self.noise.uniform(START, 0, equation.d) * (np.pi / 2)) ** 2
            x = place * (box.high - box.low) + box.low
        x = tf.cast(equation.x0 if x is None else x, equation.dtype)
        x = tf.broadcast_to(x, [self.batch, equation.d])
        return Walker(x, tuple(sampler.start() for sampler in self._samplers), tf.constant(0))

    def forward(
        self, walker: Walker, point: Point, step: Tensor, tilt: Tensor = None
    ) -> tuple[Walker, Increments]:
        """One step of X from `point`: drift and diffusion, then each family's jumps.

        `tilt` [B, m] is a drift for W.
        """
        equation, dt = self.equation, self.dt
        brownian = self._brownian(BROWNIAN, step, equation.m)
        if tilt is not None:
            brownian += tilt * dt
        x = walker.x + equation.drift(point) * dt
        if equation.m:
            x += equation.diffusion(point).move(brownian)
        jumps, clocks, fault = [], [], walker.fault
        for sampler, before in zip(self._samplers, walker.clocks, strict=True):
            width = sampler.family.sources * len(sampler.family.law.diffused)
            small = self._brownian(sampler.small_stream, step, width)
            x, increments, after, found = sampler.step(point, x, before, dt, step, small)
            jumps.append(increments)
            clocks.append(after)
            fault = tf.maximum(fault, found)
        return Walker(x, tuple(clocks), fault), Increments(brownian, tuple(jumps))

    def martingales(self, point: Point, increments: Increments) -> tuple[Tensor, Tensor]:
        """Z dW and the integral of R dN~ over a step, each [B, n]."""
        rows = self.equation.rows
        zero = tf.zeros([point.x.shape[0], rows.n], self.equation.dtype)
        diffusive = rows.total(point.z * increments.brownian[:, None]) if self.equation.m else zero
        pairs = zip(point.r, increments.jumps, strict=True)
        return diffusive, sum(
            (rows.total(tf.reduce_sum(r * dm.basis[:, None], 2)) for r, dm in pairs), zero
        )

    def backward(
        self, point: Point, increments: Increments, driver: Tensor, bends: Sequence[Tensor] = ()
    ) -> Tensor:
        """The change in Y over one step, [B, n].

        `bends` weigh second-order terms, which have mean zero whatever the weights.
        They take up the noise that Y's curvature leaves in an Euler step. There is one [B, n] for
        each term of `_second_order`, and there may be a last one, [B, n, d], for `_by_component`.
        """
        diffusive, jumping = self.martingales(point, increments)
        change = diffusive + jumping - driver * self.dt
        if bends:
            fixed = point.map(tf.stop_gradient)
            terms = self._second_order(fixed, increments, tf.stop_gradient(diffusive))
            change += sum(bend * term for bend, term in zip(bends, terms, strict=False))
            if len(bends) > len(terms):
                change += tf.reduce_sum(
                    bends[-1] * self._by_component(fixed, increments)[:, None], 2
                )
        return change

    def run(
        self, body: Callable[[Tensor, Any], Any], carry: Any, first: Tensor = 0, last: Tensor = None
    ) -> Any:
        """Applies `carry = body(step, carry)` for each step from `first` up to `last`."""
        last = self.steps if last is None else last
        return tf.while_loop(
            lambda step, _: step < last,
            lambda step, carry: (step + 1, body(step, carry)),
            (tf.convert_to_tensor(first), carry),
            # XLA needs this bound to store what the gradient will read.
            maximum_iterations=last if isinstance(last, int) else None,
        )[1]

    def record(
        self, body: Callable[[Tensor, Any], tuple[Any, Any]], carry: Any, like: Any
    ) -> tuple[Any, Any]:
        """Like `run`, for a body that also returns a nest shaped as `like`.

        Returns the last carry, and that nest for all steps, each tensor [steps * B, ...].
        """
        blanks = tf.nest.flatten(like)
        tapes = [tf.TensorArray(v.dtype, self.steps, element_shape=v.shape) for v in blanks]

        def recording(step: Tensor, both: Any) -> Any:
            carry, values = body(step, both[0])
            pairs = zip(both[1], tf.nest.flatten(values), strict=True)
            return carry, [tape.write(step, value) for tape, value in pairs]

        carry, tapes = self.run(recording, (carry, tapes))
        stacks = [
            tf.reshape(tape.stack(), [self.steps * self.batch, *blank.shape[1:]])
            for tape, blank in zip(tapes, blanks, strict=True)
        ]
        return carry, tf.nest.pack_sequence_as(like, stacks)

    def paths(
        self,
        look: Callable[[Tensor, Tensor], Point],
        steer: Callable[[Point, Tensor], Tensor] | None = None,
        x0: Tensor = None,
    ) -> tuple[Walker, Tensor, Increments, Tensor]:
        """X under a policy `look(t, x)`, with W tilted by `steer(point, step)`.

        Returns the end, and each step's start, increments and tilt, which may be empty.
        """
        level = tf.zeros([self.batch, self.equation.m if steer else 0], self.equation.dtype)

        def body(step: Tensor, walker: Walker) -> tuple[Walker, Any]:
            point = look(self.time(step), walker.x)
            tilt = steer(point, step) if steer else None
            after, increments = self.forward(walker, point, step, tilt)
            return after, (walker.x, increments, tilt if steer else level)

        walker = self.start(x0)
        end, records = self.record(body, walker, (walker.x, self._no_increments(), level))
        return end, *records

    def _no_increments(self) -> Increments:
        equation = self.equation
        shapes = [[self.batch, f.basis.size, f.sources] for f in equation.families]
        jumps = tuple(
            Moves(*(tf.zeros(s, equation.dtype) for s in (full, full[::2]))) for full in shapes
        )
        brownian = tf.zeros([self.batch, equation.m], equation.dtype)
        return Increments(brownian, jumps)

    def _brownian(self, stream: int, step: Tensor, width: int) -> Tensor:
        noise, refine = self.noise, self._refine
        if not width:
            return tf.zeros([self.batch, 0], noise.dtype)
        if isinstance(refine, int) and refine == 1:
            return noise.normal(stream, step, width) * tf.sqrt(self.dt)
        flat = [self.batch * width]
        total = self.run(
            lambda k, total: total + noise.normal(stream, tf.fill(flat, step * refine + k), width),
            tf.zeros(flat, noise.dtype),
            last=refine,
        )
        return tf.reshape(total, [-1, width]) * tf.sqrt(self.dt / tf.cast(refine, noise.dtype))

    def _by_component(self, point: Point, increments: Increments) -> Tensor:
        """Curvature along each component of X, [B, d], of size dt."""
        sigma = self.equation.diffusion(point)
        if sigma.diagonal:
            return tf.square(increments.brownian) - self.dt
        variance = tf.reduce_sum(tf.square(sigma.values), 2)
        return tf.math.divide_no_nan(
            tf.square(sigma.move(increments.brownian)) - variance * self.dt, variance
        )

    def _second_order(
        self, point: Point, increments: Increments, diffusive: Tensor
    ) -> list[Tensor]:
        """Curvature in all of W's directions and along Z; along R; and between Z and R."""
        equation, rows, dt = self.equation, self.equation.rows, self.dt
        terms = []
        if equation.m:
            squares = rows.total((tf.square(increments.brownian) - dt)[:, None])
            along = tf.math.divide_no_nan(diffusive, tf.sqrt(rows.total(tf.square(point.z))))
            terms += [squares * (1 if rows.separable else equation.m**-0.5), tf.square(along) - dt]
        if equation.families:
            move = variation = power = 0
            for family, r, moves in zip(equation.families, point.r, increments.jumps, strict=True):
                shape = family.shape[:, None]
                weight = tf.reduce_sum(r * shape, 2)
                move += rows.total(weight * tf.reduce_sum(moves.basis * shape, 1)[:, None])
                variation += rows.total(tf.square(weight) * moves.squares[:, None])
                power += rows.total(tf.square(weight) * family.rate(point)[:, None])
            terms.append(tf.math.divide_no_nan(tf.square(move) - variation, power))
            if equation.m:
                terms.append(along * tf.math.divide_no_nan(move, tf.sqrt(power)))
        return terms
