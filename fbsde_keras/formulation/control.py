"""The formulation of a `Control`: the adjoint equation, and a block that climbs the Hamiltonian."""

from typing import Any

import tensorflow as tf

from fbsde_keras.errors import Array, finite_array
from fbsde_keras.formulation.first_control import first_control
from fbsde_keras.formulation.objective import Scorer, shortfall, visited_points
from fbsde_keras.formulation.plain import Formulation, Review
from fbsde_keras.networks.functions import Functions
from fbsde_keras.networks.policy import Policy
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.captured import capture_term
from fbsde_keras.problem.state import Point
from fbsde_keras.problem.trials import try_term
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Scheme
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.simulate.noise import START
from fbsde_keras.simulate.timeline import Timeline

LARGEST_SHORTFALL = 0.02  # Its square, which is what the objective loses, is under half of 0.1%.
OUTLIER = 30  # Times the mean slope of H. Steeper ones come from a singularity, and are clipped.


class ControlFormulation(Formulation):
    effort = 1.5  # u can settle only after the Y, Z and R that it answers to.
    may_tilt = False  # The control is fitted where its own paths go.
    divergence_hint = (
        " The objective may be unbounded: Control maximises, so a cost needs a minus sign."
    )
    equation: Adjoint

    @property
    def audited(self) -> bool:
        """Under a learned control, the equation that the estimate samples is linear."""
        return not self.equation.learned_controls

    def first_control(self, timeline: Timeline, seed: int) -> tuple[Array, Array]:
        return first_control(self.equation, timeline, seed)

    def training_starts(self, policy: Policy, scheme: Scheme) -> Tensor:
        """Near x0, with its signs and zeros. From x0 alone, little noise teaches no feedback."""
        if self.equation.over_region:
            return None
        x0 = self.equation.start.tensor
        reach = tf.minimum(policy.scales.x_std / 2, tf.abs(x0) / 5)
        return x0 + reach * (2 * scheme.noise.uniform(START, 0, self.equation.d) - 1)

    def extra_loss(self, point: Point) -> Tensor:
        """A term whose gradient moves u up the Hamiltonian."""
        if not self.equation.learned_controls:
            return 0.0
        slope = tf.stop_gradient(self.equation.ascent(point.map(tf.stop_gradient)))
        steepest = OUTLIER * tf.reduce_mean(tf.abs(slope), 0)
        ascent = tf.clip_by_value(slope, -steepest, steepest) * point.u
        return -tf.reduce_sum(ascent) / point.u.shape[0]

    def review(self, policy: Policy, grid: Grid, seed: int) -> Review:
        """Whether u maximises H, and whether H's integrals over marks hold on u's own paths."""
        points = visited_points(policy, grid, seed)
        equation = self.equation.checked_on(points)
        gap = shortfall(self.equation, points, policy.scales.u_std, seed)
        failures = []
        if equation is not self.equation:
            failures.append(
                "A jump size depends on its mark in a way that training had not met. "
                "Raise max_iterations."
            )
        if not gap <= LARGEST_SHORTFALL:
            learned = self.equation.learned_controls
            remedy = "Raise max_iterations, or add bounds" if learned else "Check argmax"
            failures.append(
                f"u doesn't maximise the Hamiltonian (shortfall {gap:.1%}, where "
                f"{LARGEST_SHORTFALL:.0%} passes). {remedy}."
            )
        # Y0's error is second-order in the policy's, whose size the shortfall gives to a factor 2.
        return Review(equation, (2 * gap) ** 2, tuple(failures))

    def scorer(self, policy: Functions, seed: int) -> Scorer:
        return Scorer(self.equation, policy, seed)

    def rival(self, policy: Functions, seed: int, control: Any) -> Scorer:
        """Samples of the objective under a user's own control, a constant or a function of `s`."""
        equation, size = self.equation, self.equation.controls
        given = control if callable(control) else finite_array("policy", control)
        term = capture_term("policy", given, "tx", equation.problem.sizes, equation.dtype)
        term = term.expecting(f"[B, {size}]", (size,))
        try_term(equation, term)
        return Scorer(equation, policy, seed, term)
