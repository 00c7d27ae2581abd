"""The formulation of an `FBSDE`, which adds nothing to its equation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fbsde_keras.errors import Array
from fbsde_keras.estimate.audit import Audit
from fbsde_keras.estimate.estimator import Estimator, Goal
from fbsde_keras.estimate.sampling import ValueSampler
from fbsde_keras.formulation.first_control import Constant, Starts
from fbsde_keras.formulation.objective import Scorer
from fbsde_keras.networks.functions import Functions
from fbsde_keras.networks.guide import Regulators
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.equation import Equation
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import SCATTER
from fbsde_keras.simulate.timeline import Timeline

PARAMETER_REACH = 0.1  # Of its size. `Region` answers for twice as far.


class Review(NamedTuple):
    """A formulation's own checks of a trained policy.

    Attributes:
        equation: The policy's, or a better one if its paths have shown a guess to be wrong.
        bias: What the errors that were found can do to Y0, relative to its size.
        failures: A sentence for each check that failed.
        u_error, loss: A control's distance from the best one, and the reward that it misses.
        beaten: Whether a constant control does better.
    """

    equation: Equation
    bias: float = 0.0
    failures: tuple[str, ...] = ()
    u_error: float | None = None
    loss: float = 0.0
    beaten: bool = False


class Formulation:
    """An equation, and the places where a kind of problem may change how it is solved.

    Attributes:
        effort: The length of a first round of training, relative to a plain equation's.
        may_tilt: Whether training may give W a drift.
        divergence_hint: A likely cause to add to the message when training blows up.
    """

    effort = 1.0
    may_tilt = True
    divergence_hint = ""

    def __init__(self, equation: Equation) -> None:
        self.equation = equation

    @property
    def audited(self) -> bool:
        """Whether errors in Y, Z and R can bias the estimate, and so must be measured."""
        return bool(self.equation.reads)

    def first_controls(self, timeline: Timeline, seed: int) -> Starts:
        """Where training may start."""
        return Starts(Constant(np.zeros(0), np.zeros(0)))

    def regulators(self, starts: Sequence[Array]) -> tuple[Regulators, int] | None:
        """Feedback for training to start from, where it is needed; and the best of the starts."""
        return None

    def training_starts(self, policy: Policy, scheme: Scheme) -> Tensor:
        """Where training paths start, [B, d]; or None for x0 or its box.

        A component that is a parameter is scattered, or the blocks would see no slope in it.
        """
        equation = self.equation
        if not equation.parameters.any():
            return None
        scatter = (2 * scheme.noise.uniform(SCATTER, 0, equation.d) - 1) * equation.parameters
        return scheme.start().x * (1 + PARAMETER_REACH * scatter)

    def extra_loss(self, policy: Policy, scheme: Scheme, point: Point) -> Tensor:
        """A term for training to descend, beside the terminal mismatch."""
        return 0.0

    def review(
        self, sampler: ValueSampler, scorer: Scorer | None, grid: Grid, audit: Audit, goal: Goal
    ) -> Review:
        return Review(self.equation)

    def measure(self, y0: Estimator, policy: Policy, review: Review) -> None:
        """Tells the estimator of Y0 what its tolerance is a part of, and any bias of its own."""

    def scorer(self, policy: Functions, seed: int) -> Scorer | None:
        """Samples of the objective, if there is one."""
        return None
