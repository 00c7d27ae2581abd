"""The jumps of one family over one step, with every jump counted.

Each source holds a unit exponential clock that runs down at its rate, and jumps when it runs
out (the next-reaction method). Clocks and marks are numbered by jump, not by step, so a path
has the same jumps on every grid.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.problem.family import Family, MarkTable
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.noise import Noise
from fbsde_keras.simulate.proposal import ExtraJumps

MOST_JUMPS = 10_000
LEAST_RATE = 1e-20  # Of the extra jumps' rate. It keeps the odds between them within float32.
EXTRA_MARK, EXTRA_CHOICE = 2**29, 2**30  # Places in the marks' stream that no count reaches.
NEGATIVE_RATE, INFINITE_RATE, TOO_MANY_JUMPS = 3, 2, 1
FAULTS = {
    NEGATIVE_RATE: "A jump rate turned negative along a path. If the model keeps it positive and "
    "only the Euler step doesn't, write ops.maximum(rate, 0) or give more steps.",
    INFINITE_RATE: "A jump rate turned infinite or NaN along a path whose state was finite.",
    TOO_MANY_JUMPS: f"A path needs more than {MOST_JUMPS:,} jumps in one step. Give more steps, "
    "or model such frequent jumps as a diffusion.",
}


class RateError(ValueError):
    """A rate that the sampler can't honour."""


def check(fault: Tensor) -> None:
    """Raises for the fault code that a simulation returned, if there is one."""
    if int(fault):
        raise RateError(FAULTS[int(fault)])


class Clocks(NamedTuple):
    """The state of each source, [B * sources].

    Attributes:
        left: What is left on its clock.
        count: How often it has jumped.
        spent: The integral of its rate so far.
        evidence, rarest: Only with extra jumps: their log-likelihood ratio in the latest step, and
            the atom that they favour most among those drawn so far, or -1.
    """

    left: Tensor
    count: Tensor
    spent: Tensor
    evidence: Any = ()
    rarest: Any = ()


class JumpNoise(NamedTuple):
    """One family's noise over a step.

    Attributes:
        basis: The compensated sum of each basis function over the jumps, [B, basis, sources].
        squares: The quadratic variation of that sum along the family's `direction`, [B, sources].
    """

    basis: Tensor
    squares: Tensor


class _Leg(NamedTuple):
    """The stretch from one jump to the next or to the step's end, each [B * sources].

    Attributes:
        fires: Whether it ends in a jump of this source.
        spent: The integral of the rate over it.
        time: What remains of the step after it.
        fault: A scalar fault code.
        extra: Only with extra jumps: the integral of their rate, and that rate over the own one.
    """

    fires: Tensor
    spent: Tensor
    time: Tensor
    fault: Tensor
    extra: Any = ()


def draw_marks(
    family: Family, noise: Noise, stream: int, at: Tensor, table: MarkTable
) -> tuple[Tensor, Tensor]:
    """Marks, and their atoms' indices [B, sources]; or a law's only atom, and 0."""
    if len(family.law.atoms) == 1:
        return family.atoms.tensor[0], 0
    index = noise.choice(stream, at, family.sources, (table.thresholds.tensor, table.others.tensor))
    w = tf.gather(family.atoms.tensor, index)
    if family.widths is not None:
        w += tf.gather(family.widths.tensor, index) * noise.beside_choice(
            stream, at, family.sources
        )
    shape = [noise.batch, family.sources]
    return tf.reshape(w, [*shape, *family.law.atoms.shape[1:]]), tf.reshape(index, shape)


