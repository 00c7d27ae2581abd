"""Where a solve stands, in a form that goes to JSON and back."""

import dataclasses
from typing import Any

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.solver.assessment import Verdict
from fbsde_keras.solver.ladder import Estimate
from fbsde_keras.solver.plan import Plan

HISTORY = ("iteration", "loss", "y0", "learning_rate")


@dataclasses.dataclass
class Stage:
    """The progress of a solve.

    Attributes:
        position: Iterations done in this round.
        iterations: Iterations done in all.
        rounds: Whole rounds that the present weights have had.
        setbacks: Blow-ups so far.
        flaws: The `Assessment.flaws` of each of those rounds.
    """

    plan: Plan
    position: int = 0
    iterations: int = 0
    rounds: int = 0
    setbacks: int = 0
    flaws: list[list[float]] = dataclasses.field(default_factory=list)
    history: dict[str, list] = dataclasses.field(default_factory=lambda: {k: [] for k in HISTORY})
    verdict: Verdict | None = None

    def begin(self, plan: Plan, flaws: list[list[float]]) -> None:
        self.plan, self.position, self.flaws = plan, 0, flaws

    def note(self, loss: float, y0: Array, rate: float) -> dict[str, Any]:
        """Adds a row to the history, and returns it."""
        row = dict(zip(HISTORY, (self.iterations, loss, y0.tolist(), rate), strict=True))
        for name, value in row.items():
            self.history[name].append(value)
        return row

    def to_json(self) -> dict[str, Any]:
        fields = {**vars(self), "plan": dataclasses.asdict(self.plan)}
        if self.verdict:
            y0, objective = (_estimate_to_json(estimate) for estimate in self.verdict[:2])
            fields["verdict"] = {"y0": y0, "objective": objective, "limits": self.verdict.limits}
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Stage":
        verdict = fields["verdict"]
        if verdict:
            y0, objective = (_estimate_from_json(verdict[name]) for name in ("y0", "objective"))
            verdict = Verdict(y0, objective, verdict["limits"])
        return cls(**{**fields, "plan": Plan(**fields["plan"]), "verdict": verdict})


def _estimate_to_json(estimate: Any) -> Any:
    return estimate and {name: np.asarray(v).tolist() for name, v in estimate._asdict().items()}


def _estimate_from_json(fields: Any) -> Any:
    if fields is None:
        return None
    value, sampling, step, other = (np.array(fields[name]) for name in Estimate._fields[:4])
    return Estimate(value, sampling, step, other, fields["paths"], fields["steps"])
