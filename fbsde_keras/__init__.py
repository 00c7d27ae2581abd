"""Forward-backward SDEs with jumps, solved by deep learning, with an error bar."""

# First, so that TensorFlow starts quietly.
from fbsde_keras import runtime  # noqa: F401

# isort: split
from fbsde_keras import problems
from fbsde_keras.api import solve
from fbsde_keras.equation.problem import FBSDE, Box, Control, Jumps
from fbsde_keras.equation.state import State
from fbsde_keras.errors import DivergenceError
from fbsde_keras.files import VERSION as __version__  # noqa: F401
from fbsde_keras.model.board import TensorBoard
from fbsde_keras.model.deep_fbsde import DeepFBSDE
from fbsde_keras.model.export import load
from fbsde_keras.results.solution import Solution

__all__ = [
    "FBSDE",
    "Box",
    "Control",
    "DeepFBSDE",
    "DivergenceError",
    "Jumps",
    "Solution",
    "State",
    "TensorBoard",
    "load",
    "problems",
    "solve",
]
