"""Forward-backward SDEs with jumps, solved by deep learning, with an error bar."""

# First, so that TensorFlow starts quietly.
from fbsde_keras import startup  # noqa: F401

# isort: split
from fbsde_keras import problems
from fbsde_keras.api import solve
from fbsde_keras.errors import DivergenceError
from fbsde_keras.files import VERSION as __version__  # noqa: F401
from fbsde_keras.problem.events import Exercise, Exit, Payment, Reset
from fbsde_keras.problem.interpolate import interpolate
from fbsde_keras.problem.state import State
from fbsde_keras.problem.statement import FBSDE, Box, Control, Jumps
from fbsde_keras.results.solution import Solution
from fbsde_keras.serving.export import load
from fbsde_keras.train.board import TensorBoard
from fbsde_keras.train.deep_fbsde import DeepFBSDE

__all__ = [
    "FBSDE",
    "Box",
    "Control",
    "DeepFBSDE",
    "DivergenceError",
    "Exercise",
    "Exit",
    "Jumps",
    "Payment",
    "Reset",
    "Solution",
    "State",
    "TensorBoard",
    "interpolate",
    "load",
    "problems",
    "solve",
]
