"""A solution in one file, which holds its problem too. It is a checkpoint with no stage."""

from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from fbsde_keras import files
from fbsde_keras.networks.frozen import FrozenPolicy
from fbsde_keras.simulate.grid import Grid
from fbsde_keras.solver.answer import Answer
from fbsde_keras.solver.settings import Settings
from fbsde_keras.storage import checkpoint
from fbsde_keras.storage.directory import CHECKPOINT, read_checkpoint
from fbsde_keras.train.deep_fbsde import DeepFBSDE, assign


class Saved(NamedTuple):
    """What a `Solution` is made from."""

    answer: Answer
    settings: Settings
    seconds: dict[str, float]


def save(saved: Saved, path: Any) -> None:
    """Replaces nothing but an earlier saved solution."""
    target = files.as_path("path", path).resolve()
    files.check_parent(target)
    if target.exists() and not _is_saved_solution(target):
        raise ValueError(f"{target} exists and is not a saved solution. Give another path.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(target) as file:
        write(saved, file)


def load(path: Any) -> Saved:
    """From a saved solution, or from a finished run's directory."""
    target = files.as_path("path", path)
    target = target / CHECKPOINT if target.is_dir() else target
    if not target.is_file():
        raise ValueError(f"There is no saved solution or run at {path}.")
    with target.open("rb") as file:
        return read(target, file)


def write(saved: Saved, file: BinaryIO) -> None:
    answer, settings, seconds = saved
    variables = {}
    if answer.model is not None:
        weights = answer.model.named_weights | answer.policy.named_weights
        variables = {f"model/{name}": weight.numpy() for name, weight in weights.items()}
    whole = checkpoint.of(answer.survey, settings, answer, None, variables, seconds)
    files.write_arrays(file, *checkpoint.encode(whole))


def read(name: Any, file: BinaryIO) -> Saved:
    stored = read_checkpoint(name, file)
    if (result := stored.result) is None or result.survey is None:
        state = "a run that is not finished" if result is None else "a run without its problem"
        raise ValueError(f"{name} holds {state}. Open it with fk.solve(problem, directory=...).")
    assert result.functions is not None and result.nodes is not None
    with files.reading(name):
        survey, settings = result.survey.restored(), Settings(**stored.settings)
    grid, model = Grid(result.nodes, settings.dtype), None
    frozen = FrozenPolicy(survey.formulation.equation, result.functions)
    if (kernel := stored.variables.get("model/y/0")) is not None:
        model = DeepFBSDE(survey, grid.steps, width=kernel.shape[-1], seed=settings.seed)
        weights = {f"model/{key}": weight for key, weight in model.named_weights.items()}
        arrays = {key: v for key, v in stored.variables.items() if key.startswith("model/")}
        if not (assign(weights, arrays) and frozen.agrees_with(model.policy)):
            model = None
    policy = model.policy if model else frozen
    answer = Answer(result.verdict, policy, survey, grid, result.history, result.iterations, model)
    return Saved(answer, settings, dict(result.seconds))


def _is_saved_solution(path: Path) -> bool:
    try:
        with path.open("rb") as file, files.reading(path):
            return files.read_arrays(path, file, checkpoint.FORMAT)[0]["stage"] is None
    except (ValueError, OSError):
        return False
