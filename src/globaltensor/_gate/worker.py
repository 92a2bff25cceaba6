"""One process of a pool: it reads jobs from standard input and answers on standard output."""

import contextlib
import importlib
import importlib.util
import io
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from globaltensor._gate.parsing import Transcript
from globaltensor._gate.running import run_on_this_rank
from globaltensor._world.current import current_world
from globaltensor._world.errors import FINISHED, OutOfStepError
from globaltensor._world.interface import Intent
from globaltensor._world.output import LabelledStream
from globaltensor._world.rank_state import RankState


class Idle(NamedTuple):
    """The worker has started, or has finished a job."""

    reusable: bool


def pack_job(
    transcript: Transcript, module: ModuleType | None, variables: Mapping[str, Any]
) -> bytes:
    """Return what a worker needs to run ``transcript`` as this process would."""
    job = io.BytesIO()
    # The search path comes first and apart, as reading the rest imports modules.
    pickle.dump((Path.cwd(), sys.path), job)
    _ModulePickler(job).dump((transcript, module, dict(variables), warnings.filters))
    return job.getvalue()


def serve() -> NoReturn:
    """Run jobs until the pool closes our input."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for pytest, which then stops us
    jobs, answers = Connection(os.dup(0), writable=False), Connection(os.dup(1), readable=False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    sys.stderr = LabelledStream(sys.stderr, lambda: rank)
    answers.send(Idle(reusable=True))
    while True:
        try:
            job = jobs.recv_bytes()
        except EOFError:
            os._exit(0)
        # A new thread starts with torch's default modes, as a simulated rank does. It also
        # leaves this one free to notice that pytest is gone, even if an example hangs.
        threading.Thread(target=_run_or_exit, args=(job, answers)).start()


def _run_or_exit(job: bytes, answers: Connection) -> None:
    try:
        _run(io.BytesIO(job), answers)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _run(job: io.BytesIO, answers: Connection) -> None:
    directory, sys.path[:] = pickle.load(job)
    os.chdir(directory)
    importlib.invalidate_caches()
    transcript, module, variables, filters = pickle.load(job)
    state, group = RankState.capture(), dist.group.WORLD
    with warnings.catch_warnings():
        warnings.filters = filters
        for outcome in run_on_this_rank(transcript, (vars(module) if module else {}) | variables):
            answers.send(outcome)
    state.restore()
    _wait_for_the_others()
    answers.send(Idle(reusable=dist.group.WORLD is group))


def _wait_for_the_others() -> None:
    """Make it an error at once, as on simulated ranks, to wait for this rank any longer."""
    world = current_world()
    world.serial = 0
    while True:
        with contextlib.suppress(OutOfStepError):  # the rank that was waiting reports it
            world.share(Intent(FINISHED), None)
            return


class _ModulePickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, ModuleType):
            return _import, (value.__name__, getattr(value, "__file__", None))
        return NotImplemented


def _import(name: str, file: str | None) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        # With --import-mode=importlib, pytest loads files that are not on the search path.
        spec = importlib.util.spec_from_file_location(name, file) if file else None
        if spec is None or spec.loader is None:
            raise
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
