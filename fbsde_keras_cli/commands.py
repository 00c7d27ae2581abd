"""What `list` and `solve` do."""

import ast
import contextlib
import difflib
import inspect
import json as json_module
import runpy
import sys
import textwrap
import traceback
from pathlib import Path
from typing import Any

import numpy as np

import fbsde_keras as fk
from fbsde_keras.estimate.derivatives import check_order
from fbsde_keras.results import report
from fbsde_keras.results.greeks import Estimated
from fbsde_keras.results.plots import check_figure_path
from fbsde_keras.serving.export import check_replaceable

GREEKS = ("gradient", "hessian")
PROBLEMS = (fk.FBSDE, fk.Control)


def listing() -> str:
    """Each library problem, with its parameters and their defaults."""
    entries = []
    for name in fk.problems.__all__:
        function = getattr(fk.problems, name)
        parameters = inspect.signature(function).parameters.values()
        defaults = " ".join(f"{p.name}={p.default!r}".replace(" ", "") for p in parameters)
        lines = (function.__doc__.splitlines()[0], defaults)
        entries += [name, *(textwrap.indent(textwrap.fill(line, 96), "    ") for line in lines)]
    return "\n".join(entries)


def solve(
    problem: str,
    parameters: list[str],
    plot: str | None,
    export: str | None,
    json: bool,
    greeks: int,
    **options: Any,
) -> bool:
    """Solves, prints and writes. Returns whether it converged."""
    # A path that will be refused should be refused before the work, not after.
    if export is not None:
        check_replaceable(export)
    if plot is not None:
        check_figure_path(plot)
    # Whatever the user's file prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        made = _make(problem, dict(map(_parameter, parameters)))
        reference = made.reference.y0 if getattr(made, "reference", None) else None
        x0 = made.x0.centre if isinstance(made.x0, fk.Box) else made.x0
        check_order(len(x0), greeks)
        solution = fk.solve(made, reference=reference, **options)
    found = {name: solution.estimate(0, x0, k + 1) for k, name in enumerate(GREEKS[:greeks])}
    if json:
        known = {} if reference is None else {"reference": reference.tolist()}
        print(json_module.dumps({**solution.summary(), **known, **_plain(found)}), flush=True)
    else:
        print(solution, flush=True)
        for name, each in found.items():
            rows = report.entries(name, *(v[0].squeeze() for v in each[:2]))
            print(report.table(rows + [("", limit) for limit in each.limits]), flush=True)
        if reference is not None:
            print("The known Y0 is", ", ".join(f"{v:.7g}" for v in reference[:6]), flush=True)
    if export is not None:
        solution.export(export)
    if plot is not None:
        solution.plot(plot)
    return solution.converged and all(each.converged for each in found.values())


def _plain(found: dict[str, Estimated]) -> dict[str, Any]:
    """For JSON, which has null and no NaN."""

    def listed(values: Any) -> Any:
        return np.ma.masked_invalid(values).tolist()

    return {
        name: each._asdict() | {"value": listed(each.value[0]), "error": listed(each.error[0])}
        for name, each in found.items()
    }


def _parameter(word: str) -> tuple[str, Any]:
    """A Python literal, `Box(low, high)` of literals, or else the text itself."""
    name, equals, text = word.partition("=")
    if not equals:
        raise ValueError(f"A parameter must look like name=value; got {word!r}.")
    boxed = text.startswith("Box(")
    try:
        value = ast.literal_eval(text.removeprefix("Box") if boxed else text)
    except (ValueError, SyntaxError):
        return name, text
    return name, fk.Box(*value) if boxed else value


def _make(source: str, parameters: dict[str, Any]) -> Any:
    found = _from_file(source) if ".py" in source else _from_library(source)
    if isinstance(found, PROBLEMS):
        if parameters:
            raise ValueError(f"{source} is a finished problem, and takes no parameters.")
        return found
    signature = inspect.signature(found)
    try:
        signature.bind(**parameters)
    except TypeError as error:
        raise TypeError(f"{source} {error}. It takes: {', '.join(signature.parameters)}.") from None
    for name, value in parameters.items():
        default = getattr(signature.parameters.get(name), "default", None)
        if isinstance(value, str) and isinstance(default, int | float):
            raise ValueError(f"{name} must be a number; got {value!r}.")
    with _blaming(source.rpartition(".py")[0] + ".py"):
        return found(**parameters)


def _from_library(name: str) -> Any:
    if name not in fk.problems.__all__:
        near = difflib.get_close_matches(name, fk.problems.__all__, 1)
        hint = f"Did you mean {near[0]}?" if near else "See `fbsde-keras list`."
        raise ValueError(f"There is no library problem called {name!r}. {hint}")
    return getattr(fk.problems, name)


def _from_file(source: str) -> Any:
    """NAME in FILE.py:NAME; else `problem`; else the file's only problem."""
    stem, _, name = source.rpartition(".py")
    path, name = Path(stem + ".py").expanduser(), name.removeprefix(":")
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    sys.path.insert(0, str(path.resolve().parent))
    with _blaming(str(path)):
        names = runpy.run_path(str(path))
    problems = [key for key, value in names.items() if isinstance(value, PROBLEMS)]
    name = name or (problems[0] if len(problems) == 1 and "problem" not in names else "problem")
    if not (isinstance(names.get(name), PROBLEMS) or callable(names.get(name))):
        raise ValueError(
            f"{path} must define `{name}` as an fk.FBSDE, an fk.Control or a function that makes "
            f"one. Its problems: {', '.join(problems) or 'none'}. Choose one as FILE.py:NAME."
        )
    return names[name]


@contextlib.contextmanager
def _blaming(file: str) -> Any:
    """Turns any error in the user's file into one line that says where."""
    try:
        yield
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        place = f"{file}:{lines[-1]}: " if lines else f"{file}: " * Path(file).is_file()
        raise ValueError(f"{place}{type(error).__name__}: {error}") from None
