"""A solution's errors against a problem's reference."""

from typing import Any

import numpy as np

import fbsde_keras as fk


def along_paths(problem: Any, solution: fk.Solution, paths: int = 256) -> dict[str, tuple]:
    """(learned, exact) along simulated paths, for each of z, r and u that the reference knows."""
    known = [name for name in "zru" if getattr(problem.reference, name)]
    if not known:
        return {}
    sample = solution.simulate(paths, seed=1)
    states = list(zip(sample.t[:-1], sample.x.swapaxes(0, 1).astype(float), strict=False))
    # A path that has ended needs no hedge.
    running = sample.t[:-1].astype(sample.ended.dtype) < sample.ended[:, None]
    # A control's grid may be very uneven, so its steps count by their lengths.
    weights = {"u": np.sqrt(np.diff(sample.t))[:, None]}

    def pair(name: str) -> tuple:
        exact = np.stack([getattr(problem.reference, name)(t, x) for t, x in states], 1)
        return tuple((v * weights.get(name, 1))[running] for v in (getattr(sample, name), exact))

    return {name: pair(name) for name in known if running.any()}


def at_marks(problem: Any, solution: fk.Solution, paths: int = 128) -> tuple:
    """(learned, exact) R along simulated paths, at fresh draws from one source's law of marks."""
    sample, law, random = (
        solution.simulate(paths, seed=1),
        problem.jumps[0].marks,
        np.random.default_rng(0),
    )
    found = []
    for t, x in zip(sample.t[:-1], sample.x.swapaxes(0, 1).astype(float), strict=False):
        w = random.choice(law, paths) if isinstance(law, np.ndarray) else law.rvs(paths, random)
        found.append([r(t, x, w[:, None]) for r in (solution.r, problem.reference.r)])
    return tuple(np.swapaxes(found, 0, 1))


def relative_l2(learned: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(learned - exact) / np.linalg.norm(exact))


def worst_relative(values: np.ndarray, exact: np.ndarray) -> float:
    """The largest relative error among the components that are not zero; else the absolute one."""
    misses, sized = np.abs(values - exact), exact != 0
    return float(np.max(misses[sized] / np.abs(exact[sized]) if sized.any() else misses))
