"""The threads, pools and child processes that a simulated rank starts belong to that rank."""

import atexit
import multiprocessing.pool
import multiprocessing.spawn
import os
import selectors
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.thread import _WorkItem
from contextlib import nullcontext
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from globaltensor._world import current
from globaltensor._world.baton import Rank, RankThread, Stopped, rank_of_thread
from globaltensor._world.errors import is_programs
from globaltensor._world.patching import Patches, caller
from globaltensor._world.threads import Unminded, adopt, set_numpy_generator, turn
from globaltensor._world.watchdog import interrupt, stillness_of

_NAP_S = 0.1
_END_THREADS_WITHIN_S = 5.0
# On a busy machine, a thread that is in the middle of its work can stand still for a while.
_STILL_FOR_S = 0.5
# A rank's thread is a daemon, so that a failed run can end. These would not be, in a process.
_made_daemons: WeakSet[threading.Thread] = WeakSet()
_started: WeakSet[threading.Thread] = WeakSet()


class _Work:
    """What the ranks of one simulation have started."""

    def __init__(self) -> None:
        self.owners: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()
        self.unfinished: dict[int, WeakSet[Any]] = defaultdict(WeakSet)


def apply(patches: Patches) -> None:
    patches.wrap(threading.Thread, "__init__", _make_thread)
    patches.wrap(threading.Thread, "start", _start_thread)
    patches.wrap(_WorkItem, "__init__", _make_job)
    patches.wrap(_WorkItem, "run", _run_job)
    patches.wrap(ProcessPoolExecutor, "submit", _submit_to_processes)
    patches.wrap(multiprocessing.pool.Pool, "_check_running", _use_pool)
    patches.wrap(multiprocessing.spawn, "get_preparation_data", _prepare_child)
    patches.wrap(threading.Condition, "wait", _rest_on_condition)
    patches.wrap(threading.Thread, "join", _rest)
    patches.wrap(selectors.DefaultSelector, "select", _rest)
    patches.wrap(time, "sleep", _sleep)
    for name in ("seed", "get_state", "set_state"):
        patches.wrap(np.random, name, _in_turn)
    _mind_numpy(True)
    patches.callback(_mind_numpy, False)


def finish_work(rank: Rank) -> None:
    """Wait for the program's threads and jobs, as a process does before it exits."""
    unfinished = rank.simulation.shared(_Work).unfinished[rank.rank]
    while unfinished:
        work = unfinished.pop()
        if not isinstance(work, Future):
            work.join()
        elif not work.cancelled():
            wait([work])


@atexit.register
def _end_threads() -> None:
    """A thread that comes back from a call of torch while Python shuts down aborts the process."""
    deadline = monotonic() + _END_THREADS_WITHIN_S
    places = {x: at for x in list(_started) if (at := stillness_of(x)) and at.position.line}
    for thread in places:
        interrupt(thread, SystemExit)
    while places and monotonic() < deadline:
        next(iter(places)).join(_STILL_FOR_S)
        places = {x: at for x, last in places.items() if (at := stillness_of(x)) and at != last}


def _mind_numpy(is_minded: bool) -> None:
    state = np.random.get_state(legacy=False)
    set_numpy_generator(np.random.get_bit_generator(), is_minded)  # type: ignore[attr-defined]
    np.random.set_state(state)


