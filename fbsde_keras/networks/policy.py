"""Y, Z, R and u as functions of time and state, made of Dense blocks."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.networks.blocks import Block
from fbsde_keras.networks.blur import Blur
from fbsde_keras.networks.calendar import Calendar, Outlook
from fbsde_keras.networks.clock import CLOCK_INPUTS, Clock
from fbsde_keras.networks.envelope import Envelope, Tails
from fbsde_keras.networks.extremes import Race, SoftExtremes
from fbsde_keras.networks.fade import Fade
from fbsde_keras.networks.functions import Functions, Wanted
from fbsde_keras.networks.guide import Guide, Regulators
from fbsde_keras.networks.push import best_push, is_pushed
from fbsde_keras.networks.returns import log_index
from fbsde_keras.networks.scales import Scales, width_divisor
from fbsde_keras.problem.equation import LEARNED, Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite
from fbsde_keras.simulate.euler import Moment
from fbsde_keras.simulate.rollout import Choice
from fbsde_keras.simulate.timeline import Timeline

WIDEST_SKIP = 64  # Up to this many components of X, all go straight to the last layer too.
MOST_INDEXED = 8  # Up to this many components of Y, each gets g's mean gradient times x as input.
# Past this many of its ranges, a u that sets a rate grows only as a logarithm. A rate such as
# exp(u) would overshoot within a step on far paths, and then run away.
GENTLE_REACH = 1.5
GUESS_ERROR = 0.1  # Of Y's own size: the unit in which the blocks correct a guess.
Y0_GAIN = 5.0  # One weight must cover as much ground per iteration as a whole block.


class Design(NamedTuple):
    """The choices that fix what a policy's weights mean.

    Attributes:
        width: The units in a hidden layer.
        knots: How many sets of weights span the horizon.
        extremes: Whether the blocks read a soft maximum and minimum of x.
        clocked: Whether they read time through a `Clock`.
        faded: Whether Z's own outputs are scaled by a `Fade`.
        tails: With these, the blocks have an envelope, and read x and g through asinh.
        blurred: Whether they read payoffs through a `Blur`.
        regulators: With these, u and Y are their `Guide`'s plus the blocks'.
    """

    width: int
    knots: int
    extremes: bool
    clocked: bool
    faded: bool = False
    tails: Tails | None = None
    blurred: bool = False
    regulators: Regulators | None = None


class Features(NamedTuple):
    """What the blocks read at a batch of states.

    Attributes:
        inputs: Time, g(x) and x, each scaled to about unit size, [B, inputs]. With a `Clock`,
            also the coefficients' levels, since Z, R and u jump where those do.
        value_inputs: The same with the coefficients' integrals instead, since Y is continuous.
        shares: Each knot's part in the weights, [groups, knots].
        left: The fraction of business time that remains, [B, 1].
        g: g(x), [B, n].
        payoff: The function that gave it.
        extreme_slopes: The gradients of the soft maximum and minimum, if any; each [B, d].
        envelope: Y's local size over that at the start, [B, n]; None without rare events.
        outlook: What the events still hold, if there are any.
        u: A `Guide`'s, if there is one. Its Y then takes the place of g.
    """

    inputs: Tensor
    value_inputs: Tensor
    shares: Tensor
    left: Tensor
    g: Tensor
    payoff: Callable[[Tensor], Tensor]
    extreme_slopes: list[Tensor]
    envelope: Tensor = None
    outlook: Outlook | None = None
    u: Tensor = None


class Policy(Functions):
    """Y0, the value block and the control block, which both layouts share."""

    def __init__(
        self, equation: Equation, scales: Scales, timeline: Timeline, design: Design, seed: int
    ) -> None:
        super().__init__(equation, design.tails)
        self.timeline = timeline
        self.width, self.knots, *_ = design
        self._random = np.random.default_rng(seed)
        self.clock = Clock(timeline) if design.clocked else None
        self.fade = Fade(equation, scales) if design.faded else None
        self.blur = Blur(equation) if design.blurred else None
        self._regulators = design.regulators
        self.guide = Guide(equation, design.regulators) if design.regulators else None
        # The components of Y for which the blocks only correct a guess.
        self.guessed = equation.guessed | bool(self.guide)
        self.calendar = calendar = Calendar(equation, self.blur) if equation.contract else None
        self.extremes: SoftExtremes | None = None
        if design.extremes:
            self.extremes = Race(equation) if calendar else SoftExtremes()
        self.blocks: dict[str, Block] = {}
        self.r_units: list[Any] = []
        self._shapes = [np.shape(value) for value in scales]
        # A weight, so that saved weights carry the units that they were trained in.
        self.units = self._weight("scales", np.concatenate([np.ravel(v) for v in scales]), False)
        self.start = self._weight("y0", np.zeros(equation.n))
        rows, d = equation.rows, equation.d
        self._indexed = d > 1 and not rows.separable and rows.n <= MOST_INDEXED
        self.by_returns = self._indexed and equation.problem.sizes.k > 0
        self._summaries = 2 + rows.n * (1 + self._indexed + self.by_returns)
        self._summaries += sum(each.inputs for each in (self.extremes, calendar) if each)
        self._summaries += equation.controls * bool(self.guide)
        self._inputs = self._summaries + d + CLOCK_INPUTS * design.clocked
        self._skip = 2 if rows.separable else self._summaries + d * (d <= WIDEST_SKIP)
        self._add_block("y", rows.n, rows.n * (1 + (calendar.gates if calendar else 0)))
        self._envelope = self.tails and Envelope(self._inputs, self._skip, rows.n, self.dtype)
        if self.tails and equation.structure.lognormal:
            self._add_block("envelope", rows.n, 0)
        self._pushed = is_pushed(equation)
        if controls := equation.learned_controls:
            self._add_block("u", controls, controls * rows.separable + self._pushed)
        self.built = True

    @property
    def design(self) -> Design:
        extremes, clocked, faded = (v is not None for v in (self.extremes, self.clock, self.fade))
        guesses = self.tails, bool(self.blur), self._regulators
        return Design(self.width, self.knots, extremes, clocked, faded, *guesses)

    @property
    def scales(self) -> Scales:
        parts = tf.split(self.units.value, [math.prod(shape) for shape in self._shapes])
        pairs = zip(parts, self._shapes, strict=True)
        return Scales(*(v if len(shape) == 1 else tf.reshape(v, shape) for v, shape in pairs))

    @property
    def y0(self) -> Tensor:
        """[n]."""
        scales = self.scales
        return scales.y0 + Y0_GAIN * scales.y_std * self.start.value

    def set_y0(self, y0: Array) -> None:
        """Moves Y0, and with it the value function near t = 0.

        With events the blocks stay as they are, since they hold the rule for exercise. So they do
        over a box of many dimensions, whose centre says little of the rest.
        """
        stays = self.calendar or self.equation.over_wide_box
        self.set_scales(y0=y0, level=self.scales.level + (0 if stays else y0 - self.y0))
        self.start.assign(np.zeros(len(y0), self.dtype))

    @property
    def named_weights(self) -> dict[str, Any]:
        kernels = {
            f"{name}/{index}": kernel
            for name, block in self.blocks.items()
            for index, kernel in enumerate(block.kernels)
        }
        clock = {"clock": self.clock.table} if self.clock else {}
        fade = {"fade": self.fade.usual} if self.fade else {}
        fade |= {"blur": self.blur.strength} if self.blur else {}
        fade |= {"guide": self.guide.table} if self.guide else {}
        fixed = enumerate(self._envelope.weights + self.r_units if self._envelope else ())
        tails = {f"tails/{index}": weight for index, weight in fixed}
        return {"scales": self.units, "y0": self.start, **kernels, **clock, **fade, **tails}

    def r_scales(self, point: Point) -> list[Tensor]:
        """With rare events: for each family, R's unit in envelopes, [B or 1, rows, basis, sources].

        Where jumps come faster than usual, each can matter less to a Y of the same size.
        """
        equation, found = self.equation, []

        def effect(rate: Tensor) -> Tensor:
            """The mean size of a compensated count, roughly."""
            count = rate * equation.end.tensor
            return count * tf.math.rsqrt(1 + count)

        usual = tf.split(self.scales.rates, [family.sources for family in equation.families])
        for family, unit, rate in zip(equation.families, self.r_units, usual, strict=True):
            local = tf.maximum(finite(family.rate(point)), rate)
            found.append(
                unit.value * tf.math.divide_no_nan(effect(rate), effect(local))[:, None, None]
            )
        return found

    def fit_envelope(self) -> None:
        if self._envelope and self.tails:
            t, x = (tf.constant(each, self.dtype) for each in (self.tails.t, self.tails.x))
            inputs = self._features(t, x, None, self.scales).value_inputs
            self._envelope.fit(inputs, self.tails)

    def envelope(self, t: Tensor, x: Tensor, groups: int | None = 1) -> Tensor:
        """Y's local size over that at the start, [B, n]. Without rare events it is 1."""
        if not self.tails:
            return tf.ones([x.shape[0], self.equation.n], x.dtype)
        return self._features(t, x, groups, self.scales).envelope

    def copy(self) -> "Policy":
        twin = self._blank()
        twin.inherit(self)
        return twin

    def inherit(self, other: "Policy") -> None:
        """Becomes the same function as a policy that is no wider."""
        for name, weight in self.named_weights.items():
            if name.partition("/")[0] not in self.blocks:
                weight.assign(other.named_weights[name].value)
        for name, block in self.blocks.items():
            block.inherit([kernel.numpy() for kernel in other.blocks[name].kernels])

    def start_features(self, t: float, x: Tensor) -> tuple[Tensor, Tensor]:
        """At time t: how the value block moves with its first knot's last layer; and its value."""
        scales = self.scales
        features = self._features(t + tf.zeros_like(x[:, :1]), x, 1, scales)
        hidden = self.blocks["y"].last_hidden(features.value_inputs, features.shares)
        hidden = tf.concat([hidden, tf.ones_like(x[:, :1])], 1)
        reach = features.shares[:, :1] * tf.sqrt(features.left)
        return hidden * reach, self._free_value(features, scales)

    def bend(self) -> Tensor:
        """How far the value block is bent to pass through Y0, in Y's units, [1, n]."""
        scales = self.scales
        return tf.math.divide_no_nan(self._anchor() - self._origin(scales), scales.y_std)

    def correct_start(self, change: Array) -> None:
        """Adds `start_features` times `change` [features, n], in envelopes, to Y."""
        kernel, y_std = self.blocks["y"].kernels[-1], self.scales.y_std.numpy()
        values = kernel.numpy()
        values[0, :, : len(y_std)] += np.divide(change, y_std, out=0 * change, where=y_std > 0)
        kernel.assign(values)

    def set_scales(self, **changes: Array) -> None:
        scales = self.scales._replace(**changes)
        self.units.assign(np.concatenate([np.ravel(v) for v in scales]).astype(self.dtype))

    def choice(
        self,
        moment: Moment,
        x: Tensor,
        wanted: Wanted = LEARNED,
        groups: int | None = 1,
        first_is_start: bool = False,
    ) -> Choice:
        """`first_is_start` says that row 0 is (0, x0), which saves a pass through a block."""
        equation, point, weights = self.equation, moment.at(x), None
        if wanted:
            scales = self.scales
            features = self._features(moment.t, x, groups, scales)
            exposures = bool(wanted & {"z", "r"})
            if "u" in self.blocks and (exposures or "u" in wanted):
                point = point._replace(u=self._control(point, features, scales, groups))
            if "y" in wanted:
                point = point._replace(y=self._value(x, features, scales, first_is_start))
            if exposures:
                if equation.midpoint and moment.dt is not None:
                    features = self._features(moment.t + moment.dt / 2, x, groups, scales)
                point, weights, *_ = self._exposures(point, features, scales, groups)
        return Choice(equation.complete(point), weights)

    def _blank(self) -> "Policy":
        return type(self)(self.equation, self.scales, self.timeline, self.design, 0)

    def _exposures(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> Choice:
        """The point with Z and R."""
        raise NotImplementedError

    def _weight(self, name: str, value: Array, trainable: bool = True) -> Any:
        value = value.astype(self.dtype)
        return self.add_weight(value.shape, lambda *_, **__: value, trainable=trainable, name=name)

    def _add_block(self, name: str, own: int, factors: int) -> None:
        sizes = [self._inputs, self.width, self.width, own + factors]
        self.blocks[name] = Block(
            sizes, self.knots, self._random, (self._skip, own), dtype=self.dtype, name=name
        )

    def _time_left(self, t: Tensor, groups: int | None) -> tuple[Tensor, list[Tensor]]:
        """As a part of the business time, [B, 1]; and a clock's levels and integrals."""
        if not self.clock:
            return tf.nn.relu(self.equation.end.tensor - t) * self.equation.per_horizon.tensor, []
        readings = to_each_path(self.clock.read(per_group(t, groups)), t.shape[0])
        left, *patterns = tf.split(readings, [1, CLOCK_INPUTS, CLOCK_INPUTS], 1)
        return left, patterns

    def _features(self, t: Tensor, x: Tensor, groups: int | None, scales: Scales) -> Features:
        equation = self.equation
        left, patterns = self._time_left(t, groups)
        payoff: Callable[[Tensor], Tensor]
        payoff = (self.blur.over(equation.end.tensor - t, t, x) if self.blur else equation).final
        u = feedback = None
        if equation.problem.guess:
            payoff = functools.partial(_guess_at, equation, t)
        if self.guide:
            u, feedback, payoff = self.guide.read(per_group(t, groups), x)
        g, centred, outlook, true_left = finite(payoff(x)), x - scales.x_mean, None, left
        if self.calendar:
            period = to_each_path(self.calendar.period(per_group(t, groups))[:, None], t.shape[0])
            outlook = self.calendar.read(period[:, 0], t, x, g, scales)
            left, patterns = self._time_left(self.calendar.seen(period[:, 0], t, scales), groups)
            centred -= outlook.moved
        # Both have mean zero over time. A kink in g smooths out as the root of the time left.
        parts = [1 - 2 * left, 3 * tf.sqrt(left) - 2]

        def scaled(value: Tensor, unit: Tensor, count: int) -> Tensor:
            if self.tails:
                return tf.asinh(value / unit) / width_divisor(count)
            return value / (unit * width_divisor(count))

        parts.append(scaled(g - scales.g_mean, scales.g_std, equation.n))
        if self._indexed:
            parts.append(
                scaled(tf.matmul(centred, scales.slope, transpose_b=True), scales.index_std, 1)
            )
        if self.by_returns:
            parts.append(scaled(log_index(x, scales)[0], scales.index_std, 1))
        extreme_slopes: list[Tensor] = []
        if self.extremes:
            extremes, extreme_slopes = self.extremes.read(x, left, scales)
            parts += extremes
        parts += outlook.inputs if outlook else []
        parts += [scaled(feedback, scales.u_std, equation.controls)] if self.guide else []
        unit = scales.x_std / self.extremes.damping if self.extremes else scales.x_std
        parts.append(scaled(centred, unit, equation.d))
        place = (1 - per_group(left, groups)) * (self.knots - 1)
        shares = tf.nn.relu(1 - tf.abs(place - np.arange(self.knots)))
        inputs = [tf.concat([*parts, each], 1) for each in patterns] or [tf.concat(parts, 1)] * 2
        envelope = None
        if self._envelope:
            learned = (
                self.blocks["envelope"].blend(inputs[1], shares) if "envelope" in self.blocks else 0
            )
            envelope = self._envelope.at(inputs[1], learned)
        return Features(
            inputs[0], inputs[1], shares, true_left, g, payoff, extreme_slopes, envelope, outlook, u
        )

    def _free_value(self, features: Features, scales: Scales) -> Tensor:
        """The value block's Y. With events it is the continuation value."""
        outputs = self.blocks["y"].blend(features.value_inputs, features.shares)
        shift, factor, *factors = tf.split(outputs, outputs.shape[1] // self.equation.n, 1)
        value = self._towards_g(features, scales, shift, factor)
        if features.outlook:
            value += features.outlook.to_come
            for gate, learned in reversed(list(zip(features.outlook.gates, factors, strict=True))):
                value += gate.weight * (gate.prior + learned) * (gate.target - value)
        return value

    def _towards_g(
        self, features: Features, scales: Scales, shift: Tensor, factor: Tensor
    ) -> Tensor:
        """g(x) at the horizon by construction. Towards t = 0, g and its kinks fade out."""
        if self.guide:
            added = features.left * scales.level + tf.sqrt(features.left) * shift * scales.y_std
            return features.g + added
        if not self.guessed.any():
            return self._faded_g(features, scales, shift, factor)
        unit = GUESS_ERROR * ~self.equation.known * scales.y_std
        corrected = features.g + tf.sqrt(features.left) * shift * unit
        return tf.where(self.guessed, corrected, self._faded_g(features, scales, shift, factor))

    def _faded_g(self, features: Features, scales: Scales, shift: Tensor, factor: Tensor) -> Tensor:
        if self.tails:
            size = tf.stop_gradient(features.envelope) * scales.y_std
            near_g = 2 * tf.tanh(tf.math.divide_no_nan(features.g - scales.g_mean, 2 * size))
            return features.g + size * (
                tf.sqrt(features.left) * shift + features.left * factor * near_g
            )
        swing = factor * tf.minimum(scales.y_std / scales.g_std, 1) * (features.g - scales.g_mean)
        blend = features.g + features.left * (scales.level + swing - features.g)
        return blend + tf.sqrt(features.left) * shift * scales.y_std

    def _value(
        self, x: Tensor, features: Features, scales: Scales, first_is_start: bool = False
    ) -> Tensor:
        """The same, bent near the start so as to pass through Y0, unless events come between."""
        free = self._free_value(features, scales)
        if self.calendar:
            return free
        origin = free[:1] if first_is_start else self._origin(scales)
        near = self.near_start((1 - features.left) / scales.first_step, x)
        return free + near * (self._anchor() - origin)

    def _origin(self, scales: Scales) -> Tensor:
        """`_free_value` at (0, x0), [1, n]."""
        x0 = self.equation.start.tensor[None]
        return self._free_value(self._features(tf.zeros_like(x0[:, :1]), x0, 1, scales), scales)

    def _anchor(self) -> Tensor:
        return self.y0

    def _control(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> Tensor:
        equation = self.equation
        raw = self.blocks["u"].blend(features.inputs, features.shares)
        if equation.rows.separable:
            shift, factor = tf.split(raw, 2, 1)
            raw = shift + factor * (point.x - scales.x_mean) / scales.x_std
        elif self._pushed:
            push = best_push(
                equation, self._exposures(point, features, scales, groups).point, scales
            )
            raw = raw[:, :-1] / width_divisor(equation.controls) ** 2 + raw[:, -1:] * push
        if any(family.steered for family in equation.families):
            raw = GENTLE_REACH * tf.asinh(raw / GENTLE_REACH)

        @tf.custom_gradient
        def bounded(free: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            # Past a bound, a gradient that would lead back inside still counts.
            u = equation.bounded(free)
            return u, lambda slope: tf.where(slope * (free - u) < 0, tf.zeros_like(slope), slope)

        return bounded((features.u if self.guide else scales.u_mean) + scales.u_std * raw)


def _guess_at(equation: Equation, t: Tensor, x: Tensor) -> Tensor:
    """For the states at the times t, or for `Rows.copies` of them."""
    return equation.first_guess(to_each_path(t, x.shape[0]), x)


def per_group(values: Tensor, groups: int | None) -> Tensor:
    """The first row of each of `groups` equal runs; every row if that is None."""
    return values if groups is None else values[:: values.shape[0] // groups]


def to_each_path(values: Tensor, batch: int) -> Tensor:
    """The inverse of `per_group`."""
    groups, width = values.shape
    repeated = tf.broadcast_to(values[:, None], [groups, batch // groups, width])
    return tf.reshape(repeated, [batch, width])
