"""Are Z and R learned? `make exp3` solves problems where, unlike the article's, they are unique."""

from absl import app, flags
from matplotlib.figure import Figure

import fbsde_keras as fk
from experiments import errors, outputs

flags.adopt_module_key_flags(outputs)


def main(_: list[str]) -> None:
    problems = {
        "exponential_twin d=2": fk.problems.exponential_twin(2),
        "exponential_twin d=20": fk.problems.exponential_twin(20),
        "lq_jumps d=1": fk.problems.lq_jumps(1, form="fbsde"),
        "lq_jumps d=10": fk.problems.lq_jumps(10, form="fbsde"),
        "jump_driver": fk.problems.jump_driver(),
    }
    figure = Figure(figsize=(17, 7), layout="constrained")
    columns = figure.subplots(2, len(problems)).T
    for (name, problem), column in zip(problems.items(), columns, strict=True):
        exact, run = problem.reference.y0, outputs.new_run(f"exp3/{name.replace(' ', '_')}")
        solution = fk.solve(problem, seed=outputs.SEED.value, directory=run, reference=exact)
        line = f"{name:22} Y0 off by {errors.worst_relative(solution.y0, exact):.3%}"
        for axes, (field, pair) in zip(
            column, errors.along_paths(problem, solution).items(), strict=True
        ):
            text = f"{field.upper()} off by {errors.relative_l2(*pair):.1%}"
            outputs.against_exact(axes, pair[0], pair[1], f"{name}: {text}")
            line += f", {text}"
        print(line + ", NOT converged" * (not solution.converged), flush=True)
    print(f"Figure: {outputs.save(figure, 'exp3')}")


if __name__ == "__main__":
    app.run(main)
