"""A check that a control problem has a best control at all."""

import numpy as np
import tensorflow as tf

from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.controlled import Controlled
from fbsde_keras.problem.state import Point


def check_bounded(equation: Controlled) -> None:
    """Refuses a Hamiltonian that keeps rising along a control which no bound stops.

    Without an adjoint there is no first guess at it, and the search for a control must show that.
    """
    if not isinstance(equation, Adjoint):
        return
    probes = equation.probes(1)
    rest = equation.at_rest(probes.t, probes.x, probes.y, probes.u)
    far = np.array([1e3, 1e6, 1e9, 1e12])
    point = rest.map(lambda v: tf.repeat(v, len(far), 0))
    for index in range(equation.controls):
        for way, bound in ((1, equation.high), (-1, equation.low)):
            if np.isfinite(bound[index]):
                continue
            ray = point._replace(
                u=point.u + way * np.outer(far, np.arange(equation.controls) == index)
            )
            heights = equation.hamiltonian(ray).numpy()[:, 0].astype(float)
            rises = np.nan_to_num(np.diff(heights), nan=np.inf if heights[0] == np.inf else 0)
            if not (rises > 0).all():
                continue
            # A linear rise is no proof where u adds risk, whose price Z and R have yet to show.
            # Each distance is 1,000 times the last, and so is each rise of a linear H.
            convex = rises[-1] > 1e4 * rises[-2] or np.isinf(rises[-1])
            if convex or (rises[-1] > 500 * rises[-2] and not _adds_risk(equation, ray)):
                raise ValueError(
                    f"The Hamiltonian is unbounded: it keeps rising as u[{index}] goes to "
                    f"{'+' if way > 0 else '-'}infinity, so no control is best. Control "
                    "maximises, so give a cost as a negative reward, or give bounds."
                )


def _adds_risk(equation: Adjoint, ray: Point) -> bool:
    loadings = [equation.diffusion(ray)]
    loadings += [size for family in equation.families for size in family.node_sizes(ray)]
    return any((loading.values[0] != loading.values[-1]).numpy().any() for loading in loadings)
