"""One process of a pool: it reads jobs from standard input, and answers on standard output."""

import contextlib
import importlib
import importlib.util
import io
import os
import pdb
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch.distributed as dist

from globaltensor._launch.processes import end_with_launcher
from globaltensor._live.audience import Audience, Outcome
from globaltensor._live.interpreter import Interpreter
from globaltensor._live.ranks import Task
from globaltensor._live.streams import Link
from globaltensor._world.current import current_world
from globaltensor._world.errors import FINISHED, OutOfStepError
from globaltensor._world.interface import Intent, World
from globaltensor._world.processes import ProcessWorld
from globaltensor._world.rank_state import RankState

# A terminal sends Ctrl-C to every process and other senders to one, so the pool passes it on.
# Windows lacks these. It starts no pool, but the gate imports this module there too.
STOP_TOGETHER, STOP_NOW = getattr(signal, "SIGUSR1", 0), getattr(signal, "SIGUSR2", 0)


class Call(NamedTuple):
    """A call of a method of the audience. All but ``write`` wait for a reply."""

    method: str
    arguments: tuple[Any, ...]
    keeps_floor: bool = False
    """Whether the pool should hear no other rank until this one's next call."""


class Done(NamedTuple):
    """The worker has started, or has finished a job."""

    result: Any = None
    has_first_group: bool = True


def pack_job(task: Task[Any], is_afresh: bool) -> bytes:
    """Return what a worker needs to run ``task`` as this process would."""
    job = io.BytesIO()
    # The search path comes first and apart, as reading the rest imports modules.
    pickle.dump((Path.cwd(), sys.path, warnings.filters) if is_afresh else None, job)
    try:
        _ModulePickler(job).dump(task)
    except Exception as error:  # a class decides what it raises
        raise pickle.PicklingError(str(error)) from None
    return job.getvalue()


def serve() -> None:
    """Run jobs until the pool closes our input."""
    host = _Host()
    end_with_launcher()
    dist.init_process_group("gloo")
    rank, group = dist.get_rank(), dist.group.WORLD
    link = Link(host, lambda: rank)
    pdb.set_trace = link.set_trace
    lasting: Interpreter | None = None
    host.send(Done())
    while job := host.next_job():
        result = None
        if surroundings := pickle.load(job):
            # A new thread starts with torch's default modes, as a simulated rank does.
            with ThreadPoolExecutor(1) as thread:
                result = thread.submit(_run_afresh, job, rank, link, *surroundings).result()
        else:
            if lasting is None:
                lasting = Interpreter(rank, link)
                lasting.become_main()
            with contextlib.suppress(KeyboardInterrupt), host.interruptible(True):
                result = pickle.load(job)(lasting)
        _wait_for_the_others()
        host.send(Done(result, dist.group.WORLD is group))
    sys.stdout = sys.stderr = sys.__stderr__  # nobody listens to the exit handlers
    if lasting is not None:
        lasting.close()


def _run_afresh(
    job: io.BytesIO, rank: int, link: Link, directory: Path, path: list[str], filters: Any
) -> Any:
    os.chdir(directory)
    sys.path[:] = path
    importlib.invalidate_caches()
    task, state = pickle.load(job), RankState.capture()
    warnings.filters = filters
    try:
        return task(Interpreter(rank, link))
    finally:
        state.restore()
        current_world().serial = 0


def _wait_for_the_others() -> None:
    """Make it an error at once, as on simulated ranks, to wait for this rank any longer."""
    while True:
        with contextlib.suppress(OutOfStepError):  # the rank that was waiting reports it
            with contextlib.suppress(KeyboardInterrupt):
                current_world().share(Intent(FINISHED), None)
            return


@cache
def _own_world() -> World:
    """The first call is before any job, which may run a simulation of its own."""
    return current_world()


def _set_ctrl_c_due(is_due: bool) -> bool:
    """Return whether it was due before. A rank that is alone has no exchange to wait for."""
    if not isinstance(world := _own_world(), ProcessWorld):
        return True
    before, world.lockstep.is_ctrl_c_due = world.lockstep.is_ctrl_c_due, is_due
    return before


class _Host(Audience):
    """Stands for the audience in the process that has started this one."""

    def __init__(self) -> None:
        self._from_pool = Connection(os.dup(0), writable=False)
        self._to_pool = Connection(os.dup(1), readable=False)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._sending = threading.RLock()
        self._is_interruptible = self._is_interrupted = False
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(STOP_TOGETHER, lambda *_: _set_ctrl_c_due(True))
        signal.signal(STOP_NOW, self._on_stop_now)

    def next_job(self) -> io.BytesIO | None:
        try:
            job = self._from_pool.recv_bytes()
        except EOFError:
            return None
        # Any Ctrl-C so far was meant for the last job.
        self._is_interrupted = False
        _set_ctrl_c_due(False)
        return io.BytesIO(job)

    def send(self, message: Call | Done) -> None:
        with self.interruptible(False), self._sending:
            self._to_pool.send(message)

    @contextlib.contextmanager
    def interruptible(self, is_allowed: bool) -> Iterator[None]:
        """Ctrl-C must not cut a message in two, so it is put off until it is allowed."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before, self._is_interruptible = self._is_interruptible, is_allowed
        try:
            self._heed()
            yield
        finally:
            self._is_interruptible = before
        self._heed()

    def write(self, rank: int, text: str, is_error: bool) -> None:
        self.send(Call("write", (rank, text, is_error)))

    def ended(self, outcome: Outcome, position: int) -> bool:
        return bool(self._call(Call("ended", (outcome, position))))

    def ask(self, rank: int, text: str, is_debugger: bool) -> Any:
        return self._call(Call("ask", (rank, text, is_debugger), keeps_floor=is_debugger))

    def leave_debugger(self, rank: int, text: str, quits: bool) -> None:
        self._call(Call("leave_debugger", (rank, text, quits)))

    def _call(self, call: Call) -> Any:
        with self.interruptible(False):
            self.send(call)
            return self._from_pool.recv()

    def _on_stop_now(self, *_: object) -> None:
        self._is_interrupted = _set_ctrl_c_due(False)
        self._heed()

    def _heed(self) -> None:
        if self._is_interrupted and self._is_interruptible:
            self._is_interrupted = False
            raise KeyboardInterrupt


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
