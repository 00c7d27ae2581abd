"""The result of a solve."""

import dataclasses
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.errors import Array, brief, finite_array, whole
from fbsde_keras.estimate.ladder import Ladder, on_each_grid
from fbsde_keras.formulation.control import ControlFormulation
from fbsde_keras.problem.bellman import Bellman
from fbsde_keras.problem.schedule import EXERCISE
from fbsde_keras.problem.statement import Problem
from fbsde_keras.results import hedging, plots, report
from fbsde_keras.results.exposure import Exposure, exposure
from fbsde_keras.results.greeks import Estimated, Greeks
from fbsde_keras.results.paths import Paths, simulate
from fbsde_keras.results.report import with_error
from fbsde_keras.results.scenario import Scenario, scenario
from fbsde_keras.serving.control import ControlEndpoints, Start, endpoints_of
from fbsde_keras.serving.export import check_replaceable, export
from fbsde_keras.serving.hedge import least_variance
from fbsde_keras.simulate.grid import MOST_STEPS
from fbsde_keras.simulate.noise import SCORE
from fbsde_keras.solver.answer import Answer
from fbsde_keras.solver.settings import Settings, fraction
from fbsde_keras.storage import saved

PLOTTED_DATES, PLOTTED_PATHS = 33, 4096  # Of an exposure profile, which is then smooth to the eye.


class Score(NamedTuple):
    """A policy's objective, and by how much the learned policy beats it; with 95% half-widths."""

    objective: float
    objective_error: float
    gap: float
    gap_error: float


class Bounds(NamedTuple):
    """A lower and an upper bound on Y0 under `Exercise`, and the 95% half-width of each; [n]."""

    lower: Array
    upper: Array
    error: Array


