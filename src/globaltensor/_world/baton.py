"""Ranks as threads that pass a baton: one runs at a time, until it must wait or is done.

The lowest rank that can run is always next, so runs are repeatable, and when none can run the
deadlock is known at once.
"""

import contextlib
import heapq
import queue
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, TypeVar, cast

import torch

from globaltensor._torch_private import is_profiling
from globaltensor._world import current
from globaltensor._world.errors import (
    FINISHED,
    OutOfStepError,
    Waiting,
    describe,
    out_of_step,
    per_rank,
    user_line,
)
from globaltensor._world.interface import Intent, World, timeout_seconds
from globaltensor._world.output import LabelledStream
from globaltensor._world.rank_state import LibraryState, RankState, Variable
from globaltensor._world.watchdog import Watchdog, interrupt, position_of

Result = TypeVar("Result")

_SAMPLE_EVERY_S = 0.1
_UNWIND_GRACE_S = 1.0


class Stopped(BaseException):
    """Unwinds a rank because the run is over. ``except Exception`` does not catch it."""


@dataclass(eq=False)
class Awaited:
    """Something that ranks can wait for, until :meth:`Simulation.end` is called on it."""

    is_over: bool = False
    error: str = ""
    waiters: list[int] = field(default_factory=list)


class Wait(NamedTuple):
    awaited: Awaited
    intent: Intent
    # A frame's line is only looked up for an error.
    place: FrameType | str


class Rank(World):
    """One simulated rank's turns. A subclass says how it communicates."""

    def __init__(self, simulation: "Simulation", rank: int, size: int, state: RankState) -> None:
        super().__init__(rank, size, local_rank=rank)
        self.simulation = simulation
        self.state = state
        self.libraries = simulation.callers_libraries.at_start(rank, size)
        self.thread: threading.Thread | None = None
        self.baton: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.waiting: Wait | None = None
        self.finished = False

    def resume(self) -> None:
        """Put this rank's copy of the process's state in place."""
        self.state.restore()
        self.libraries.restore()

    def wait(self, awaited: Awaited, intent: Intent, line: str = "") -> None:
        """Let the other ranks run until ``awaited`` is over, and raise its error if it has one."""
        if not awaited.is_over:
            self.check_turn(intent)
            self.simulation.catch_up()
        if not awaited.is_over:
            awaited.waiters.append(self.rank)
            self.simulation.pause(self, Wait(awaited, intent, line or sys._getframe(1)))
        if awaited.error:
            raise OutOfStepError(awaited.error)

    def give_way(self) -> None:
        """For a rank that polls: let the other ranks run until none of them can."""
        self.check_turn(intent := Intent("polling"))
        self.wait(self.simulation.lull(), intent)

    def check_turn(self, action: object) -> None:
        """Raise unless this rank may communicate now."""
        self.simulation.stop_if_over()
        if self.is_over or current.baton_holder is not self or self.waiting:
            raise RuntimeError(
                f"{action} is for simulated rank {self.rank}, which is not running. Only the rank "
                "that made a process group can use it, and from one thread at a time. For threads "
                "that communicate in the background, use --backend processes."
            )
        if is_profiling() and self.size > 1:
            raise RuntimeError(
                "Simulated ranks cannot communicate while torch's profiler runs, as torch crashes "
                "if another rank starts one too. Use --backend processes, or globaltensor.record()."
            )

    def doing(self) -> Waiting | str:
        if not self.waiting:
            return FINISHED if self.finished else "has not started"
        _, intent, place = self.waiting
        return Waiting(intent, place if isinstance(place, str) else user_line(place))


def calling_rank() -> Rank:
    """Return the simulated rank on whose behalf the calling code runs."""
    own = current.this_thread.world
    rank = own if isinstance(own, Rank) else current.baton_holder
    if not isinstance(rank, Rank):
        raise RuntimeError("This belongs to a simulation that has ended.")
    return rank


