"""A problem captured once: its sizes found, its functions traced and their shapes checked."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras import compiled
from fbsde_keras.capture.graph import Read
from fbsde_keras.errors import Array, brief
from fbsde_keras.marks.basis import scalar_basis
from fbsde_keras.marks.given import law_of
from fbsde_keras.marks.law import Law
from fbsde_keras.marks.ridges import blank_basis
from fbsde_keras.marks.sources import Sources
from fbsde_keras.problem import coefficient
from fbsde_keras.problem.coefficient import Coefficient, Shape
from fbsde_keras.problem.integrand import with_integrands
from fbsde_keras.problem.schedule import Schedule, capture_events
from fbsde_keras.problem.state import Sizes, State
from fbsde_keras.problem.statement import FBSDE, Box, Control, Jumps, Problem
from fbsde_keras.problem.term import Term

MOST_COMPONENTS = 10_000
MOST_WHOLE_ENTRIES = 2**21  # Of Z and R as the matrices that coefficients read.
# R has a block output for each function of its basis, so past this many of its entries it gets the
# second number of them. Vector marks get one more for each component.
FEW_ENTRIES, SCALAR_FUNCTIONS, VECTOR_FUNCTIONS = 16, (8, 5), (21, 5)


class CapturedJumps(NamedTuple):
    """One family of jumps. `marks` are numbers that identify its law."""

    rate: Coefficient
    size: Coefficient
    compensated: bool
    marked: bool
    marks: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Captured:
    """All that is kept of a problem. It shares nothing with the user's objects.

    Attributes:
        terms: Each function that is not a jump family's, under its argument's name.
        bounds: A control problem's, [2, controls].
        schedule: The events, if there are any.
        guess: A formula for Y. It is no part of what is solved, and only helps to solve it.
        exact: Whether the user vouches for it.
    """

    dtype: str
    horizon: float
    box: Box
    sizes: Sizes
    terms: Mapping[str, Coefficient]
    jumps: tuple[CapturedJumps, ...]
    bounds: Array
    schedule: Schedule | None = None
    guess: Coefficient | None = None
    exact: bool = False

    @property
    def coefficients(self) -> list[Coefficient]:
        """All functions but those of events."""
        return [*self.terms.values(), *(term for each in self.jumps for term in each[:2])]

    @property
    def watched(self) -> list[Coefficient]:
        """Those, and what is compared at every moment: a barrier, or an American's payoff."""
        events = self.schedule.events if self.schedule else ()
        constant = (e.distance or e.value for e in events if e.dates is None and not e.early)
        return [*self.coefficients, *constant]


def capture_problem(
    problem: Problem,
    dtype: Any = "float32",
    rtol: float = 1e-3,
    rates: Sequence[float] = (),
    of_value: bool = False,
) -> Captured:
    """`rtol` sets the tables of marks. A Levy density's needs its family's usual rate too.

    `of_value` makes a control's Y its value, and not the adjoint.
    """
    if not isinstance(problem, FBSDE | Control):
        hint = " Call it to get the problem." * callable(problem)
        raise TypeError(
            f"problem must be an fk.FBSDE or an fk.Control; got {brief(problem)}.{hint}"
        )
    compiled.start()
    return _Capturing(problem, dtype_name(dtype), rtol, rates, of_value).result()


def dtype_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError):
        if tf.as_dtype(dtype) in (tf.float32, tf.float64):
            return tf.as_dtype(dtype).name
    raise ValueError(f"dtype must be 'float32' or 'float64'; got {brief(dtype)}.")


def capture_term(name: str, term: Term, allowed: str, sizes: Sizes, dtype: str) -> Coefficient:
    """A function of the state `s`, which may read the `allowed` fields."""
    return coefficient.capture(
        name, term, lambda read: (State(read, allowed),), sizes.specs(), dtype
    )


