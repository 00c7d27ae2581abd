"""Blocks that were trained on one problem, put to work on the same one with other numbers."""

import dataclasses

import numpy as np
import tensorflow as tf

from fbsde_keras.errors import Array
from fbsde_keras.networks.policy import Policy
from fbsde_keras.networks.scales import Scales
from fbsde_keras.networks.tied import TiedPolicy
from fbsde_keras.problem.equation import Equation
from fbsde_keras.solver.answer import Answer, Fit
from fbsde_keras.solver.contest import NewRun
from fbsde_keras.solver.plan import CHUNK, Plan
from fbsde_keras.solver.run import Run
from fbsde_keras.solver.settings import Settings
from fbsde_keras.solver.stage import Stage
from fbsde_keras.train.deep_fbsde import DeepFBSDE
from fbsde_keras.train.survey import Survey

TIMES = 16
# The blocks keep their units. These may be off by this factor, and their centres by one of them.
MOST_STRETCH = 2.0
ROUND_SHARE = 0.125  # Of a first round. A round that follows is twice as long.


def warm_run(start: Answer, survey: Survey, settings: Settings, new_run: NewRun) -> Run | None:
    """A run that assesses the old blocks before it trains. None if they are no good start."""
    old = start.policy
    if not isinstance(old, Policy) or survey.rivals or not _in_reach(old.scales, survey.scales):
        return None
    design = old.design
    if (bool(design.tails), bool(design.regulators)) != (
        bool(survey.tails),
        bool(survey.regulators),
    ):
        return None
    plan = Plan.first(survey, settings)
    while plan.steps < start.grid.steps and (finer := plan.finer(settings, 2)) != plan:
        plan = finer
    iterations = CHUNK * int(np.ceil(ROUND_SHARE * plan.iterations / CHUNK))
    plan = dataclasses.replace(plan, width=design.width, iterations=iterations)
    stage = Stage(plan, iterations, trained=True, inherited=start.verdict.fit or Fit(0, 0))
    run = new_run(as_designed(survey, old), settings, stage)
    if not take_blocks(run.model, old):
        return None
    if start.model is not None:
        run.model.drawn.assign(start.model.drawn.value)
    return run


def check_same_form(name: str, old: Equation, new: Equation) -> None:
    def form(equation: Equation) -> dict[str, object]:
        events = equation.contract.events if equation.contract else ()
        return {
            "kind": type(equation).__name__,
            "sizes of X, Y, W and u": (equation.d, equation.n, equation.m, equation.controls),
            "jump sources": [family.sources for family in equation.families],
            "events": [event.kind for event in events if not event.early],
        }

    for (part, before), after in zip(form(old).items(), form(new).values(), strict=True):
        if before != after:
            raise ValueError(
                f"With {name} a problem may change only numbers, but this one differs in its "
                f"{part}: {after} for {before}. Solve it afresh."
            )


def as_designed(survey: Survey, old: Policy) -> Survey:
    """With the choices that fix what the old weights mean."""
    kept = {name: getattr(old.design, name) for name in ("extremes", "clocked", "faded", "blurred")}
    return dataclasses.replace(survey, **kept)


def take_blocks(model: DeepFBSDE, old: Policy) -> bool:
    """Gives the model the old weights, and says so, if they have its shapes."""
    policy, equation = model.policy, model.equation
    ours, theirs = (
        {name: (weight.shape, weight.dtype) for name, weight in each.named_weights.items()}
        for each in (policy, old)
    )
    if ours != theirs:
        return False
    # These follow from the new problem's dates and coefficients, and were never learned.
    own = {k: w.numpy() for k, w in policy.named_weights.items() if k in ("clock", "guide")}
    policy.inherit(old)
    for name, value in own.items():
        policy.named_weights[name].assign(value)
    model.regrid(model.steps)
    if not policy.calendar:  # Y0 moves with the value block at the new x0, and leaves it as it is.
        scales = policy.scales
        policy.set_scales(y0=scales.y0 + (old.bend() - policy.bend())[0] * scales.y_std)
    if equation.m and isinstance(policy, TiedPolicy):
        before, after = (_noise_sizes(each) for each in (old.equation, equation))
        policy.scale_noise(np.divide(after, before, out=np.ones(equation.m), where=before > 0))
    return True


def _in_reach(old: Scales, new: Scales) -> bool:
    old = Scales(*map(np.asarray, old))
    for name in ("x_std", "y_std", "spread", "rates", "u_std"):
        before, now = getattr(old, name), getattr(new, name)
        if ((now > MOST_STRETCH * before) | (before > MOST_STRETCH * now)).any():
            return False
    moves = (new.x_mean - old.x_mean, old.x_std), (new.u_mean - old.u_mean, old.u_std)
    return all((np.abs(move) <= unit).all() for move, unit in moves)


def _noise_sizes(equation: Equation) -> Array:
    """Of each column of sigma, at x0 and over time, [m]."""
    probes = equation.probes(1).rows(np.zeros(TIMES, int))
    t = equation.horizon * (np.arange(TIMES)[:, None] + 0.5) / TIMES
    point = equation.complete(probes._replace(t=tf.constant(t, equation.dtype)))
    sigma = equation.diffusion(point).finite()
    return np.sqrt(np.square(sigma.values).mean(0).reshape(-1, equation.m).sum(0))
