"""Events without any training: their dates, their order, and the law of a crossing."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_mean, equation_of, traced_tensors
from hypothesis import strategies as st
from keras import ops
from scipy import stats

import fbsde_keras as fk
from fbsde_keras.compiled import Compiled
from fbsde_keras.problem.contract import Arrival
from fbsde_keras.problem.events import merge_dates
from fbsde_keras.simulate.euler import Moment, Scheme
from fbsde_keras.simulate.rollout import trace_paths
from fbsde_keras.simulate.timeline import Timeline
from fbsde_keras.train.identity import DifferentProblem, Identity
from fbsde_keras.train.survey import formulate, survey_of

DATES = st.lists(st.floats(0, 1), min_size=1, max_size=12)


def timeline_of(equation):
    dates = equation.contract.schedule.dates[1:-1]
    return Timeline.uniform(equation.horizon, equation.dtype).with_events(dates)


def met(events, t, x, y, **terms):
    """X after the events of t, and Y before them."""
    contract = equation_of(fk.FBSDE(x, 1, events=events, **terms), "float64").contract
    t, row = contract.schedule.locate(tf.constant([[t]], tf.float64))
    passage = contract.meet(Arrival.at(t, tf.constant([[x]], tf.float64), row))
    before = contract.before(passage, tf.constant([np.ravel(y)], tf.float64))
    return passage.x.numpy().item(), *before.numpy()[0]


def test_events_of_one_date_happen_in_order():
    pay, halve = fk.Payment(0.3, lambda s: s.x), fk.Reset(0.1 + 0.2, lambda s: s.x / 2)
    take, end = fk.Exercise(0.3, 7), fk.Exit(np.float32(0.3), lambda s: s.x - 3, 1)
    assert met([pay, halve], 0.3, 4, 5) == (2, 9)
    assert met([halve, pay], 0.3, 4, 5) == (2, 7)
    assert met([pay, take], 0.3, 4, 5) == (4, 11)
    assert met([take, pay], 0.3, 4, 5) == (4, 9)
    assert met([end, halve, pay], 0.3, 4, 5) == (2, 7)
    assert met([pay, halve, end, take], 0.3, 4, 5)[1] == 5
    assert met([fk.Payment(0.3, lambda s: s.y), take], 0.3, 4, 5) == (4, 14)
    assert met([pay, halve, take, end], 0.3001, 4, 5) == (4, 5)
    issuer = fk.Exercise(None, [6, 6], by="issuer")
    assert met([issuer], 0.77, 4, [5, 8], terminal=[0, 0]) == (4, 5, 6)


def test_an_american_may_exercise_just_before_a_date_whatever_the_order():
    drop, call = fk.Reset([0, 0.5], lambda s: s.x - 3), fk.Exercise(None, lambda s: s.x)
    assert met([drop, call], 0.5, 10, 1) == met([call, drop], 0.5, 10, 1) == (7, 10)
    assert met([drop, call], 0, 10, 1) == (7, 7)


def test_a_function_is_read_on_its_own_dates_only():
    coupon = fk.interpolate([0, 0.1 + 1e-9], [np.pi, 2], "previous")
    events = [fk.Payment(0.1, 0), fk.Payment(0.1 + 1e-9, lambda s: coupon(s.t))]
    assert met(events, 0.1, 1, 0) == (1, 2)
    assert met([fk.Payment(0.5, lambda s: 1 / (s.t - 0.25))], 0.25, 1, 3) == (1, 3)


@hypothesis.settings(max_examples=50)
@hypothesis.given(DATES, DATES, st.integers(1, 40), st.floats(1e-3, 1e3))
def test_every_grid_holds_every_date(first, second, steps, horizon):
    events = [fk.Payment(horizon * np.array(each), 1) for each in (first, second)]
    dates, placed = merge_dates(events, horizon)
    assert (np.diff(dates.astype("float32")) > 0).all()
    for event, (places, _) in zip(events, placed, strict=True):
        misses = np.abs(event.dates[:, None] - dates[places]).min(1)
        assert misses.max() <= 3e-5 * horizon
    grid = Timeline.uniform(horizon, "float32").with_events(dates[1:-1]).grid(steps)
    assert grid.steps >= steps
    assert np.isin(dates, grid.split(4).nodes).all()
    assert (np.diff(grid.nodes) > 0).all()


@pytest.mark.parametrize("place", [None, 0.001, 0.999])
def test_each_date_happens_once_even_where_float32_runs_nodes_together(place):
    dates = [0, 0.2, 0.9, 0.9 + 2e-6, 0.9 + 4e-6, 1 - 2e-6, 1 + 1e-9, 1]
    count = fk.FBSDE(0, 1, terminal=lambda x: x, events=[fk.Reset(dates, lambda s: s.x + 1)])
    equation = equation_of(count)
    timeline = timeline_of(equation)
    grid = timeline.grid(1).split(64)
    steps, room = grid.fixed(), tf.constant(grid.room(timeline.fixed), tf.float32)
    steps = steps if place is None else steps.shifted(room, place)
    run = Compiled(lambda paths: trace_paths(Scheme(equation, 0, paths, steps), Moment.at).payoff)
    assert (run(np.arange(2)) == 7).all()


def stopped(problem, paths, steps):
    """Each path's payoff, the time for which it ran, and W until then."""
    equation = equation_of(problem, "float64")
    grid = timeline_of(equation).grid(steps)

    def run(numbers):
        end = trace_paths(Scheme(equation, 0, numbers, grid.fixed()), Moment.at)
        arrivals, increments = equation.contract.meet(end.records.arrival), end.records.increments
        paid = equation.contract.before(arrivals, tf.zeros([steps * paths, equation.n], tf.float64))
        return end.payoff, paid, increments.share, increments.brownian * tf.sign(increments.share)

    last, *rest = Compiled(run, [*equation.data, grid.data])(np.arange(paths))
    paid, shares, brownian = (np.reshape(v, (steps, paths, -1)).sum(0) for v in rest)
    return last + paid, shares[:, 0] * equation.horizon / steps, brownian


