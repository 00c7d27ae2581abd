"""What a finished solve leaves."""

from typing import NamedTuple

from fbsde_keras.errors import Array
from fbsde_keras.estimate.ladder import Estimate
from fbsde_keras.formulation.plain import Formulation
from fbsde_keras.networks.functions import Functions
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train.deep_fbsde import DeepFBSDE
from fbsde_keras.train.survey import Survey


class Fit(NamedTuple):
    """The audit's errors in the blocks: Y's over its spread, and Z's and R's in relative L2."""

    y: float
    exposures: float


class Verdict(NamedTuple):
    """The estimates, and what kept them from converging: a sentence for each cause.

    `gap` is the distance between the bounds on exercise, [n], where they are true bounds.
    `fit` is that of the blocks when they last had a full training.
    """

    y0: Estimate
    objective: Estimate | None
    limits: list[str]
    gap: Array | None = None
    u_error: float | None = None
    fit: Fit | None = None


class Answer(NamedTuple):
    """A verdict, with the functions that it is about and the grid that they were trained on."""

    verdict: Verdict
    policy: Functions
    survey: Survey
    grid: Grid
    history: dict[str, list]
    iterations: int
    model: DeepFBSDE | None

    @property
    def formulation(self) -> Formulation:
        return self.survey.formulation

    @property
    def timeline(self) -> Timeline:
        return self.survey.timeline
