"""The overview figure of a solution."""

from pathlib import Path
from typing import Any

import numpy as np

from fbsde_keras import files
from fbsde_keras.errors import Array
from fbsde_keras.results.paths import Paths

SHOWN_PATHS, SHOWN_COMPONENTS = 12, 4


def check_figure_path(path: Any) -> Path:
    from matplotlib.backend_bases import FigureCanvasBase

    target = files.as_path("The figure's path", path)
    files.check_parent(target)
    if (
        target.is_dir()
        or target.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes()
    ):
        raise ValueError(f"The figure's path must name a file such as .png or .pdf; got {target}.")
    return target


def overview(history: dict[str, list], y0: Array, paths: Paths, path: Any) -> Any:
    """Eight panels at most. Many components are shown by their mean or their size."""
    from matplotlib import pyplot  # Slow to import, and most runs never plot.

    target = None if path is None else check_figure_path(path)
    figure, grid = pyplot.subplots(2, 4, figsize=(16, 7.5), layout="constrained")
    panels = iter(grid.ravel())
    n, shown = len(y0), min(len(y0), SHOWN_COMPONENTS)

    axes = next(panels)
    axes.plot(history["iteration"], history["loss"])
    scale = "log" if max(history["loss"]) > 0 else "linear"
    axes.set(title="Mean squared terminal mismatch", xlabel="iteration", yscale=scale)

    axes = next(panels)
    axes.plot(
        history["iteration"],
        np.array(history["y0"])[:, :shown],
        label=[f"Y0[{k}]" for k in range(shown)],
    )
    for k in range(shown):
        axes.axhline(y0[k], color="grey", linestyle=":", label=None if k else "final estimate")
    axes.set(title="Y0 in training" + f" (first {shown} of {n})" * (shown < n), xlabel="iteration")
    axes.legend()

    d = paths.x.shape[2]
    _fan(next(panels), paths.t, paths.x[..., 0], "X" if d == 1 else f"X[0], of {d} components")
    _fan(next(panels), paths.t, paths.y[..., 0], "Y" if n == 1 else f"Y[0], of {n} components")

    axes = next(panels)
    axes.plot(paths.payoff[:, 0], paths.y[:, -1, 0], ".", markersize=4, alpha=0.6)
    axes.axline((paths.payoff[0, 0],) * 2, slope=1, color="grey", linewidth=1)
    axes.set(title="Terminal fit" + ", component 0" * (n > 1), xlabel="payoff", ylabel="Y_T")

    for name, values in (("Z", paths.z), ("R (mean over marks)", paths.r), ("u", paths.u)):
        if values is not None and values.size:
            entries = values.reshape(*values.shape[:2], -1)
            single = entries.shape[2] == 1
            title = name if single else f"Length of {name}, {entries.shape[2]} entries"
            _fan(
                next(panels),
                paths.t[:-1],
                entries[..., 0] if single else np.linalg.norm(entries, axis=2),
                title,
            )
    for axes in panels:
        axes.remove()
    if target is not None:
        target.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(target, dpi=100)
        pyplot.close(figure)
    return figure


def _fan(axes: Any, t: Array, values: Array, title: str) -> None:
    axes.fill_between(t, *np.quantile(values, [0.05, 0.95], 0), color="0.88", label="90% of paths")
    axes.plot(t, values[:SHOWN_PATHS].T, linewidth=0.9)
    axes.set(title=title, xlabel="t")
    axes.legend(loc="upper left")
