"""``globaltensor run``: a script on each of several ranks."""

import signal
import sys
import traceback
from functools import partial
from pathlib import Path
from types import ModuleType

from globaltensor._launch.ending import ending_as_a_process, own_exit_handlers
from globaltensor._launch.processes import end_with_launcher, run_ranks
from globaltensor._world.current import current_world
from globaltensor._world.rank_state import seed_generators
from globaltensor._world.simulated import simulate


def run_script(argv: list[str], ranks: int, backend: str) -> int:
    """Return the exit status."""
    return (_run_simulated if backend == "simulated" else _run_processes)(argv, ranks)


def _run_simulated(argv: list[str], ranks: int) -> int:
    path = _put_on_path(argv[0])
    try:
        with own_exit_handlers():
            simulate(partial(_be_one_rank, path, argv), ranks)
    except Exception as error:
        _print_from_script(error, path)
        return 1
    return 0


def _run_processes(argv: list[str], ranks: int) -> int:
    # By default these signals would end the launcher before it could stop the ranks.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    return run_ranks([sys.executable, "-P", "-m", __name__, *argv], ranks)


def _be_one_rank(path: Path, argv: list[str]) -> None:
    with ending_as_a_process():
        _run_as_main(path, argv)


def _be_one_process(argv: list[str]) -> None:
    end_with_launcher()
    path = _put_on_path(argv[0])
    sys.excepthook = lambda _, error, __: _print_from_script(error, path)
    _run_as_main(path, argv)


def _put_on_path(script: str) -> Path:
    """Let the script import its neighbours, as ``python script`` does, and return its path."""
    path = Path(script).absolute()
    sys.path.insert(0, str(path.resolve().parent))
    return path


def _run_as_main(path: Path, argv: list[str]) -> None:
    # A spawned child knows the script by the second name, and so do the classes of its results.
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    module.__file__ = str(path)
    sys.argv = list(argv)
    seed_generators(current_world().rank)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except SystemExit as ending:
        if ending.code not in (0, None):
            print(f"exited with {ending.code!r}", file=sys.stderr)
            raise SystemExit(ending.code if isinstance(ending.code, int) else 1) from None


def _print_from_script(error: BaseException, path: Path) -> None:
    """Print a traceback without the frames of the launcher."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != str(path):
        frames = frames.tb_next
    if not isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error.with_traceback(frames))


if __name__ == "__main__":
    _be_one_process(sys.argv[1:])
