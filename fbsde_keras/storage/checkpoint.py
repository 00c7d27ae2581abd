"""What a checkpoint holds, and format 2: how that becomes a JSON header and named arrays.

It has three parts. "problem" is the captured problem. "solution", once there is one, is the
result with its functions as a graph; reading it takes nothing from the blocks' code or from the
solver's plans; it also holds the survey, so that it needs no source. "stage", "network"
and the variables are what training needs in order to go on.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fbsde_keras import files
from fbsde_keras.capture.graph import Graph
from fbsde_keras.errors import Array
from fbsde_keras.estimate.ladder import Estimate
from fbsde_keras.marks.basis import Hinges
from fbsde_keras.networks.frozen import Frozen, freeze
from fbsde_keras.solver.answer import Answer, Fit, Verdict
from fbsde_keras.solver.decisions import Progress
from fbsde_keras.solver.plan import Plan
from fbsde_keras.solver.settings import Settings
from fbsde_keras.solver.stage import Stage
from fbsde_keras.train.identity import Identity, Recogniser
from fbsde_keras.train.records import Record
from fbsde_keras.train.survey import Survey

FORMAT = 2


class Network(NamedTuple):
    """The choices, beside the plan's, that fix what the stored weights mean. See `Design`."""

    separable: bool
    extremes: bool
    clocked: bool
    faded: bool = False
    tails: bool = False
    blurred: bool = False
    guided: bool = False
    guessed: bool = False


class Result(NamedTuple):
    """A finished run. Format 1 has no frozen functions, and no nodes for their grid."""

    verdict: Verdict
    history: dict[str, list]
    iterations: int
    functions: Frozen | None = None
    nodes: Array | None = None
    survey: Record | None = None
    seconds: Mapping[str, float] = {}


class Checkpoint(NamedTuple):
    """`stage` is None in a saved solution, or if a finished run's can't be read; it can't go on."""

    settings: dict[str, Any]
    versions: dict[str, str]
    problem: Recogniser
    result: Result | None
    stage: Stage | None
    network: Network
    variables: dict[str, Array]


def of(
    survey: Survey,
    settings: Settings,
    answer: Answer | None,
    stage: Stage | None,
    variables: dict[str, Array],
    seconds: Mapping[str, float],
) -> Checkpoint:
    equation, result = survey.formulation.equation, None
    if answer is not None:
        functions = freeze(answer.policy.copy())  # A copy has plain variables under any strategy.
        course = answer.verdict, answer.history, answer.iterations
        result = Result(*course, functions, answer.grid.nodes, Record.of(survey), seconds)
    network = Network(
        equation.rows.separable,
        survey.extremes,
        survey.clocked,
        survey.faded,
        bool(survey.tails),
        survey.blurred,
        bool(survey.regulators),
        bool(equation.problem.guess),
    )
    made = dataclasses.asdict(settings), files.versions(), Identity.of(equation.problem)
    return Checkpoint(*made, result, stage, network, variables)


def encode(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Array]]:
    settings, _, problem, result, stage, network, variables = checkpoint
    assert isinstance(problem, Identity)
    arrays = variables | {f"problem/{name}": value for name, value in problem.facts.items()}

    def put(name: str, graph: Graph) -> None:
        text, numbers = graph.stored()
        arrays[f"graph/{name}"] = np.frombuffer(text.encode(), np.uint8)
        arrays.update({f"graph/{name}/{i}": value for i, value in enumerate(numbers)})

    for name, graph in problem.graphs.items():
        put(name, graph)
    header = files.header(FORMAT, settings) | {
        "problem": {"facts": list(problem.facts), "graphs": list(problem.graphs)},
        "solution": None,
        "stage": None,
        "network": network._asdict(),
    }
    if stage is not None:
        progress = {k: v for k, v in vars(stage).items() if k not in ("history", "verdict")}
        header["stage"] = progress | {"plan": dataclasses.asdict(stage.plan)}
        header["history"] = stage.history
    if result is not None:
        assert result.functions and result.nodes is not None and result.survey
        header["history"] = result.history
        arrays |= {f"survey/{name}": value for name, value in result.survey.arrays.items()}
        graph, y0, bases = result.functions
        put("solution", graph)
        arrays |= {"solution/y0": y0, "solution/nodes": result.nodes}
        for index, (hinges, mixing) in enumerate(bases):
            parts = hinges._asdict() | {"mixing": mixing}
            arrays |= {f"solution/{index}/{k}": v for k, v in parts.items() if v is not None}
        counts = {"iterations": result.iterations, "families": len(bases)}
        further = {"survey": result.survey.entries, "seconds": result.seconds}
        header["solution"] = _verdict_to_json(result.verdict) | counts | further
    return header, arrays


