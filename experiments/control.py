"""Learned policies against exact ones: `make control`."""

import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

import fbsde_keras as fk
from experiments import errors, outputs

flags.adopt_module_key_flags(outputs)


def main(_: list[str]) -> None:
    figure = Figure(figsize=(15, 4.5), layout="constrained")
    names = ("lq_jumps", "portfolio", "consumption")
    for name, axes in zip(names, figure.subplots(1, len(names)), strict=True):
        problem = getattr(fk.problems, name)()
        exact, run = problem.reference, outputs.new_run(f"control/{name}")
        solution = fk.solve(problem, seed=outputs.SEED.value, directory=run, reference=exact.y0)
        error = errors.relative_l2(*errors.along_paths(problem, solution)["u"])
        print(f"{name}: the best objective is {exact.objective:.6f}; u is off by {error:.2%}")
        print(solution, end="\n\n", flush=True)
        paths = solution.simulate(2000)
        for step in len(paths.t) * np.array([1, 4, 7]) // 8:
            t, x = paths.t[step], np.linspace(*np.quantile(paths.x[:, step], [0.02, 0.98]))[:, None]
            (line,) = axes.plot(x, solution.u(t, x), label=f"t = {t:.2f}")
            axes.plot(x[::4], exact.u(t, x[::4]), "o", color=line.get_color(), fillstyle="none")
        axes.set(title=f"{name}: learned (lines) and exact (circles)", xlabel="x", ylabel="u")
        axes.set_ylim(min(0, axes.get_ylim()[0]), 1.2 * axes.get_ylim()[1])
        axes.legend()
    print(f"Figure: {outputs.save(figure, 'control')}")


if __name__ == "__main__":
    app.run(main)
