"""Ranks as threads that pass a baton: one runs at a time, until it must wait or is done.

The lowest rank that can run is always next, so runs are repeatable, and when none can run the
deadlock is known at once.
"""

import contextlib
import heapq
import operator
import queue
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar, cast

import torch

from globaltensor._naming import public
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
from globaltensor._world.interface import Intent, Note, Receive, Send, World
from globaltensor._world.output import LabelledStream
from globaltensor._world.rank_state import RankState
from globaltensor._world.watchdog import Watchdog, interrupt, position_of

Result = TypeVar("Result")

MOST_RANKS = 1024
_SAMPLE_EVERY_S = 0.1
_UNWIND_GRACE_S = 1.0
_outermost = threading.Lock()


class Stopped(BaseException):
    """Unwinds a rank because the run is over. ``except Exception`` does not catch it."""


@public("globaltensor.simulate")
def simulate(fn: Callable[[], Result], world_size: int = 2) -> list[Result]:
    """Call ``fn()`` once on each of ``world_size`` simulated ranks."""
    if not callable(fn):
        raise TypeError(f"simulate needs a function to call on each rank, not {fn!r}.")
    if isinstance(world_size, bool) or not hasattr(world_size, "__index__"):
        raise TypeError(f"world_size must be an integer, not {world_size!r}.")
    if not 1 <= world_size <= MOST_RANKS:
        raise ValueError(f"A simulation has 1 to {MOST_RANKS} ranks, not {world_size}.")
    nested = current.this_thread.world is not None
    if not nested and not _outermost.acquire(blocking=False):
        raise RuntimeError(
            "Another thread is already inside simulate. Ranks borrow the process's output and "
            "random generators, so run one simulation after the other."
        )
    try:
        return _Simulation(fn, operator.index(world_size)).run()
    finally:
        if not nested:
            _outermost.release()


@dataclass
class _Meeting:
    """One exchange, from the first member's arrival until the last one has left."""

    brought: dict[int, Any] = field(default_factory=dict)
    result: Any = None
    error: str = ""


def _deliver(parcels: list[tuple[int, Iterable[Send], Iterable[Receive]]]) -> None:
    """Every member is paused, so data can go straight from its source to its destination."""
    sent: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
    with torch.inference_mode():  # a buffer may come from a rank that is in that mode
        for sender, sends, _ in parcels:
            for send in sends:
                for receiver in send.receivers:
                    sent[sender, receiver].append(send.data)
        for receiver, _, receives in parcels:
            for receive in receives:
                receive.buffer.copy_(sent[receive.sender, receiver].pop(0))


class _Rank(World):
    def __init__(self, simulation: "_Simulation", rank: int, size: int, state: RankState) -> None:
        super().__init__(rank, size, local_rank=rank)
        self.simulation = simulation
        self.state = state
        self.thread: threading.Thread | None = None
        self.baton: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.waiting: tuple[Intent, FrameType] | None = None
        self.finished = False

    def transfer(
        self,
        intent: Intent,
        members: tuple[int, ...],
        device: torch.device,
        sends: Iterable[Send],
        receives: Iterable[Receive],
    ) -> None:
        self.simulation.meet(self, intent, members, (self.rank, sends, receives), _deliver)

    def share(
        self, intent: Intent, note: Note, members: tuple[int, ...] | None = None
    ) -> tuple[Note, ...]:
        return self.simulation.meet(self, intent, members or self.simulation.everyone, note, tuple)

    def doing(self) -> Waiting | str:
        if self.waiting:
            return Waiting(self.waiting[0], user_line(self.waiting[1]))
        return FINISHED if self.finished else "has not started"


