"""Z and R in the layout that `solve` uses."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.equation.state import Point
from fbsde_keras.model.pilot import Scales
from fbsde_keras.model.policy import Features, Policy, crowding
from fbsde_keras.runtime import Tensor

MOST_BENDS = 64  # Up to this many, Y gets a curvature along each component of X.


class TiedPolicy(Policy):
    """Blocks that read (t, x), with each step's weights interpolated between a few knots.

    Z and R are each a block's own output, plus what they would be if Y were linear in x. The
    block mixes that slope from guesses: g's gradient at x, its mean gradient, and the leaders.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        equation, n = self.equation, self.equation.n
        guesses, z_entries = 2 + 2 * equation.picks, equation.rows.stored * equation.m
        several = equation.m > 1 and not equation.rows.separable
        self._bends_apart = several and equation.d * n <= MOST_BENDS
        if equation.m:
            self._add_block("z", z_entries, n * (guesses + 2 + equation.d * self._bends_apart))
        if equation.families:
            factors = guesses * len(equation.families) + 1 + bool(equation.m)
            self._add_block("r", equation.entries - z_entries, n * factors)

    def _integrands(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> tuple[Point, list[Tensor]]:
        equation, rows, horizon = self.equation, self.equation.rows, self.equation.horizon
        u = None if point.u is None else tf.stop_gradient(point.u)
        rest = equation.complete(equation.at_rest(point.t, point.x, features.g, u))
        guesses = [equation.jacobian(equation.terminal, point.x), scales.slope[None]]
        guesses += [leader[:, None] * scales.spread[:, None] for leader in features.leaders]
        # Each entry's scale if all shared Y's variance equally, and less where there are many.
        noises = 1 if rows.separable else max(1, equation.m + equation.l)
        unit = rows.across(scales.spread[None] / (math.sqrt(horizon * noises) * crowding(noises)))

        def outputs(name: str, like: Sequence[Tensor]) -> tuple[list[Tensor], Iterator[Tensor]]:
            """A block's own outputs, shaped as `like`, and then its factors, [B, n] each."""
            flat = self.blocks[name].blend(features.inputs, features.shares)
            sizes = [math.prod(zero.shape[1:]) for zero in like]
            parts = tf.split(flat, sizes + [rows.n] * ((flat.shape[1] - sum(sizes)) // rows.n), 1)
            own = [tf.reshape(part, zero.shape) for part, zero in zip(parts, like, strict=False)]
            return own, iter(parts[len(like) :])

        def slope(factors: Iterator[Tensor]) -> Tensor:
            return sum(rows.across(next(factors)) * guess for guess in guesses)

        z, r, bends, apart, exposure = rest.z, [], [], [], tf.square(scales.spread) / horizon
        if equation.m:
            (own,), factors = outputs("z", [z])
            z = own * unit + equation.diffusion(rest).finite().pull(slope(factors))
            exposure += rows.total(tf.square(z))
            bends += [next(factors), next(factors)]
            apart = list(factors)
        if equation.families:
            owns, factors = outputs("r", rest.r)
            rates = tf.split(scales.rates, [family.sources for family in equation.families])
            for family, own, rate in zip(equation.families, owns, rates, strict=True):
                fading = np.minimum(1, 1.5 / (1 + np.arange(family.basis.size)))
                r.append(
                    own * ((unit / tf.sqrt(rate))[:, :, None] * fading[:, None])
                    + family.pull(rest, slope(factors))
                )
                exposure += rows.total(tf.reduce_sum(tf.square(r[-1]), 2) * rate)
            bends += factors
        # Curvature tends to grow with the exposure, as it does for any power of a price.
        size = tf.stop_gradient(tf.sqrt(exposure / (4 * horizon)))
        bends = [bend * size for bend in bends]
        if apart:
            bends.append(tf.stack(apart, 2) * (size[..., None] / math.sqrt(equation.d)))
        return point._replace(z=z, r=tuple(r)), bends