class Simulation:
    """Only the baton's holder changes this object, until the run is aborted."""

    def __init__(
        self,
        fn: Callable[[], Any],
        size: int,
        rank_class: type[Rank],
        variables: Sequence[Variable],
    ) -> None:
        self.everyone = tuple(range(size))
        # What ranks have begun and others have yet to join. A deadlock drops all of it.
        self.unmatched: dict[Hashable, Any] = {}
        self._fn = fn
        self._callers_state = RankState.capture()
        self.callers_libraries = LibraryState.capture(variables)
        self._streams = [LabelledStream(s, self._running_rank) for s in (sys.stdout, sys.stderr)]
        state = self._callers_state._replace(stdout=self._streams[0], stderr=self._streams[1])
        self._ranks = [rank_class(self, rank, size, state) for rank in self.everyone]
        self._runnable = list(self.everyone)
        self._postponed: deque[Callable[[], None]] = deque()
        self._lulls: deque[Awaited] = deque()
        self._only_polling_since: float | None = None
        self._shared: dict[Callable[[], Any], Any] = {}
        self._holder: Rank | None = None
        self._turn = 0
        self._results: dict[int, Any] = {}
        self._failure: BaseException | None = None
        self._aborted = False
        self._over = threading.Event()

    def run(self) -> list[Any]:
        """Run every rank, supervising from the calling thread."""
        outer_holder = current.baton_holder
        watchdog = Watchdog()
        try:
            self._pass_baton()
            while not self._over.wait(_SAMPLE_EVERY_S):
                self._check_progress(watchdog)
        except BaseException:
            self._abort()
            raise
        finally:
            self._join_threads()
            current.baton_holder, self._holder = outer_holder, None
            self._callers_state.restore()
            self.callers_libraries.restore()
            for rank in self._ranks:
                rank.is_over = True
                rank.libraries = self.callers_libraries  # the rank's groups refer to the rank
            self.unmatched.clear()
            self._shared.clear()
            for stream in self._streams:
                stream.finish()
        # Global tensors refer to their rank, so keeping these would make reference cycles.
        results, failure, self._results, self._failure = self._results, self._failure, {}, None
        if failure is not None:
            raise failure
        return [results[rank] for rank in self.everyone]

    def shared(self, make: Callable[[], Result]) -> Result:
        """Return the one ``make()`` of this simulation."""
        if make not in self._shared:
            self._shared[make] = make()
        return cast(Result, self._shared[make])

    def postpone(self, job: Callable[[], None]) -> None:
        """Run a job once the running rank waits for anything."""
        self._postponed.append(job)

    def catch_up(self) -> None:
        while self._postponed:
            self._postponed.popleft()()

    def pause(self, rank: Rank, wait: Wait) -> None:
        """Hand the baton on, and return when the rank has it again."""
        rank.waiting = wait
        rank.state = RankState.capture()
        rank.libraries = LibraryState.capture(rank.libraries.variables)
        try:
            self._pass_baton()
            self._await_baton(rank)
        finally:
            rank.waiting = None
        self.stop_if_over()

    def end(self, awaited: Awaited, error: str = "") -> None:
        """Let the ranks that wait for this run again."""
        self._only_polling_since = None
        awaited.is_over, awaited.error = True, error
        while awaited.waiters and self._failure is None:  # a failure has woken every rank
            heapq.heappush(self._runnable, awaited.waiters.pop())

    def lull(self) -> Awaited:
        """Return something that ends when no rank can run."""
        self._lulls.append(Awaited())
        return self._lulls[-1]

    def stop_if_over(self) -> None:
        if self._failure is not None or self._aborted:
            raise Stopped

    def _running_rank(self) -> int | None:
        return self._holder.rank if self._holder else None

    def _pass_baton(self) -> None:
        if self._aborted:
            return
        if not self._runnable and self._lulls:
            since = self._only_polling_since or time.monotonic()
            if time.monotonic() - since < timeout_seconds():
                self.end(self._lulls.popleft())
                self._only_polling_since = since
        if not self._runnable and (waits := [x.waiting for x in self._ranks if x.waiting]):
            error = out_of_step({rank.rank: rank.doing() for rank in self._ranks})
            self.unmatched.clear()
            self._lulls.clear()
            for wait in waits:
                self.end(wait.awaited, error)
        if not self._runnable:
            self._over.set()
            return
        rank = self._ranks[heapq.heappop(self._runnable)]
        rank.baton.put(None)
        if rank.thread is None:
            name = f"rank {rank.rank}"
            rank.thread = threading.Thread(target=self._main, args=[rank], name=name, daemon=True)
            rank.thread.start()

    def _await_baton(self, rank: Rank) -> None:
        rank.baton.get()
        if self._aborted:
            raise Stopped
        self._turn += 1
        self._holder = current.baton_holder = rank
        rank.resume()

    def _main(self, rank: Rank) -> None:
        current.this_thread.world = rank
        # Backward for a GPU would run on one thread for all ranks, which the first to wait blocks.
        torch.autograd.set_multithreading_enabled(False)
        with contextlib.suppress(Stopped):  # an abort may strike anywhere
            try:
                self._await_baton(rank)
                self.stop_if_over()
                self._results[rank.rank] = self._fn()
            except Stopped:
                pass
            except BaseException as error:
                self._fail(rank, error)
            rank.finished = True
            try:
                self._pass_baton()
            except RuntimeError as error:  # the system refused another thread
                self._fail(rank, error)
                self._abort()

    def _fail(self, rank: Rank, error: BaseException) -> None:
        """Keep the first error, and let each paused rank unwind in its turn."""
        if self._failure is None:
            error.add_note(f"Raised on rank {rank.rank} of {rank.size}.")
            self._failure = error
        else:
            also = "".join(traceback.format_exception_only(error)).strip()
            self._failure.add_note(f"While it was being stopped, rank {rank.rank} raised {also}")
        self.unmatched.clear()
        self._lulls.clear()
        self._runnable = [other.rank for other in self._ranks if other.waiting]

    def _check_progress(self, watchdog: Watchdog) -> None:
        holder = self._holder
        if holder is None or holder.waiting or (position := position_of(holder.thread)) is None:
            return
        if all(rank.finished for rank in self._ranks if rank is not holder):
            return
        threads = [threading.current_thread(), *(rank.thread for rank in self._ranks)]
        if verdict := watchdog.verdict(self._turn, position, threads):
            problem, way_out = verdict
            doing = describe({rank.rank: rank.doing() for rank in self._ranks})
            doing[holder.rank] = f"stuck at {position.line}"
            stuck = OutOfStepError(per_rank(f"Rank {holder.rank} {problem}.", doing, way_out))
            raise stuck from self._failure

    def _abort(self) -> None:
        """Stop all ranks at once, without the help of the baton's holder."""
        self._aborted = True
        if self._holder and self._holder.thread and not self._holder.finished:
            interrupt(self._holder.thread, Stopped)
        for rank in self._ranks:
            rank.baton.put(None)
        self._over.set()

    def _join_threads(self) -> None:
        # A rank inside a long system call stops when that returns; the caller need not wait.
        deadline = time.monotonic() + _UNWIND_GRACE_S
        for rank in self._ranks:
            if rank.thread and rank.thread.is_alive():
                rank.thread.join(max(0.0, deadline - time.monotonic()))
