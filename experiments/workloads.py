"""One timed piece of work, in a process of its own. `bench` starts it and reads its JSON."""

import functools
import importlib
import inspect
import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

START = time.perf_counter()

# Only the framework counts as "import", as it does for an outside command.
import keras  # noqa: E402
import numpy as np  # noqa: E402

IMPORT = time.perf_counter() - START

import fbsde_keras as fk  # noqa: E402

Maker = Callable[..., Any]


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def solve(make: Maker, then: dict[str, Any] | None = None, **options: Any) -> dict[str, Any]:
    """With `then`, it is a second solve that counts, with those parameters changed."""
    options["progress"] = False
    if then:
        first = fk.solve(make(), **options)
        if "start" in inspect.signature(fk.solve).parameters:  # `make bench` runs any commit.
            options["start"] = first
    solution, seconds = _timed(functools.partial(fk.solve, make(**then or {}), **options))
    residual = (solution.history["loss"] or [np.nan])[-1]
    return {**solution.summary(), "residual": residual, "call": seconds}


def rival(run: Callable[..., tuple[float, float]], seed: int) -> dict[str, Any]:
    (value, _), seconds = _timed(lambda: run(seed))
    return {"y0": [value], "call": seconds}


def fit(
    make: Maker, epochs: int = 5, batch: int = 128, plain: bool = False, **layout: Any
) -> dict[str, Any]:
    """Epochs of 100 iterations. `plain` is the baseline: the article's layout without XLA."""
    layout |= {"layout": "article"} if plain else {}
    model, set_up = _timed(lambda: fk.DeepFBSDE(make(), **layout))
    rate = keras.optimizers.schedules.CosineDecay(1e-2, 100 * epochs)
    model.compile(keras.optimizers.Adam(rate), not plain, steps_per_execution=1 if plain else 25)
    _, compilation = _timed(lambda: model.fit(steps_per_epoch=1, batch_size=batch, verbose=0))
    history, training = _timed(lambda: model.fit(epochs=epochs, batch_size=batch, verbose=0))
    seconds = {"set-up": set_up, "compilation": compilation, "training": training}
    return {
        "y0": model.y0.numpy().tolist(),
        "residual": history.history["loss"][-1],
        "seconds": seconds,
    }


def iterations(make: Maker, sizes: list[list[int]]) -> dict[str, Any]:
    """Seconds an iteration at each (d, steps, batch). The sizes take turns, for five rounds."""
    fits = []
    for d, steps, batch in sizes:
        model = fk.DeepFBSDE(make(d=d), steps)
        model.compile(steps_per_execution=10)
        fits.append(functools.partial(model.fit, batch_size=batch, verbose=0))
        fits[-1](steps_per_epoch=1)

    def one(train: Any) -> float:
        few, many = (_timed(functools.partial(train, steps_per_epoch=n))[1] for n in (10, 110))
        return (many - few) / 100

    return {"rounds": [[one(train) for train in fits] for _ in range(5)]}


def saved_model(make: Maker, states: int = 100_000) -> dict[str, Any]:
    """Exporting as "set-up", loading as "compilation", and the first call as "estimation"."""
    model = fk.DeepFBSDE(make())
    x = np.tile(model.equation.x0, (states, 1)).astype("float32")
    t = np.linspace(0, model.equation.horizon, states, dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        _, writing = _timed(lambda: model.export(folder))
        loaded, loading = _timed(lambda: fk.load(folder))
        _, calling = _timed(lambda: loaded.policy(t, x))
    return {"seconds": {"set-up": writing, "compilation": loading, "estimation": calling}}


def risk(make: Maker, rtol: float, calls: list[list]) -> dict[str, Any]:
    """Seconds for the solve and then for each of the calls: a method's name, and its argument."""
    problem = make()
    solution, seconds = _timed(lambda: fk.solve(problem, rtol, progress=False))
    with tempfile.TemporaryDirectory() as folder:
        methods: dict[str, Callable[[Any], Any]] = {
            "estimate": lambda options: solution.estimate(0, problem.x0, **options),
            "scenario": lambda changes: solution.scenario(make(**changes)),
            "exposure": lambda _: solution.exposure(),
            "gradient": lambda _: solution.gradient(0, problem.x0),
            "export": lambda _: solution.export(folder),
        }
        timed = [_timed(functools.partial(methods[name], argument)) for name, argument in calls]
    runs = [(solution, seconds), *timed]
    return {"calls": [(spent, bool(getattr(found, "converged", True))) for found, spent in runs]}


def repeat(make: Maker, solves: int = 20, vary: str | None = None) -> dict[str, Any]:
    """The same problem on new seeds, or with the parameter `vary` a little larger each time."""
    for seed in range(solves):
        value = 2 + seed if vary == "d" else 1 + seed / 500
        fk.solve(make(**{vary: value} if vary else {}), 1e-2, seed, progress=False)
    return {}


def main() -> None:
    """Arguments: the work's name, the problem's, and as JSON its parameters and the options."""
    work, name = sys.argv[1:3]
    parameters, options = map(json.loads, sys.argv[3:5])
    places = ("fbsde_keras.problems", *(f"experiments.{v}" for v in ("rivals", "cases", "curves")))
    modules = map(importlib.import_module, places)
    function = next(getattr(module, name) for module in modules if hasattr(module, name))
    result = globals()[work](functools.partial(function, **parameters), **options)
    print(json.dumps({**result, "seconds": {"import": IMPORT, **result.get("seconds", {})}}))


if __name__ == "__main__":
    main()
