"""Draws the manual's picture of a market maker's quotes: `python -m experiments.quotes`."""

import numpy as np
from matplotlib.figure import Figure

import fbsde_keras as fk
from experiments.pages import DOCS


def main() -> None:
    problem = fk.problems.market_maker()
    solution, inventory = fk.solve(problem), np.arange(-5.0, 6)[:, None]
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for t, axes in zip((0.2, 0.95), figure.subplots(1, 2, sharey=True), strict=True):
        learned, exact = solution.u(t, inventory), problem.reference.u(t, inventory)
        for column, name, side in ((1, "ask", 1), (0, "bid", -1)):
            (line,) = axes.plot(inventory, side * learned[:, column], label=f"{name}, learned")
            marks = {"color": line.get_color(), "fillstyle": "none", "label": f"{name}, exact"}
            axes.plot(inventory, side * exact[:, column], "o", **marks)
        axes.axhline(0, color="grey", linewidth=0.7)
        axes.set(title=f"t = {t}", xlabel="inventory")
    figure.axes[0].set_ylabel("quote less the mid")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(DOCS / "quotes.png", dpi=90)


if __name__ == "__main__":
    main()
