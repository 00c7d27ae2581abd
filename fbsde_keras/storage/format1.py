"""Reads a checkpoint of format 1, which knew its problem only by values at scattered states."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.problem.adjoint import Adjoint
from fbsde_keras.problem.equation import Equation
from fbsde_keras.runtime import Tensor
from fbsde_keras.storage import checkpoint
from fbsde_keras.storage.checkpoint import Checkpoint, Network, Result
from fbsde_keras.train.identity import DifferentProblem
from fbsde_keras.train.survey import Survey

SAME_MOMENT = 1e-5  # In powers of the marks' root mean square.


def decode(header: dict[str, Any], arrays: dict[str, Array]) -> Checkpoint:
    old = header["stage"]
    plan = {"stabilised" if name == "steered" else name: v for name, v in old["plan"].items()}
    counts = {name: old[name] for name in ("position", "iterations", "setbacks")}
    fields = counts | {"plan": plan, "trained": old["rounds"] > 0, "earlier": old["flaws"]}
    stage = checkpoint.stage_from_json(fields, old["history"])
    result = old["verdict"] and Result(
        checkpoint.verdict_from_json(old["verdict"]), stage.history, stage.iterations
    )
    prefix = "problem/"
    problem = Fingerprint({k[len(prefix) :]: v for k, v in arrays.items() if k.startswith(prefix)})
    network, variables = _network(arrays), checkpoint.variables_among(arrays)
    return Checkpoint(
        header["settings"], header["versions"], problem, result, stage, network, variables
    )


def _network(arrays: dict[str, Array]) -> Network:
    """From the weights' shapes."""
    d, n, _, sources, controls = arrays["problem/sizes"].tolist()
    rows = (len(arrays["model/scales"]) - (2 * d + 6 * n + sources + 2 * controls + 1)) // (d + 1)
    separable = rows < n
    indexed = d > 1 and not separable and n <= 8
    extremes = arrays["model/y/0"].shape[1] > 3 + n * (1 + indexed) + d
    return Network(separable, extremes, clocked=False)


class Fingerprint(NamedTuple):
    stored: dict[str, Array]

    def recognise(self, survey: Survey, upgraded: bool) -> bool:
        if survey.formulation.equation.contract:
            raise DifferentProblem("events")
        if survey.formulation.equation.problem.sizes.k:
            raise DifferentProblem("marks")
        for name, value in _fingerprint(survey.formulation.equation).items():
            if not _same(name, self.stored[name], value):
                raise DifferentProblem(name)
        return False


def _fingerprint(equation: Equation) -> dict[str, Array]:
    jumps = [
        [f.compensated, f.law.mass, *(f.law.weights @ f.law.atoms**k for k in (1, 2, 3))]
        for f in equation.families
    ]
    mixing = np.random.RandomState(0)

    def digest(value: Tensor) -> Array:
        rows = np.nan_to_num(np.asarray(value, float), posinf=0, neginf=0).reshape(len(value), -1)
        return np.column_stack(
            [f(rows) @ mixing.uniform(1, 2, rows.shape[1]) for f in (np.abs, np.asarray)]
        )

    return {
        "sizes": np.array([equation.d, equation.n, equation.m, equation.l, equation.controls]),
        "x0": np.array([equation.box.low, equation.box.high]),
        "horizon": np.array([equation.horizon]),
        "jumps": np.array(jumps),
        "bounds": equation.problem.bounds if equation.controls else np.zeros(0),
        "coefficients": np.concatenate([digest(value) for value in _values(equation)]),
    }


def _values(equation: Equation) -> list[Tensor]:
    point = equation.complete(equation.probes(int(np.clip(2**22 // equation.breadth, 16, 256))))
    values = [equation.terminal(point.x), equation.driver(point), equation.drift(point)]
    values.append(equation.diffusion(point).values)
    for family in equation.families:
        atoms = family.law.atoms
        marks = tf.constant(
            np.unique(atoms[[len(atoms) // 3, len(atoms) * 2 // 3]]), equation.dtype
        )
        values += [family.rate(point), *(family.size(point, w).values for w in marks)]
    if isinstance(equation, Adjoint):
        values += [equation.reward(point), equation.terminal_reward(point.x)]
    return values


def _same(name: str, stored: Array, value: Array) -> bool:
    if stored.shape != value.shape:
        return False
    if name == "coefficients":  # Rounding differs between machines, so compare with the sizes.
        typical = np.maximum(stored[:, :1], 0.01 * np.median(stored[:, 0]))
        return bool((np.abs(stored - value) <= 2e-5 * typical).all())
    if (
        name == "jumps" and stored.size
    ):  # Format 1 searched for quantiles that are now interpolated.
        sizes = np.column_stack([np.zeros((len(stored), 2)), stored[:, 3:4] ** [0.5, 1, 1.5]])
        return bool(np.allclose(stored, value, rtol=1e-9, atol=1e-14 + SAME_MOMENT * sizes))
    return bool(np.allclose(stored, value, rtol=1e-9, atol=1e-14))
