"""The command's arguments and exit codes."""

import argparse
import gc
import sys
from collections.abc import Sequence

from absl.flags import argparse_flags

CONVERGED, NOT_CONVERGED, BAD_INPUT, DIVERGED, INTERRUPTED = 0, 1, 2, 3, 130


def parser() -> argparse.ArgumentParser:
    top = argparse_flags.ArgumentParser(
        prog="fbsde-keras",
        description="Solves forward-backward SDEs with jumps, and states the error.",
        inherited_absl_flags=None,
    )
    commands = top.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the library's problems", inherited_absl_flags=None)
    solve = commands.add_parser(
        "solve",
        help="solve a library problem, or one in a Python file",
        inherited_absl_flags=None,
        argument_default=argparse.SUPPRESS,
        epilog="Example: fbsde-keras solve merton_call strike=1.1 --rtol=5e-3 --plot=call.png. "
        "Exit status: 0 converged, 1 not converged, 2 bad input, 3 diverged.",
    )
    add = solve.add_argument
    add("problem", help="a name from `list`, or FILE.py, or FILE.py:NAME")
    add("parameters", nargs="*", default=[], metavar="name=value", help="the problem's parameters")
    add("--rtol", type=float, help="relative tolerance (default 1e-3)")
    add("--atol", type=float, help="an absolute error that is small enough (default 0)")
    add("--seed", type=int, help="fixes the result (default 0)")
    add("--steps", type=int, help="time steps in training (default: chosen)")
    add("--max_iterations", type=float, help="budget for training (default 10000)")
    add("--max_paths", type=float, help="budget for the estimate (default: a few minutes' worth)")
    add("--dtype", choices=["float32", "float64"], help="precision (default float32)")
    add("--directory", help="folder for TensorBoard events and checkpoints; resumes a run there")
    add(
        "--greeks",
        type=int,
        choices=[1, 2],
        default=0,
        help="1: the gradient at x0; 2: its Hessian too",
    )
    add("--plot", metavar="FILE", default=None, help="save a figure, such as run.png")
    add("--export", metavar="FOLDER", default=None, help="write a SavedModel")
    add("--json", action="store_true", default=False, help="print the result as JSON")
    add("--noprogress", dest="progress", action="store_false", help="show no progress bar")
    return top


def main(argv: Sequence[str], own_process: bool = False) -> int:
    top = parser()
    arguments, rest = top.parse_known_args(argv or ["--help"])
    # Parameters may follow the flags.
    if rest and (arguments.command != "solve" or any(word.startswith("-") for word in rest)):
        top.error(f"unrecognized arguments: {' '.join(rest)}. Give parameters as name=value.")

    if own_process:
        gc.disable()
    try:
        import fbsde_keras as fk
        from fbsde_keras_cli import commands
    except ImportError as error:
        print(f"fbsde-keras: {error}", file=sys.stderr)
        return BAD_INPUT

    if own_process:
        # Searching TensorFlow's objects for garbage costs over a second, on import and on exit.
        # In the library this would freeze the user's script too, and leave its files unflushed.
        gc.freeze()
        gc.enable()

    if arguments.command == "list":
        print(commands.listing())
        return CONVERGED
    options = {k: v for k, v in vars(arguments).items() if k != "command"}
    options["parameters"] = [*options["parameters"], *rest]
    try:
        return CONVERGED if commands.solve(**options) else NOT_CONVERGED
    except (ValueError, TypeError, OSError, fk.DivergenceError) as error:
        print(f"fbsde-keras: {error}", file=sys.stderr)
        return DIVERGED if isinstance(error, fk.DivergenceError) else BAD_INPUT
    except KeyboardInterrupt:
        hint = " The same command resumes it." * ("directory" in options)
        print(f"fbsde-keras: interrupted.{hint}", file=sys.stderr)
        return INTERRUPTED


def run() -> None:
    sys.exit(main(sys.argv[1:], own_process=True))
