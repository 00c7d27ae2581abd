"""What is assumed about a problem for speed. All of it is proved from the captured graphs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.capture import dependence
from fbsde_keras.capture.dependence import ADDITIVE, BATCH, FIRST, MIXED, SHARED, ZERO
from fbsde_keras.capture.linearity import is_affine
from fbsde_keras.capture.sign import never_negative
from fbsde_keras.errors import Array
from fbsde_keras.problem.captured import Captured
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.schedule import HOLDER, RESET

# `s.integrate` has an entry for each node, component and source. Past this many, its labels
# would take more memory than the proof could save.
MOST_LABELS = 2**27
LEARNED_INPUTS = ("y", "z", "r", "r_hinges", "rule_r")
TERMINAL = ("terminal", "terminal_reward")


class Structure(NamedTuple):
    """A problem's dependencies.

    Attributes:
        separable: Whether each component of the state has its own noise and reads only itself.
            Z and R are then diagonal.
        noise_reads: The fields of `s` that sigma and the jumps read.
        forward_reads: Those that any coefficient of X reads.
        timers: The components of X that move, and are functions of time alone.
        drifting: The components that a step moves on, by their drift, to its reading time. They
            are the timers, and where a coefficient can jump in x, all whose drift reads only t
            and x. Otherwise one that has little noise would cross such a jump on a node.
        reads_time: Whether it matters when in a step the coefficients are read.
        rough: Whether a coefficient has a step or a root in x, which may slow convergence.
        non_negative: Whether Y is never negative.
        linear: Whether X is free of Y, Z and R, and the driver and the events' functions are
            affine in them.
        lognormal: Whether the problem has far tails. `Equation.proportional` components then take a
            log-normal step even beside a barrier, or where X reads Y, Z, R or u.
        still: The components that have no noise and no drift.
    """

    separable: bool
    noise_reads: frozenset[str]
    forward_reads: frozenset[str]
    timers: tuple[int, ...]
    drifting: tuple[int, ...]
    reads_time: bool
    rough: bool
    non_negative: bool
    linear: bool
    lognormal: bool = False
    still: tuple[int, ...] = ()


def prove_structure(problem: Captured) -> Structure:
    noise = [problem.terms["diffusion"], *(term for each in problem.jumps for term in each[:2])]
    noise_reads = frozenset().union(*(term.reads for term in noise)) - {"w"}
    timers = drifting = _timers(problem)
    running = [term.graph for term in problem.coefficients if term.name not in TERMINAL]
    switches = any(graph.switches_on("x") for graph in running)
    if switches:
        drifts = _by_component(problem, problem.terms["drift"], np.ones(problem.sizes.d, bool))
        drifting = tuple(np.flatnonzero(drifts == SHARED).tolist())
    forward_reads = noise_reads | problem.terms["drift"].reads
    events = problem.schedule.events if problem.schedule else ()
    backward = [problem.terms.get("driver"), *(event.value for event in events)]
    # The bridge of a barrier leaves out the Gaussian that stands for small jumps.
    unbridged = any(event.is_barrier for event in events) and any(
        each.law.diffused for each in problem.sizes.sources
    )
    return Structure(
        has_diagonal_shapes(problem) and all(_apart(problem, t) for t in problem.coefficients),
        noise_reads,
        forward_reads,
        timers,
        drifting,
        any(follows_time(term, drifting) for term in problem.watched),
        switches or unbridged or any(graph.takes_root_of("x") for graph in running),
        _non_negative(problem),
        not forward_reads & set("yzr")
        and all(term is not None and is_affine(term.graph, LEARNED_INPUTS) for term in backward),
        still=_still(problem),
    )


def follows_time(term: Coefficient, timers: tuple[int, ...]) -> bool:
    """Whether a term is read along paths, and can read t or one of these components."""
    return "t" in term.reads or (bool(timers) and "x" in term.reads and term.name not in TERMINAL)


def has_diagonal_shapes(problem: Captured) -> bool:
    """Whether Y, W, u and each jump family have one component for each of X's.

    Events, vector marks and a guess can tie any components together, and count as doing so.
    """
    d, n, _, controls, sources = problem.sizes
    loadings = [problem.terms["diffusion"], *(each.size for each in problem.jumps)]
    sized = n == d > 1 and controls in (0, d) and all(each.count == d for each in sources)
    tied = problem.schedule or problem.sizes.k or problem.guess
    return sized and not tied and all(len(term.shape) == 1 for term in loadings)


def _non_negative(problem: Captured) -> bool:
    """By the comparison theorem, which needs a scalar Y and a driver that doesn't read R."""
    terms = problem.terms
    if problem.sizes.n > 1 or problem.sizes.controls or "r" in terms["driver"].reads:
        return False
    events = problem.schedule.events if problem.schedule else ()
    paid = [terms["terminal"], *(e.value for e in events if e.kind not in (RESET, HOLDER))]
    return all(never_negative(term.graph) for term in paid) and never_negative(
        terms["driver"].graph, {"y", "z"}
    )


