"""What the user asked for."""

import dataclasses
from typing import Any

from fbsde_keras.errors import positive, whole
from fbsde_keras.estimate.estimator import Goal
from fbsde_keras.problem.captured import dtype_name
from fbsde_keras.simulate.grid import MOST_STEPS


def fraction(rtol: Any) -> float:
    if (value := positive("rtol", rtol)) >= 1:
        raise ValueError(f"rtol is a fraction, such as 1e-3 for 0.1%; got {value:g}.")
    return value


@dataclasses.dataclass
class Settings:
    """The arguments of `solve` that decide its result."""

    rtol: float = 1e-3
    atol: float = 0.0
    seed: int = 0
    steps: int | None = None
    max_iterations: int = 10_000
    max_paths: int | None = None
    dtype: Any = "float32"
    replicas: int = 1

    def __post_init__(self) -> None:
        self.rtol, self.atol = fraction(self.rtol), positive("atol", self.atol, True)
        self.seed = whole("seed", self.seed, 0, 2**62)
        self.max_iterations = whole("max_iterations", self.max_iterations)
        if self.steps is not None:
            self.steps = whole("steps", self.steps, 1, MOST_STEPS)
        if self.max_paths is not None:
            self.max_paths = whole("max_paths", self.max_paths, 1, 2**40)
        self.dtype = dtype_name(self.dtype)

    @property
    def goal(self) -> Goal:
        return Goal(self.rtol, self.atol, self.max_paths)
