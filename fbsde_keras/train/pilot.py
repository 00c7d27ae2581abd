"""A small simulation before training, which sets the scales and the first Y0."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import interpolate

from fbsde_keras import runtime
from fbsde_keras.errors import Array, DivergenceError
from fbsde_keras.formulation.first_control import Constant, Starts
from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.networks.guide import Regulators
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.layout import Rows
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor, finite
from fbsde_keras.simulate import jumps
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.grid import MOST_STEPS, Grid
from fbsde_keras.simulate.noise import PILOT
from fbsde_keras.simulate.rollout import End, run_paths
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train.flows import Flows, flows_of, mean_effects, periods_of, stand_ins

COARSEST, FINEST = 8, 256  # Steps. The pilot runs eagerly, at a few milliseconds for each.
STIFFNESS_TIMES = 64  # Spread in business time, so a short stiff spell gets its share.
MOST_PATHS, FEWEST_PATHS = 1024, 32  # Scales are needed only to within a factor of two.
MOST_NUMBERS = 2**22  # Over all its steps and paths.
CHAIN = 3  # Passes, each of which carries Y one link along components that feed each other.
STEEP = 4  # `stable_steps` from which Y compounds by more than a factor e over the horizon.
LEAST_LEFT = 0.01  # Of X's spread, once resets' mean is taken out. A counter leaves only rounding.
GUIDED_REACH = 0.3  # Of u's size: about the most that a linear feedback is expected to miss.
MOST_EIGENVALUES = 256  # Components, for which the Jacobian is still cheap.
MOST_PICARD_STEPS = 50  # Enough for a growth of e^15.


class Pilot(NamedTuple):
    """The scales that it found, the states that it visited, and `stable_steps`.

    `track` gives X on one of its paths, [times, d], at any times. `rates` are each source's
    mean rate on its `grid`. `starts` are the controls that training could start from.
    """

    scales: Scales
    states: Point
    stable_steps: int
    track: Callable[[Array], Array]
    grid: Grid
    rates: Array
    starts: Starts | None = None


def stable_steps(equation: Equation, timeline: Timeline) -> int:
    """The steps that keep Euler's scheme stable, from how fast X and Y revert at x0."""
    count = STIFFNESS_TIMES if equation.structure.reads_time else 1
    nodes = timeline.without_events.grid(count).nodes
    t = tf.constant((nodes[:-1, None] + nodes[1:, None]) / 2, equation.dtype)
    start = equation.probes(1).map(lambda v: tf.repeat(v, len(t), 0))._replace(t=t)

    def steepest(function: Callable[[Point], Tensor], field: str) -> Array:
        """The sums of the Jacobian's columns are cheap, but depend on the components' units."""

        def slope(point: Point, pick: Callable[[Tensor], Tensor]) -> Tensor:
            def picked(v: Tensor) -> Tensor:
                return pick(function(equation.complete(point._replace(**{field: v}))) + 0 * v)

            return finite(runtime.gradient(picked, getattr(point, field)))

        sums, rows = np.abs(slope(start, tf.identity)).max(1), Rows(getattr(start, field).shape[1])
        if not 1 < rows.n <= MOST_EIGENVALUES or sums.max() * equation.horizon < STEEP:
            return sums
        jacobians = rows.stack(slope(start.map(rows.copies), rows.own))
        return np.minimum(sums, np.abs(np.linalg.eigvals(jacobians)).max(1))

    speed = np.maximum(steepest(equation.mean_drift, "x"), steepest(equation.driver, "y"))
    # No step may undo more than half of a deviation.
    needed = 2 * (speed * np.diff(nodes)).max() * len(t)
    return int(2 ** np.ceil(np.log2(np.clip(needed, 1, MOST_STEPS))))


def pilot(
    formulation: Formulation,
    timeline: Timeline,
    seed: int,
    steps: int | None,
    start: Constant | None = None,
) -> Pilot:
    """Simulates with Y = g(X) plus a trend, on a finer grid if this one is unstable."""
    equation = formulation.equation
    stable = stable_steps(equation, timeline)
    first = min(FINEST, max(timeline.steps_for(min(steps or COARSEST, COARSEST)), stable))
    with np.errstate(all="ignore"):
        starts = Starts(start) if start else formulation.first_controls(timeline, seed)
        counts = sorted({timeline.grid(count).steps for count in (first, max(first, 32), FINEST)})
        for count in counts:
            try:
                found = _pilot(equation, timeline, count, seed, starts.best, stable)
            except jumps.RateError:
                if count == counts[-1]:
                    raise
                continue
            if found is not None:
                return found._replace(starts=starts)
    payoffs = "a payoff" if equation.contract else "the terminal value"
    raise DivergenceError(
        f"X, the driver or {payoffs} is not finite on simulated paths, even with {counts[-1]} "
        "steps. Look for a log, root or division that X can push out of its range (if the model "
        "keeps it in range, guard it with ops.maximum), or for dynamics that explode before the "
        "horizon."
    )


