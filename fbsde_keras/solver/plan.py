"""What the user asked for, and the rounds of training that `solve` chooses to meet it."""

import dataclasses
from typing import Any

import numpy as np

from fbsde_keras import runtime
from fbsde_keras.equation.system import Equation
from fbsde_keras.errors import positive, whole
from fbsde_keras.model.deep_fbsde import MOST_BYTES, MOST_STEPS, bytes_per_state
from fbsde_keras.solver.training import CHUNK

FINEST_TRAINING = 256
WIDEST = 128
FEWEST_PATHS = 8


@dataclasses.dataclass
class Settings:
    """The arguments of `solve` that decide its result."""

    rtol: float
    atol: float
    seed: int
    steps: int | None
    max_iterations: int
    max_paths: int | None
    dtype: Any

    def __post_init__(self) -> None:
        self.rtol, self.atol = positive("rtol", self.rtol), positive("atol", self.atol, True)
        if self.rtol >= 1:
            raise ValueError(f"rtol is a fraction, such as 1e-3 for 0.1%; got {self.rtol:g}.")
        self.seed = whole("seed", self.seed, 0, 2**62)
        self.max_iterations = whole("max_iterations", self.max_iterations)
        if self.steps is not None:
            self.steps = whole("steps", self.steps, 1, MOST_STEPS)
        if self.max_paths is not None:
            self.max_paths = whole("max_paths", self.max_paths, 1, 2**40)


@dataclasses.dataclass(frozen=True)
class Plan:
    """One round of training.

    Attributes:
        rate: The highest learning rate.
        most_states: The steps times paths that fit comfortably in memory.
        steered: Whether to train as `losses.stepwise` does for a steep driver.
    """

    steps: int
    batch: int
    iterations: int
    width: int
    rate: float
    most_states: int
    steered: bool = False

    @classmethod
    def first(cls, equation: Equation, settings: Settings) -> "Plan":
        demanding = bool(equation.forward_reads) or equation.over_region
        # Z and R keep the training grid's bias, which grows with how fast the dynamics revert.
        wanted = max(
            32 if demanding else 16, min(64, 8 * equation.fewest_steps), equation.fewest_steps
        )
        steps = settings.steps or min(FINEST_TRAINING, wanted)
        effort = np.clip((1e-3 / settings.rtol) ** 0.25, 0.5, 2)
        tangled = equation.rows.stored > 1
        marked = any(family.marked for family in equation.families)
        length = effort * (
            1200 if equation.over_region else 600 if demanding or tangled or marked else 300
        )
        states = (2048 if equation.breadth > 64 else 4096) * (16 if runtime.on_gpu() else 1)
        most_states = MOST_BYTES // 4 // bytes_per_state(equation, WIDEST)
        batch = max(FEWEST_PATHS, min(max(32, states // steps), most_states // steps))
        length *= 1.5 if equation.controls else 1
        width, rate = (64, 0.005) if tangled else (32, 0.015)
        return cls(steps, batch, CHUNK * round(length / CHUNK), width, rate, most_states)

    def longer(self, settings: Settings, finer: bool, wider: bool, steered: bool) -> "Plan":
        """The round after one that fell short."""
        return dataclasses.replace(
            self._finer(settings) if finer else self,
            iterations=self.iterations * 2,
            width=min(WIDEST, self.width * 2) if wider else self.width,
            rate=self.rate * 0.7,
            steered=self.steered or steered,
        )

    def safer(self, settings: Settings) -> "Plan":
        """The round to try after one that blew up."""
        return dataclasses.replace(
            self._finer(settings),
            iterations=max(self.iterations, 500),
            rate=self.rate / 2,
            steered=True,
        )

    def _finer(self, settings: Settings) -> "Plan":
        """Twice the steps, if the user and the limits allow, and then fewer paths."""
        steps = 2 * self.steps
        batch = min(max(min(self.batch, 64), self.batch // 2), self.most_states // steps)
        if settings.steps or steps > FINEST_TRAINING or batch < FEWEST_PATHS:
            return self
        return dataclasses.replace(self, steps=steps, batch=batch)
