"""The FBSDE of a control problem, from Pontryagin's principle and automatic differentiation."""

from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.equation.coefficient import Coefficient
from fbsde_keras.equation.layout import Rows
from fbsde_keras.equation.problem import FBSDE, Control, Problem
from fbsde_keras.equation.state import Point
from fbsde_keras.equation.system import Equation
from fbsde_keras.errors import Array, brief, finite_array
from fbsde_keras.runtime import Tensor


class Adjoint(Equation):
    """Y is the marginal value of X: f is the x-gradient of H at fixed u, and g that of G."""

    _allowed = "txu"

    def __init__(self, problem: Control, dtype: str, distortion: float) -> None:
        self.controls = problem.controls
        self.learns_control = problem.argmax is None
        self.low, self.high = self.bounds = problem.bounds
        super().__init__(problem, dtype, distortion)

    @property
    def driver_reads(self) -> set[str]:
        return self.needs({"y", "z", "r", "u"})

    def needs(self, reads: set[str]) -> set[str]:
        if "u" in reads and not self.learns_control:
            reads = reads - {"u"} | self.argmax_term.reads
        return super().needs(reads)

    def complete(self, point: Point) -> Point:
        if self.learns_control or any(getattr(point, f) is None for f in self.needs({"u"})):
            return point
        u = tf.broadcast_to(self.argmax_term((point,)), [point.x.shape[0], self.controls])
        return point._replace(u=self.bounded(u))

    def bounded(self, u: Tensor) -> Tensor:
        """u clipped to just inside the bounds, where a reward such as log(u) is still finite."""
        span = np.where(np.isfinite(self.high - self.low), self.high - self.low, np.inf)
        ends = []
        for end, inward in ((self.low, 1), (self.high, -1)):
            margin = np.minimum(1e-6 * np.abs(np.where(np.isinf(end), 0, end)) + 1e-12, span / 2)
            ends.append(tf.constant(end + inward * margin, self.dtype))
        return tf.minimum(tf.maximum(u, ends[0]), ends[1])

    def reward(self, point: Point) -> Tensor:
        """F, [B, 1]."""
        return tf.broadcast_to(self.reward_term((point,)), [point.x.shape[0], 1])

    def terminal_reward(self, x: Tensor) -> Tensor:
        """G, [B, 1]."""
        return tf.broadcast_to(self.terminal_reward_term((x,)), [x.shape[0], 1])

    def hamiltonian_terms(self, point: Point) -> list[Tensor]:
        """F, b.y, tr(sigma^T z) and each family's integral of gamma.R, each [B, 1]."""
        terms = [self.reward(point)]
        terms.append(tf.reduce_sum(self.mean_drift(point) * point.y, 1, keepdims=True))
        if self.m:
            terms.append(self.diffusion(point).trace(point.z))
        for family, r in zip(self.families, point.r, strict=True):
            weighted = r * family.rate(point)[:, None, None]
            pairs = zip(family.node_sizes(point), family.projection[..., None], strict=True)
            terms.append(sum(size.trace(tf.reduce_sum(weighted * row, 2)) for size, row in pairs))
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
        return runtime.gradient(lambda x: self.hamiltonian(point._replace(x=x)), point.x + 0)

    def terminal(self, x: Tensor) -> Tensor:
        return runtime.gradient(self.terminal_reward, x)

    def rival(self, policy: Any) -> Coefficient:
        """A user's own policy, checked like a coefficient."""
        term = policy if callable(policy) else finite_array("policy", policy)
        return self._checked(self._coefficient("policy", term, "tx"), self.controls)

    def _checked(self, term: Coefficient, size: int) -> Coefficient:
        trials = self._trials("s")
        term.measure(*trials)
        term.expect(f"[B, {size}]", (size,))
        term.check_values(*trials)
        return term

    def signature(self, point: Point) -> list[Tensor]:
        rewards = [self.reward(point), self.terminal_reward(point.x)]
        return super().signature(point) + rewards

    def _parts(self, point: Point) -> list[Tensor]:
        return [*super().signature(point), self.ascent(point)]

    @property
    def _u_start(self) -> Array:
        """An admissible control: the middle of two bounds, one past a lone one, or zero."""
        low, high = self.low, self.high
        with np.errstate(invalid="ignore"):
            inside = np.where(
                np.isinf(high), low + 1, np.where(np.isinf(low), high - 1, (low + high) / 2)
            )
        return np.where(np.isinf(high - low) & (low < 0) & (high > 0), 0, inside)

    def _admissible(self, u: Tensor) -> Tensor:
        return self.bounded(u)

    def _read_terminal(self, problem: Problem) -> None:
        assert isinstance(problem, Control)
        term = self._coefficient("terminal_reward", problem.terminal_reward)
        self.terminal_reward_term = term
        trials = self._trials("x")
        term.measure(*trials)
        term.expect("[B] or [B, 1]: one number a path", (1,))
        term.check_values(*trials)
        self.rows = Rows(self.d)
        self._y_start = runtime.finite(self.terminal(trials[0][0]))[0].numpy().astype(float)

    def _read_driver(self, problem: Problem) -> None:
        assert isinstance(problem, Control)
        self.reward_term = self._checked(self._coefficient("reward", problem.reward), 1)
        self.argmax_term = self._checked(
            self._coefficient("argmax", problem.argmax, "txyzr"), self.controls
        )
        for family in self.families:
            if family.rate_term.reads - {"t"}:
                raise ValueError(
                    f"{family.rate_term.name} may read only s.t in a Control. This form of the "
                    "maximum principle holds the jump measure fixed, so it misses the effect of "
                    "x or u on a rate."
                )
        if "u" not in self.drift_term.reads | self.reward_term.reads | self.noise_reads:
            raise ValueError(
                "No coefficient of this Control reads s.u, so there is nothing to choose."
            )


def equation_of(problem: Problem, dtype: str = "float32", rtol: float = 1e-3) -> Equation:
    """The checked, tensor form of a problem. `rtol` sets the cut-off of Levy densities."""
    if not isinstance(problem, FBSDE | Control):
        hint = " Call it to get the problem." * callable(problem)
        raise TypeError(
            f"problem must be an fk.FBSDE or an fk.Control; got {brief(problem)}.{hint}"
        )
    try:
        name = tf.as_dtype(dtype).name
    except TypeError:
        name = None
    if name not in ("float32", "float64"):
        raise ValueError(f"dtype must be 'float32' or 'float64'; got {brief(dtype)}.")
    if isinstance(problem, Control):
        return Adjoint(problem, name, rtol / 10)
    return Equation(problem, name, rtol / 10)
