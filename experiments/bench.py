"""Times whole processes, and writes the tables in docs/speed.md: `make bench`.

With --against it times an outside command in turn with ours instead. If that command's last
line of output is JSON with "y0" [n], "residual" or "seconds": {"import": ...}, they are used.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

from experiments import compare, pages
from experiments.timing import error, timed, work

AGAINST = flags.DEFINE_multi_string(
    "against", [], "An outside command; may be given more than once."
)
COMMIT = flags.DEFINE_string("commit", None, "Times this commit beside the working tree instead.")
PROBLEM = flags.DEFINE_string("problem", "hjb", "The library problem that it solves.")
PARAMETERS = flags.DEFINE_string("parameters", "{}", "That problem's parameters, as JSON.")
RTOL = flags.DEFINE_float("rtol", 1e-3, "Our tolerance in that comparison.")
PAIRS = flags.DEFINE_integer("pairs", 3, "Runs on each side.", 1)
ONLY = flags.DEFINE_enum(
    "only",
    None,
    [
        "interfaces",
        "curves",
        "scaling",
        "memory",
        "contracts",
        "marks_and_controls",
        "risk",
        "numpy",
    ],
    "Writes just this table.",
)

FIRST_RELEASE = "bd650f9"
PHASES = ("import", "set-up", "compilation", "training", "estimation")
PHASE_HEADER = ["Whole", *map(str.capitalize, PHASES[1:]), "GB"]
KINDS = {
    "hjb": "decoupled",
    "coupled_volatility": "coupled",
    "merton_basket": "jumps",
    "lq_jumps": "control",
}
# For `max_call`, the tolerances give at most half the width of the published intervals.
CONTRACTS: list[tuple[str, dict[str, Any], float]] = [
    ("max_call", {"d": 5}, 3.4e-4),
    ("max_call", {"d": 10}, 4.3e-4),
    ("max_call", {"d": 50}, 1e-3),
    ("max_call", {"d": 100}, 1e-3),
    ("max_call", {"d": 500}, 2e-3),
    ("reverse_convertible", {}, 1e-3),
    ("reverse_convertible", {}, 3e-4),
    *(("asian_call", {"fixings": count}, 1e-3) for count in (25, 250, 2500)),
    ("bermudan_put", {}, 1e-3),
]


def interfaces() -> str:
    def row(how: str, name: str, sizes: dict[str, int], result: dict[str, Any]) -> list[str]:
        off = error(result, name, sizes)
        cells = [
            f"`{name}`" + f" ({KINDS.get(name)})" * (name in KINDS),
            str(sizes.get("d", "")),
            how + ", not converged" * (result.get("converged") is False),
            f"{result['total']:.1f}",
            *(f"{result['seconds'][p]:.1f}" if p in result["seconds"] else "" for p in PHASES),
            f"{result['GB']:.1f}",
            "" if np.isnan(off) else f"{off:.3%}",
        ]
        print(*cells, flush=True)
        return cells

    rows, command = [], [str(Path(sys.executable).with_name("fbsde-keras")), "solve"]
    for name in KINDS:
        for d in (1, 10, 100):
            rows.append(row("`solve`", name, {"d": d}, work("solve", name, {"d": d})))
        sizes = {"d": 10}
        rows.append(
            row("command", name, sizes, timed([*command, name, "d=10", "--json", "--noprogress"]))
        )
        rows.append(row("`fit`", name, sizes, work("fit", name, sizes)))
        rows.append(row("SavedModel", name, sizes, work("saved_model", name, sizes)))
    for name in ("hjb", "merton_basket"):
        rows.append(row("baseline", name, sizes, work("fit", name, sizes, plain=True)))
    rows.append(
        row(
            "SavedModel",
            "merton_basket",
            {"d": 100},
            work("saved_model", "merton_basket", {"d": 100}),
        )
    )
    rows.append(
        row("`solve`", "merton_basket", {"d": 1000}, work("solve", "merton_basket", {"d": 1000}))
    )
    return pages.table(
        ["Problem", "d", "Through", "Whole", *map(str.capitalize, PHASES), "GB", "Y0 error"], rows
    )


def curves() -> str:
    def seconds(flat: bool, seed: int) -> float:
        result = work("solve", "pillar_put", {"flat": flat}, seed=seed)
        return sum(result["seconds"].values()) - result["seconds"]["import"]

    turns = np.array([[seconds(flat, seed) for flat in (True, False)] for seed in range(5)])
    flat, stepped = np.median(turns, 0)
    row = [f"{flat:.1f}", f"{stepped:.1f}", f"{np.median(turns[:, 1] / turns[:, 0]):.2f}"]
    return pages.table(["Flat curves (s)", "Seven pillars (s)", "Ratio"], [row])


def scaling() -> str:
    rows = []
    for name in ("merton_basket", "exponential_twin"):
        sizes = [(20, 16, 64), (20, 160, 64), (20, 16, 640), (200, 16, 64)]
        rounds = np.array(work("iterations", name, {}, sizes=sizes)["rounds"])
        base, ratios = np.median(rounds[:, 0]), np.median(rounds[:, 1:] / rounds[:, :1], 0)
        rows.append([f"`{name}`", f"{base * 1e3:.1f} ms", *(f"{r:.1f}x" for r in ratios)])
    header = ["Problem", "d = 20, 16 steps, 64 paths", "10x steps", "10x paths", "10x dimension"]
    return pages.table(header, rows)


def memory() -> str:
    small, tight = {"d": 2}, {"rtol": 1e-5, "max_iterations": 100}
    pairs = {
        "200, then 4,000 iterations": [work("fit", "hjb", small, epochs=n) for n in (2, 40)],
        "10^4, then 10^6 paths": [
            work("solve", "hjb", small, max_paths=n, **tight) for n in (1e4, 1e6)
        ],
        "20, then 200 horizons": [
            work("repeat", "hjb", small, solves=n, vary="horizon") for n in (20, 200)
        ],
        "8, then 20 dimensions, each compiled anew": [
            work("repeat", "hjb", {}, solves=n, vary="d") for n in (8, 20)
        ],
    }
    rows = [[name, *(f"{result['GB']:.2f}" for result in pair)] for name, pair in pairs.items()]
    return pages.table(["`hjb`, d = 2", "Less (GB)", "More (GB)"], rows)


def phase_row(how: str, name: str, parameters: dict[str, Any], result: dict[str, Any]) -> list[str]:
    key = "objective" if "objective" in result else "y0"
    y0, bar = (np.ravel(result.get(each, np.nan))[0] for each in (key, key + "_error"))
    value = "" if np.isnan(y0) else f"{y0:.3f}" + f" +- {bar:.3f}" * (not np.isnan(bar))
    cells = [
        "`" + " ".join([name, *(f"{key}={v}" for key, v in parameters.items())]) + "`",
        how + ", not converged" * (result.get("converged") is False),
        value,
        f"{result['total']:.1f}",
        *(f"{result['seconds'][p]:.1f}" if p in result["seconds"] else "" for p in PHASES[1:]),
        f"{result['GB']:.1f}",
    ]
    print(*cells, flush=True)
    return cells


def contracts() -> str:
    rows, command = [], [str(Path(sys.executable).with_name("fbsde-keras")), "solve"]
    for name, parameters, rtol in CONTRACTS:
        how = "`solve`" + f", `rtol` {rtol:g}" * (rtol != 1e-3)
        rows.append(phase_row(how, name, parameters, work("solve", name, parameters, rtol=rtol)))
    rows.append(
        phase_row("command", "bermudan_put", {}, timed([*command, "bermudan_put", "--json"]))
    )
    for name, sizes in (("bermudan_put", {}), ("max_call", {"d": 100})):
        rows.append(phase_row("`fit`", name, sizes, work("fit", name, sizes)))
        rows.append(phase_row("SavedModel", name, sizes, work("saved_model", name, sizes)))
    return pages.table(["Problem", "Through", "Y0", *PHASE_HEADER], rows)


def marks_and_controls() -> str:
    solved = [("crash_basket", {"d": 100}), ("common_crash", {"d": 100})]
    solved += [("crash_basket", {"d": 5}), ("market_maker", {"d": 1})]
    rows = [phase_row("`solve`", *case, work("solve", *case)) for case in solved]
    command = [str(Path(sys.executable).with_name("fbsde-keras")), "solve"]
    for name in ("crash_basket", "market_maker"):
        rows.append(phase_row("command", name, {}, timed([*command, name, "--json"])))
    for case, steps in ((("crash_basket", {"d": 100}), 16), (("market_maker", {"d": 20}), 96)):
        rows.append(phase_row(f"`fit`, {steps} steps", *case, work("fit", *case, steps=steps)))
        rows.append(phase_row("SavedModel", *case, work("saved_model", *case)))
    return pages.table(["Problem", "Through", "Y0 or objective", *PHASE_HEADER], rows)


def risk() -> str:
    jumps = {"x0": 100, "strike": 100, "vol": 0.2, "rate": 1, "jump_mean": -0.1, "jump_std": 0.15}
    greeks: list[tuple] = [("estimate", {"order": 1}), ("estimate", {"order": 2})]
    greeks += [("scenario", {"vol": 0.21}), ("scenario", {"rate": 1.1})]
    others: list[tuple] = [(name, {}) for name in ("gradient", "exposure", "export")]
    cases: list[tuple[str, dict, float, list]] = [
        ("merton_call", jumps, 1e-3, greeks + others),
        ("merton_basket", {"d": 100}, 1e-3, [greeks[0], *others]),
    ]
    rows = []
    for name, parameters, rtol, calls in cases:
        found = work("risk", name, parameters, rtol=rtol, calls=calls)["calls"]
        for (method, options), (seconds, converged) in zip(
            [("solve", {}), *calls], found, strict=True
        ):
            call = " ".join([method, *(f"{key}={value}" for key, value in options.items())])
            rows.append(
                [f"`{name}`", f"`{call}`" + ", not converged" * (not converged), f"{seconds:.1f}"]
            )
    return pages.table(["Problem", "Call", "Seconds"], rows)


def numpy() -> str:
    return compare.with_numpy(PAIRS.value)


def main(_: list[str]) -> None:
    if AGAINST.value:
        case = PROBLEM.value, PARAMETERS.value, RTOL.value
        print(compare.with_commands(AGAINST.value, *case, PAIRS.value))
        return
    if COMMIT.value:
        print(text := compare.with_commit(COMMIT.value, PAIRS.value))
        if COMMIT.value == FIRST_RELEASE:
            pages.replace("speed.md", "release", text)
        return
    for make in (interfaces, curves, scaling, memory, contracts, marks_and_controls, risk, numpy):
        if ONLY.value in (None, make.__name__):
            print(text := make(), flush=True)
            pages.replace("speed.md", make.__name__, text)


if __name__ == "__main__":
    app.run(main)
