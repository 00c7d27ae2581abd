"""Where a solve stands."""

import dataclasses
from typing import Any

from fbsde_keras.errors import Array
from fbsde_keras.solver.answer import Fit, Verdict
from fbsde_keras.solver.decisions import Progress
from fbsde_keras.solver.plan import Plan

HISTORY = ("iteration", "loss", "y0", "learning_rate")


@dataclasses.dataclass
class Stage:
    """The progress of a solve.

    Attributes:
        position: Iterations done in this round.
        iterations: Iterations done in all.
        trained: Whether the present weights have had a whole round.
        setbacks: Blow-ups so far.
        earlier: Where each round before this one left those weights.
        inherited: If they came from another problem, their fit there; until they have trained for
            about as long as new ones would.
    """

    plan: Plan
    position: int = 0
    iterations: int = 0
    trained: bool = False
    setbacks: int = 0
    earlier: list[Progress] = dataclasses.field(default_factory=list)
    history: dict[str, list] = dataclasses.field(default_factory=lambda: {k: [] for k in HISTORY})
    verdict: Verdict | None = None
    inherited: Fit | None = None

    def begin(self, plan: Plan, earlier: list[Progress]) -> None:
        self.plan, self.position, self.earlier = plan, 0, earlier

    def note(self, loss: float, y0: Array, rate: float) -> dict[str, Any]:
        """Adds a row to the history, and returns it."""
        row = dict(zip(HISTORY, (self.iterations, loss, y0.tolist(), rate), strict=True))
        for name, value in row.items():
            self.history[name].append(value)
        return row
