"""Levy densities as tables: large jumps stay jumps, and small ones become a diffusion."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fbsde_keras.errors import Array, brief, positive
from fbsde_keras.marks.law import ATOMS, Law

SMALLEST, LARGEST = 1e-60, 1e12
POINTS = 2**15
SIDES = np.array([[-1.0], [1.0]])


class LevyDensity:
    """A jump measure given by its density, with a cut-off for small jumps or None."""

    def __init__(self, density: Callable[[Array], Any], cutoff: Any) -> None:
        if not callable(density):
            raise TypeError(f"density must be a NumPy function of w; got {brief(density)}.")
        self.density = density
        self.cutoff = None if cutoff is None else positive("cutoff", cutoff)

    def tabulate(self, duration: float, distortion: float) -> Law:
        """The table whose Gaussian part changes expectations by at most about `distortion`.

        By Edgeworth's expansion the change, in standard deviations of the payoff, is of the
        order skewness / 6 + excess kurtosis / 24 of what is replaced over `duration`.
        """
        size, mass = self._cells(SMALLEST, LARGEST)
        square = mass.sum(0) * size**2
        beyond = np.cumsum(mass.sum(0)[::-1])[::-1] * duration
        variance = square[beyond > 1e-3 * min(1.0, beyond[0])].sum()
        if not (variance > 0 and square[size < 1e-50].sum() < 1e-4 * variance):
            raise ValueError(
                "density must be a Levy density: not zero, with w^2 density(w) integrable near 0."
            )
        if beyond[size > LARGEST / 10][0] > 1e-9:
            raise ValueError("density has tails too heavy for jumps with a finite variance.")
        third = np.abs(np.cumsum((mass[1] - mass[0]) * size**3)) / (variance**1.5 * duration**0.5)
        fourth = np.cumsum(square * size**2) / (variance**2 * duration)
        change = np.maximum.accumulate(third / 6 + fourth / 24)
        reach = size[beyond > 1e-10 * min(1.0, beyond[0])][-1] * 1.01
        cutoff = min(self.cutoff or size[change <= distortion][-1], reach / 2)

        size_above, mass_above = self._cells(cutoff, reach)
        runs = (2, ATOMS // 2, -1)
        masses = mass_above.reshape(runs).sum(-1).ravel()
        firsts = (SIDES * mass_above * size_above).reshape(runs).sum(-1).ravel()
        atoms, masses = firsts[masses > 0] / masses[masses > 0], masses[masses > 0]
        widths = np.abs(atoms) * np.log(reach / cutoff) / runs[1]

        # One atom a side has the small jumps' second and third moments.
        size_below, mass_below = self._cells(SMALLEST, cutoff)
        seconds, thirds = mass_below @ size_below**2, mass_below @ size_below**3
        present = seconds > 1e-12 * variance
        small = SIDES[present, 0] * thirds[present] / seconds[present]
        atoms = np.concatenate([atoms, small])
        masses = np.concatenate([masses, seconds[present] / small**2])
        order = np.argsort(atoms)
        diffused = tuple(np.flatnonzero(order >= len(atoms) - len(small)).tolist())
        lost = float(np.interp(cutoff, size, change))
        widths, total = np.append(widths, 0 * small)[order], masses.sum()
        return Law(atoms[order], masses[order] / total, total, diffused, lost, widths, duration)

    def profile(self) -> Array:
        """The cut-off and the density's values, which identify it whatever the tolerance."""
        return np.append(self.cutoff or 0, self._cells(SMALLEST, LARGEST)[1][:, ::4])

    def _cells(self, low: float, high: float) -> tuple[Array, Array]:
        """Midpoints [POINTS] of a logarithmic grid of abs(w), and each side's mass [2, POINTS]."""
        edges, step = np.linspace(np.log(low), np.log(high), POINTS + 1, retstep=True)
        size = np.exp(edges[:-1] + step / 2)
        try:
            with np.errstate(all="ignore"):
                values = np.asarray(self.density((SIDES * size).ravel()), float).reshape(2, POINTS)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"density must map a NumPy array of marks to an array of the same shape: {error}"
            ) from None
        # Formulas such as exp(a w) * K1(b w) give inf * 0 long after they have reached zero.
        faded = np.maximum.accumulate(values == 0, axis=1)
        values = np.where(faded & ~np.isfinite(values), 0, values)
        bad = ~(np.isfinite(values) & (values >= 0))
        if bad.any():
            raise ValueError(
                "density must be finite and not negative; "
                f"got {values[bad][0]:g} at w = {(SIDES * size)[bad][0]:g}."
            )
        return size, values * size * step
