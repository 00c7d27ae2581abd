"""Each choice that `solve` makes, from findings that are made up."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import fbsde_keras as fk
from experiments import cases, curves
from fbsde_keras.simulate.jumps import RateError
from fbsde_keras.solver.decisions import (
    Findings,
    Progress,
    after_setback,
    next_round,
    stalled_rounds,
)
from fbsde_keras.solver.plan import Plan
from fbsde_keras.solver.settings import Settings
from fbsde_keras.storage.resume import goes_on
from fbsde_keras.train.optimiser import RoundSchedule
from fbsde_keras.train.survey import formulate, survey_of

PLAN = Plan(steps=16, batch=256, iterations=300, width=32, rate=0.01, most_states=10**6)


def decide(bias=0.0, paths=1e4, earlier=(), left=9000, settings=None, **changes):
    found = Findings(Progress(bias, paths), False, 1e7, 50, False, False)._replace(**changes)
    return next_round(
        PLAN, found, [Progress(*each) for each in earlier], settings or Settings(), left
    )


@pytest.mark.parametrize(
    ("course", "count"),
    [([1], 0), ([1, 0.5], 0), ([1, 0.5, 0.45], 1), ([1, 1.2, 1], 2), ([1, 1, 0], 0)],
)
def test_stalled_rounds(course, count):
    assert stalled_rounds(course) == count


@pytest.mark.parametrize(
    ("findings", "trains"),
    [
        ({}, False),
        ({"bias": 0.5}, True),
        ({"bias": 0.5, "earlier": [(0.55, 1)]}, False),  # Paths can make up for it.
        ({"bias": 5, "earlier": [(6, 1)]}, True),
        ({"bias": 5, "earlier": [(7, 1), (6, 1)]}, True),  # Stuck, but the budget isn't spent.
        ({"failed": True}, True),
        ({"coarseness": 1.5}, True),
        ({"coarseness": 1.5, "settings": Settings(steps=16)}, False),
        ({"paths": 5e5}, False),  # Sampling is the cheaper way.
        ({"paths": 1e6}, True),
        ({"paths": 1e6, "earlier": [(0, 1.1e6)]}, False),
        ({"paths": 1e9}, False),  # Out of reach either way.
        ({"bias": 5, "left": 100}, True),
        ({"paths": 1e6, "left": 100}, False),
        ({"bias": 5, "left": 0}, False),
    ],
)
def test_whether_to_train_again(findings, trains):
    assert (decide(**findings) is not None) == trains


def test_what_the_next_round_changes():
    assert decide(1) == dataclasses.replace(PLAN, iterations=600, rate=0.01 * 0.7)
    assert decide(1, left=400).iterations == 400
    assert (decide(1, grid_matters=True).steps, decide(1, grid_matters=True).batch) == (32, 128)
    assert decide(1, grid_matters=True, settings=Settings(steps=16)).steps == 16
    assert decide(coarseness=3).steps == 64
    assert decide(1, earlier=[(1.1, 1)]).width == 64
    assert decide(1, steep=True).stabilised


def test_what_follows_a_blow_up():
    blow_up, rate, settings = fk.DivergenceError(), RateError(), Settings()
    safer = after_setback(PLAN, blow_up, 1, settings, 9000)
    assert (safer.steps, safer.rate, safer.iterations, safer.stabilised) == (32, 0.005, 500, True)
    assert after_setback(PLAN, blow_up, 4, settings, 1) and after_setback(
        PLAN, rate, 2, settings, 1
    )
    for hopeless in (
        (blow_up, 5, settings, 9000),
        (blow_up, 1, settings, 0),
        (rate, 3, settings, 9000),
        (rate, 1, Settings(steps=16), 9000),
    ):
        assert after_setback(PLAN, *hopeless) is None


@pytest.mark.parametrize(
    ("problem", "settings", "expected"),
    [
        (cases.option(1), {}, (16, 300, 32)),
        (cases.option(1), {"rtol": 1e-5, "steps": 5}, (5, 600, 32)),
        (cases.merton_box(), {}, (32, 1200, 32)),
        (fk.problems.heston_call(), {}, (64, 1200, 32)),
        (fk.problems.cev_call(), {}, (32, 600, 32)),
        (fk.problems.lq_dense(), {}, (32, 900, 64)),
        (fk.FBSDE(1, 1, lambda s: -50 * s.x, 1, terminal=lambda x: x), {}, (128, 300, 32)),
        (curves.stepped_call(np.arange(40) / 40, [0.2, 0.3] * 20), {}, (40, 300, 32)),
    ],
)
def test_the_first_round(problem, settings, expected):
    plan = Plan.first(survey_of(formulate(problem), 0, None), Settings(**settings))
    assert (plan.steps, plan.iterations, plan.width) == expected


def test_the_learning_rate_warms_up_and_ends_at_zero():
    schedule = RoundSchedule()
    schedule.begin(0.1, first_iteration=1000, length=180)
    rates = [float(schedule(i)) for i in (1000, 1004, 1090, 1180)]
    assert rates == pytest.approx([0.01, 0.05, 0.05, 0])


@pytest.mark.parametrize(
    ("asked", "if_converged", "if_not"),
    [
        ({}, False, False),
        ({"rtol": 1e-4}, True, True),
        ({"atol": 0.0}, True, True),
        ({"rtol": 1e-2}, False, True),
        ({"max_iterations": 20_000}, False, True),
        ({"max_paths": None}, False, True),
        ({"max_iterations": 10, "max_paths": 10}, False, False),
    ],
)
def test_whether_a_finished_run_goes_on(asked, if_converged, if_not):
    before = Settings(atol=1e-6, max_paths=5000)
    for limits, expected in (([], if_converged), (["a cause"], if_not)):
        verdict = SimpleNamespace(limits=limits, y0=SimpleNamespace(paths=6000))
        stored = SimpleNamespace(settings=vars(before), result=SimpleNamespace(verdict=verdict))
        assert goes_on(stored, dataclasses.replace(before, **asked)) == expected
