"""A problem in tensor form, with its sizes found and its coefficients checked."""

import contextlib
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras import compiled, runtime
from fbsde_keras.equation.coefficient import Coefficient
from fbsde_keras.equation.family import Family
from fbsde_keras.equation.layout import Loading, Rows
from fbsde_keras.equation.problem import FBSDE, Box, Problem, Term
from fbsde_keras.equation.state import Point, State
from fbsde_keras.errors import Array
from fbsde_keras.runtime import Tensor

MOST_COMPONENTS = 10_000
MOST_ENTRIES = 2**18
MOST_PROBED = 2**21


class Equation:
    """The coefficients b, sigma, gamma, f and g as functions of a `Point`.

    Attributes:
        d, n, m, l: The sizes of X, Y, W and the jump sources.
        controls: The size of u, which is zero outside a `Control`.
        rows: How Z and R are stored.
    """

    controls = 0
    bounds: tuple[Array, ...] = ()
    learns_control = False
    _allowed = "txyzr"

    def __init__(self, problem: Problem, dtype: str, distortion: float) -> None:
        compiled.start()
        self.dtype, self.horizon = dtype, problem.horizon
        self.box = problem.x0 if isinstance(problem.x0, Box) else Box(problem.x0, problem.x0)
        self.x0 = self.box.centre
        self.over_region = bool((self.box.low < self.box.high).any())
        self.d = len(self.x0)
        self._check_size("x0", self.d, MOST_COMPONENTS, "components")
        self.m = 0 if problem.diffusion is None else problem.brownian_dim or self.d
        self.rows = Rows(1)
        self._terms: list[Coefficient] = []
        self.drift_term = self._coefficient("drift", problem.drift)
        self.diffusion_term = self._coefficient("diffusion", problem.diffusion)
        self.families = [
            Family(
                jumps,
                f"jumps[{index}]." if len(problem.jumps) > 1 else "The jumps' ",
                self._coefficient,
                self.horizon,
                distortion,
            )
            for index, jumps in enumerate(problem.jumps)
        ]
        self._y_start = np.zeros(1)
        self._read_terminal(problem)
        # Before it is known whether they are diagonal, Z and R are probed as whole matrices.
        self._check_size(
            "Z and R", self.n * (self.m + self.l), MOST_PROBED, "entries, zeros included"
        )
        self._read_dynamics(problem)
        self._read_driver(problem)
        for family in self.families:
            family.fit(self.probes(12), 8 if self.n * self.l <= 16 else 5)
        self.rows = Rows(self.n, self._is_separable())
        self._check_size("Z and R", self.entries, MOST_ENTRIES, "entries that can differ from zero")

    @property
    def n(self) -> int:
        return self.rows.n

    @property
    def l(self) -> int:  # noqa: E743
        return sum(family.sources for family in self.families)

    @property
    def entries(self) -> int:
        """How many numbers Z and R take on one path."""
        return self.rows.stored * (self.m + sum(f.sources * f.basis.size for f in self.families))

    @property
    def breadth(self) -> int:
        """Roughly how many numbers one path holds at one time, for sizing batches."""
        terms = [self.diffusion_term, *(family.size_term for family in self.families)]
        matrices = sum(int(np.prod(term.shape)) for term in terms if term.batched)
        integrals = 32 * self.n * self.l * any("integral" in term.reads for term in self._terms)
        return integrals + self.entries + self.rows.stored * self.d + matrices // 4

    @property
    def noise_reads(self) -> set[str]:
        """The fields of `s` that sigma and the jumps read."""
        return self.diffusion_term.reads.union(*(family.reads for family in self.families))

    @property
    def forward_reads(self) -> set[str]:
        """Which of y, z, r and u the step of X needs."""
        return self.needs(self.drift_term.reads | self.noise_reads)

    @property
    def driver_reads(self) -> set[str]:
        """Which of y, z, r and u the driver needs."""
        return self.needs(self.driver_term.reads)

    @functools.cached_property
    def fewest_steps(self) -> int:
        """The steps that keep Euler's scheme stable, from how fast X and Y revert at the start."""
        start = self.probes(1)

        def steepest(function: Any, field: str) -> float:
            slope = runtime.gradient(
                lambda v: function(self.complete(start._replace(**{field: v}))) + 0 * v,
                getattr(start, field),
            )
            return float(np.abs(runtime.finite(slope)).max())

        speed = max(steepest(self.mean_drift, "x"), steepest(self.driver, "y"))
        return int(2 ** np.ceil(np.log2(np.clip(2 * speed * self.horizon, 1, 4096))))

    @functools.cached_property
    def picks(self) -> bool:
        """Whether g follows one component at a time, as a best-of or worst-of payoff does."""
        if self.d < 3 or self.rows.separable:
            return False
        moved = self.jacobian(self.terminal, self.probes(32).x).numpy()[1:].any(1)
        return bool(moved.sum(1).max() == 1 and moved.any(0).sum() > 2)

    def needs(self, reads: set[str]) -> set[str]:
        """The learned quantities behind the fields that a coefficient reads."""
        if "r" in reads:  # s.integrate evaluates the rates.
            reads = reads.union(*(family.rate_term.reads for family in self.families))
        return reads & set("yzru")

    def complete(self, point: Point) -> Point:
        """The point with whatever follows from its other fields by formula."""
        return point

    def drift(self, point: Point) -> Tensor:
        """b, broadcastable to [B, d]."""
        return self.drift_term((point,))

    def mean_drift(self, point: Point) -> Tensor:
        """b plus the mean effect of raw jumps: the drift once all jumps are compensated."""
        raw = (family for family in self.families if not family.compensated)
        return self.drift(point) + sum(f.mean_size(point).move(f.rate(point)) for f in raw)

    def diffusion(self, point: Point) -> Loading:
        values = self.diffusion_term((point,))
        if len(values.shape) == 2:
            values = tf.broadcast_to(values, [values.shape[0], self.d])
        return Loading(values)

    def driver(self, point: Point) -> Tensor:
        """f, [B, n]."""
        return tf.broadcast_to(self.driver_term((point,)), [point.x.shape[0], self.n])

    def terminal(self, x: Tensor) -> Tensor:
        """g, [B, n]."""
        return tf.broadcast_to(self.terminal_term((x,)), [x.shape[0], self.n])

    def jacobian(self, function: Any, x: Tensor) -> Tensor:
        """The x-gradient [B, stored rows, d] of a function from [B, d] to [B, n]; 0 if singular."""
        rows = self.rows
        slope = runtime.gradient(lambda copies: rows.own(function(copies)), rows.copies(x))
        return rows.stack(runtime.finite(slope))

    def exposures(self, point: Point, slope: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Z and R if Y were linear in x, with the gradient `slope` [B, stored rows, d]."""
        z = self.diffusion(point).finite().pull(slope) if self.m else point.z
        return z, tuple(family.pull(point, slope) for family in self.families)

    def state(self, point: Point) -> State:
        """The point as a user sees it, with Z and R as whole matrices."""
        return State(point, self.rows, self.families, "txyzru", set())

    def at_rest(self, t: Tensor, x: Tensor, y: Tensor, u: Tensor = None) -> Point:
        """A point with Z = R = 0."""
        shape = [x.shape[0], self.rows.stored]
        r = tuple(tf.zeros([*shape, f.basis.size, f.sources], self.dtype) for f in self.families)
        return Point(t, x, y, tf.zeros([*shape, self.m], self.dtype), r, u)

    def probes(self, batch: int, seed: int = 0) -> Point:
        """Fixed, scattered states for trying out coefficients. The first is the start."""
        random = np.random.RandomState(seed)
        reach = np.resize([0.1, 0.3, 1.0, 0.03, 2.0], batch) * (np.arange(batch) > 0)

        def around(centre: Any, *shape: int) -> Tensor:
            noise = random.normal(size=(batch, *shape)) * reach.reshape(-1, *[1] * len(shape))
            return tf.constant(np.where(centre == 0, noise, centre * np.exp(noise)), self.dtype)

        t = tf.constant(random.uniform(size=(batch, 1)) * (reach > 0)[:, None], self.dtype)
        stored = self.rows.stored
        return Point(
            t * self.horizon,
            around(self.x0, self.d),
            around(self._y_start, self.n),
            around(0, stored, self.m),
            tuple(around(0, stored, f.basis.size, f.sources) for f in self.families),
            self._admissible(around(self._u_start, self.controls)),
        )

    def signature(self, point: Point) -> list[Tensor]:
        """Every coefficient's values at a point, each with components on axis 1."""
        point = self.complete(point)
        values = [self.terminal(point.x), self.driver(point), self.drift(point)]
        values.append(self.diffusion(point).values)
        for family in self.families:
            atoms = family.law.atoms
            marks = np.unique(atoms[[len(atoms) // 3, len(atoms) * 2 // 3]])
            values += [family.rate(point), *(family.size(point, w).values for w in marks.tolist())]
        return values

    @property
    def _u_start(self) -> Array:
        return np.zeros(0)

    def _admissible(self, u: Tensor) -> Tensor:
        return u

    def _coefficient(self, name: str, term: Term, allowed: str | None = None) -> Coefficient:
        def arguments(inputs: tuple, reads: set[str]) -> tuple:
            if not isinstance(inputs[0], Point):
                return inputs
            state = State(inputs[0], self.rows, self.families, allowed or self._allowed, reads)
            return (state, *inputs[1:])

        self._terms.append(Coefficient(name, term, self.dtype, arguments))
        return self._terms[-1]

    def _trials(self, *fields: str, sources: int = 0, mark: float = 0.0) -> list[tuple]:
        """Inputs of two batch sizes, so that no broadcast can hide behind equal sizes."""
        taken = {self.d, self.n, self.m, self.l, self.controls, sources}
        batches = [batch for batch in (5, 7, 11, 13, 17, 19, 23, 29) if batch not in taken][:2]
        trials = []
        for batch in batches:
            point = self.probes(batch, seed=batch)
            w = mark * (1 + np.linspace(0, 1, batch)[:, None] * np.ones(sources) / batch)
            known = {"s": point, "x": point.x, "w": tf.constant(w, self.dtype)}
            trials.append(tuple(known[field] for field in fields))
        return trials

    def _read_terminal(self, problem: Problem) -> None:
        assert isinstance(problem, FBSDE)
        term = self.terminal_term = self._coefficient("terminal", problem.terminal)
        trials = self._trials("x")
        term.measure(*trials)
        term.expect("[B, n] or [B]", term.shape[:1] or (1,))
        self._y_start = term.check_values(*trials).astype(float)
        self.rows = Rows(term.shape[0])
        self._check_size("terminal", self.n, MOST_COMPONENTS, "components")

    def _read_driver(self, problem: Problem) -> None:
        assert isinstance(problem, FBSDE)
        term = self.driver_term = self._coefficient("driver", problem.driver)
        trials = self._trials("s")
        term.measure(*trials)
        shared = [(1,)] * (term.reads <= {"t"})
        term.expect(f"[B, n] = [B, {self.n}], as terminal does", (self.n,), *shared)
        term.check_values(*trials)

    def _read_dynamics(self, problem: Problem) -> None:
        d, drift, diffusion = self.d, self.drift_term, self.diffusion_term
        # m and l show only in values that may themselves read Z and R, so first comes a guess.
        for family in self.families:
            with contextlib.suppress(ValueError):
                family.rate_term.measure(*self._trials("s"))
                family.sources = (family.rate_term.shape or (1,))[0]
        with contextlib.suppress(ValueError):
            diffusion.measure(*self._trials("s"))
            if len(diffusion.shape) == 2 and problem.brownian_dim is None:
                self.m = diffusion.shape[1]

        trials = self._trials("s")
        drift.measure(*trials)
        drift.expect(f"[B, d] = [B, {d}]", (d,), *[(1,)] * ("x" not in drift.reads))
        drift.check_values(*trials)
        try:
            diffusion.measure(*trials)
        except ValueError as error:
            open_size = "z" in diffusion.reads and problem.brownian_dim is None
            hint = f" If W doesn't have {self.m} components, give brownian_dim." * open_size
            raise ValueError(f"{error}{hint}") from None
        expected = f"[B, d, m] = [B, {d}, {self.m}]"
        if self.m in (0, d):
            diagonals = [(d,)] + [(1,)] * ("x" not in diffusion.reads)
            diffusion.expect(f"a number, [B, {d}] or {expected}", (d, self.m), *diagonals)
        else:
            diffusion.expect(expected, (d, self.m))
            if len(diffusion.shape) != 2:
                raise ValueError(f"diffusion must give {expected}; got one number.")
        diffusion.check_values(*trials)

        for family in self.families:
            family.rate_term.measure(*trials)
            family.rate_term.expect("[B, l]", (family.sources,))
            family.check_rate(family.rate_term.check_values(*trials))
            middle = np.searchsorted(np.cumsum(family.law.weights), 0.5)
            marked = self._trials("s", "w", sources=family.sources, mark=family.law.atoms[middle])
            family.size_term.measure(*marked)
            family.check_shapes(d)
            family.size_term.check_values(*marked)

    def _is_separable(self) -> bool:
        """Whether changing some components of a state leaves the others' coefficients alone."""
        diagonal = len(self.diffusion_term.shape) == 1 and all(f.diagonal for f in self.families)
        if not (diagonal and self.n == self.d > 1 and self.controls in (0, self.d)):
            return False
        self.rows = Rows(self.n, True)
        batch = max(16, min(256, 2**24 // self.d**2))
        first, second = self.probes(batch), self.probes(batch, seed=1)
        kept = np.random.RandomState(2).uniform(size=(batch, self.d)) < 0.5
        mixed = Point(
            first.t,
            tf.where(kept, first.x, second.x),
            tf.where(kept, first.y, second.y),
            tf.where(kept[:, None], first.z, second.z) if self.m else first.z,
            tuple(
                tf.where(kept[:, None, None], a, b) for a, b in zip(first.r, second.r, strict=True)
            ),
            tf.where(kept, first.u, second.u) if self.controls else first.u,
        )
        return all(
            np.array_equal(np.where(kept, a, 0), np.where(kept, b, 0), equal_nan=True)
            for a, b in zip(self._parts(first), self._parts(mixed), strict=True)
        )

    def _parts(self, point: Point) -> list[Tensor]:
        return self.signature(point)

    @staticmethod
    def _check_size(name: str, size: int, limit: int, what: str) -> None:
        if size > limit:
            raise ValueError(
                f"{name} may have at most {limit:,} {what}; got {size:,}, which could need about "
                f"{size * 2**17 / 2**30:.1f} GB to train."
            )
