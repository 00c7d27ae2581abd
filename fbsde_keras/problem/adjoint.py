"""The FBSDE of a control problem, from Pontryagin's principle and automatic differentiation."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.data import Data
from fbsde_keras.problem.controlled import Controlled
from fbsde_keras.problem.equation import LEARNED
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor

INSET = 1e-2  # Of the way from a boundary to the start. A root is ten times as steep there.


class Adjoint(Controlled):
    """Y is the marginal value of X: f is the x-gradient of H at fixed u, and g that of G."""

    @property
    def data(self) -> list[Data]:
        return [*super().data, *self._interior]

    @property
    def driver_reads(self) -> frozenset[str]:
        return self.needs(LEARNED)

    def needs(self, reads: frozenset[str]) -> frozenset[str]:
        if "u" in reads and not self.learned_controls:
            reads = reads - {"u"} | self.terms["argmax"].reads
        return super().needs(reads)

    def complete(self, point: Point) -> Point:
        needed = self.needs(frozenset("u"))
        if self.learned_controls or any(getattr(point, field) is None for field in needed):
            return point
        return point._replace(u=self.bounded(self._on_each_path("argmax", point, self.controls)))

    def hamiltonian_terms(self, point: Point) -> list[Tensor]:
        """F, b.y, tr(sigma^T z) and each family's integral of gamma.R, each [B, 1]."""
        terms = [self.reward(point)]
        terms.append(tf.reduce_sum(self.mean_drift(point) * point.y, 1, keepdims=True))
        if self.m:
            terms.append(self.diffusion(point).trace(point.z))
        for family, r in zip(self.families, point.r, strict=True):
            terms.append(family.paired(point, r * family.rate(point)[:, None, None]))
        return terms

    def hamiltonian(self, point: Point) -> Tensor:
        """H, [B, 1]."""
        return sum(self.hamiltonian_terms(point))

    def ascent(self, point: Point) -> Tensor:
        """The u-gradient of H, [B, controls]."""
        return runtime.gradient(
            lambda u: self.hamiltonian(point._replace(u=u)), tf.identity(point.u)
        )

    def driver(self, point: Point) -> Tensor:
        # A copy of x, so that the gradient doesn't follow x into the policy or the argmax.
        x = self._off_boundaries(point.x + 0)
        return runtime.gradient(lambda x: self.hamiltonian(point._replace(x=x)), x)

    def driver_under(self, point: Point, control: Callable[[Tensor], Tensor]) -> Tensor:
        """f plus (dH/du) (du/dx), which is zero where u maximises H.

        With that term Y is the exact marginal value of the policy, and so right to second order.
        """
        if not self.learned_controls:
            return self.driver(point)
        ascent = self.ascent(point)
        return self.driver(point) + runtime.gradient(lambda x: ascent * control(x), point.x + 0)

    def terminal(self, x: Tensor) -> Tensor:
        return runtime.gradient(self.terminal_reward, x)

    def _off_boundaries(self, x: Tensor) -> Tensor:
        """On a boundary the slope of sigma is infinite, so it is read a little way in."""
        return tf.clip_by_value(x, *(end.tensor for end in self._interior)) if self._interior else x

    @functools.cached_property
    def _interior(self) -> list[Data]:
        if not self.boundaries:
            return []
        components, *ends = self.boundaries
        box = np.outer([-np.inf, np.inf], np.ones(self.d))
        box[:, components] = [end.array for end in ends]
        return [Data(end, self.dtype) for end in (1 - INSET) * box + INSET * self.inner_state]
