"""The one loop over time. Training, estimation, scoring, hedging and `simulate` all observe it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from fbsde_keras.data import standing_for
from fbsde_keras.problem.contract import Passage
from fbsde_keras.problem.state import Point
from fbsde_keras.runtime import Tensor
from fbsde_keras.simulate.euler import Increments, Moment, Position, Scheme, SecondOrder
from fbsde_keras.simulate.jumps import Clocks

MOST_EAGER = 32  # Steps. For more, as with daily dates, tracing a graph is quicker.


class Choice(NamedTuple):
    """What an observer supplies for one step.

    Attributes:
        point: The state at the step's start, with whatever the coefficients of X read.
        weights: For the second-order terms of Y's step.
        tilt: A drift for W, [B, m].
        notes: Anything else that it will want after the step.
    """

    point: Point
    weights: SecondOrder | None = None
    tilt: Tensor = None
    notes: Any = None


class Step(NamedTuple):
    """A step that has been taken, the X [B, d] that it led to, and the events at its start."""

    moment: Moment
    choice: Choice
    increments: Increments
    x_after: Tensor
    passage: Passage | None


class Record(NamedTuple):
    """What to store of each step: `take(step)` gives a nest of tensors shaped as `like`."""

    take: Callable[[Step], Any]
    like: Any


class End(NamedTuple):
    """Where paths ended.

    Attributes:
        x: [B, d], before any events there.
        payoff: The terminal payoff, with those events.
        state: The observer's last state.
        records: Its record of all steps, each tensor [steps * B, ...].
        fault: A code for `jumps.check`.
        clocks: Each jump family's.
        weight: Each path's, [B, 1]. It is 1 unless they were drawn from a proposal.
        passage, after: The way through those events, and the payoff after them.
    """

    x: Tensor
    payoff: Tensor
    state: Any
    records: Any
    fault: Tensor
    clocks: tuple[Clocks, ...]
    weight: Tensor
    passage: Passage | None
    after: Tensor


NO_RECORD = Record(lambda step: (), ())


def rollout(
    scheme: Scheme,
    choose: Callable[[Moment, Tensor, Any], Choice],
    observe: Callable[[Step, Any], Any] = lambda step, state: state,
    state: Any = (),
    *,
    record: Record = NO_RECORD,
    x0: Tensor = None,
    span: tuple[Tensor, Tensor] | None = None,
    payoff: Callable[[Tensor], Tensor] | None = None,
    row: Tensor = 0,
) -> End:
    """Steps X through the grid and the events, and carries an observer's `state` along.

    Args:
        choose: Gets a step's moment, X and the state.
        observe: Gets the step that followed and the state, and returns the next state.
        record: Needs a grid of known length.
        x0: As for `Scheme.start`.
        span: The first step and the one to stop before; by default, the whole grid.
        payoff: A function of the last X; by default, g.
        row: Of the schedule, for the events that are due at the start; by default those of time 0.
    """
    first, stop = span or (0, scheme.steps)
    blanks = tf.nest.flatten(record.like)
    tapes = [tf.TensorArray(v.dtype, scheme.steps, element_shape=v.shape) for v in blanks]

    contract, start = scheme.equation.contract, scheme.start(x0)
    if contract:
        start = start._replace(arrival=scheme.first_arrival(start.x, first, row))

    def advance(index: Tensor, position: Position, state: Any, tapes: list) -> tuple:
        moment, passage = scheme.moment(index), None
        if contract:
            passage = contract.meet(position.arrival)
            arrival = position.arrival._replace(running=passage.running)
            position = position._replace(x=passage.x, arrival=arrival)
        choice = choose(moment, position.x, state)
        position, increments = scheme.forward(position, choice.point, moment, choice.tilt)
        step = Step(moment, choice, increments, position.x, passage)
        taken = zip(tapes, tf.nest.flatten(record.take(step)), strict=True)
        tapes = [tape.write(index, value) for tape, value in taken]
        return index + 1, position, observe(step, state), tapes

    _, position, state, tapes = tf.while_loop(
        lambda index, *_: index < stop,
        advance,
        (tf.convert_to_tensor(first), start, state, tapes),
        # XLA needs this bound to store what a gradient will read.
        maximum_iterations=stop if isinstance(stop, int) else None,
    )
    stacks = [
        tf.reshape(tape.stack(), [scheme.steps * scheme.batch, *blank.shape[1:]])
        for tape, blank in zip(tapes, blanks, strict=True)
    ]
    records = tf.nest.pack_sequence_as(record.like, stacks)
    last = contract.meet(position.arrival) if contract else None
    value = after = (payoff or scheme.equation.terminal)(last.x if last else position.x)
    if contract and last:
        value = contract.before(last, after)
    weight = tf.exp(position.evidence.log_weight) if scheme.proposal else tf.ones_like(value[:, :1])
    return End(
        position.x, value, state, records, position.fault, position.clocks, weight, last, after
    )


class Trace(NamedTuple):
    """Each step's first X, its noise, and W's tilt, which has no columns if there was none.

    With events, x is after those at the step's start, and there is the `Arrival` before them.
    """

    x: Tensor
    increments: Increments
    tilt: Tensor
    arrival: Any = ()


def trace_paths(
    scheme: Scheme,
    look: Callable[[Moment, Tensor], Point],
    tilt: Callable[[Moment, Point], Tensor] | None = None,
    x0: Tensor = None,
    payoff: Callable[[Tensor], Tensor] | None = None,
) -> End:
    """X under a policy `look(moment, x)`, with a `Trace` as its records."""
    equation = scheme.equation
    level = tf.zeros([scheme.batch, equation.m if tilt else 0], equation.dtype)

    def choose(moment: Moment, x: Tensor, _: Any) -> Choice:
        point = look(moment, x)
        return Choice(point, tilt=tilt(moment, point) if tilt else None)

    def take(step: Step) -> Trace:
        arrival = step.passage.arrival if step.passage else ()
        drift = step.choice.tilt if tilt else level
        return Trace(step.choice.point.x, step.increments, drift, arrival)

    x = tf.zeros([scheme.batch, equation.d], equation.dtype)
    arrival = scheme.first_arrival(x, 0, 0) if equation.contract else ()
    like = Trace(x, scheme.no_increments(), level, arrival)
    return rollout(scheme, choose, record=Record(take, like), x0=x0, payoff=payoff)


def run_paths(
    scheme: Scheme,
    look: Callable[[Moment, Tensor], Point],
    payoff: Callable[[Tensor], Tensor] | None = None,
) -> End:
    """`trace_paths`, at once. Nothing is compiled for so few paths.

    A control may set high rates, and each jump is then as dear as a step.
    """
    equation = scheme.equation
    steered = equation.controls and any(f.rate_term.reads - {"t"} for f in equation.families)
    if scheme.steps <= MOST_EAGER and not steered:
        return trace_paths(scheme, look, payoff=payoff)
    data = equation.data

    def run(arguments: list[Tensor]) -> End:
        with standing_for(data, arguments):
            return trace_paths(scheme, look, payoff=payoff)

    numbers = [each.tensor for each in data]
    return tf.function(run, autograph=False).get_concrete_function(numbers)(numbers)
