"""The Euler step of X and of Y."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.problem.contract import Arrival
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.schedule import EXIT
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate import boundary_step
from fbsde_keras.simulate.barrier import Move, cross_barriers
from fbsde_keras.simulate.grid import MOST_DRAWS, Steps
from fbsde_keras.simulate.jumps import MOST_JUMPS, Clocks, JumpNoise, JumpSampler
from fbsde_keras.simulate.noise import BRIDGE, BROWNIAN, JUMPS, PUSH, READING, START, Noise
from fbsde_keras.simulate.proposal import Mixture, Proposal

# Starts in a wide box are drawn towards its centre: this share to within this part of the way out,
# and most of the others to between there and the faces, where an evenly drawn state lies.
CENTRAL_SHARE, CENTRAL_REACH = 0.2, 0.7


class Moment(NamedTuple):
    """One step's place in time; or all steps', with a row for each step and path.

    Attributes:
        index: The step's number.
        t: Its start, [B, 1].
        reading: The time at which its coefficients are read, [B, 1]. It is uniform over the step,
            so whatever they do between two nodes counts in full, as noise that the error bar sees.
        dt: Its length.
        lead: As in `Point`.
    """

    index: Tensor
    t: Tensor
    reading: Tensor
    dt: Tensor = None
    lead: Tensor = None

    def at(self, x: Tensor) -> Point:
        """The point at which the step reads its coefficients."""
        return Point(self.reading, x, lead=self.lead)


class Position(NamedTuple):
    """A batch of paths between two steps: X [B, d], the jump clocks, and a fault code.

    Under a proposal they also carry its `Evidence`, and with events their `Arrival`.
    """

    x: Tensor
    clocks: tuple[Clocks, ...]
    fault: Tensor
    evidence: Any = ()
    arrival: Any = ()


class Increments(NamedTuple):
    """One step's noise: dW [B, m], and each family's jumps.

    Under a proposal, `log_ratio` [B, 1] is the change in the logarithm of the path's weight.
    With events, `share` [B, 1] is the part of the step for which the path ran, and dW stops then.
    """

    brownian: Tensor
    jumps: tuple[JumpNoise, ...]
    log_ratio: Any = ()
    share: Any = ()

    def duration(self, dt: Tensor) -> Tensor:
        """For how long the path ran."""
        return dt * self.share if tf.is_tensor(self.share) else dt


class SecondOrder(NamedTuple):
    """Terms of Y's step that have mean zero, or their weights. Each is [B, n], or None if absent.

    With any weights Y stays a martingale. Good ones take up the noise that Y's curvature leaves
    in an Euler step.

    Attributes:
        all_of_w: The sum of dW^2 - dt over W's components.
        along_z: The same for W's component in the direction of Z.
        along_r: The square of the jump term, less its quadratic variation.
        z_with_r: The product of the diffusive and the jump term.
        z_with_count: The diffusive term times the count of jumps without marks, such as defaults.
        by_component: The squared move of each component of X, less its mean; [B, n, d].
    """

    all_of_w: Tensor = None
    along_z: Tensor = None
    along_r: Tensor = None
    z_with_r: Tensor = None
    z_with_count: Tensor = None
    by_component: Tensor = None


class Scheme:
    """A batch of paths on a grid. A path's number and the seed fix all of its noise."""

    def __init__(
        self,
        equation: Equation,
        seed: Tensor,
        paths: Tensor,
        grid: Steps,
        proposal: Proposal | None = None,
        most_jumps: int = MOST_JUMPS,
        pace: Tensor = None,
    ) -> None:
        """Paths follow the `proposal`, or else the problem's own law.

        With a `pace` [l], each source jumps at that multiple of its rate instead.
        """
        sources = [family.sources for family in equation.families]
        paces = tf.split(pace, sources) if pace is not None and sources else [None] * len(sources)
        self.equation, self.grid, self.steps = equation, grid, grid.count
        self.noise = Noise(seed, paths, equation.dtype)
        self.batch, self.proposal = self.noise.batch, proposal
        self._mixture = proposal and Mixture(proposal, self.noise, equation.per_horizon.tensor)
        self._samplers = [
            JumpSampler(
                family,
                self.noise,
                JUMPS + 4 * index,
                most_jumps,
                proposal.extra[index] if proposal else None,
                self._mixture and self._mixture.boosted,
                paces[index],
            )
            for index, family in enumerate(equation.families)
        ]

    def moment(self, index: Tensor) -> Moment:
        start, dt, last, *_ = self._row(index)
        t = tf.fill([self.batch, 1], start)
        moment = Moment(index, t, t, dt)
        if not self.equation.structure.reads_time:
            return moment
        return self.read_at(
            moment, tf.minimum(t + self.noise.uniform(READING, index, 1) * dt, last)
        )

    def moments(self) -> Moment:
        """Of all steps of a fixed grid, each field [steps * B, 1]."""
        t, dt, last = (
            tf.reshape(tf.broadcast_to(column, [self.steps, self.batch]), [-1, 1])
            for column in tf.split(self.grid.table, 5, 1)[:3]
        )
        moments = Moment(None, t, t, dt)
        if not self.equation.structure.reads_time:
            return moments
        places = tf.reshape(tf.transpose(self.noise.uniform(READING, 0, self.steps)), [-1, 1])
        return self.read_at(moments, tf.minimum(t + places * dt, last))

    def read_at(self, moment: Moment, reading: Tensor) -> Moment:
        lead = reading - moment.t if self.equation.structure.drifting else None
        return moment._replace(reading=reading, lead=lead)

    def start(self, x: Tensor = None) -> Position:
        """Paths at `x`, [d] or [B, d]; by default at x0, or spread over its box."""
        equation = self.equation
        if x is None and equation.over_region:
            # Denser towards the faces, where a fit has data on one side only.
            place = tf.sin(self.noise.uniform(START, 0, equation.d) * (np.pi / 2)) ** 2
            if equation.over_wide_box:
                chance = self.noise.uniform(PUSH, 1, 1)
                outer = CENTRAL_REACH + (chance - CENTRAL_SHARE) / 2
                shrink = tf.minimum(tf.minimum(chance * (CENTRAL_REACH / CENTRAL_SHARE), outer), 1)
                place = 0.5 + (place - 0.5) * shrink
            x = place * equation.extent.tensor + equation.corner.tensor
        x = equation.start.tensor if x is None else tf.cast(x, equation.dtype)
        x = tf.broadcast_to(x, [self.batch, equation.d])
        clocks = tuple(sampler.start() for sampler in self._samplers)
        return Position(x, clocks, tf.constant(0), self._mixture.start() if self._mixture else ())

    def forward(
        self, position: Position, point: Point, moment: Moment, tilt: Tensor = None
    ) -> tuple[Position, Increments]:
        """One step of X from `point`: drift and diffusion, then each family's jumps.

        `tilt` [B, m] is a drift for W.
        """
        equation, dt = self.equation, moment.dt
        brownian, evidence = self._brownian(BROWNIAN, moment, equation.m), position.evidence
        if self._mixture:
            brownian, evidence = self._mixture.tilted(evidence, brownian, moment.t[0, 0], dt)
        x, brownian = self._diffuse(
            position.x + equation.drift(point) * dt, point, brownian, tilt, dt
        )
        diffused = x
        jumps, clocks, fault = [], [], position.fault
        for sampler, before in zip(self._samplers, position.clocks, strict=True):
            width = sampler.family.sources * len(sampler.family.small_jumps)
            small = self._brownian(sampler.small_stream, moment, width)
            x, noise, after, found = sampler.step(point, x, before, dt, moment.index, small)
            jumps.append(noise)
            clocks.append(after)
            fault = tf.maximum(fault, found)
        if equation.boundaries:
            x = boundary_step.confine(equation, point, diffused, x, dt)
        increments = Increments(brownian, tuple(jumps))
        if self._mixture:
            parts = (part for each in clocks for part in tf.nest.flatten(each.evidence))
            gain = sum(tf.reduce_sum(tf.reshape(v, [self.batch, -1]), 1, True) for v in parts)
            evidence = self._mixture.weighed(evidence, gain)
            change = evidence.log_weight - position.evidence.log_weight
            increments = increments._replace(log_ratio=change)
        reached = Position(x, tuple(clocks), fault, evidence)
        if equation.contract:
            uniforms = self.noise.uniform(BRIDGE, moment.index, 3)
            move = Move(point, moment.t, dt, brownian, diffused, uniforms)
            arrival = self._arrival(position.arrival.running, moment, x)
            arrival, share, brownian = cross_barriers(equation, move, arrival)
            share *= tf.cast(arrival.running, share.dtype)
            increments = increments._replace(brownian=brownian, share=share)
            return reached._replace(x=arrival.x, arrival=arrival), increments
        return reached, increments

    def first_arrival(self, x: Tensor, index: Tensor, row: Tensor) -> Arrival:
        """At a node, with the events of this row of the schedule still to come."""
        return Arrival.at(self._row(index)[0], x, row)

    def log_odds(self, clocks: tuple[Clocks, ...]) -> Tensor:
        """The logarithm of the weight that makes up for the `pace`, [B, 1]."""
        each = (sampler.log_odds(own) for sampler, own in zip(self._samplers, clocks, strict=True))
        return sum(each, tf.zeros([self.batch, 1], self.equation.dtype))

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
        self,
        point: Point,
        increments: Increments,
        driver: Tensor,
        dt: Tensor,
        weights: SecondOrder | None = None,
    ) -> Tensor:
        """The change in Y over one step, [B, n], with second-order terms if given weights."""
        diffusive, jumping = self.martingales(point, increments)
        dt = increments.duration(dt)
        change = diffusive + jumping - driver * dt
        if weights is None:
            return change
        fixed = point.map(tf.stop_gradient)
        terms = self._second_order(fixed, increments, tf.stop_gradient(diffusive), dt)
        for weight, term in zip(weights, terms, strict=True):
            if term is not None and weight is not None:
                change += weight * term
        if weights.by_component is not None:
            squares = self._by_component(fixed, increments, dt)
            change += tf.reduce_sum(weights.by_component * squares[:, None], 2)
        return change

    def no_increments(self) -> Increments:
        """Zeros, in the shapes of one step's noise."""
        equation, dtype = self.equation, self.equation.dtype
        jumps = tuple(
            JumpNoise(
                tf.zeros([self.batch, family.basis.size, family.sources], dtype),
                tf.zeros([self.batch, family.sources], dtype),
            )
            for family in equation.families
        )
        log_ratio = tf.zeros([self.batch, 1], dtype) if self._mixture else ()
        share = tf.zeros([self.batch, 1], dtype) if equation.contract else ()
        return Increments(tf.zeros([self.batch, equation.m], dtype), jumps, log_ratio, share)

    def _arrival(self, running: Tensor, moment: Moment, x: Tensor) -> Arrival:
        """At the step's end, if no barrier is crossed on the way."""
        equation, (start, *_, end) = self.equation, self._row(moment.index)
        assert equation.contract is not None
        schedule = equation.contract.schedule
        if schedule.has(EXIT):
            x = tf.where(running, x, equation.start.tensor)
        return Arrival.at(end, x, schedule.row_after(start, end))._replace(running=running)

    def _diffuse(
        self, mean: Tensor, point: Point, noise: Tensor, tilt: Tensor, dt: Tensor
    ) -> tuple[Tensor, Tensor]:
        """X after the diffusion, and dW with its tilt."""
        equation = self.equation
        if not equation.m:
            return mean, noise
        sigma = equation.diffusion(point)
        if not (equation.boundaries or equation.proportional):
            brownian = noise if tilt is None else noise + tilt * dt
            return mean + sigma.move(brownian), brownian
        if tilt is not None:
            mean += sigma.move(tilt * dt)
        x, noise = boundary_step.diffuse(equation, point, mean, noise, dt)
        return x, noise if tilt is None else noise + tilt * dt

    def _row(self, index: Tensor) -> list[Tensor]:
        return tf.unstack(tf.gather(self.grid.table, index))

    def _brownian(self, stream: int, moment: Moment, width: int) -> Tensor:
        noise, draws = self.noise, self.grid.draws
        if not width:
            return tf.zeros([self.batch, 0], noise.dtype)
        deviation = self._row(moment.index)[3]
        if isinstance(draws, int) and draws == 1:
            return noise.normal(stream, moment.index, width) * deviation
        flat = [self.batch * width]

        def add(draw: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
            at = tf.fill(flat, moment.index * draws + draw)
            return draw + 1, total + noise.normal(stream, at, width)

        total = tf.zeros(flat, noise.dtype)
        if runtime.on_gpu():  # There, spare draws cost less than a loop that waits for the host.
            for draw in range(MOST_DRAWS):
                total = tf.where(draw < draws, add(draw, total)[1], total)
        else:
            _, total = tf.while_loop(lambda draw, _: draw < draws, add, (0, total))
        return tf.reshape(total, [-1, width]) * deviation

    def _by_component(self, point: Point, increments: Increments, dt: Tensor) -> Tensor:
        """[B, d], of size dt."""
        sigma = self.equation.diffusion(point)
        if sigma.diagonal:
            return tf.square(increments.brownian) - dt
        variance = sigma.variance()
        return tf.math.divide_no_nan(
            tf.square(sigma.move(increments.brownian)) - variance * dt, variance
        )

    def _second_order(
        self, point: Point, increments: Increments, diffusive: Tensor, dt: Tensor
    ) -> SecondOrder:
        equation, rows = self.equation, self.equation.rows
        terms = SecondOrder()
        if equation.m:
            squares = rows.total((tf.square(increments.brownian) - dt)[:, None])
            length = tf.sqrt(rows.total(tf.square(point.z)))
            along = tf.math.divide_no_nan(diffusive, length)
            terms = terms._replace(
                all_of_w=squares * (1 if rows.separable else equation.m**-0.5),
                along_z=tf.square(along) - dt * tf.sign(length),  # A Z of zero has no direction.
            )
        if equation.families:
            move = variation = power = 0
            for family, r, noise in zip(equation.families, point.r, increments.jumps, strict=True):
                direction = family.direction.tensor
                weight = tf.reduce_sum(r * direction, 2)
                move += rows.total(weight * tf.reduce_sum(noise.basis * direction, 1)[:, None])
                variation += rows.total(tf.square(weight) * noise.squares[:, None])
                rate = family.rate(point)
                if family.steered:  # It may be all but zero, and these terms would then be huge.
                    rate = tf.maximum(rate, equation.per_horizon.tensor)
                power += rows.total(tf.square(weight) * rate[:, None])
            terms = terms._replace(
                along_r=tf.math.divide_no_nan(tf.square(move) - variation, power)
            )
            if equation.m:
                terms = terms._replace(z_with_r=along * tf.math.divide_no_nan(move, tf.sqrt(power)))
                pairs = zip(equation.families, increments.jumps, strict=True)
                counts = [tf.reduce_sum(v.basis[:, 0], 1, True) for f, v in pairs if not f.marked]
                terms = terms._replace(z_with_count=diffusive * sum(counts))
        return terms