def _in_turn(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with Unminded(in_turn=True):
        return function(*args, **kwargs)


def _make_thread(make: Any, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
    make(thread, *args, **kwargs)
    if kwargs.get("daemon") is not None:
        return
    if isinstance(maker := threading.current_thread(), RankThread) or maker in _made_daemons:
        # Only so can we tell whether the program goes on to ask for a daemon.
        thread.daemon = False
        vars(thread)["_is_daemon_by_default"] = True


def _start_thread(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    is_awaited = not thread.daemon and is_programs(caller())
    if vars(thread).pop("_is_daemon_by_default", False) and not thread.daemon:
        thread.daemon = True
        _made_daemons.add(thread)
    rank = rank_of_thread()
    if rank is None or isinstance(thread, RankThread) or _serves_all_ranks(thread, rank):
        return start(thread)
    run = thread.run

    def run_for_rank() -> None:
        del thread.run
        adopt(rank, outlives_run=not is_awaited)
        try:
            run()
        except Stopped:
            pass  # the run reports why
        finally:
            sys.setprofile(None)
            turn.leave()

    thread.run = run_for_rank  # type: ignore[method-assign]
    # This is no rest: a pool starts its threads under a lock that all ranks need.
    with rank.voice.lock if _running_rank() else nullcontext():
        start(thread)
    _started.add(thread)
    work = rank.simulation.shared(_Work)
    work.owners[thread] = rank.rank
    if is_awaited:
        work.unfinished[rank.rank].add(thread)
    return None


def _serves_all_ranks(thread: threading.Thread, rank: Rank) -> bool:
    """Ranks share an imported module, and may share a queue unless each has its own script."""
    shares_script = sys.modules["__main__"] is rank.simulation.callers_script
    return (shares_script and thread.name == "QueueFeederThread") or bool(
        current.innermost_import()
    )


def _make_job(make: Any, job: Any, future: Future[Any], /, *args: Any) -> None:
    """Ranks may share a pool of threads, so it is each job that has a rank."""
    make(job, _awaited(future), *args)
    job.rank = rank_of_thread()


def _run_job(run: Any, job: Any, /, *args: Any) -> None:
    adopt(getattr(job, "rank", None), outlives_run=True)
    run(job, *args)


def _submit_to_processes(submit: Any, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    _check_own(pool._executor_manager_thread)
    return _awaited(submit(pool, *args, **kwargs))


def _use_pool(check_running: Any, pool: Any) -> None:
    _check_own(pool._result_handler)
    check_running(pool)


def _check_own(manager: threading.Thread | None) -> None:
    if manager is None or (rank := rank_of_thread()) is None:
        return
    if (owner := rank.simulation.shared(_Work).owners.get(manager, rank.rank)) != rank.rank:
        raise RuntimeError(
            f"Rank {rank.rank} uses a pool whose workers belong to simulated rank {owner}. "
            "Make a pool on each rank, or use --backend processes."
        )


def _awaited(job: Future[Any]) -> Future[Any]:
    if rank := rank_of_thread():
        rank.simulation.shared(_Work).unfinished[rank.rank].add(job)
    return job


class _Environment(dict[str, str]):
    """Becomes the environment of the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, ("import os; os.environ.update(variables)", {"variables": dict(self)})


def _prepare_child(prepare: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    """There is one fork server, and it has the environment of the first rank to need it."""
    return {**prepare(name), "environment": _Environment(os.environ)}


def _running_rank() -> Rank | None:
    """Return the rank that has the baton, if this is its own thread and it is not handing on."""
    rank = rank_of_thread()
    return (
        rank if rank and turn.owner is rank and threading.current_thread() is rank.thread else None
    )


def _rest(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (rank := _running_rank()) is None:
        return block(*args, **kwargs)
    with rank.resting():
        return block(*args, **kwargs)


def _rest_on_condition(block: Any, condition: threading.Condition, timeout: Any = None) -> Any:
    if (rank := _running_rank()) is None:
        return block(condition, timeout)
    with rank.resting(partial(_notify, condition)):
        return block(condition, timeout)


def _notify(condition: threading.Condition) -> None:
    if condition.acquire(timeout=_NAP_S):
        try:
            condition.notify_all()
        finally:
            condition.release()


def _sleep(sleep: Callable[[float], None], seconds: float, /) -> None:
    """Only the main thread is woken by Ctrl-C, so a rank sleeps in naps."""
    if (rank := _running_rank()) is None:
        return sleep(seconds)
    deadline = monotonic() + seconds
    with rank.resting():
        sleep(min(seconds, _NAP_S))
        while (left := deadline - monotonic()) > 0:
            sleep(min(left, _NAP_S))
    return None