class Solution:
    """Y0 with its error bar, and Y, Z and R as functions.

    The functions take a time `t` in [0, T], or one per state, and states `x` [B, d]. They refuse
    a state far outside the region that training saw, unless given `extrapolate=True`.

    Attributes:
        y0: [n].
        y0_error: The half-width of a 95% interval around the continuous-time value, [n].
        bounds: With `Exercise` in a linear problem, `Bounds` that Y0 is in the middle of.
        converged: Whether the tolerance was met and every check passed.
        limits: If not, a sentence for each cause.
        objective, objective_error: For a `Control`, the best expected reward.
        u_error: For a `Control`, about how far u is from the best policy, in relative L2.
        model: The trained `DeepFBSDE`; None for a stored run whose blocks this release lacks.
        history: Lists of "iteration", "loss", "y0" and "learning_rate".
        seconds: The time that this call spent in each phase.
    """

    @runtime.computing()
    def __init__(
        self, answer: Answer, settings: Settings, seconds: dict[str, float], chief: bool = True
    ) -> None:
        self._y0, self._objective, self.limits, gap, self.u_error, _ = answer.verdict
        self.y0, self.y0_error = self._y0.value, self._y0.error
        self.bounds = None
        if gap is not None:
            self.bounds = Bounds(self.y0 - gap / 2, self.y0 + gap / 2, self.y0_error - gap / 2)
        self.converged = not self.limits
        self.objective = self._objective and float(self._objective.value[0])
        self.objective_error = self._objective and float(self._objective.error[0])
        self.model, self.history, self.seconds = answer.model, answer.history, dict(seconds)
        self._answer, self._settings, self._chief = answer, settings, chief
        # A copy, so that training `model` further can't part the functions from their verdict.
        self._policy, self._equation = answer.policy.copy(), answer.policy.equation
        self._at_start = None if self.objective is None else Start(self.y0, self.objective)
        self._endpoints = endpoints_of(self._policy, answer.grid, self._at_start)
        # The estimate that took the work.
        self._main = (isinstance(self._equation, Bellman) and self._objective) or self._y0
        self._greeks = Greeks(answer, self._endpoints, settings)
        self._traced: dict[str, Any] = {}

    def y(self, t: Any, x: Any, *, extrapolate: bool = False) -> Array:
        """[B, n]."""
        return self._field("y", t, x, extrapolate)

    def z(self, t: Any, x: Any, *, extrapolate: bool = False) -> Array:
        """[B, n, m]."""
        return self._field("z", t, x, extrapolate)

    def r(self, t: Any, x: Any, w: Any = None, *, extrapolate: bool = False) -> Array:
        """[B, n, l]: at marks `w`, or else the mean over marks.

        `w` is a number, l numbers or [B, l]. With vector marks it is [k], [l, k] or [B, l, k]; or
        [B, k] for one source.
        """
        if w is None or not self._equation.l:
            return self._field("r", t, x, extrapolate)
        t, x = self._trusted(t, x, extrapolate)
        return self._call("r_at", self._endpoints.r_at, t, x, self._marks(w, len(x)))

    def u(self, t: Any, x: Any, *, extrapolate: bool = False) -> Array:
        """The learned control, [B, controls]."""
        self._control("u")
        return self._field("u", t, x, extrapolate)

    @runtime.computing()
    def value(self, t: Any, x: Any, *, extrapolate: bool = False) -> Array:
        """The best objective from these states, [B]."""
        self._control("value")
        assert isinstance(self._endpoints, ControlEndpoints)
        states = self._trusted(t, x, extrapolate)
        self._endpoints.prepare()
        return self._call("value", self._endpoints.value, *states)

    def exercise(
        self, t: Any, x: Any, by: str | None = None, *, extrapolate: bool = False
    ) -> Array:
        """Whether to exercise each component, [B, n]: by the "holder", the "issuer" or either."""
        if not self._endpoints.has_exercise:
            raise TypeError("solution.exercise needs a problem with an fk.Exercise; this has none.")
        if by not in (None, *EXERCISE):
            raise ValueError(f"by must be 'holder', 'issuer' or None; got {brief(by)}.")
        function = functools.partial(self._endpoints.exercise, sides=(by,) if by else EXERCISE)
        return self._call(f"exercise {by}", function, *self._trusted(t, x, extrapolate))

    @runtime.computing()
    def gradient(self, t: Any, x: Any, *, extrapolate: bool = False) -> Array:
        """The gradient of Y in x, [B, n, d]: a price's delta. Z is this times sigma.

        The first call for a time in the first step takes a few seconds, to check it on fresh paths.
        """
        t, x = self._trusted(t, x, extrapolate)
        if not (first := t[:, 0] < self._answer.grid.nodes[1]).any():
            return self._call("gradient", self._endpoints.gradient, t, x)
        bent = not np.allclose(x[first], self._equation.x0, 1e-6, 0)
        self._endpoints.anchor = self._greeks.anchor(bent)
        return self._call(f"first gradient {bent}", self._endpoints.anchored_gradient, t, x)

    @runtime.computing()
    def estimate(self, t: Any, x: Any, order: int = 0, rtol: float | None = None) -> Estimated:
        """Y [B, n], its gradient [B, n, d] or its Hessian [B, n, d, d], each with an error bar.

        It runs fresh paths from each state, and trains afresh from one that the blocks don't cover.

        Args:
            order: 0, 1 or 2.
            rtol: By default the solve's for Y, ten times that for the gradient, and thirty for the
                Hessian. Where that is cheap, those two go on to a fifth and a third of this.
        """
        order, (times, states) = whole("order", order, 0, 2), self._states(t, x)
        return self._greeks.estimate(
            times[:, 0], states, order, None if rtol is None else fraction(rtol)
        )

    @runtime.computing()
    def scenario(self, problem: Problem, rtol: float | None = None) -> Scenario:
        """The change in Y0 to the same problem with other numbers, with no new training.

        `rtol` is a part of the change; by default, as for a Hessian in `estimate`.
        """
        return scenario(self._greeks, problem, None if rtol is None else fraction(rtol))

    def hedge(
        self, t: Any, x: Any, traded: Sequence[int] | None = None, *, extrapolate: bool = False
    ) -> Array:
        """The holdings [B, n, d] in the `traded` components that leave Y least variance."""
        chosen = hedging.components(self._equation, traded)

        def holdings(t: Any, x: Any) -> dict[str, Any]:
            point = self._endpoints.point(t, x)
            return {"hedge": least_variance(self._equation, point, chosen)}

        return self._call(f"hedge {chosen.tolist()}", holdings, *self._trusted(t, x, extrapolate))

    @runtime.computing()
    def backtest(
        self,
        traded: Sequence[int] | None = None,
        paths: int = 10_000,
        seed: int = 0,
        steps: int = 64,
    ) -> hedging.Backtest:
        """What is left at the end, on each path, after selling at Y0 and trading `traded`."""
        chosen = hedging.components(self._equation, traded)
        grid = self._answer.timeline.grid(whole("steps", steps, 1, MOST_STEPS))
        return hedging.backtest(self._endpoints, chosen, paths, seed, grid)

    @runtime.computing()
    def simulate(self, paths: int = 1000, seed: int = 0, x0: Any = None) -> Paths:
        """Fresh paths on the model's grid, from `x0` or else the problem's own start."""
        return simulate(self._endpoints, paths, seed, self._start(x0))

    @runtime.computing()
    def exposure(
        self,
        paths: int = 20_000,
        seed: int = 0,
        quantiles: Any = (0.025, 0.975),
        x0: Any = None,
        dates: Any = None,
    ) -> Exposure:
        """The law of Y(t, X_t) on the `dates`, or else on the model's grid; with error bars."""
        return exposure(
            self._endpoints, self._greeks, paths, seed, quantiles, self._start(x0), dates
        )

    @runtime.computing()
    def score(self, policy: Any) -> Score:
        """Scores your own policy, a constant or a function of `s`, on the objective's paths."""
        control, objective, seed = self._control("score"), self._objective, self._settings.seed
        assert objective is not None
        ours, theirs = control.scorer(self._policy, seed), control.rival(self._policy, seed, policy)

        def both(*job: Any) -> Array:
            rival = theirs(*job)
            return np.hstack([rival, ours(*job) - rival])

        timeline, rough = self._answer.timeline, self._equation.structure.rough
        ladder = Ladder(
            on_each_grid(both), ours.batch, SCORE, timeline, objective.steps // 4, map, rough
        )
        ladder.add(objective.paths)
        found = ladder.estimate(8 * np.finfo(self._equation.dtype).eps * np.abs(objective.value))
        return Score(*np.column_stack([found.value, found.error]).ravel().tolist())

    @runtime.computing()
    def plot(self, path: Any = None) -> Any:
        """A figure of Y or the policy, exercise, exposure and training; saved if given a path."""
        target = None if path is None else plots.check_figure_path(path)
        paths, schedule = (
            self.simulate(max(64, self._endpoints.chunk)),
            self._equation.problem.schedule,
        )
        fields: dict[str, plots.Field] = {"Y": functools.partial(self.y, extrapolate=True)}
        if self._equation.controls:
            fields = {
                "Value": lambda t, x: self.value(t, x, extrapolate=True)[:, None],
                "u": functools.partial(self.u, extrapolate=True),
            }
        exercise = profile = None
        if schedule and schedule.has(*EXERCISE):
            dated = (e.times for e in schedule.events if e.kind in EXERCISE and e.times is not None)
            dates = paths.t[:-1] if schedule.is_american else np.unique(np.concatenate([*dated]))
            if len(dates := dates[dates < self._equation.horizon]):
                exercise = functools.partial(self.exercise, extrapolate=True), dates
        if not self._equation.controls:
            nodes = np.unique(np.linspace(0, len(paths.t) - 1, PLOTTED_DATES).astype(int))
            profile = self.exposure(PLOTTED_PATHS, dates=paths.t[nodes])
        return plots.draw(plots.Picture(fields, exercise, profile, paths, self.history), target)

    @runtime.computing()
    def export(self, path: Any) -> None:
        """Writes the SavedModel. Among several workers, only the chief writes."""
        if self._chief:
            check_replaceable(path)
            export(
                self._policy,
                self._answer.grid,
                path,
                {**dataclasses.asdict(self._settings), **self.summary()},
                self._at_start,
                self._greeks.anchor(True),
            )

    @runtime.computing()
    def save(self, path: Any) -> None:
        """Writes one file, from which `load` needs nothing else. Only the chief writes."""
        if self._chief:
            saved.save(self.parts, path)

    @classmethod
    @runtime.computing()
    def load(cls, path: Any) -> "Solution":
        """From a file that `save` wrote, or from a finished run's directory. It runs no Python."""
        return cls(*saved.load(path))

    @property
    def parts(self) -> saved.Saved:
        """All that it is made from."""
        answer = self._answer._replace(policy=self._policy)
        return saved.Saved(answer, self._settings, self.seconds)

    @runtime.computing()
    def __reduce__(self) -> tuple:
        file = io.BytesIO()
        saved.write(self.parts, file)
        return _unpickled, (file.getvalue(),)

    def summary(self) -> dict[str, Any]:
        """The result and its cost, as plain values fit for JSON."""
        summary: dict[str, Any] = {"y0": self.y0.tolist(), "y0_error": self.y0_error.tolist()}
        if self.bounds:
            summary["bounds"] = {name: v.tolist() for name, v in self.bounds._asdict().items()}
        if self._objective:
            summary |= {"objective": self.objective, "objective_error": self.objective_error}
            summary |= {"u_error": self.u_error}
        cost = {
            "iterations": self._answer.iterations,
            "paths": self._main.paths,
            "seconds": self.seconds,
        }
        return {**summary, "converged": self.converged, "limits": self.limits, **cost}

    def __repr__(self) -> str:
        name = "Y0 (marginal value)" if self._objective else "Y0"
        rows = report.entries(name, self.y0, self.y0_error)
        if self.bounds:
            lower, upper = (map(with_error, each, self.bounds.error) for each in self.bounds[:2])
            texts = [f"{low} to {high}" for low, high in zip(lower, upper, strict=True)]
            rows += report.labelled("bounds", texts, self.y0.shape)
        if self._objective:
            rows.insert(
                0, ("objective", with_error(self._objective.value[0], self._objective.error[0]))
            )
        if self.u_error is not None:
            rows.insert(1, ("u", f"about {self.u_error:.1%} from the best policy"))
        verdict = "yes" if self.converged else "NO"
        rows.append(
            ("converged", f"{verdict} (rtol {self._settings.rtol:g}; +- is a 95% interval)")
        )
        rows += [("", limit) for limit in self.limits]
        cost = (
            f"{sum(self.seconds.values()):.1f} s on {runtime.device_name()}: "
            f"{self._answer.iterations:,} iterations at {self._answer.grid.steps} steps, "
            f"then {self._main.paths:,} paths at up to {self._main.steps}"
        )
        return report.table([*rows, ("cost", cost)])

    @runtime.computing()
    def _trusted(self, t: Any, x: Any, extrapolate: bool) -> tuple[Array, Array]:
        t, x = self._states(t, x)
        if extrapolate or (inside := self._call("inside", self._endpoints.inside, t, x)).all():
            return t, x
        row = int(inside.argmin())
        low, high = (
            v[0].numpy() for v in self._endpoints.regions[1].at(tf.constant(t[row : row + 1]))
        )
        k = int(np.argmax(np.maximum(low - x[row], x[row] - high) > 0))
        raise ValueError(
            f"x[{row}, {k}] = {x[row, k]:g} is far outside what training saw at t = {t[row, 0]:g}, "
            f"and the blocks answer only from {low[k]:.4g} to {high[k]:.4g}. "
            "Use solution.estimate, or solve from an fk.Box around it, or pass extrapolate=True."
        )

    def _control(self, method: str) -> ControlFormulation:
        if not isinstance(self._answer.formulation, ControlFormulation):
            raise TypeError(f"solution.{method} needs an fk.Control; this solves an fk.FBSDE.")
        return self._answer.formulation

    def _start(self, x0: Any) -> Array:
        if x0 is None:
            return self._equation.x0
        x = self._states(0.0, x0)[1]
        if len(x) != 1:
            raise ValueError(
                f"x0 must be one state of {self._equation.d} numbers; got {brief(x0)}."
            )
        return x[0]

    def _states(self, t: Any, x: Any) -> tuple[Array, Array]:
        d, horizon = self._equation.d, self._equation.horizon
        times, given = finite_array("t", t).reshape(-1, 1), finite_array("x", x)
        states = given.reshape(-1, d) if given.ndim < 2 and (d == 1 or given.size == d) else given
        if states.ndim != 2 or states.shape[1] != d:
            raise ValueError(f"x must have the shape [B, {d}]; got {list(given.shape)}.")
        if len(times) not in (1, len(states)):
            raise ValueError(
                f"t must be one time or {len(states)}, one per state; got {len(times)}."
            )
        if ((times < 0) | (times > horizon * (1 + 1e-6))).any():
            raise ValueError(f"t must be in [0, {horizon:g}]; got {brief(t)}.")
        return np.broadcast_to(times, (len(states), 1)), states

    def _marks(self, w: Any, batch: int) -> Array:
        given, sources, k = finite_array("w", w), self._equation.l, self._equation.problem.sizes.k
        mark = (k,) if k else ()
        marks = given[:, None] if given.shape == (batch, *mark) and sources == 1 else given
        leading = (), (sources,), (batch, 1), (batch, sources)
        if marks.shape in [(*each, *mark) for each in leading]:
            return np.broadcast_to(marks, (batch, sources, *mark))
        expected = f"a number, {sources} numbers or [B, l] = [{batch}, {sources}]"
        if k:
            expected = f"[k], [l, k] or [B, l, k] = [{batch}, {sources}, {k}]"
        raise ValueError(f"w must be {expected}; got shape {list(given.shape)}.")

    def _field(self, name: str, t: Any, x: Any, extrapolate: bool) -> Array:
        function = functools.partial(self._endpoints.fields, names=name)
        return self._call(name, function, *self._trusted(t, x, extrapolate))

    @runtime.computing()
    def _call(self, key: str, function: Callable[..., dict[str, Any]], *inputs: Array) -> Array:
        dtype, endpoints = self._equation.dtype, self._endpoints
        if key not in self._traced:
            specs = [tf.TensorSpec([None, *value.shape[1:]], dtype) for value in inputs]
            whole_batch = tf.function(
                lambda *parts: endpoints.any_size(function, *parts), autograph=False
            )
            self._traced[key] = whole_batch.get_concrete_function(*specs)
        (value,) = self._traced[key](*(tf.constant(value, dtype) for value in inputs)).values()
        return value.numpy()


@runtime.computing()
def _unpickled(stored: bytes) -> Solution:
    return Solution(*saved.read("The pickled solution", io.BytesIO(stored)))
