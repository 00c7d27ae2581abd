"""Samples of Y0 from a trained policy, on any grid, from one compiled program."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.compiled import Compiled
from fbsde_keras.errors import Array
from fbsde_keras.model.policy import Policy
from fbsde_keras.model.sensitivity import Sensitivity
from fbsde_keras.runtime import Tensor
from fbsde_keras.scheme import jumps
from fbsde_keras.scheme.euler import Scheme


class Batch(NamedTuple):
    """What one run gives for each path.

    Attributes:
        start: The value block at the path's start, [B, n]; zero where the run has no use for it.
        correction: What to add to `start` for an estimate of the true value there, [B, n].
        curvature: The terms of `Sensitivity.curvature`, carried to the start: [3, B, n].
        x: Where the path ended, [B, d].
        tilt: The integral of the squared drift given to W, [B].
    """

    start: Array
    correction: Array
    curvature: Array
    x: Array
    tilt: Array

    @property
    def value(self) -> Array:
        return self.start + self.correction


def batch_size(breadth: int) -> int:
    """Enough paths to keep the device busy, and few enough to stay in its caches."""
    floats = 2**24 if runtime.on_gpu() else 2**18
    return int(np.clip(2 ** round(np.log2(floats / (breadth + 100))), 32, 2**17))


class Sampler:
    """One Newton step on the whole discrete problem, from the learned Y, Z and R.

    Each step's miss, the value block's change less the scheme's, is carried back to the start
    by the linearised equation. The sum corrects the learned value, so that errors in Y, Z and R
    enter only at second order, and a simulated Y never gets the chance to run away.
    """

    def __init__(self, policy: Policy, seed: int) -> None:
        self.policy, self.seed = policy, seed
        self.equation = equation = policy.equation
        self.batch = batch_size(equation.breadth * equation.rows.stored)
        self.reads = (equation.driver_reads | equation.forward_reads) & set("yzr")
        self._tilted = "z" in self.reads and equation.m > 0
        self._weighted = bool(self.reads - {"z"}) or (self._tilted and equation.rows.stored > 1)
        # Otherwise the value block cancels from the sum of the misses.
        self.reads_value = self._weighted or bool(equation.forward_reads & self.reads)
        self._run = Compiled(self._simulate)

    def prepare(self) -> Callable[[], Any]:
        """Traces the program, and returns an empty run that will compile it."""
        nothing = self._arguments(0, 1, span=(0, 0))
        self._run.trace(*nothing)
        return lambda: self._run(*nothing)

    def __call__(
        self,
        first_path: int,
        steps: int,
        refine: int = 1,
        x: Array | None = None,
        span: tuple[int, int] | None = None,
        errors: tuple[Array, Array] | None = None,
    ) -> Batch:
        """Runs the steps in `span` from `x`, [d] or [B, d]; by default all, from x0 or its box.

        `errors` asks for the curvature, as `Sensitivity.curvature` defines it.
        """
        *values, fault = self._run(*self._arguments(first_path, steps, refine, x, span, errors))
        jumps.check(fault)
        return Batch(*(value.astype(float) for value in values))

    def _arguments(
        self,
        first_path: int,
        steps: int,
        refine: int = 1,
        x: Array | None = None,
        span: tuple[int, int] | None = None,
        errors: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array, Array]:
        """Those of a call, packed for `_simulate`."""
        equation, switches = self.equation, (x is None, errors is not None)
        numbers = np.array([self.seed, first_path, steps, refine, *(span or (0, steps)), *switches])
        starts = np.zeros((self.batch, equation.d)) + (0 if x is None else x)
        sizes = np.zeros((2, equation.n)) if errors is None else np.array(errors)
        return numbers, starts.astype(equation.dtype), sizes.astype(equation.dtype)

    def _simulate(self, numbers: Tensor, x: Tensor, errors: Tensor) -> tuple[Tensor, ...]:
        equation, policy, rows = self.equation, self.policy, self.equation.rows
        steps, refine, first, last, from_start, audit = tf.unstack(tf.cast(numbers[2:], tf.int32))
        paths = numbers[1] + np.arange(self.batch)
        scheme = Scheme(equation, numbers[0], paths, steps, refine)
        wanted = set("zru") | ({"y"} if self.reads_value else set())
        zero = tf.zeros([self.batch, rows.n], equation.dtype)

        def carried(weight: Tensor, miss: Tensor) -> Tensor:
            return rows.total(weight * miss[:, None]) if self._weighted else miss

        def body(step: Tensor, carry: Any) -> Any:
            walker, weight, start, predicted, total, curvature, energy = carry
            point, bends = policy.evaluate(scheme.time(step), walker.x, wanted)
            if self.reads_value:
                start = tf.where(step == first, point.y, start)
                total += carried(weight, tf.where(step == first, zero, point.y - predicted))
                predicted = point.y
            sensitivity = Sensitivity(policy, scheme, point, step)
            slopes = sensitivity.slopes() if self.reads else None
            tilt = sensitivity.tilt(slopes) if slopes and self._tilted else None
            if tilt is not None:
                energy += tf.reduce_sum(tf.square(tilt), 1) * scheme.dt
            walker, increments = scheme.forward(walker, point, step, tilt)
            predicted += scheme.backward(point, increments, sensitivity.driver(point), bends)
            if self.reads and not equation.learns_control:

                def bent() -> Tensor:
                    changes = sensitivity.curvature(errors[0], errors[1])
                    return curvature + tf.stack([carried(weight, c) for c in changes]) * scheme.dt

                curvature = tf.cond(audit > 0, bent, lambda: curvature)
            if slopes and self._weighted:
                weight = rows.product(weight, sensitivity.growth(slopes, increments, tilt))
            return walker, weight, start, predicted, total, curvature, energy

        walker = scheme.start(tf.where(from_start > 0, scheme.start().x, x))
        weight = rows.identity(self.batch, equation.dtype)
        carry = (walker, weight, zero, zero, zero, tf.stack([zero] * 3), zero[:, 0])
        walker, weight, start, predicted, total, curvature, energy = scheme.run(
            body, carry, first, last
        )
        total += carried(weight, equation.terminal(walker.x) - predicted)
        return start, total, curvature, walker.x, energy, walker.fault
