"""Draws the picture in docs/contracts.md: `python -m experiments.boundary`."""

import numpy as np
from matplotlib.figure import Figure

import fbsde_keras as fk
from experiments.pages import DOCS
from fbsde_keras.problems.exercise import AMERICAN_DATES


def main() -> None:
    problem = fk.problems.american_put(horizon=1, vol=0.2, rate=1, jump_mean=-0.1, jump_std=0.15)
    solution = fk.solve(problem)
    times, prices = (
        np.arange(0, AMERICAN_DATES, 2) / AMERICAN_DATES,
        np.linspace(60, 100, 401)[:, None],
    )
    learned = [solution.exercise(t, prices)[:, 0] for t in times]
    # On its own dates the lattice gives the payoff, but for interpolation, where it exercises.
    exact = [prices[problem.reference.y(t, prices) < 100 - prices + 1e-4].max() for t in times]
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    region = axes.contourf(times, prices[:, 0], np.transpose(learned), [0.5, 1.5], colors="#c6dbef")
    (line,) = axes.plot(times, exact, color="black", linewidth=1)
    labels = ["solution.exercise(t, x)", "The boundary on a fine lattice"]
    axes.legend([*region.legend_elements()[0], line], labels, loc="upper left")
    axes.set(xlabel="t", ylabel="X", title="An American put at 100, with jumps")
    figure.savefig(DOCS / "exercise_boundary.png", dpi=100)


if __name__ == "__main__":
    main()
