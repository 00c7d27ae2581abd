"""Z and R in the layout that `solve` uses."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.networks.extremes import Race
from fbsde_keras.networks.policy import GUESS_ERROR, Features, Policy
from fbsde_keras.networks.returns import log_index
from fbsde_keras.networks.scales import Scales, width_divisor
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite, gradient
from fbsde_keras.simulate.euler import SecondOrder
from fbsde_keras.simulate.rollout import Choice

CRASH_WEIGHT = 3  # Of a vector mark's component, beside one of W's. It leaves Z less noise.
# A default wipes out Z within its step, so this weight must get to -1 on very few jumps.
WIPE_GAIN = 3.0
MOST_BY_COMPONENT = 64  # Up to this many, Y gets a curvature along each component of X.


class TiedPolicy(Policy):
    """Blocks that read (t, x), with each step's weights interpolated between a few knots.

    Z and R are each a block's own output, plus what they would be if Y were linear in x. The
    block mixes that slope from guesses: g's gradient at x, its mean gradient, and those of
    an index of returns, of the soft maximum and minimum, and of what the events pay.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        equation, n = self.equation, self.equation.n
        guesses = 2 + sum(each.slopes for each in (self.extremes, self.calendar) if each)
        self._borrows = bool(self.guessed.any() and not self.guessed.all())
        guesses += self.by_returns + self._borrows
        z_entries = equation.rows.stored * equation.m
        several = equation.m > 1 and not equation.rows.separable
        # In a race, Y's curvature along a component is about in proportion to its slope.
        self._by_slope = several and isinstance(self.extremes, Race)
        by_component = several and not self._by_slope and equation.d * n <= MOST_BY_COMPONENT
        curvatures = 2 + self._by_slope + equation.d * by_component
        unmarked = any(not family.marked for family in equation.families)
        self._wipes = bool(equation.midpoint and equation.m and unmarked)
        if equation.m:
            self._add_block("z", z_entries, n * (guesses + curvatures))
        if equation.families:
            factors = guesses * len(equation.families) + 1 + bool(equation.m) + self._wipes
            self._add_block("r", equation.entries - z_entries, n * factors)
        units = enumerate(self.tails.r_units if self.tails else ())
        self.r_units = [self._weight(f"r_unit_{index}", unit, False) for index, unit in units]

    def scale_noise(self, factors: Array) -> None:
        """Adapts Z's own outputs to a sigma whose columns have grown by these factors, [m]."""
        kernel, entries = self.blocks["z"].kernels[-1], self.equation.rows.stored * len(factors)
        values = kernel.numpy()
        values[..., :entries] *= np.resize(factors, entries)
        kernel.assign(values)

    def _slope_of_g(self, features: Features, x: Tensor) -> Tensor:
        """A guess may be dear, so a lone one is differentiated once, and not for each row."""
        equation = self.equation
        if not (self._borrows and self.guessed.sum() == 1):
            return equation.jacobian(features.payoff, x)
        own = self.guessed.astype(self.dtype)
        slope = finite(gradient(lambda v: features.payoff(v) * own, x))[:, None]
        return tf.where(self.guessed[:, None], slope, equation.jacobian(equation.final, x))

    def _exposures(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> Choice:
        equation, rows = self.equation, self.equation.rows
        pace = equation.per_horizon.tensor
        envelope = (
            tf.stop_gradient(features.envelope) if self.tails else tf.ones([1, 1], self.dtype)
        )
        volatility = scales.spread * equation.per_root_horizon.tensor * envelope
        if equation.problem.guess:
            volatility *= np.where(self.guessed, GUESS_ERROR, 1)
        u = None if point.u is None else tf.stop_gradient(point.u)
        rest = equation.complete(
            equation.at_rest(point.t, point.x, features.g, u)._replace(lead=point.lead)
        )
        guesses = [self._slope_of_g(features, point.x), scales.slope[None]]
        if self._borrows:  # A component with no guess often moves with those that have one.
            units = tf.math.divide_no_nan(self.guessed.astype(self.dtype), scales.spread)
            common = tf.reduce_sum(guesses[0] * units[:, None], 1, keepdims=True)
            guesses.append(common * scales.spread[:, None])
        guesses += [log_index(point.x, scales)[1]] if self.by_returns else []
        guesses += [each[:, None] * scales.spread[:, None] for each in features.extreme_slopes]
        guesses += features.outlook.slopes if features.outlook else []
        # Each entry's scale if all shared Y's variance equally, and less where there are many.
        noises = 1 if rows.separable else max(1, equation.m + equation.l)

        def shared_by(count: int) -> Tensor:
            return rows.across(volatility / (math.sqrt(count) * width_divisor(count)))

        def outputs(name: str, like: Sequence[Tensor]) -> tuple[list[Tensor], Iterator[Tensor]]:
            """A block's own outputs, shaped as `like`, and then its factors, [B, n] each."""
            flat = self.blocks[name].blend(features.inputs, features.shares)
            sizes = [math.prod(zero.shape[1:]) for zero in like]
            parts = tf.split(flat, sizes + [rows.n] * ((flat.shape[1] - sum(sizes)) // rows.n), 1)
            own = [tf.reshape(part, zero.shape) for part, zero in zip(parts, like, strict=False)]
            return own, iter(parts[len(like) :])

        def slope(factors: Iterator[Tensor]) -> Tensor:
            learned = sum(rows.across(next(factors)) * guess for guess in guesses)
            if not self.guessed.any():
                return learned
            guessed = rows.across(self.guessed.astype(self.dtype)[None])
            return guessed * (guesses[0] + GUESS_ERROR * learned) + (1 - guessed) * learned

        z, r, exposure = rest.z, [], tf.square(volatility)
        weights: dict[str, Tensor] = {}
        by_component = []
        if equation.m:
            (own,), factors = outputs("z", [z])
            sigma = equation.diffusion(rest).finite()
            if self.fade:
                fade = self.fade.at(sigma, scales.x_std)[:, None]
                own, exposure = own * fade, exposure * tf.reduce_mean(tf.square(fade), 2)
            mixed = slope(factors)
            z = own * shared_by(noises + CRASH_WEIGHT * equation.problem.sizes.k) + sigma.pull(
                mixed
            )
            exposure += rows.total(tf.square(z))
            weights |= {"all_of_w": next(factors), "along_z": next(factors)}
            by_component = list(factors)
        if equation.families:
            owns, factors = outputs("r", rest.r)
            rates = tf.split(scales.rates, [family.sources for family in equation.families])
            r_scales = self.r_scales(rest) if self.tails else []
            for index, family in enumerate(equation.families):
                # Higher basis functions are wigglier, and carry less of R.
                fading = np.minimum(1, 1.5 / (1 + np.arange(family.basis.size)))[:, None]
                # A jump with a vector mark moves many components, and counts as much as all of W.
                among = equation.l + bool(equation.m) if family.law.k else noises
                if self.tails:
                    own_unit = rows.across(envelope)[:, :, None] * r_scales[index]
                    own_unit /= width_divisor(among)
                else:
                    own_unit = (shared_by(among) / tf.sqrt(rates[index]))[:, :, None] * fading
                r.append(owns[index] * own_unit + family.pull(rest, slope(factors)))
                if not self.tails:
                    exposure += rows.total(tf.reduce_sum(tf.square(r[-1]), 2) * rates[index])
            wiped = WIPE_GAIN * next(factors) if self._wipes else None
            if not self.tails:  # These terms grow as 1 / rate where two rare jumps meet.
                weights |= zip(("along_r", "z_with_r"), factors, strict=False)
        # Curvature tends to grow with the exposure, as it does for any power of a price.
        size = tf.stop_gradient(tf.sqrt(exposure * pace / 4))
        weights = {name: weight * size for name, weight in weights.items()}
        if self._wipes:
            weights["z_with_count"] = wiped
        if self._by_slope:
            guess = tf.stop_gradient(mixed * (sigma.variance() / scales.x_std)[:, None])
            weights["by_component"] = by_component[0][..., None] * guess / 2
        elif by_component:
            each = size[..., None] / math.sqrt(equation.d)
            weights["by_component"] = tf.stack(by_component, 2) * each
        return Choice(point._replace(z=z, r=tuple(r)), SecondOrder(**weights))
