"""What a problem with rare events needs before training: a proposal, and units to suit it."""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.marks.basis import scalar_basis
from fbsde_keras.marks.knots import fitted_knots, misfit, usual_knots
from fbsde_keras.marks.ridges import blank_basis
from fbsde_keras.marks.sources import Sources
from fbsde_keras.marks.vector import VectorLaw
from fbsde_keras.networks.envelope import Tails
from fbsde_keras.networks.scales import Scales
from fbsde_keras.problem.captured import Captured
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.integrand import with_integrands
from fbsde_keras.problem.jump_effects import with_fitted_bases
from fbsde_keras.runtime import finite
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import SCOUT
from fbsde_keras.simulate.proposal import PIECES, Proposal
from fbsde_keras.simulate.rollout import run_paths
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train import scout
from fbsde_keras.train.flows import flows_of, periods_of
from fbsde_keras.train.pilot import LEAST_LEFT, STEEP, Pilot, guessed_point, unit_of
from fbsde_keras.train.scout import Sample

MOST_PATHS, FEWEST_PATHS, MOST_NUMBERS = 4096, 32, 2**23
ENVELOPE_STATES = 2**14
LAST_STEPS = 24  # For the last pass, which must show the envelope close to the horizon too.
POOR_FIT = 0.1  # Of a size in R's usual basis, in relative L2. R would be about as far off.
NEGLIGIBLE = 1e-5  # Of the payoff's size, from the outermost marks.
# Jumps to the horizon. Once a guess has hedged the payoff, the paths' weights would be most of the
# noise. An estimate's first paths still meet about eight of these jumps.
RARE_BESIDE_A_GUESS = 0.002
REFITS = 2  # The first fit sees few important paths, and the second many.


class Found(NamedTuple):
    """The equation with R's basis reaching to the marks that matter, and what to train it with."""

    equation: Equation
    scales: Scales
    tails: Tails


def find_tails(
    formulation: Formulation, timeline: Timeline, found: Pilot, seed: int
) -> Found | None:
    """None if ordinary paths see all that matters."""
    equation, scales, grid = formulation.equation, found.scales, found.grid
    if not (equation.m or equation.l):
        return None
    few = RARE_BESIDE_A_GUESS if equation.problem.guess else scout.RARE
    rare = equation.by_family(found.rates * equation.horizon < few)
    reverts = found.stable_steps >= STEEP
    proposal = scout.wide_proposal(equation, scales, formulation.may_tilt, reverts)
    with np.errstate(all="ignore"):
        sample = _sample(equation, proposal, found, seed, 0)
        heavy = formulation.may_tilt and sample.heavy
        unfit = any(
            misfit(f.basis.table, f.law.weights, f.nodes.curves) > POOR_FIT
            for f in equation.families
            if not f.law.k
        )
        if not (heavy or unfit or any(each.any() for each in rare)) or not sample.running.any():
            return None
        # Euler's step is poorest in the tails.
        structure = equation.structure._replace(lognormal=heavy)
        if heavy and equation.contract and equation.contract.schedule.has_barrier:
            structure = structure._replace(rough=True)  # Its bridge is then not exact.
        equation = type(equation)(equation.problem, structure, equation.nodes)
        if (_beyond(equation, sample) > NEGLIGIBLE * sample.moment(sample.excess, 1)).any():
            equation = _with_longer_tables(equation).checked_on(found.states)
            proposal = scout.wide_proposal(equation, scales, formulation.may_tilt, reverts)
            sample = _sample(equation, proposal, found, seed, 0)
        if heavy and any(family.law.copies > 1 for family in equation.families):
            proposal = scout.fitted_proposal(equation, sample, proposal, rare, True)
            sample = _sample(equation, proposal, found, seed, REFITS + 1)
            equation = _with_aimed_tables(equation, sample).checked_on(found.states)
            proposal = scout.wide_proposal(equation, scales, formulation.may_tilt, reverts)
            sample = _sample(equation, proposal, found, seed, 0)
        for turn in range(1, REFITS + 1):
            proposal = scout.fitted_proposal(equation, sample, proposal, rare, heavy or unfit)
            if turn == REFITS:
                equation = _with_fitted_knots(equation, proposal)
                grid = timeline.grid(max(grid.steps, LAST_STEPS))
                found = found._replace(grid=grid)
            sample = _sample(equation, proposal, found, seed, turn)
    scales = _scales(equation, scales, sample, grid, found.rates)
    left = 1 - timeline.elapsed(grid.nodes[:-1])[:, None, None]
    unit = np.sqrt(left) * np.where(scales.y_std > 0, scales.y_std, np.inf)  # As the value block's.
    t = np.repeat(grid.nodes[:-1], len(sample.weight))[:, None]
    x, sizes = (v.reshape(len(t), -1) for v in (sample.x, sample.distance / unit))
    kept = np.random.default_rng(0).permutation(np.flatnonzero(sample.running))[:ENVELOPE_STATES]
    units = _r_units(equation, sample, found.rates)
    states = (v[kept] for v in (t, x, sizes, sample.weight_so_far.ravel()))
    tails = Tails(proposal, units, sample.median, _beyond(equation, sample), *states)
    return Found(equation, scales, tails)