def decode(header: dict[str, Any], arrays: dict[str, Array]) -> Checkpoint:
    def graph(name: str) -> Graph:
        prefix = f"graph/{name}/"
        numbers = {int(k[len(prefix) :]): v for k, v in arrays.items() if k.startswith(prefix)}
        return Graph.restored(arrays[f"graph/{name}"].tobytes().decode(), numbers)

    def basis(prefix: str) -> tuple[Hinges, Array]:
        ends, corners, mixing = (arrays[prefix + name] for name in ("ends", "corners", "mixing"))
        return Hinges(ends, corners, arrays.get(prefix + "directions")), mixing

    facts = {name: arrays[f"problem/{name}"] for name in header["problem"]["facts"]}
    problem = Identity(facts, {name: graph(name) for name in header["problem"]["graphs"]})
    history, solution, result = header["history"], header["solution"], None
    if solution is not None:
        bases = [basis(f"solution/{index}/") for index in range(solution["families"])]
        functions = Frozen(graph("solution"), arrays["solution/y0"], bases)
        verdict, nodes = verdict_from_json(solution), arrays["solution/nodes"]
        own = {k.removeprefix("survey/"): v for k, v in arrays.items() if k.startswith("survey/")}
        survey = Record(solution["survey"], own) if own else None
        further = functions, nodes, survey, solution.get("seconds", {})
        result = Result(verdict, history, solution["iterations"], *further)
    try:
        stage = stage_from_json(header["stage"], history)
    except (KeyError, TypeError):
        if result is None:
            raise
        stage = None
    network, variables = Network(**header["network"]), variables_among(arrays)
    return Checkpoint(
        header["settings"], header["versions"], problem, result, stage, network, variables
    )


def variables_among(arrays: dict[str, Array]) -> dict[str, Array]:
    return {k: v for k, v in arrays.items() if k.startswith(("model/", "optimiser/"))}


def stage_from_json(fields: dict[str, Any], history: dict[str, list]) -> Stage:
    parts: dict[str, Any] = {
        "plan": Plan(**fields["plan"]),
        "earlier": [Progress(*p) for p in fields["earlier"]],
        "inherited": fields.get("inherited") and Fit(*fields["inherited"]),
    }
    return Stage(**fields | parts, history=history)


def verdict_from_json(fields: dict[str, Any]) -> Verdict:
    def estimate(parts: dict[str, Any]) -> Estimate:
        value, sampling, step, other = (np.array(parts[name]) for name in Estimate._fields[:4])
        return Estimate(value, sampling, step, other, parts["paths"], parts["steps"])

    objective = fields["objective"] and estimate(fields["objective"])
    gap = np.array(fields["gap"]) if "gap" in fields else None
    further = gap, fields.get("u_error"), fields.get("fit") and Fit(*fields["fit"])
    return Verdict(estimate(fields["y0"]), objective, fields["limits"], *further)


def _verdict_to_json(verdict: Verdict) -> dict[str, Any]:
    def plain(estimate: Estimate | None) -> Any:
        return estimate and {name: np.asarray(v).tolist() for name, v in estimate._asdict().items()}

    return {
        "y0": plain(verdict.y0),
        "objective": plain(verdict.objective),
        "limits": verdict.limits,
        "u_error": verdict.u_error,
        "fit": verdict.fit,
    } | ({} if verdict.gap is None else {"gap": verdict.gap.tolist()})