def check_size(name: str, size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ValueError(
            f"{name} may have at most {limit:,} {what}; got {size:,}, which could need about "
            f"{size * 2**17 / 2**30:.1f} GB to train."
        )


class _Capturing:
    """Finds the sizes n, l and m, which show only in values that may themselves read Z and R."""

    def __init__(
        self,
        problem: FBSDE | Control,
        dtype: str,
        rtol: float,
        rates: Sequence[float],
        of_value: bool,
    ) -> None:
        self.problem, self.dtype, self.of_value = problem, dtype, of_value
        start = problem.x0
        self.box = Box(start.low, start.high) if isinstance(start, Box) else Box(start, start)
        self.d = d = len(self.box.low)
        check_size("x0", d, MOST_COMPONENTS, "components")
        self.m = 0 if problem.diffusion is None else problem.brownian_dim or d
        pairs = zip(problem.jumps, rates or [1.0] * len(problem.jumps), strict=True)
        tables = [law_of(j.marks, problem.horizon * _slowest(j, usual), rtol) for j, usual in pairs]
        self.laws, self.identities = [law for law, _ in tables], [marks for _, marks in tables]
        self.counts = [1 if callable(jumps.rate) else len(jumps.rate) for jumps in problem.jumps]
        self._captured: dict[str, Coefficient] = {}
        self._sources: dict[tuple[int, ...], tuple[Sources, ...]] = {}
        if isinstance(problem, Control):
            self.allowed, self.controls, self.n = "txu", problem.controls, 1 if of_value else d
            self.terminal = self._of_x("terminal_reward", problem.terminal_reward).expecting(
                "[B] or [B, 1]: one number a path", (1,)
            )
        else:
            terminal = self._of_x("terminal", problem.terminal)
            self.terminal = terminal.expecting("[B, n] or [B]", terminal.shape[:1] or (1,))
            self.allowed, self.controls, self.n = "txyzr", 0, self.terminal.shape[0]
            check_size("terminal", self.n, MOST_COMPONENTS, "components")

    def result(self) -> Captured:
        problem, d = self.problem, self.d
        self._check_entries()
        for index in range(len(self.laws)):
            self._find_sources(index)
        with contextlib.suppress(ValueError):  # It is captured again below, to say why.
            shape = self._of_state("diffusion", problem.diffusion).shape
            if len(shape) == 2 and problem.brownian_dim is None:
                self.m = shape[1]
        self._check_entries()
        drift = self._of_state("drift", problem.drift)
        terms = {
            self.terminal.name: self.terminal,
            "drift": drift.expecting(f"[B, d] = [B, {d}]", *_per_component(drift, d)),
            "diffusion": self._diffusion(),
        }
        jumps = tuple(map(self._family, range(len(self.laws))))
        terms |= self._running_terms()
        bounds = np.array(problem.bounds) if isinstance(problem, Control) else np.zeros((2, 0))
        every, sizes = [*terms.values(), *(each.size for each in jumps)], self.sizes
        sources = tuple(with_integrands(each, every, sizes) for each in sizes.sources)
        sizes = sizes._replace(sources=sources)
        horizon, dtype = problem.horizon, self.dtype

        def of_event(name: str, term: Term, fields: str) -> Coefficient:
            return self._of_state(name, term, "tx" if self.controls else fields)

        schedule = capture_events(problem.events, horizon, of_event, d, self.n, dtype)
        found = Captured(dtype, horizon, self.box, sizes, terms, jumps, bounds, schedule)
        if isinstance(problem, FBSDE) and problem.guess is not None:
            expected = f"[B, n] = [B, {self.n}], as terminal does"
            guess = self._of_state("guess", problem.guess, "tx").expecting(expected, (self.n,))
            return dataclasses.replace(found, guess=guess, exact=problem.exact)
        return found

    @property
    def sizes(self) -> Sizes:
        counts = tuple(self.counts)
        if counts not in self._sources:
            many = self.n * sum(counts) > FEW_ENTRIES
            pairs = zip(self.laws, counts, strict=True)
            self._sources[counts] = tuple(_sources(*pair, many, self.dtype) for pair in pairs)
        return Sizes(self.d, self.n, self.m, self.controls, self._sources[counts])

    def _check_entries(self) -> None:
        entries = self.n * (self.m + sum(self.counts))
        check_size("Z and R", entries, MOST_WHOLE_ENTRIES, "entries, zeros included")

    def _capture(self, name: str, term: Term, arguments: Any, specs: Any) -> Coefficient:
        """Traces a term again only if the shape of something that it asked for has changed."""
        known = self._captured.get(name)
        if known is None or any(specs[key] != shape for key, shape in known.specs.items()):
            self._captured[name] = coefficient.capture(name, term, arguments, specs, self.dtype)
        return self._captured[name]

    def _of_x(self, name: str, term: Term) -> Coefficient:
        return self._capture(name, term, lambda read: (read("x"),), {"x": (None, self.d)})

    def _of_state(self, name: str, term: Term, allowed: str = "") -> Coefficient:
        def arguments(read: Read) -> tuple:
            return (State(read, allowed or self.allowed),)

        return self._capture(name, term, arguments, self.sizes.specs())

    def _prefix(self, index: int) -> str:
        return f"jumps[{index}]." if len(self.laws) > 1 else "The jumps' "

    def _rate(self, index: int) -> Coefficient:
        return self._of_state(f"{self._prefix(index)}rate", self.problem.jumps[index].rate)

    def _size(self, index: int) -> Coefficient:
        def arguments(read: Read) -> tuple:
            return State(read, self.allowed), read("w")

        specs = self.sizes.specs() | {
            "w": (None, self.counts[index], *self.laws[index].atoms.shape[1:])
        }
        name, term = f"{self._prefix(index)}size", self.problem.jumps[index].size
        return self._capture(name, term, arguments, specs)

    def _find_sources(self, index: int) -> None:
        """The first count, of those that the shapes suggest, at which rate and size agree.

        A rate that reads R may take its own shape from R's, so it can't settle this alone.
        """
        if not callable(self.problem.jumps[index].rate):
            return
        suggested, by_rate = [1], []
        for count in suggested:
            self.counts[index] = count
            with contextlib.suppress(ValueError):
                rate = self._rate(index)
                by_rate.append((rate.shape or (1,))[0])
                if "r" not in rate.reads:
                    break
            with contextlib.suppress(ValueError):
                self._family(index)
                return
            # A function that indexes R, or broadcasts it, works only at the right count.
            others = [*by_rate, self.d, *range(2, 9)]
            with contextlib.suppress(ValueError):
                others = [*self._size(index).shape[1:], *others]
            if count == 1:
                suggested += [other for other in dict.fromkeys(others) if other > 1]
        self.counts[index] = by_rate[0] if by_rate else 1

    def _family(self, index: int) -> CapturedJumps:
        jumps, d, count = self.problem.jumps[index], self.d, self.counts[index]
        rate = self._rate(index).expecting("[B, l]", (count,))
        if rate.integrates:
            raise ValueError(f"{rate.name} can't call s.integrate, which itself reads the rates.")
        try:
            size = _checked_size(self._size(index), d, count)
        except ValueError as error:
            if not (k := self.laws[index].k):
                raise
            raise ValueError(
                f"{error} Its marks have k = {k} components, so w is [B, l, k] = "
                f"[B, {count}, {k}], and w[:, 0] is the first source's."
            ) from None
        marked = jumps.marks is not None
        return CapturedJumps(rate, size, jumps.compensated, marked, self.identities[index])

    def _diffusion(self) -> Coefficient:
        problem, d, m = self.problem, self.d, self.m
        try:
            term = self._of_state("diffusion", problem.diffusion)
        except ValueError as error:
            hint = f" If W doesn't have {m} components, give brownian_dim."
            raise ValueError(f"{error}{hint * self._reads_z(problem)}") from None
        expected = f"[B, d, m] = [B, {d}, {m}]"
        if m in (0, d):
            diagonals = _per_component(term, d)
            return term.expecting(f"a number, [B, {d}] or {expected}", (d, m), *diagonals)
        term = term.expecting(expected, (d, m))
        if len(term.shape) != 2:
            raise ValueError(f"diffusion must give {expected}; got one number.")
        return term

    def _reads_z(self, problem: Problem) -> bool:
        """Whether a diffusion that failed asks for `s.z`, whose size was only a guess."""
        if problem.brownian_dim is not None or "z" not in self.allowed:
            return False
        try:
            capture_term("diffusion", problem.diffusion, "txyr", self.sizes, self.dtype)
        except ValueError as error:
            return "no s.z" in str(error)
        return True

    def _running_terms(self) -> dict[str, Coefficient]:
        problem, n, k = self.problem, self.n, self.controls
        if isinstance(problem, FBSDE):
            driver = self._of_state("driver", problem.driver)
            shared = [(1,)] * (driver.reads <= {"t"})
            expected = f"[B, n] = [B, {n}], as terminal does"
            return {"driver": driver.expecting(expected, (n,), *shared)}
        terms = {"reward": self._of_state("reward", problem.reward).expecting("[B, 1]", (1,))}
        if problem.argmax is not None and not self.of_value:
            argmax = self._of_state("argmax", problem.argmax, "txyzr")
            terms["argmax"] = argmax.expecting(f"[B, {k}]", (k,))
        return terms


def _per_component(term: Coefficient, d: int) -> list[Shape]:
    """One value for all components is taken as meant only if the term doesn't read x."""
    return [(d,)] if "x" in term.reads else [(d,), (1,)]


def _checked_size(size: Coefficient, d: int, count: int) -> Coefficient:
    whole_or_diagonal = _per_component(size, d) if count in (1, d) else []
    expected = f"[B, d, l] = [B, {d}, {count}]" + f" or [B, {d}]" * bool(whole_or_diagonal)
    size = size.expecting(expected, (d, count), *whole_or_diagonal)
    if size.shape == (1,) and not whole_or_diagonal:
        raise ValueError(f"{size.name} must give {expected}; got one number.")
    return size


def _slowest(jumps: Jumps, usual: float) -> float:
    """The lowest of a family's rates that are not zero."""
    return usual if callable(jumps.rate) else min(jumps.rate[jumps.rate > 0], default=1.0)


def _sources(law: Law, count: int, many: bool, dtype: str) -> Sources:
    """A basis for vector marks is fitted later, to the problem's functions."""
    if law.k:
        return Sources(law, count, blank_basis(law, law.k + VECTOR_FUNCTIONS[many]), dtype)
    return Sources(law, count, scalar_basis(law, SCALAR_FUNCTIONS[many]), dtype)