class JumpSampler:
    """Moves X by one family's jumps, and gives the martingale increments that R multiplies."""

    def __init__(
        self,
        family: Family,
        noise: Noise,
        stream: int,
        most_jumps: int,
        extra: ExtraJumps | None,
        boosted: Tensor,
        pace: Tensor = None,
    ) -> None:
        """The paths on which `boosted` [B, 1] is 1 get the `extra` jumps too.

        With a `pace` [sources], jumps come at that multiple of their rate. See `log_odds`.
        """
        self.family, self.noise, self._most_jumps, self._extra = family, noise, most_jumps, extra
        self._clock, self._mark, self._check, self.small_stream = range(stream, stream + 4)
        self._shape = [noise.batch, family.sources]
        self._share = family.jumping_share.tensor if family.small_jumps else 1.0
        self._boosted = self._flat(boosted) if extra else None
        self._pace = pace
        reads = family.size_term.reads
        # A rate that reads x must see each jump before the next, as a default does.
        self._in_order = "x" in family.rate_term.reads
        # A size that reads Y, Z or R must stay with the x that they were computed at.
        frozen = "x" not in reads or bool(reads & set("yzr"))
        self._frozen = frozen and not family.marked and not self._in_order

    def start(self) -> Clocks:
        count = tf.zeros([self.noise.batch * self.family.sources], tf.int32)
        left = self._new_clock(count)
        return Clocks(left, count, 0 * left, *((0 * left, count - 1) if self._extra else ()))

    def log_odds(self, clocks: Clocks) -> Tensor:
        """Of the jumps so far under their own rates, against those at the `pace`; [B, 1]."""
        count, spent = (
            self._wide(tf.cast(clocks.count, clocks.left.dtype)),
            self._wide(clocks.spent),
        )
        return tf.reduce_sum(spent * (self._pace - 1) - count * tf.math.log(self._pace), 1, True)

    def step(
        self, point: Point, x: Tensor, clocks: Clocks, dt: Tensor, at: Tensor, small: Tensor
    ) -> tuple[Tensor, JumpNoise, Clocks, Tensor]:
        """Jumps on from `x`, with the rest of the state frozen at `point`.

        `small` is a Brownian increment [B, sources * diffused atoms] that stands for small jumps.
        Returns the new x, its noise, the clocks and a fault code.
        """
        family, law = self.family, self.family.law
        lead = None if point.lead is None else point.lead - dt  # x has had the step's drift.
        # A loop of unknown length has no gradient under XLA.
        start = point._replace(x=x, lead=lead).map(tf.stop_gradient)
        moved, sums, exposure, clocks, fault = self._run(start, clocks, dt, at)
        sums, squares = tf.transpose(sums[..., :-1], [0, 2, 1]), sums[..., -1]
        increments = sums - exposure[:, None] * family.basis_mean.tensor
        if self._frozen:
            counts = (increments if family.compensated else sums)[:, 0]
            x += family.size(point, tf.ones([], x.dtype)).move(counts)
            return x, JumpNoise(increments, squares), clocks, fault
        x = moved + (x - start.x)
        if family.compensated and len(law.atoms) > 1 and family.trusted:
            # Once a step is enough where the nodes almost surely miss nothing.
            x -= self._missed_mean(start, family.rate(start) * self._share * dt, at)
        for index, (mark, weight, row) in enumerate(family.small_jumps):
            rate = tf.maximum(family.rate(start), 0) * weight.tensor
            count = small[:, index :: len(family.small_jumps)] * tf.sqrt(rate)
            squares += rate * dt * row.tensor[-1]
            x += family.size(start, mark.tensor).move(count)
            increments += count[:, None] * row.tensor[:-1]
        return x, JumpNoise(increments, squares), clocks, fault

    def _run(self, start: Point, clocks: Clocks, dt: Tensor, at: Tensor) -> tuple:
        """Turns while any path has a jump due. The last leg has none, and so draws nothing.

        The loop carries flat arrays, for the reason that `Noise` gives.
        """
        family = self.family
        first_rate = self._rate(start, dt)

        def at_x(x: Tensor) -> Point:
            return start._replace(x=tf.reshape(x, start.x.shape))

        def more(turn: Tensor, leg: _Leg, *_: Tensor) -> Tensor:
            return tf.reduce_any(leg.fires) & (turn < self._most_jumps) & (leg.fault == 0)

        def once(turn, leg, x, sums, exposure, clocks):  # type: ignore[no-untyped-def]
            point, jumped = at_x(x), self._wide(tf.cast(leg.fires, x.dtype))
            w, atom = draw_marks(family, self.noise, self._mark, clocks.count, family.jumping_mark)
            if self._extra:
                w, atom, clocks = self._with_extra(leg, w, atom, clocks)
            if not self._frozen:
                x = self._compensate(point, leg, at, turn) + family.size(point, w).move(jumped)
            count, clocks = clocks.count + tf.cast(leg.fires, tf.int32), self._run_down(leg, clocks)
            left = tf.where(leg.fires, self._new_clock(count), clocks.left)
            rate = self._rate(at_x(x), dt) if self._in_order else first_rate
            sums += jumped[..., None] * tf.gather(family.table.tensor, atom)
            following, clocks = (
                self._leg(*rate, left, leg.time),
                clocks._replace(left=left, count=count),
            )
            return turn + 1, following, tf.reshape(x, [-1]), sums, exposure + leg.spent, clocks

        zeros = tf.zeros_like(clocks.left)
        sums = tf.zeros([*self._shape, family.basis.size + 1], zeros.dtype)
        clocks = clocks._replace(evidence=zeros) if self._extra else clocks
        leg = self._leg(*first_rate, clocks.left, dt)
        first = (0, leg, tf.reshape(start.x, [-1]), sums, zeros, clocks)
        turn, leg, x, sums, exposure, clocks = tf.nest.map_structure(
            tf.stop_gradient, tf.while_loop(more, once, first)
        )
        x = start.x if self._frozen else self._compensate(at_x(x), leg, at, turn)
        unfinished = tf.cast(tf.reduce_any(leg.fires), tf.int32) * TOO_MANY_JUMPS
        fault = tf.maximum(leg.fault, unfinished)
        exposure += leg.spent
        clocks = self._run_down(leg, clocks)._replace(spent=clocks.spent + exposure)
        return x, sums, self._wide(exposure), clocks, fault

    def _leg(self, rate: Tensor, fault: Tensor, left: Tensor, time: Tensor) -> _Leg:
        total = rate
        if self._extra:
            added = self._flat(self._extra.rate.tensor) * tf.cast(rate > 0, rate.dtype)
            total += self._boosted * added
        wait = tf.where(total > 0, left / total, tf.constant(np.inf, left.dtype))
        fires = wait < time
        if self._in_order and self.family.sources > 1:
            wait = self._wide(wait)
            fires &= self._flat(tf.one_hot(tf.argmin(wait, 1), self.family.sources, True, False))
            wait = self._flat(tf.reduce_min(wait, 1, keepdims=True))
        elapsed = tf.minimum(wait, time)
        leg = _Leg(fires, rate * elapsed, time - elapsed, fault)
        if not self._extra:
            return leg
        return leg._replace(
            extra=(added * elapsed, added / tf.maximum(rate, added * LEAST_RATE + 1e-37))
        )

    def _run_down(self, leg: _Leg, clocks: Clocks) -> Clocks:
        """The clocks at the end of a leg."""
        if not self._extra:
            return clocks._replace(left=tf.maximum(clocks.left - leg.spent, 0))
        left = tf.maximum(clocks.left - leg.spent - self._boosted * leg.extra[0], 0)
        return clocks._replace(left=left, evidence=clocks.evidence - leg.extra[0])

    def _with_extra(
        self, leg: _Leg, w: Tensor, atom: Tensor, clocks: Clocks
    ) -> tuple[Tensor, Tensor, Clocks]:
        """The mark of a jump that may be an extra one, and what that jump is evidence of."""
        family, noise, odds = self.family, self.noise, leg.extra[1]
        assert self._extra is not None
        ratios, favour, index = self._extra.ratio.tensor, 1.0, tf.zeros_like(clocks.count)
        if len(family.law.atoms) > 1:
            other = draw_marks(
                family, noise, self._mark, clocks.count + EXTRA_MARK, self._extra.marks
            )
            chance = noise.uniform(self._mark, clocks.count + EXTRA_CHOICE, family.sources)
            is_extra = self._wide(chance * (1 + odds) < odds * self._boosted)
            w = tf.where(is_extra[..., None] if family.law.k else is_extra, other[0], w)
            atom = tf.where(is_extra, other[1], atom)
            index = self._flat(atom)
            favour = tf.gather(ratios, index)
        evidence = clocks.evidence + tf.where(leg.fires, tf.math.log1p(odds * favour), 0)
        rarer = (clocks.rarest < 0) | (favour > tf.gather(ratios, tf.maximum(clocks.rarest, 0)))
        rarest = tf.where(leg.fires & rarer, index, clocks.rarest)
        return w, atom, clocks._replace(evidence=evidence, rarest=rarest)

    def _compensate(self, point: Point, leg: _Leg, at: Tensor, turn: Tensor) -> Tensor:
        """x less the mean move of a leg's jumps, if the family is compensated."""
        family, x, spent = self.family, point.x, self._wide(leg.spent)
        if family.compensated:
            x -= family.mean_size(point, jumping_only=True).move(spent)
        if family.compensated and not family.trusted:
            x -= self._missed_mean(point, spent, at * (MOST_JUMPS + 1) + turn)
        return x

    def _rate(self, point: Point, dt: Tensor) -> tuple[Tensor, Tensor]:
        """The rates of true jumps, and a fault code. Paths that have blown up jump no more."""
        family = self.family
        rate = family.rate(point) * self._share
        if not family.rate_term.reads:  # Its sign was checked before training.
            crowded = tf.reduce_max(rate) * dt > MOST_JUMPS
            return self._flat(rate), tf.cast(crowded, tf.int32) * TOO_MANY_JUMPS
        sound = tf.constant(True)
        for field in sorted(family.rate_term.reads & set("xyzru")):
            for value in tf.nest.flatten(getattr(point, field)):
                flat = tf.reshape(value, [value.shape[0], -1])
                sound &= tf.reduce_all(tf.math.is_finite(flat), 1, keepdims=True)
        rate = tf.where(sound, rate, tf.zeros_like(rate))
        code = tf.where(
            rate < 0, NEGATIVE_RATE, tf.where(rate * dt > MOST_JUMPS, TOO_MANY_JUMPS, 0)
        )
        fault = tf.reduce_max(tf.where(tf.math.is_finite(rate), code, INFINITE_RATE))
        return self._flat(rate), fault

    def _flat(self, values: Tensor) -> Tensor:
        return tf.reshape(tf.broadcast_to(values, self._shape), [-1])

    def _wide(self, values: Tensor) -> Tensor:
        return tf.reshape(values, self._shape)

    def _new_clock(self, count: Tensor) -> Tensor:
        clock = self.noise.exponential(self._clock, count, self.family.sources)
        return clock if self._pace is None else clock / self._flat(self._pace)

    def _missed_mean(self, point: Point, exposure: Tensor, at: Tensor) -> Tensor:
        """An unbiased estimate of the compensator that the nodes miss; zero if they are exact."""
        family = self.family
        _, atom = draw_marks(family, self.noise, self._check, at, family.jumping_mark)
        exact = family.size(point, tf.gather(family.atoms.tensor, atom)).move(exposure)
        return exact - family.fitted_move(point, atom, exposure)