class _Simulation:
    """Only the baton's holder changes this object, until the run is aborted."""

    def __init__(self, fn: Callable[[], Any], size: int) -> None:
        self.everyone = tuple(range(size))
        self._fn = fn
        self._caller_state = RankState.capture()
        self._streams = [LabelledStream(s, self._running_rank) for s in (sys.stdout, sys.stderr)]
        state = self._caller_state._replace(stdout=self._streams[0], stderr=self._streams[1])
        self._ranks = [_Rank(self, rank, size, state) for rank in self.everyone]
        self._runnable = list(self.everyone)
        self._meetings: dict[tuple[Intent, tuple[int, ...]], _Meeting] = {}
        self._holder: _Rank | None = None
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
            self._caller_state.restore()
            for rank in self._ranks:
                rank.is_over = True
            for stream in self._streams:
                stream.finish()
        # Global tensors refer to their rank, so keeping these would make reference cycles.
        results, failure, self._results, self._failure = self._results, self._failure, {}, None
        if failure is not None:
            raise failure
        return [results[rank] for rank in self.everyone]

    def meet(
        self,
        rank: _Rank,
        intent: Intent,
        members: tuple[int, ...],
        brought: Any,
        combine: Callable[[list[Any]], Result],
    ) -> Result:
        """Pause ``rank`` until every member has come with the same intent. The last combines."""
        self._stop_if_over()
        if is_profiling() and len(members) > 1:
            raise RuntimeError(
                "Simulated ranks cannot communicate while torch's profiler runs, as torch crashes "
                "if another rank starts one too. Use --backend processes, or globaltensor.record()."
            )
        meeting = self._meetings.setdefault((intent, members), _Meeting())
        if len(meeting.brought) + 1 == len(members):
            meeting.result = combine([meeting.brought.get(member, brought) for member in members])
        meeting.brought[rank.rank] = brought
        if len(meeting.brought) == len(members):
            self._resume(self._meetings.pop((intent, members)))
        rank.waiting = intent, sys._getframe(1)
        rank.state = RankState.capture()
        try:
            self._pass_baton()
            self._await_baton(rank)
        finally:
            rank.waiting = None
        self._stop_if_over()
        if meeting.error:
            raise OutOfStepError(meeting.error)
        return cast(Result, meeting.result)

    def _running_rank(self) -> int | None:
        return self._holder.rank if self._holder else None

    def _stop_if_over(self) -> None:
        if self._failure is not None or self._aborted:
            raise Stopped

    def _resume(self, meeting: _Meeting) -> None:
        while meeting.brought:
            heapq.heappush(self._runnable, meeting.brought.popitem()[0])

    def _pass_baton(self) -> None:
        if self._aborted:
            return
        if not self._runnable and self._meetings:
            error = out_of_step({rank.rank: rank.doing() for rank in self._ranks})
            while self._meetings:
                _, meeting = self._meetings.popitem()
                meeting.error = error
                self._resume(meeting)
        if not self._runnable:
            self._over.set()
            return
        rank = self._ranks[heapq.heappop(self._runnable)]
        rank.baton.put(None)
        if rank.thread is None:
            name = f"rank {rank.rank}"
            rank.thread = threading.Thread(target=self._main, args=[rank], name=name, daemon=True)
            rank.thread.start()

    def _await_baton(self, rank: _Rank) -> None:
        rank.baton.get()
        if self._aborted:
            raise Stopped
        self._turn += 1
        self._holder = current.baton_holder = rank
        rank.state.restore()

    def _main(self, rank: _Rank) -> None:
        current.this_thread.world = rank
        # Backward for a GPU would run on one thread for all ranks, which the first to wait blocks.
        torch.autograd.set_multithreading_enabled(False)
        with contextlib.suppress(Stopped):  # an abort may strike anywhere
            try:
                self._await_baton(rank)
                self._stop_if_over()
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

    def _fail(self, rank: _Rank, error: BaseException) -> None:
        """Keep the first error, and let each paused rank unwind in its turn."""
        if self._failure is None:
            error.add_note(f"Raised on rank {rank.rank} of {rank.size}.")
            self._failure = error
        else:
            also = "".join(traceback.format_exception_only(error)).strip()
            self._failure.add_note(f"While it was being stopped, rank {rank.rank} raised {also}")
        self._meetings.clear()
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
