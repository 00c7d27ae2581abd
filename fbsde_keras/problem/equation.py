"""A captured problem as functions of the solver's states."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fbsde_keras import runtime
from fbsde_keras.capture.graph import Read
from fbsde_keras.data import Data, at_once
from fbsde_keras.errors import Array
from fbsde_keras.problem.boundaries import Boundaries, find_boundaries, find_proportional
from fbsde_keras.problem.captured import Captured, check_size
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.contract import Contract
from fbsde_keras.problem.family import MOST_NODES, Family
from fbsde_keras.problem.layout import Loading, Rows
from fbsde_keras.problem.scalar_family import ScalarFamily
from fbsde_keras.problem.schedule import EXIT, RESET
from fbsde_keras.problem.state import Point, State, read_input
from fbsde_keras.problem.structure import Structure
from fbsde_keras.problem.vector_family import VectorFamily
from fbsde_keras.runtime import Tensor

MOST_ENTRIES = 2**18
LEARNED = frozenset("yzru")
# How far probes stray from the start, in turn: in the logarithm, or from a zero in its units.
PROBE_REACH = (0.1, 0.3, 1.0, 0.03, 2.0)
BOUNDARY_PROBES = 4  # A boundary that moves at all has moved at nearly any probe.


class Equation:
    """The coefficients b, sigma, gamma, f and g as functions of a `Point`. It never changes.

    Attributes:
        d, n, m, l: The sizes of X, Y, W and the jump sources.
        controls: The size of u, which is zero outside a `Control`.
        learned_controls: The size of the u that a block must give.
        contract: The events, if there are any.
        rows: How Z and R are stored.
        start, corner, extent: x0, and its box's low corner and widths, as `Data`.
        end, per_horizon, per_root_horizon: T, 1 / T and its root likewise. XLA would compile a
            kernel for each division and root.
    """

    learned_controls = 0
    _spread: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self, problem: Captured, structure: Structure, nodes: Sequence[Any] | None = None
    ) -> None:
        """Without `nodes`, each family's are fitted at probes."""
        self.problem, self.structure, self.terms = problem, structure, problem.terms
        self.dtype, self.horizon, self.box = problem.dtype, problem.horizon, problem.box
        self.d, self.n, self.m, self.controls, self._sources = problem.sizes
        self.l, self.rows = problem.sizes.l, Rows(self.n, structure.separable)
        check_size("Z and R", self.entries, MOST_ENTRIES, "entries that can differ from zero")
        self.x0, low, high = self.box.centre, self.box.low, self.box.high
        self.over_region = bool((low < high).any())
        # In many dimensions nearly all of a box is far from its centre.
        self.over_wide_box = bool((low < high).sum() > 2)
        self.start, self.corner = Data(self.x0, self.dtype), Data(low, self.dtype)
        self.extent = Data(high - low, self.dtype)
        self.per_horizon = Data(1 / self.horizon, self.dtype)
        self.per_root_horizon = Data(self.horizon**-0.5, self.dtype)
        self.end = Data(self.horizon, self.dtype)
        self._nodes = nodes
        self.contract = self._contract_for(self)

    @functools.cached_property
    def families(self) -> list[Family]:
        nodes = self._nodes or [None] * len(self._sources)
        return [
            VectorFamily(jumps, sources, self.evaluate, self.probes, own)
            if sources.law.k
            else ScalarFamily(jumps, sources, self.evaluate, self.probes(MOST_NODES), own)
            for jumps, sources, own in zip(self.problem.jumps, self._sources, nodes, strict=True)
        ]

    @property
    def nodes(self) -> list[Any]:
        return [family.nodes for family in self.families]

    @property
    def boundaries(self) -> Boundaries | None:
        return self._special_steps[0]

    @property
    def proportional(self) -> tuple[int, ...]:
        """The components that take a log-normal step. It is of first order, whatever sigma is."""
        return self._special_steps[1]

    @property
    def inner_state(self) -> Array:
        """x0, with any component that starts on its boundary taken a little way in by its drift."""
        start = self.probes(1)
        noisy = np.abs(self.diffusion(start).matrix()[0]).max(1) > 0
        return self.x0 + np.where(noisy, 0, self.drift(start)[0] * self.horizon / 8)

    @property
    def data(self) -> list[Data]:
        """Every number in which a problem of the same form could differ."""
        graphs = [each for term in self.problem.coefficients for each in term.graph.data]
        graphs += self.problem.guess.graph.data if self.problem.guess else []
        marks = [each for family in self.families for each in family.data]
        marks += [part for each in self._sources if self.integrates for part in each.rule]
        region = [self.corner, self.extent] * self.over_region
        return [
            self.start,
            self.end,
            self.per_horizon,
            self.per_root_horizon,
            *region,
            *(self.boundaries or ())[1:],
            *graphs,
            *marks,
            *(self.contract.schedule.data if self.contract else ()),
        ]

    @property
    def integrates(self) -> bool:
        """Whether any coefficient calls `s.integrate`."""
        return any(term.integrates for term in self.problem.coefficients)

    @property
    def entries(self) -> int:
        """How many numbers Z and R take on one path."""
        return self.rows.stored * (self.m + sum(s.count * s.basis.size for s in self._sources))

    @property
    def breadth(self) -> int:
        """Roughly how many numbers one path holds at one time, for sizing batches."""
        loadings = [self.terms["diffusion"], *(jumps.size for jumps in self.problem.jumps)]
        # XLA fuses most of a matrix, and of the nodes of an integral, into what reads them.
        matrices = sum(int(np.prod(term.shape)) for term in loadings if term.batched) // 4
        integrals = 32 * self.n * self.l * self.integrates
        marks = sum(each.count * each.law.k for each in self._sources)
        events = self.contract.events if self.contract else ()
        normals = sum(event.distance.shape[0] * self.d for event in events if event.distance)
        return integrals + self.entries + self.rows.stored * self.d + matrices + normals + marks

    @property
    def forward_reads(self) -> frozenset[str]:
        """Which of y, z, r and u the step of X needs."""
        return self.needs(self.structure.forward_reads)

    @property
    def driver_reads(self) -> frozenset[str]:
        """Which of y, z, r and u the driver needs."""
        return self.needs(self.terms["driver"].reads)

    @property
    def reads(self) -> frozenset[str]:
        """Which of y, z and r any coefficient needs."""
        return (self.driver_reads | self.forward_reads) - {"u"}

    def by_family(self, values: Array) -> list[Array]:
        """One value for each source, split into the families' own."""
        return np.split(values, np.cumsum([each.count for each in self._sources], dtype=int))[:-1]

    def needs(self, reads: frozenset[str]) -> frozenset[str]:
        """The learned quantities behind the fields that a coefficient reads."""
        if "r" in reads:  # s.integrate evaluates the rates.
            reads = reads.union(*(jumps.rate.reads for jumps in self.problem.jumps))
        return reads & LEARNED

    def checked_on(self, states: Point) -> "Equation":
        """Itself if each family's nodes fit its size at these states, or else with more nodes."""
        nodes = [family.refitted(states) for family in self.families]
        if all(new is family.nodes for new, family in zip(nodes, self.families, strict=True)):
            return self
        return type(self)(self.problem, self.structure, nodes)

    def blurred(self, sigma: Loading, root_time: Tensor) -> "Equation":
        """A twin for B states, whose functions have their steps blurred by so much diffusion."""

        def spread(slope: Tensor) -> Tensor:
            exposures = sigma.pull(tf.reshape(slope, [root_time.shape[0], -1, self.d]))
            return tf.reshape(tf.norm(exposures, axis=2) * root_time, [-1])

        twin = copy.copy(self)
        vars(twin).update(_spread=spread, contract=self._contract_for(twin))
        return twin

    def reader(self, point: Point, w: Tensor = None) -> Read:
        """The inputs of a captured function, by name."""

        def rates() -> list[Tensor]:
            pairs = zip(self.problem.jumps, self._sources, strict=True)
            return [self.evaluate(jumps.rate, point) * own.mass.tensor for jumps, own in pairs]

        def read(name: str) -> Tensor:
            if name == "w":
                return w
            if name == "x" and point.lead is not None:
                return point.x + self._known_drift(point) * point.lead
            return read_input(name, point, self.rows, self.problem.sizes, rates)

        return read

    def evaluate(self, term: Coefficient, point: Point, w: Tensor = None) -> Tensor:
        """A term's value, with a leading axis of B or 1."""
        return term(self.reader(point, w), point.x.shape[0], self._spread)

    def state(self, point: Point) -> State:
        """The point as a user sees it, with Z and R as whole matrices."""
        return State(self.reader(point), "txyzru")

    def complete(self, point: Point) -> Point:
        """The point with whatever follows from its other fields by formula."""
        return point

    def bounded(self, u: Tensor) -> Tensor:
        """The nearest admissible control."""
        return u

    def drift(self, point: Point) -> Tensor:
        """b, broadcastable to [B, d]."""
        return self.evaluate(self.terms["drift"], point)

    def mean_drift(self, point: Point) -> Tensor:
        """b plus the mean effect of raw jumps: the drift once all jumps are compensated."""
        raw = (family for family in self.families if not family.compensated)
        return self.drift(point) + sum(f.mean_size(point).move(f.rate(point)) for f in raw)

    def diffusion(self, point: Point) -> Loading:
        values = self.evaluate(self.terms["diffusion"], point)
        if len(values.shape) == 2:
            values = tf.broadcast_to(values, [values.shape[0], self.d])
        return Loading(values)

    def driver(self, point: Point) -> Tensor:
        """f, [B, n]."""
        return self._on_each_path("driver", point, self.n)

    def driver_under(self, point: Point, control: Callable[[Tensor], Tensor]) -> Tensor:
        """The driver that the estimate uses, given the learned u as a function of x."""
        return self.driver(point)

    def terminal(self, x: Tensor) -> Tensor:
        """g, [B, n]."""
        return self._on_each_path("terminal", Point(None, x), self.n)

    def final(self, x: Tensor) -> Tensor:
        """g with the horizon's events, but for an `Exit`. It is the first guess at Y, [B, n]."""
        return self.contract.final(x, self.terminal) if self.contract else self.terminal(x)

    @functools.cached_property
    def guessed(self) -> Array:
        """For which components of Y the problem has a guess, [n]."""
        if not self.problem.guess:
            return np.zeros(self.n, bool)
        with at_once():
            return np.any(self.evaluate(self.problem.guess, self.probes(16)) != 0, 0)

    @property
    def known(self) -> Array:
        """For which that guess is exact, [n]."""
        return self.guessed & self.problem.exact

    @property
    def midpoint(self) -> bool:
        """Whether Y's step is centred: with the trapezoid rule for f, and Z and R at its middle.

        A guess takes the noise out of the payoff. What is left would be mostly the lag of half a
        step in Y, Z and R, which differs from grid to grid.
        """
        stops = self.contract is not None and self.contract.schedule.has(EXIT)
        return bool(self.problem.guess) and not (stops or self.reads - {"y"} or self.forward_reads)

    def step_driver(self, point: Point, x_after: Tensor, martingale: Tensor, dt: Tensor) -> Tensor:
        """f over a step of a `midpoint` problem, in which Y has this martingale."""
        first, lead = self.driver(point), None if point.lead is None else point.lead - dt
        y = None if point.y is None else point.y + martingale - first * dt
        return (first + self.driver(point._replace(x=x_after, y=y, lead=lead))) / 2

    @functools.cached_property
    def parameters(self) -> Array:
        """The components that never move, and on which the problem depends smoothly, [d]."""
        terms = [
            *self.problem.coefficients,
            *(self.contract.schedule.terms if self.contract else ()),
        ]
        found = np.isin(range(self.d), self.structure.still) & (self.x0 != 0)
        found &= self.box.low == self.box.high
        if not found.any() or any(term.graph.switches_on("x") for term in terms):
            return np.zeros(self.d, bool)
        with at_once():
            probes = self.complete(self.probes(16))
            x = np.where(found, self.x0 * np.resize([0.8, 1.2], (16, 1)), self.x0)
            probes = probes._replace(x=tf.constant(x, self.dtype))
            rates = [family.rate(probes) for family in self.families]
            values = [self.mean_drift(probes), self.diffusion(probes).values, self.driver(probes)]
            values += [self.final(probes.x), *(np.where(rate < 0, np.nan, rate) for rate in rates)]
            for event in self.contract.events if self.contract else ():
                if event.kind == RESET:
                    found &= np.all(self.evaluate(event.value, probes) == probes.x, 0)
        return found & all(np.isfinite(each).all() for each in values)

    def first_guess(self, t: Tensor, x: Tensor) -> Tensor:
        """At Y just after the events of t: the problem's own guess, and else `final`."""
        if not self.problem.guess:
            return self.final(x)
        own = self.evaluate(self.problem.guess, Point(t, x))
        return tf.where((t < self.end.tensor) & self.guessed, own, self.final(x))

    def with_gradients(self, term: Coefficient, point: Point) -> tuple[Tensor, Tensor]:
        """An event's function [B, k], and its x-gradients [B, k, d]; 0 where they are singular."""
        columns = Rows(term.shape[0])
        copies = point.map(columns.copies)

        def at(point: Point) -> Tensor:
            return tf.broadcast_to(self.evaluate(term, point), [point.x.shape[0], columns.n])

        slope = runtime.gradient(lambda x: columns.own(at(copies._replace(x=x))), copies.x)
        return at(point), columns.stack(runtime.finite(slope))

    def jacobian(self, function: Any, x: Tensor) -> Tensor:
        """The x-gradient [B, stored rows, d] of a function from [B, d] to [B, n]; 0 if singular."""
        rows = self.rows
        slope = runtime.gradient(lambda copies: rows.own(function(copies)), rows.copies(x))
        return rows.stack(runtime.finite(slope))

    def exposures(self, point: Point, slope: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Z and R if Y were linear in x, with the gradient `slope` [B, stored rows, d]."""
        z = self.diffusion(point).finite().pull(slope) if self.m else point.z
        return z, tuple(family.pull(point, slope) for family in self.families)

    def at_rest(self, t: Tensor, x: Tensor, y: Tensor, u: Tensor = None) -> Point:
        """A point with Z = R = 0."""
        shape = [x.shape[0], self.rows.stored]
        r = tuple(tf.zeros([*shape, s.basis.size, s.count], self.dtype) for s in self._sources)
        return Point(t, x, y, tf.zeros([*shape, self.m], self.dtype), r, u)

    def probes(self, batch: int, seed: int = 0) -> Point:
        """Fixed, scattered states for trying out coefficients. The first is the start."""
        random = np.random.RandomState(seed)
        reach = np.resize(PROBE_REACH, batch) * (np.arange(batch) > 0)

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
            tuple(around(0, stored, each.basis.size, each.count) for each in self._sources),
            self.bounded(around(self._u_start, self.controls)),
        )

    def probe_at(self, x: Array) -> Point:
        """The first probe, moved to x [d]."""
        return self.complete(self.probes(1)._replace(x=tf.cast(x[None], self.dtype)))

    @functools.cached_property
    def _special_steps(self) -> tuple[Boundaries | None, tuple[int, ...]]:
        """Found together, because `data` asks for them before any program is traced."""
        term, boundaries = self.terms["diffusion"], None
        has_root = term.graph.takes_root_of("x")
        # A barrier's bridge is exact for Euler's step alone, which matters if X starts close to it.
        schedule = self.problem.schedule
        decoupled = not self.structure.forward_reads & LEARNED
        exact = self.structure.lognormal or (not schedule.has_barrier if schedule else decoupled)
        if not (has_root or (exact and "x" in term.reads)):
            return None, ()
        probes = self.probes(BOUNDARY_PROBES)
        if has_root:
            boundaries = find_boundaries(self.diffusion, probes, self.inner_state, self.horizon)
        wanted = exact or boundaries
        return boundaries, find_proportional(self.diffusion, probes) if wanted else ()

    @functools.cached_property
    def _y_start(self) -> Array:
        return runtime.finite(self.final(self.start.tensor[None]))[0].numpy().astype(float)

    @property
    def _u_start(self) -> Array:
        return np.zeros(0)

    def _contract_for(self, owner: "Equation") -> Contract | None:
        schedule, non_negative = self.problem.schedule, self.structure.non_negative
        if schedule is None:
            return None
        return Contract(schedule, owner.evaluate, self.start, self.rows, non_negative)

    def _known_drift(self, point: Point) -> Tensor:
        """b for the `Structure.drifting` components, which need no learned field; else zero."""
        y, u = (tf.zeros([point.x.shape[0], size], self.dtype) for size in (self.n, self.controls))
        drift = tf.stop_gradient(self.drift(self.at_rest(point.t, point.x, y, u)))
        return tf.where(
            np.isin(np.arange(self.d), self.structure.drifting), drift, tf.zeros_like(drift)
        )

    def _on_each_path(self, name: str, point: Point, size: int) -> Tensor:
        return tf.broadcast_to(self.evaluate(self.terms[name], point), [point.x.shape[0], size])
