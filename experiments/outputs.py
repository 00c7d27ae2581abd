"""Where experiments write, and the figure that several of them draw."""

import datetime
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

RUNS = flags.DEFINE_string("runs", "runs", "Folder for TensorBoard events and figures.")
SEED = flags.DEFINE_integer("seed", 0, "Fixes the first weights and the noise.", lower_bound=0)


def new_run(name: str) -> Path:
    """A folder of its own for each run, so that TensorBoard keeps their curves apart."""
    return Path(RUNS.value, name, f"{datetime.datetime.now():%Y%m%d-%H%M%S}-seed{SEED.value}")


def save(figure: Figure, name: str) -> Path:
    path = Path(RUNS.value, f"{name}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return path


def against_exact(axes: Any, learned: np.ndarray, exact: np.ndarray, title: str) -> None:
    """A scatter of up to 3,000 non-zero entries, with the line of equality."""
    entries = np.flatnonzero((exact != 0) | (learned != 0))
    chosen = np.random.default_rng(0).permutation(entries)[:3000]
    x, y = exact.ravel()[chosen], learned.ravel()[chosen]
    axes.plot(x, y, ".", markersize=2, alpha=0.5)
    axes.axline((x[0], x[0]), slope=1, color="grey", linewidth=1)
    axes.set(title=title, xlabel="exact", ylabel="learned")
    margin = 0.1 * np.abs(x).max()
    axes.set(xlim=(x.min() - margin, x.max() + margin), ylim=(x.min() - margin, x.max() + margin))