def test_brownian_motion_meets_a_barrier_exactly_on_three_steps():
    """The barrier is slanted in a correlated plane, and stated twice."""
    sigma, drift = np.array([[0.6, 0], [0.4, 1.0]]), np.array([-0.5, 0.2])

    def distance(s):
        return ops.sum(s.x, 1, keepdims=True) * np.array([1, 5])

    def payoff(s):
        return ops.concatenate([1 + 0 * s.t, distance(s)[:, :1], s.t], 1)

    barrier = fk.Exit(None, distance, payoff)
    problem = fk.FBSDE([0.3, 0.5], 1, drift, sigma, terminal=[0, 0, 1], events=[barrier])
    paid, time, brownian = stopped(problem, 100_000, 3)
    passage = stats.invgauss(2 / (0.8 * 0.3), scale=0.8**2 / 2)
    assert_mean(paid[:, 0], passage.cdf(1))
    assert_mean(time, passage.expect(lambda t: min(t, 1)))
    assert_mean(brownian, 0)
    np.testing.assert_allclose(paid[:, 1], 0, atol=1e-12)
    np.testing.assert_allclose(paid[:, 2], time, atol=1e-12)


def test_a_jump_is_paid_where_it_lands():
    jumps = fk.Jumps(0.5, lambda s, w: -1 - w, stats.expon(), compensated=False)
    ruin = fk.Exit(None, lambda s: s.x, lambda s: -s.x)
    paid, *_ = stopped(fk.FBSDE(1, 1, jumps=jumps, events=[ruin]), 50_000, 100)
    # A second jump in the same step adds 2 with the chance rate dt / 2.
    assert_mean(paid, 1 - np.exp(-0.5), slack=0.002)


def test_a_program_does_not_grow_with_the_dates():
    def size(dates):
        model = fk.DeepFBSDE(fk.problems.asian_call(fixings=dates, rate=0))
        return len(traced_tensors(model.gradients, tf.range(2, dtype=tf.int64)))

    assert size(3653) < 1.02 * size(40)  # TensorFlow makes large constants in more steps.


@pytest.mark.parametrize(
    ("terms", "linear"),
    [
        ({"driver": lambda s: ops.exp(s.x) * s.y - s.z[:, 0] / (1 + s.t) + 1}, True),
        ({"driver": lambda s: ops.where(s.x > 1, s.y, -s.y)}, True),
        ({"driver": lambda s: ops.where(s.y > 1, s.y, -s.y)}, False),
        ({"driver": lambda s: ops.relu(s.y)}, False),
        ({"driver": lambda s: s.y * s.z[:, 0]}, False),
        ({"driver": lambda s: 1 / (2 + s.y)}, False),
        ({"drift": lambda s: s.y}, False),
        ({"events": [fk.Payment(1, lambda s: s.y**2)]}, False),
    ],
)
def test_linearity_is_proved(terms, linear):
    problem = fk.FBSDE(1, 1, diffusion=1, terminal=lambda x: x, **terms)
    assert equation_of(problem).structure.linear == linear


def test_a_stored_run_knows_its_events():
    def of(*events):
        return formulate(fk.FBSDE(1, 1, terminal=lambda x: x, events=events))

    call, pay = fk.Exercise([0.25, 0.5], 2), fk.Payment(0.5, 1)
    survey = survey_of(of(call, pay), 0, None)
    assert Identity.of(of(fk.Exercise([0.5, 0.25], 2), pay).equation.problem).recognise(
        survey, False
    )
    for other in (
        of(),
        of(pay, call),
        of(fk.Exercise([0.25, 0.5], 2, by="issuer"), pay),
        of(fk.Exercise([0.26, 0.5], 2), pay),
        of(call, fk.Payment(0.25, 1)),
        of(call, fk.Payment(0.5, 1.1)),
    ):
        with pytest.raises(DifferentProblem, match="events"):
            Identity.of(other.equation.problem).recognise(survey, False)
