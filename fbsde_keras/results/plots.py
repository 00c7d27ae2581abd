"""The figure of a solution: what was solved for, and one panel on training."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fbsde_keras import files
from fbsde_keras.errors import Array
from fbsde_keras.results.exposure import Exposure
from fbsde_keras.results.paths import Paths

TIMES = (0.0, 0.3, 0.6, 0.9)  # Of the horizon.
POINTS, EXERCISE_TIMES = 200, 64
SHOWN_COMPONENTS, SHOWN_CONTROLS = 4, 2  # Each has a panel.
COLUMNS = 3
SHOWN_PATHS = (0.01, 0.99)  # The quantiles of X between which a curve is drawn.
Field = Callable[[Any, Array], Array]


class Picture(NamedTuple):
    """What there is to draw.

    Attributes:
        fields: Functions of t and x that give [B, k], by name.
        exercise: Likewise, and the dates on which that is open; or None.
    """

    fields: dict[str, Field]
    exercise: tuple[Field, Array] | None
    exposure: Exposure | None
    paths: Paths
    history: dict[str, list]


class _Line(NamedTuple):
    """States along one direction through the paths' median. `place` gives each state's place."""

    label: str
    way: Array
    place: Array

    def states(self, x: Array, places: Array) -> Array:
        middle = np.median(x, 0)
        return middle + np.outer(places - middle @ self.place, self.way)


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


def draw(picture: Picture, target: Path | None) -> Any:
    from matplotlib import pyplot  # Slow to import, and most runs never plot.

    paths, line = picture.paths, _main_line(picture)
    panels: list[Callable[[Any], None]] = []
    for name, field in picture.fields.items():
        count = field(0, paths.x[:1, 0]).shape[1]
        for k in range(min(count, SHOWN_CONTROLS if name == "u" else SHOWN_COMPONENTS)):
            title = f"{name}[{k}], of {count}" if count > 1 else name
            panels.append(functools.partial(_curves, field, k, title, paths, line))
    if picture.exercise:
        panels.append(lambda axes: _exercise(axes, picture, line))
    if picture.exposure:
        panels.append(lambda axes: _exposure(axes, picture.exposure))
    if picture.history["loss"]:  # A solve with `start` may not have trained.
        panels.append(lambda axes: _training(axes, picture.history))

    columns = 2 if len(panels) == 4 else min(COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    figure = pyplot.figure(figsize=(4.8 * columns, 3.8 * rows), layout="constrained")
    for place, panel in enumerate(panels):
        panel(figure.add_subplot(rows, columns, place + 1))
    if target is not None:
        target.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(target, dpi=100)
        pyplot.close(figure)
    return figure


def _main_line(picture: Picture) -> _Line:
    """The component that moves the first field most; or all together, if many do about as much."""
    paths, field = picture.paths, next(iter(picture.fields.values()))
    middle = len(paths.t) // 2
    x = paths.x[:, middle].astype(float)
    (_, d), moves = x.shape, np.diag(np.subtract(*np.quantile(x, [0.85, 0.15], 0)) / 2)
    up, here, down = (field(paths.t[middle], np.median(x, 0) + k * moves)[:, 0] for k in (1, 0, -1))
    effects = np.abs(up - here) + np.abs(down - here)
    alike = effects >= effects.max() / 3
    if alike.sum() > 2 and effects.any() and np.ptp(paths.x[0, 0, alike]) <= moves.max():
        label = "the mean of X" if alike.all() else f"the mean of {alike.sum()} components of X"
        return _Line(label, 1.0 * alike, alike / alike.sum())
    unit = np.eye(d)[effects.argmax()]
    return _Line(
        "X" if d == 1 else f"X[{effects.argmax()}], the others at their medians", unit, unit
    )


def _places(paths: Paths, line: _Line, t: float) -> Array:
    """Over the paths' range at t; or a quarter of the horizon on, while that is still a point."""
    node = np.searchsorted(paths.t, max(t, paths.t[-1] / 4)).clip(0, len(paths.t) - 1)
    low, high = np.quantile(paths.x[:, node] @ line.place, SHOWN_PATHS)
    return np.linspace(low, high, POINTS)


def _curves(field: Field, k: int, title: str, paths: Paths, line: _Line, axes: Any) -> None:
    for share in TIMES:
        node = min(np.searchsorted(paths.t, share * paths.t[-1]), len(paths.t) - 2)
        t, places = paths.t[node], _places(paths, line, paths.t[node])
        values = field(t, line.states(paths.x[:, node], places))[:, k]
        axes.plot(places, values, "-" if np.ptp(places) else "o", label=f"t = {t:.3g}")
    axes.set(title=title, xlabel=line.label)
    axes.legend()


def _exercise(axes: Any, picture: Picture, line: _Line) -> None:
    assert picture.exercise is not None
    paths, (field, dates) = picture.paths, picture.exercise
    dates = dates[np.unique(np.linspace(0, len(dates) - 1, EXERCISE_TIMES).astype(int))]
    low, high = np.quantile(paths.x @ line.place, [0.001, 0.999])
    places = np.linspace(low, high, POINTS)
    for t in dates:
        node = np.searchsorted(paths.t, t).clip(0, len(paths.t) - 1)
        taken = field(t, line.states(paths.x[:, node], places))[:, 0]
        for label, colour, shown in (("exercise", "C3", taken), ("hold", "0.8", ~taken)):
            first = label if t == dates[0] else None
            axes.plot(0 * places + t, np.where(shown, places, np.nan), colour, lw=3, label=first)
    axes.set(title="Exercise region", xlabel="t", ylabel=line.label)
    axes.legend(loc="upper left")


def _exposure(axes: Any, profile: Any) -> None:
    t, (low, high) = profile.t, profile.quantiles[..., 0]
    axes.fill_between(t, low, high, color="0.9", label="95% of paths")
    for name in ("positive", "negative"):
        mean, error = (getattr(profile, each)[:, 0] for each in (name, f"{name}_error"))
        if mean.any():
            axes.plot(t, mean, label=f"mean {name} part")
            axes.fill_between(t, mean - error, mean + error, alpha=0.3)
    axes.set(title="Exposure" + " of Y[0]" * (profile.positive.shape[1] > 1), xlabel="t")
    axes.legend()


def _training(axes: Any, history: dict[str, list]) -> None:
    axes.plot(history["iteration"], history["loss"])
    scale = "log" if max(history["loss"]) > 0 else "linear"
    axes.set(title="Training", xlabel="iteration", ylabel="squared terminal mismatch", yscale=scale)