def _pilot(
    equation: Equation,
    timeline: Timeline,
    steps: int,
    seed: int,
    control: Constant,
    stable: int,
) -> Pilot | None:
    grid, n, dtype = timeline.grid(steps), equation.n, equation.dtype
    batch = int(np.clip(MOST_NUMBERS // (equation.breadth * steps), FEWEST_PATHS, MOST_PATHS))
    scheme = Scheme(equation, seed, PILOT + np.arange(batch), grid.fixed())
    trend = np.zeros((steps, n))
    moments = scheme.moments()._replace(index=np.repeat(np.arange(steps), batch))

    def guess(moment: Moment, x: Tensor, reads: frozenset[str]) -> Point:
        offset = tf.gather(trend.astype(dtype), moment.index)
        return guessed_point(equation, moment, x, reads, control[0], offset)

    def summary(flows: Flows) -> Pilot:
        elapsed = timeline.elapsed(grid.nodes[:-1])
        path = np.vstack([point.x[::batch], end.x[:1]])
        track = interpolate.make_interp_spline(grid.nodes, np.nan_to_num(path), k=1)
        durations = np.repeat(np.diff(grid.nodes), batch)
        every = (np.asarray(family.rate(point), float) for family in equation.families)
        rates = np.concatenate([[], *(np.average(v, 0, durations[: len(v)]) for v in every)])
        # A control may raise a rate from the nothing that its first guess makes of it.
        steered = np.array([f.steered for f in equation.families for _ in range(f.sources)])
        rates = np.maximum(rates, steered / equation.horizon)
        scales = _scales(equation, point, end, flows, grid, elapsed, rates, control)
        return Pilot(scales, point, stable, track, grid, rates)

    found = None
    for turn in range(CHAIN if "y" in equation.reads else 1):
        if turn == 0 or ("y" in equation.forward_reads and trend.any()):
            end = run_paths(scheme, lambda now, x: guess(now, x, equation.forward_reads))
            jumps.check(end.fault)
        reads = equation.driver_reads | equation.forward_reads
        point = guess(moments, end.records.x, reads)
        flows = flows_of(equation, point, end, grid)
        latest, y = summary(flows), flows.y
        if not all(np.isfinite(np.asarray(value, dtype)).all() for value in latest.scales):
            break
        # The first guess at Y leaves out payments, so it misses what the driver makes of them.
        unpaid = turn == 0 and np.any(latest.scales.to_come)
        if found is None or (found.scales.y_std == 0).any() or np.any(found.scales.to_come):
            found = latest
        if (latest.scales.y_std > 0).all() and not unpaid:
            break
        last = equation.final(end.x) if equation.contract else end.payoff
        trend = (y.reshape(-1, n)[stand_ins(flows.running)].reshape(y.shape) - last.numpy()).mean(1)
        trend *= ~equation.guessed
    if found is None or "y" not in equation.driver_reads or stable < STEEP:
        return found
    # A driver that is steep in Y can compound to a size that one pass gives no hint of.
    for _ in range(MOST_PICARD_STEPS):
        fed = equation.complete(point._replace(y=tf.constant(y.reshape(-1, n), dtype)))
        flows = flows_of(equation, fed, end, grid)
        before, y = y, flows.y
        if np.abs(y - before).max() < 0.01 * np.abs(y).max() < np.inf:
            latest = summary(flows)
            # Training copes with units that are up to four times too small.
            return latest if (latest.scales.y_std > 4 * found.scales.y_std).any() else found
    return found


def guessed_point(
    equation: Equation,
    moment: Moment,
    x: Tensor,
    reads: frozenset[str],
    control: Array,
    offset: Tensor = 0.0,
) -> Point:
    """The fields that are read, if Y were g(X) plus the offset and the control were constant."""
    u = tf.tile(tf.constant(control[None], equation.dtype), [x.shape[0], 1])
    point = moment.at(x)._replace(u=u)
    if reads - {"u"}:
        point = equation.at_rest(point.t, x, equation.first_guess(point.t, x) + offset, u)._replace(
            lead=point.lead
        )
    if reads & {"z", "r"}:
        slope = equation.jacobian(equation.final, x)
        z, r = equation.exposures(equation.complete(point), slope)
        point = point._replace(z=z, r=r)
    return equation.complete(point)


def _scales(
    equation: Equation,
    point: Point,
    end: End,
    flows: Flows,
    grid: Grid,
    elapsed: Array,
    rates: Array,
    control: Constant,
) -> Scales:
    """From the paths, each step's business time, and the sources' mean rates."""
    visited, last, y, dated = point.x, end.x, flows.y, {}
    if equation.contract and end.passage:
        moved, to_come = mean_effects(equation, end, flows, grid)
        dates, to_come = equation.contract.schedule.dates, to_come * ~equation.guessed
        dated = {"moved": moved, "to_come": to_come, "latest": np.append(dates[1:], dates[-1])}
        rows, periods = stand_ins(flows.running), periods_of(equation, grid)
        visited = tf.gather(visited, rows)
        last = tf.where(end.passage.arrival.running, last, visited[-len(last) :])
        y = (y - to_come[periods, None]).reshape(-1, equation.n)[rows].reshape(y.shape)
    seen = tf.concat([visited, last], 0)
    times = tf.constant(np.repeat(grid.nodes, len(last))[:, None], seen.dtype)
    x, g = seen.numpy(), finite(equation.first_guess(times, seen)).numpy()
    x_std = unit_of(x)
    if equation.contract:
        periods = periods[np.append(rows, rows[-len(last) :]) // len(last)]
        x = x - moved[periods].astype(x.dtype)
        x_std = np.maximum(unit_of(x), LEAST_LEFT * x_std)
    slope = equation.jacobian(equation.final, last).numpy().mean(0, dtype=float)
    elapsed = elapsed[:, None, None]
    strays = y - (1 - elapsed) * y[0].mean(0) - elapsed * g[: -last.shape[0]].reshape(y.shape)
    y_std = np.maximum(np.sqrt(np.square(strays).mean((0, 1))), y.std((0, 1)))
    return Scales(
        x_mean=x.mean(0, dtype=float),
        x_std=x_std,
        g_mean=g.mean(0, dtype=float),
        g_std=unit_of(g),
        slope=slope,
        index_std=unit_of(tf.matmul(x, slope.astype(x.dtype), transpose_b=True).numpy()),
        y0=flows.first.mean(0),
        level=y[0].mean(0) * ~equation.guessed,
        y_std=y_std,
        # The floors keep the units of Z and R finite where Y is nearly certain, or jumps rare.
        spread=np.maximum(y[0].std(0), 0.1 * y_std),
        rates=np.maximum(rates, 1e-2 / equation.horizon),
        u_mean=control[0],
        u_std=control[1],
        first_step=1.0,
        **dated,
    )


def guided_scales(equation: Equation, scales: Scales, regulators: Regulators) -> Scales:
    """The units of what a `Guide` leaves for the blocks to learn."""
    regulator = regulators.peaks[0]
    shares, bend = np.diff(regulators.times) / equation.horizon, regulator.bend[0]
    size = np.sqrt(shares @ np.square(regulator.u[:-1]))
    y_std = np.fmin(GUIDED_REACH * regulator.y_units, scales.y_std)
    y_std = np.where(y_std > 0, y_std, scales.y_std)
    slope = np.diagonal(bend)[None] if equation.rows.separable else bend
    return scales._replace(
        g_mean=shares @ regulator.y[:-1],
        g_std=np.maximum(unit_of(regulator.y), np.abs(bend) @ scales.x_std),
        slope=slope,
        index_std=unit_of(np.linalg.norm(slope * scales.x_std, axis=1)[None]),
        y0=regulator.y[0],
        level=0 * scales.level,
        y_std=y_std,
        spread=np.minimum(scales.spread, y_std),
        u_std=GUIDED_REACH * np.where(size > 0, size, scales.u_std),
    )


def unit_of(values: Array) -> Array:
    """A positive scale for each column: its spread, or its size if it hardly moves."""
    size, std = np.abs(values.mean(0, dtype=float)), values.std(0, dtype=float)
    return np.where(std > 1e-6 * size, std, np.where(size > 0, size, 1.0))
