"""Y, Z, R and u as functions of time and state, made of Dense blocks."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fbsde_keras.equation.adjoint import Adjoint
from fbsde_keras.equation.state import Point
from fbsde_keras.equation.system import Equation
from fbsde_keras.errors import Array
from fbsde_keras.model.blocks import Block
from fbsde_keras.model.pilot import Scales
from fbsde_keras.runtime import Tensor, finite

EVERYTHING = frozenset("yzru")
WIDEST_SKIP = 64
MOST_BENDS = 64  # Up to this many, Y gets a curvature along each component of X.
Y0_GAIN = 5.0  # One weight must cover as much ground per iteration as a whole block.
Stepper = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Point, Tensor]]


class Features(NamedTuple):
    """What the blocks read at a batch of states.

    Attributes:
        inputs: Time, g(x) and x, each scaled to about unit size, [B, inputs].
        shares: Each knot's part in the weights, [groups, knots].
        left: The fraction of the horizon that remains, [B, 1].
        g: g(x), [B, n].
        leaders: Where g picks a component: the gradients of a soft maximum and minimum, [B, d].
    """

    inputs: Tensor
    shares: Tensor
    left: Tensor
    g: Tensor
    leaders: list[Tensor]


class Policy(keras.layers.Layer):
    """Y0, the value block and the control block, which both layouts share.

    Methods take t [B, 1] and x [B, d]. Where the batch is `groups` equal runs, each at one
    time, saying so saves mixing the knots' weights for every path.
    """

    def __init__(
        self,
        equation: Equation,
        scales: Scales,
        width: int,
        knots: int,
        random: np.random.Generator,
        steps: int = 0,
    ) -> None:
        super().__init__(dtype=equation.dtype, name="policy")
        self.equation, self.width, self.knots = equation, width, knots
        self._random, self.steps = random, steps
        self.blocks: dict[str, Block] = {}
        sizes = np.cumsum([np.size(value) for value in scales]).tolist()
        self._places = [
            (end - np.size(v), end, np.shape(v)) for end, v in zip(sizes, scales, strict=True)
        ]
        # A weight, so that saved weights carry the units that they were trained in.
        self.units = self._weight("scales", np.concatenate([np.ravel(v) for v in scales]), False)
        self.start = self._weight("y0", np.zeros(equation.n))
        rows, d = equation.rows, equation.d
        self._indexed = d > 1 and not rows.separable and rows.n <= 8
        self._summaries = 2 + rows.n * (1 + self._indexed) + 2 * equation.picks
        self._inputs = self._summaries + d
        self._skip = 2 if rows.separable else self._inputs if d <= WIDEST_SKIP else self._summaries
        self._add_block("y", rows.n, rows.n)
        if equation.learns_control:
            self._add_block("u", equation.controls, equation.controls * rows.separable)
        self.built = True

    @property
    def scales(self) -> Scales:
        flat = tf.convert_to_tensor(self.units.value)
        return Scales(*(tf.reshape(flat[a:b], shape) for a, b, shape in self._places))

    @property
    def y0(self) -> Tensor:
        """[n]."""
        scales = self.scales
        return scales.y0 + Y0_GAIN * scales.y_std * self.start.value

    def set_y0(self, y0: Array) -> None:
        """Moves Y0, and with it the value function near t = 0."""
        self.set_scales(y0=y0, level=self.scales.level + (y0 - self.y0))
        self.start.assign(np.zeros(len(y0), self.dtype))

    @property
    def named_weights(self) -> dict[str, Any]:
        kernels = {
            f"{name}/{index}": kernel
            for name, block in self.blocks.items()
            for index, kernel in enumerate(block.kernels)
        }
        return {"scales": self.units, "y0": self.start, **kernels}

    def copy(self) -> "Policy":
        twin = type(self)(
            self.equation, self.scales, self.width, self.knots, np.random.default_rng(0), self.steps
        )
        twin.inherit(self)
        return twin

    def inherit(self, other: "Policy") -> None:
        """Becomes the same function as a policy that is no wider."""
        self.units.assign(other.units.numpy())
        self.start.assign(other.start.numpy())
        for name, block in self.blocks.items():
            block.inherit(other.blocks[name])

    def start_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """At t = 0: what the value block's last layer reads, with a 1 for its bias; its value."""
        scales = self.scales
        features = self._features(tf.zeros_like(x[:, :1]), x, 1, scales)
        hidden = self.blocks["y"].first_hidden(features.inputs)
        return tf.concat([hidden, tf.ones_like(x[:, :1])], 1), self._free_value(features, scales)

    def correct_start(self, change: Array) -> None:
        """Adds `start_features` times `change` [features, n] to the value block at t = 0."""
        kernel, y_std = self.blocks["y"].kernels[-1], self.scales.y_std.numpy()
        values = kernel.numpy()
        values[0, :, : len(y_std)] += np.divide(change, y_std, out=0 * change, where=y_std > 0)
        kernel.assign(values)

    def set_scales(self, **changes: Array) -> None:
        scales = self.scales._replace(**changes)
        self.units.assign(np.concatenate([np.ravel(v) for v in scales]).astype(self.dtype))

    def value(self, t: Tensor, x: Tensor, groups: int | None = 1) -> Tensor:
        """Y(t, x), [B, n]."""
        return self.point(t, x, {"y"}, groups).y

    def point(
        self,
        t: Tensor,
        x: Tensor,
        wanted: set[str] | frozenset[str] = EVERYTHING,
        groups: int | None = 1,
    ) -> Point:
        """The state with at least the `wanted` fields."""
        return self.evaluate(t, x, wanted, groups)[0]

    def evaluate(
        self,
        t: Tensor,
        x: Tensor,
        wanted: set[str] | frozenset[str] = EVERYTHING,
        groups: int | None = 1,
    ) -> tuple[Point, Tensor]:
        """`point`, and the weights of the scheme's second-order terms."""
        equation, point = self.equation, Point(t, x)
        bends: list[Tensor] = []
        if wanted:
            scales = self.scales
            features = self._features(t, x, groups, scales)
            risky = bool(wanted & {"z", "r"})
            if (
                isinstance(equation, Adjoint)
                and equation.learns_control
                and (risky or "u" in wanted)
            ):
                point = point._replace(u=self._control(equation, x, features, scales))
            if "y" in wanted:
                point = point._replace(y=self._value(x, features, scales))
            if risky:
                point, bends = self._integrands(point, features, scales, groups)
        return equation.complete(point), bends

    def stepper(self, steps: int) -> Stepper:
        """`evaluate` along simulated paths, as a function of (step, t, x, simulated y)."""
        return lambda step, t, x, y: self.evaluate(t, x)

    def _integrands(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> tuple[Point, Tensor]:
        raise NotImplementedError

    def _weight(self, name: str, value: Array, trainable: bool = True) -> Any:
        value = value.astype(self.dtype)
        return self.add_weight(value.shape, lambda *_, **__: value, trainable=trainable, name=name)

    def _add_block(self, name: str, own: int, factors: int) -> None:
        sizes = [self._inputs, self.width, self.width, own + factors]
        self.blocks[name] = Block(
            sizes, self.knots, self._random, (self._skip, own), dtype=self.dtype, name=name
        )

    def _features(self, t: Tensor, x: Tensor, groups: int | None, scales: Scales) -> Features:
        equation = self.equation
        left = tf.maximum(1 - t / equation.horizon, 0)
        g = finite(equation.terminal(x))
        centred = x - scales.x_mean
        # Wide groups of inputs are shrunk, so that they don't drown the narrow ones.
        parts = [1 - 2 * left, 3 * tf.sqrt(left) - 2]
        parts.append((g - scales.g_mean) / (scales.g_std * _crowding(equation.n)))
        if self._indexed:
            parts.append(tf.matmul(centred, scales.slope, transpose_b=True) / scales.index_std)
        leaders = []
        if equation.picks:
            unit = tf.reduce_mean(scales.x_std)
            # How sharply the chance of ending in the lead depends on a component's place.
            sharpness = tf.math.rsqrt((left + 0.03) / math.log(equation.d))
            for sign in (1, -1):
                scores = sign * sharpness * (x - tf.reduce_mean(scales.x_mean)) / unit
                top = tf.reduce_logsumexp(scores, 1, keepdims=True)
                parts.append((top - math.log(equation.d)) / sharpness - 1)
                leaders.append(tf.exp(scores - top) / unit)
        parts.append(centred / (scales.x_std * _crowding(equation.d)))
        place = (1 - _per_group(left, groups)) * (self.knots - 1)
        shares = tf.nn.relu(1 - tf.abs(place - np.arange(self.knots)))
        return Features(tf.concat(parts, 1), shares, left, g, leaders)

    def _free_value(self, features: Features, scales: Scales) -> Tensor:
        """g(x) at the horizon by construction. Towards t = 0, g and its kinks fade out."""
        shift, factor = tf.split(self.blocks["y"].blend(features.inputs, features.shares), 2, 1)
        swing = factor * tf.minimum(scales.y_std / scales.g_std, 1) * (features.g - scales.g_mean)
        blend = features.g + features.left * (scales.level + swing - features.g)
        return blend + tf.sqrt(features.left) * shift * scales.y_std

    def _value(self, x: Tensor, features: Features, scales: Scales) -> Tensor:
        """The same, bent near the start so as to pass through Y0."""
        equation, box = self.equation, self.equation.box
        x0 = tf.constant(equation.x0[None], self.dtype)
        origin = self._features(tf.zeros([1, 1], self.dtype), x0, 1, scales)
        near = tf.nn.relu(1 - (1 - features.left) / scales.first_step)
        if equation.over_region:
            closeness = 2 / np.where(box.high > box.low, box.high - box.low, np.inf)
            near *= tf.exp(-4 * tf.reduce_sum(tf.square((x - x0) * closeness), 1, keepdims=True))
        gap = self._anchor() - self._free_value(origin, scales)
        return self._free_value(features, scales) + near * gap

    def _anchor(self) -> Tensor:
        return self.y0

    def _control(self, equation: Adjoint, x: Tensor, features: Features, scales: Scales) -> Tensor:
        raw = self.blocks["u"].blend(features.inputs, features.shares)
        if equation.rows.separable:
            shift, factor = tf.split(raw, 2, 1)
            raw = shift + factor * (x - scales.x_mean) / scales.x_std

        @tf.custom_gradient
        def bounded(free: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            # Past a bound, a gradient that would lead back inside still counts.
            u = equation.bounded(free)
            return u, lambda slope: tf.where(slope * (free - u) < 0, tf.zeros_like(slope), slope)

        return bounded(scales.u_mean + scales.u_std * raw)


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
        unit = rows.across(scales.spread[None] / (math.sqrt(horizon * noises) * _crowding(noises)))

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
                    own * ((unit / tf.sqrt(rate))[..., None] * fading)
                    + family.pull(rest, slope(factors))
                )
                exposure += rows.total(tf.reduce_sum(tf.square(r[-1]), 3) * rate)
            bends += factors
        # Curvature tends to grow with the exposure, as it does for any power of a price.
        size = tf.stop_gradient(tf.sqrt(exposure / (4 * horizon)))
        bends = [bend * size for bend in bends]
        if apart:
            bends.append(tf.stack(apart, 2) * (size[..., None] / math.sqrt(equation.d)))
        return point._replace(z=z, r=tuple(r)), bends


class ArticlePolicy(Policy):
    """An independent block for Z and for R at each step, reading X and Y."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        equation, sizes = self.equation, [self.equation.d + self.equation.n, self.width]
        z_entries = equation.rows.stored * equation.m
        for name, outputs in (("z", z_entries), ("r", equation.entries - z_entries)):
            block = Block(
                [*sizes, outputs],
                self.steps,
                self._random,
                independent=True,
                dtype=self.dtype,
                name=name,
            )
            self.blocks[name] = block
        # The article works in the problem's own units.
        self.set_scales(y0=self._random.uniform(size=equation.n), y_std=np.ones(equation.n))

    def stepper(self, steps: int) -> Stepper:
        # A gradient through gather would touch every step's weights at every step.
        tapes = [
            [tf.TensorArray(self.dtype, steps).unstack(kernel.value) for kernel in block.kernels]
            for block in (self.blocks["z"], self.blocks["r"])
        ]

        def look(step: Tensor, t: Tensor, x: Tensor, y: Tensor) -> tuple[Point, Tensor]:
            point = Point(t, x, y)
            outputs = [
                block.apply(self._reading(point), [tape.read(step)[None] for tape in own])
                for block, own in zip((self.blocks["z"], self.blocks["r"]), tapes, strict=True)
            ]
            return self.equation.complete(self._filled(point, *outputs)), []

        return look

    def _integrands(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> tuple[Point, Tensor]:
        point = point._replace(
            y=self._value(point.x, features, scales) if point.y is None else point.y
        )
        place = (1 - _per_group(features.left, groups)[:, 0]) * self.steps + 1e-3
        step = tf.minimum(tf.cast(place, tf.int32), self.steps - 1)
        shares = tf.one_hot(step, self.steps, dtype=self.dtype)
        outputs = (
            b.blend(self._reading(point), shares) for b in (self.blocks["z"], self.blocks["r"])
        )
        return self._filled(point, *outputs), []

    def _anchor(self) -> Tensor:
        return tf.stop_gradient(self.y0)

    def _reading(self, point: Point) -> Tensor:
        inputs = tf.concat([point.x, point.y], 1)
        return inputs / _crowding(inputs.shape[1])

    def _filled(self, point: Point, z: Tensor, r: Tensor) -> Point:
        equation = self.equation
        rest = equation.at_rest(point.t, point.x, point.y)
        # Small outputs keep an untrained R inside the range that coefficients are defined on.
        unit = 1 / (self.width * max(1, equation.entries // equation.rows.stored))
        parts = tf.split(r * unit, [math.prod(v.shape[1:]) for v in rest.r], 1) if rest.r else []
        r = tuple(tf.reshape(part, zero.shape) for part, zero in zip(parts, rest.r, strict=True))
        return point._replace(z=tf.reshape(z * unit, rest.z.shape), r=r)


def _crowding(count: int) -> float:
    return math.sqrt(max(1.0, count / 4))


def _per_group(values: Tensor, groups: int | None) -> Tensor:
    return values if groups is None else values[:: values.shape[0] // groups]