def _timers(problem: Captured) -> tuple[int, ...]:
    """Components with no noise, whose drift reads only t and other such components."""
    d, drift = problem.sizes.d, problem.terms["drift"]

    deterministic = np.ones(d, bool)
    for loading in (problem.terms["diffusion"], *(each.size for each in problem.jumps)):
        deterministic &= _by_component(problem, loading, np.zeros(d, bool)) == ZERO
        if not deterministic.any():
            return ()
    while True:
        drifts = _by_component(problem, drift, deterministic)
        if (drifts[deterministic] <= SHARED).all():
            return tuple(np.flatnonzero(deterministic & (drifts == SHARED)).tolist())
        deterministic &= drifts <= SHARED


def _still(problem: Captured) -> tuple[int, ...]:
    terms = problem.terms["drift"], problem.terms["diffusion"], *(j.size for j in problem.jumps)
    still = np.ones(problem.sizes.d, bool)
    for term in terms:
        if still.any():
            still &= _by_component(problem, term, np.zeros_like(still)) == ZERO
    return tuple(np.flatnonzero(still).tolist())


def _by_component(problem: Captured, term: Coefficient, known: Array) -> Array:
    """For each row of a term: ZERO, SHARED if it reads only t and the `known` components of x."""
    given = {"t": np.array(SHARED), "x": np.where(known, SHARED, MIXED)}
    found = _labels(problem, term, lambda name, _: given.get(name, np.array(MIXED)))
    return np.broadcast_to(found.max((0, *range(2, found.ndim))), problem.sizes.d)


def _apart(problem: Captured, term: Coefficient) -> bool:
    """Whether entry j of a term reads only component j. A reward may be a sum of such entries."""
    d = problem.sizes.d
    own = FIRST + np.arange(d)

    def label(name: str, shape: list[int]) -> Array:
        if name in ("x", "y", "u", "w"):
            return own
        if name == "rates":
            moving = [bool(each.rate.reads - {"t"}) for each in problem.jumps]
            return np.where(np.array(moving)[:, None], own, SHARED).ravel()
        if name in ("z", "r", "rule_r", "r_hinges"):
            diagonal = np.tile(np.where(np.eye(d, dtype=bool), own, ZERO), shape[-1] // d)
            return diagonal[:, None] if name == "r_hinges" else diagonal
        return np.array(SHARED)

    found = _labels(problem, term, label)
    if term.name in ("reward", "terminal_reward"):
        return bool((found <= ADDITIVE).all())
    return bool(((found <= SHARED) | (found == own)).all())


def _labels(problem: Captured, term: Coefficient, label: Callable[[str, list], Array]) -> Array:
    """The labels of a term's value, [., *shape], from those of each input and its shape."""
    shapes = {
        name: [BATCH if size is None else size for size in term.specs[name]]
        for name in term.graph.reads
    }
    unknown = np.full((1, *term.shape), MIXED)
    if any(np.prod(shape) > MOST_LABELS for shape in shapes.values()):
        return unknown
    inputs = {name: np.broadcast_to(label(name, shape), shape) for name, shape in shapes.items()}
    try:
        found = dependence.labels(term.graph, inputs.__getitem__, problem.dtype)
    except tf.errors.OpError:  # Such as an index that is out of range at the state it tries.
        return unknown
    return np.reshape(found, (-1, *term.shape))
