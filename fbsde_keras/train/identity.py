"""Whether a stored run is of the problem in hand."""

from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from fbsde_keras.capture.graph import Graph
from fbsde_keras.errors import Array
from fbsde_keras.problem.captured import Captured
from fbsde_keras.problem.coefficient import Coefficient
from fbsde_keras.problem.schedule import KINDS
from fbsde_keras.train.survey import Survey

MOST_STATES = 512
SAME_VALUE = 1e-5  # What another order of float32 operations can change.


class DifferentProblem(Exception):
    """Its argument names what differs."""


class Recogniser(Protocol):
    def recognise(self, survey: Survey, upgraded: bool) -> bool:
        """Whether the problem is certainly the stored one, and not just likely to be.

        `upgraded` says that other versions of the packages stored it.

        Raises:
            DifferentProblem: It is certainly not.
        """


class Identity(NamedTuple):
    """A captured problem's data, and its functions' graphs, each by name."""

    facts: dict[str, Array]
    graphs: dict[str, Graph]

    @classmethod
    def of(cls, problem: Captured) -> "Identity":
        d, n, m, controls, sources = problem.sizes
        facts = {
            "sizes": np.array([d, n, m, controls, *(each.count for each in sources)]),
            "x0": np.array([problem.box.low, problem.box.high]),
            "horizon": np.array(problem.horizon),
            "bounds": problem.bounds,
            "jumps": np.array([each.compensated for each in problem.jumps], bool),
            "marks": np.concatenate([[], *(each.marks.ravel() for each in problem.jumps)]),
        }
        if schedule := problem.schedule:
            kinds = [KINDS.index(event.kind) for event in schedule.events]
            facts["events"] = np.vstack([kinds, schedule.due.array])
            facts["events' dates"] = schedule.dates
        return cls(facts, {name: term.graph for name, term in _named(problem).items()})

    def recognise(self, survey: Survey, upgraded: bool) -> bool:
        """Graphs and numbers must be equal; but an upgrade may trace to other operations."""
        problem = survey.formulation.equation.problem
        here, certain = Identity.of(problem), True
        if self.facts.keys() != here.facts.keys():
            raise DifferentProblem("events")
        for name, value in here.facts.items():
            if not _same(self.facts[name], value):
                # A new SciPy may find other last digits of a quantile.
                if not (upgraded and name == "marks" and _same(self.facts[name], value, 1e-7)):
                    raise DifferentProblem(name)
                certain = False
        for name in sorted(self.graphs.keys() ^ here.graphs.keys()):
            raise DifferentProblem(f"coefficients ({name})")
        for name, term in _named(problem).items():
            graphs = (graph.simplified().stored() for graph in (self.graphs[name], term.graph))
            (text, numbers), (ours, our_numbers) = graphs
            if text == ours and all(map(_same, numbers, our_numbers)):
                continue
            if not (upgraded and _same_values(survey, term, self.graphs[name])):
                raise DifferentProblem(f"coefficients ({name})")
            certain = False
        return certain


def _named(problem: Captured) -> dict[str, Coefficient]:
    named = dict(problem.terms)
    for index, jumps in enumerate(problem.jumps):
        named |= {f"jumps[{index}].rate": jumps.rate, f"jumps[{index}].size": jumps.size}
    return named | {
        term.name: term for term in (problem.schedule.terms if problem.schedule else ())
    }


def _same(first: Array, second: Array, tolerance: float = 0.0) -> bool:
    """Equality. An array's last bits don't count, since linear algebra differs between machines."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.dtype.kind != "f" or first.size == 1:
        return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")
    relative = max(tolerance, np.finfo(first.dtype).eps, 1e-12)
    return np.allclose(first, second, relative, 0, equal_nan=True)


def _same_values(survey: Survey, term: Coefficient, stored: Graph) -> bool:
    """Runs both graphs at states that cover the grid, the pilot's paths and well beyond them."""
    equation, scales, random = survey.formulation.equation, survey.scales, np.random.default_rng(0)
    count = int(np.clip(2**22 // equation.breadth, 16, MOST_STATES))
    nodes, point = survey.timeline.without_events.grid(count).nodes, equation.probes(count)
    reach = np.resize([1, 2, 4], count)[:, None] * scales.x_std
    wide = scales.x_mean + reach * random.normal(size=(count, equation.d))
    x = np.where(np.arange(count)[:, None] % 4 == 0, point.x, wide)
    t, w = (nodes[:-1, None] + nodes[1:, None]) / 2, None
    for family in equation.families:
        if term is family.size_term:
            atoms = random.choice(len(family.law.atoms), (count, family.sources))
            w = tf.constant(family.law.atoms[atoms], equation.dtype)
    point = point._replace(t=tf.constant(t, equation.dtype), x=tf.constant(x, equation.dtype))
    try:
        theirs, ours = (
            g(equation.reader(point, w), count)[0].numpy() for g in (stored, term.graph)
        )
    except (tf.errors.OpError, KeyError, ValueError):  # It was traced for other inputs.
        return False
    typical = np.median(np.abs(ours[np.isfinite(ours)])) if np.isfinite(ours).any() else 0
    return np.shape(theirs) == np.shape(ours) and np.allclose(
        theirs, ours, SAME_VALUE, SAME_VALUE * typical, equal_nan=True
    )