def _sample(equation: Equation, proposal: Proposal, found: Pilot, seed: int, turn: int) -> Sample:
    """Paths that leave the finite numbers, far out as these go, count for nothing."""
    grid, control = found.grid, found.scales.u_mean
    steps, dt = grid.steps, np.diff(grid.nodes)
    batch = int(np.clip(MOST_NUMBERS // (equation.breadth * steps), FEWEST_PATHS, MOST_PATHS))
    paths = SCOUT + turn * batch + np.arange(batch)
    # A rate that runs away on a far path is cut off, and is no fault of the problem.
    most_jumps = 16 + int(4 * found.rates.sum() * dt.max())
    scheme = Scheme(equation, seed, paths, grid.fixed(), proposal, most_jumps)
    end = run_paths(
        scheme, lambda now, x: guessed_point(equation, now, x, equation.forward_reads, control)
    )
    x, increments, *_ = end.records
    reads = equation.driver_reads | equation.forward_reads
    point = guessed_point(equation, scheme.moments(), x, reads, control)
    to_come, total, running = flows_of(equation, point, end, grid)

    def by_step(values: tf.Tensor) -> Array:
        return values.numpy().reshape(steps, batch, *values.shape[1:])

    t = scheme.moments().t
    slope = equation.jacobian(lambda v: equation.first_guess(equation.rows.copies(t), v), x)
    z, r = equation.exposures(point, slope)
    gains = sum(scheme.martingales(point._replace(z=z, r=r), increments))
    unhedged = total - by_step(gains).sum(0, dtype=float, where=running[..., None])
    pieces = ((grid.nodes[:-1] + dt / 2) * PIECES // equation.horizon)[:, None] == range(PIECES)
    lengths = np.maximum(dt @ pieces, 1e-300)
    brownian = np.einsum("sp,sbm->bpm", pieces / np.sqrt(lengths), by_step(increments.brownian))
    weight = end.weight.numpy()[:, 0].astype(float)
    sound = np.isfinite(np.column_stack([weight, total, unhedged, end.x])).all(1)
    weight = weight[sound] / weight[sound].sum()

    def median(values: Array) -> Array:
        return np.quantile(values[sound], 0.5, 0, method="inverted_cdf", weights=weight)

    def centred(values: Array) -> Array:
        excess = values[sound] - median(values)
        rounding = 64 * np.finfo(equation.dtype).eps * np.abs(total[sound])
        return np.where(np.abs(excess) > rounding, excess, 0)

    g = by_step(finite(equation.first_guess(t, x))).astype(float)
    if equation.contract:
        to_come = to_come - found.scales.to_come[periods_of(equation, grid), None]
    log_ratio = by_step(increments.log_ratio).astype(float)
    before = np.cumsum(log_ratio, 0) - log_ratio
    onward = np.exp(log_ratio.sum(0) - before)
    return Sample(
        weight,
        median(total),
        centred(total),
        centred(unhedged),
        brownian[sound],
        [by_step(each.basis).sum(0, dtype=float)[sound] for each in increments.jumps],
        [
            np.reshape(clocks.rarest, (batch, -1))[sound]
            if extra
            else np.full((sound.sum(), 1), -1)
            for clocks, extra in zip(end.clocks, proposal.extra, strict=True)
        ],
        by_step(x)[:, sound].astype(float),
        g[:, sound],
        (np.abs(to_come - g) * onward)[:, sound],
        np.exp(before[:, sound]),
        running[:, sound],
    )


def _with_longer_tables(equation: Equation) -> Equation:
    """With laws of marks that reach farther into their tails."""
    every = []
    for old in equation.problem.sizes.sources:
        if farther := old.law.farther():
            law = dataclasses.replace(farther, breaks=old.law.breaks)
            old = old.changed(law, scalar_basis(law, old.basis.size))
        every.append(old)
    return type(equation)(_with_sources(equation.problem, every), equation.structure)


def _with_aimed_tables(equation: Equation, sample: Sample) -> Equation:
    """With tables of vector marks that have many atoms where the important paths' marks were."""
    every = []
    for old, rarest in zip(equation.problem.sizes.sources, sample.rarest, strict=True):
        law, seen = old.law, scout.seen_marks(old.law, rarest, sample.importance)
        if isinstance(law, VectorLaw) and law.aimed and seen.any():
            law = law.aimed(seen)
            old = old.changed(law, blank_basis(law, old.basis.size))
            old = with_integrands(old, equation.problem.coefficients, equation.problem.sizes)
        every.append(old)
    blank = type(equation)(_with_sources(equation.problem, every), equation.structure)
    return type(equation)(with_fitted_bases(blank), equation.structure)


def _with_fitted_knots(equation: Equation, proposal: Proposal) -> Equation:
    """With a scalar basis's knots where the extra jumps' marks are, and where the size bends."""
    every = []
    olds = equation.problem.sizes.sources
    for family, old, extra in zip(equation.families, olds, proposal.extra, strict=True):
        law, size = family.law, family.basis.size
        if len(law.atoms) > size > 2 and not (law.diffused or law.k):
            weights = law.weights * (extra.ratio.array if extra else 1)
            knots = usual_knots(law.atoms, weights, size)
            knots = fitted_knots(law.atoms, weights, knots, family.nodes.curves)
            old = old.changed(basis=scalar_basis(law, size, knots))
        every.append(old)
    return type(equation)(
        _with_sources(equation.problem, every), equation.structure, equation.nodes
    )


def _with_sources(problem: Captured, every: list[Sources]) -> Captured:
    """Each family takes its new sources, if its graphs were traced for their shapes."""

    def shapes(sources: Sources) -> tuple:
        return sources.basis.mixing.shape, sources.rule_size

    pairs = zip(every, problem.sizes.sources, strict=True)
    kept = tuple(new if shapes(new) == shapes(old) else old for new, old in pairs)
    return dataclasses.replace(problem, sizes=problem.sizes._replace(sources=kept))


def _r_units(equation: Equation, sample: Sample, rates: Array) -> list[Array]:
    """For each family, how large R's coefficients may be: [stored rows, basis, sources].

    A coefficient is the payoff's covariance with its basis function's sum, over the expected count.
    """
    counts = equation.by_family(rates * equation.horizon)
    sizes, found = np.abs(sample.excess) * sample.weight[:, None], []
    for sums, count in zip(sample.jumps, counts, strict=True):
        pattern = "bl,bkl->kl" if equation.rows.separable else "bn,bkl->nkl"
        bound = np.einsum(pattern, sizes, np.abs(sums)).reshape(-1, *sums.shape[1:])
        found.append(np.divide(bound, count, out=np.zeros_like(bound), where=count > 0))
    return found


def _beyond(equation: Equation, sample: Sample) -> Array:
    """What marks beyond a table's ends may add to Y0, [n]: at most what its outermost do."""
    at_edge = np.zeros(len(sample.weight), bool)
    for family, rarest in zip(equation.families, sample.rarest, strict=True):
        law = family.law
        if law.widths is not None or law.copies > 1:
            at_edge |= ((rarest >= 0) & law.outermost[rarest]).any(1)
    return (sample.weight * at_edge) @ np.abs(sample.excess)


def _scales(equation: Equation, usual: Scales, sample: Sample, grid: Grid, rates: Array) -> Scales:
    """Units for the bulk of the paths. The envelope and the inputs' asinh reach out from there."""

    def bulk(values: Array) -> tuple[Array, Array]:
        flat, weights = values[sample.running], (sample.weight * sample.running)[sample.running]
        low, middle, high = np.quantile(
            flat, [0.1, 0.5, 0.9], 0, method="inverted_cdf", weights=weights
        )
        spread = (high - low) / 2.5  # A Gaussian's standard deviation.
        return middle, np.where(spread > 1e-6 * np.abs(middle), spread, unit_of(flat))

    x, guess = sample.x, sample.g[0].mean(0)
    if equation.contract:
        x, guess = x - usual.moved[periods_of(equation, grid), None], guess + usual.to_come[0]
    (x_mean, x_std), (g_mean, g_std) = bulk(x), bulk(sample.g)
    if equation.contract:
        x_std = np.maximum(x_std, LEAST_LEFT * bulk(sample.x)[1])
    last = tf.constant(sample.x[-1], equation.dtype)
    slope = np.tensordot(sample.weight, equation.jacobian(equation.final, last), 1)
    size = sample.moment(sample.excess, 1)
    y0 = sample.median + sample.weight @ sample.excess
    # A driver can move Y far from g on every path.
    y_std = np.maximum(size, np.abs(y0 - guess))
    return usual._replace(
        x_mean=x_mean,
        x_std=x_std,
        g_mean=g_mean,
        g_std=g_std,
        slope=slope,
        index_std=bulk(x @ slope.T)[1],
        y0=y0,
        level=y0,
        y_std=y_std,
        spread=size,
        rates=rates,
    )
