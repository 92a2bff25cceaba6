"""``python -m globaltensor.distributed.launch``: OneFlow's launcher flags, handed to torchrun."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from globaltensor._launch.processes import LOOPBACK, LOOPBACK_ONLY, job_status, loopback_store

_USUAL_PORT = 29500
_BOTH_STREAMS = "3"


def main(arguments: Sequence[str] | None = None) -> int:
    """Start this node's ranks, wait for them, and return the exit status."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.node_rank not in range(options.nnodes) or options.nproc_per_node < 1:
        parser.error("--node_rank must be from 0 to --nnodes - 1, and --nproc_per_node at least 1")
    if options.redirect_stdout_and_stderr and not options.logdir:
        parser.error("--redirect_stdout_and_stderr needs --logdir")
    if options.nproc_per_node > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # torchrun would too, with a warning
    with contextlib.ExitStack() as stack:
        if options.nnodes == 1 and options.master_addr in (LOOPBACK, "localhost"):
            # torchrun finds this store on its port and shares it.
            options.master_addr = LOOPBACK
            os.environ.update(LOOPBACK_ONLY)
            try:
                options.master_port = stack.enter_context(loopback_store(options.master_port or 0))
            except (OSError, OverflowError) as error:
                parser.error(f"cannot use --master_port {options.master_port}: {error}")
        return _hand_to_torchrun(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m globaltensor.distributed.launch",
        description="Run a script on this node's share of the ranks.",
        allow_abbrev=False,  # or the script's own options could be taken for ours
    )
    add = parser.add_argument
    add("--nproc_per_node", type=int, default=1, help="ranks on each node (default: 1)")
    add("--nnodes", type=int, default=1, help="nodes in the job (default: 1)")
    add("--node_rank", type=int, default=0, help="this node's number (default: 0)")
    add("--master_addr", default=LOOPBACK, help=f"the address of node 0 (default: {LOOPBACK})")
    add(
        "--master_port",
        type=int,
        help=f"its port (default: a free one; {_USUAL_PORT} off loopback)",
    )
    add("-m", "--module", action="store_true", help="run the script as python -m does")
    add("--no_python", action="store_true", help="the script is a program of its own")
    add("--logdir", help="a folder for torchrun's logs")
    add("--redirect_stdout_and_stderr", action="store_true", help="write output to the logs")
    add("script", help="what to run")
    add("args", nargs=argparse.REMAINDER, help="arguments for the script").required = False
    return parser


def _hand_to_torchrun(options: argparse.Namespace) -> int:
    options.master_port = options.master_port or _USUAL_PORT
    same = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port")
    flags = [f"--{name}={getattr(options, name)}" for name in same]
    flags += [f"--{name}" for name in ("module", "no_python") if getattr(options, name)]
    if options.logdir:
        flags.append(f"--log_dir={options.logdir}")
    if options.redirect_stdout_and_stderr:
        flags.append(f"--redirects={_BOTH_STREAMS}")
    try:
        torchrun.run(torchrun.parse_args([*flags, "--", options.script, *options.args]))
    except ChildFailedError as error:
        codes = [failure.exitcode for failure in error.failures.values()]
        # torchrun itself terminates the ranks that outlive the first failure.
        return job_status([code for code in codes if code != -signal.SIGTERM] or codes)
    except SignalException as error:
        return job_status([-error.sigval])
    return 0


if __name__ == "__main__":
    sys.exit(main())
