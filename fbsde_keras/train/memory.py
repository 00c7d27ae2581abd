"""The limit on what a batch may hold."""

import numpy as np

from fbsde_keras.problem.equation import Equation

MOST_BYTES = 8 * 2**30


def bytes_per_state(equation: Equation, width: int) -> int:
    """An estimate of what training holds for one step of one path, gradients included."""
    return (12 * equation.breadth + 24 * width) * np.dtype(equation.dtype).itemsize


def check_memory(equation: Equation, steps: int, batch: int, width: int) -> None:
    needed = batch * steps * bytes_per_state(equation, width)
    if needed > MOST_BYTES:
        raise ValueError(
            f"{steps:,} steps on batches of {batch:,} paths would need about "
            f"{needed / 2**30:,.0f} GB, and the limit is {MOST_BYTES / 2**30:.0f} GB. "
            "Give fewer steps or a smaller batch_size."
        )
