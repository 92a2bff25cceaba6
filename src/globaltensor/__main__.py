"""The ``globaltensor`` command, which is also ``python -m globaltensor``."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from globaltensor._launch.processes import refuse_windows
from globaltensor._launch.scripts import run_script
from globaltensor._live.notation import BACKENDS, rank_count
from globaltensor._live.prompt import Prompt
from globaltensor._world.simulated import MOST_RANKS

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return the exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    options = (parser := _parser()).parse_args(arguments)
    prompt = None
    try:
        if options.command == "repl":
            prompt = Prompt(options.ranks, options.backend)
        elif options.backend == "processes":
            refuse_windows("The backend processes")
    except ValueError as error:
        parser.error(str(error))
    if prompt:
        prompt.interact()
        return 0
    if arguments[: len(arguments) - len(options.args)][-2:] == [options.script, "--"]:
        options.args.insert(0, "--")  # argparse drops it, but it is the script's
    try:
        return run_script([options.script, *options.args], options.ranks, options.backend)
    except KeyboardInterrupt:
        print("globaltensor: interrupted; every rank was stopped", file=sys.stderr)
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="globaltensor", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("globaltensor"))
    commands = parser.add_subparsers(dest="command", required=True)
    _add_command(commands, "repl", "type statements that run on each of several ranks")
    run = _add_command(commands, "run", "run a script once on each of several ranks")
    run.add_argument("script", type=_script, help="the Python file to run")
    args = run.add_argument("args", nargs=argparse.REMAINDER, help="arguments for the script")
    args.required = False
    return parser


def _add_command(commands: Any, name: str, summary: str) -> Any:
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    command.add_argument(
        "-n",
        dest="ranks",
        type=_rank_count,
        default=2,
        metavar="N",
        help=f"the number of ranks, from 1 to {MOST_RANKS} (default: 2)",
    )
    command.add_argument(
        "--backend",
        choices=BACKENDS,
        default="simulated",
        help="ranks that take turns in this process (the default), or one local process each",
    )
    return command


def _rank_count(text: str) -> int:
    try:
        return rank_count(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected 1 to {MOST_RANKS} ranks, not {text!r}"
        ) from None


def _script(text: str) -> str:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return text


if __name__ == "__main__":
    sys.exit(main())
