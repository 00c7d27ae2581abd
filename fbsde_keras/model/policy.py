"""Y, Z, R and u as functions of time and state, made of Dense blocks."""

import math
from collections.abc import Callable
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
Y0_GAIN = 5.0  # One weight must cover as much ground per iteration as a whole block.
Stepper = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Point, list[Tensor]]]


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
        self._shapes = [np.shape(value) for value in scales]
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
        parts = tf.split(self.units.value, [math.prod(shape) for shape in self._shapes])
        pairs = zip(parts, self._shapes, strict=True)
        return Scales(*(v if len(shape) == 1 else tf.reshape(v, shape) for v, shape in pairs))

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
        from_x0: bool = False,
    ) -> tuple[Point, list[Tensor]]:
        """`point`, and the weights of the scheme's second-order terms.

        `from_x0` says that the first row is (0, x0), which saves a pass through the value block.
        """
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
                point = point._replace(y=self._value(x, features, scales, from_x0))
            if risky:
                point, bends = self._integrands(point, features, scales, groups)
        return equation.complete(point), bends

    def stepper(self, steps: int) -> Stepper:
        """`evaluate` along simulated paths, as a function of (step, t, x, simulated y)."""
        return lambda step, t, x, y: self.evaluate(t, x)

    def _integrands(
        self, point: Point, features: Features, scales: Scales, groups: int | None
    ) -> tuple[Point, list[Tensor]]:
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
        parts = [1 - 2 * left, 3 * tf.sqrt(left) - 2]
        parts.append((g - scales.g_mean) / (scales.g_std * crowding(equation.n)))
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
        parts.append(centred / (scales.x_std * crowding(equation.d)))
        place = (1 - per_group(left, groups)) * (self.knots - 1)
        shares = tf.nn.relu(1 - tf.abs(place - np.arange(self.knots)))
        return Features(tf.concat(parts, 1), shares, left, g, leaders)

    def _free_value(self, features: Features, scales: Scales) -> Tensor:
        """g(x) at the horizon by construction. Towards t = 0, g and its kinks fade out."""
        shift, factor = tf.split(self.blocks["y"].blend(features.inputs, features.shares), 2, 1)
        swing = factor * tf.minimum(scales.y_std / scales.g_std, 1) * (features.g - scales.g_mean)
        blend = features.g + features.left * (scales.level + swing - features.g)
        return blend + tf.sqrt(features.left) * shift * scales.y_std

    def _value(
        self, x: Tensor, features: Features, scales: Scales, from_x0: bool = False
    ) -> Tensor:
        """The same, bent near the start so as to pass through Y0."""
        equation, box = self.equation, self.equation.box
        x0 = tf.constant(equation.x0[None], self.dtype)
        free = self._free_value(features, scales)
        if from_x0:
            origin = free[:1]
        else:
            origin = self._free_value(
                self._features(tf.zeros_like(x0[:, :1]), x0, 1, scales), scales
            )
        near = tf.nn.relu(1 - (1 - features.left) / scales.first_step)
        if equation.over_region:
            closeness = 2 / np.where(box.high > box.low, box.high - box.low, np.inf)
            near *= tf.exp(-4 * tf.reduce_sum(tf.square((x - x0) * closeness), 1, keepdims=True))
        return free + near * (self._anchor() - origin)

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


def crowding(count: int) -> float:
    """What to divide a wide group of numbers by, so that it doesn't drown the narrow ones."""
    return math.sqrt(max(1.0, count / 4))


def per_group(values: Tensor, groups: int | None) -> Tensor:
    """The first row of each of `groups` equal runs; every row if that is None."""
    return values if groups is None else values[:: values.shape[0] // groups]
