"""A thread that waits for its rank's turn may hold a lock which the running rank needs.

So when no thread can go on, one that waits gets its rank's state for one call. It cannot release
the lock during that call, and so the running rank sleeps through it.
"""

import threading
import time
from collections.abc import Sequence
from typing import Protocol, cast

from globaltensor._world import current
from globaltensor._world.errors import woken_out_of_turn
from globaltensor._world.interface import World
from globaltensor._world.threads import turn
from globaltensor._world.voice import Voice
from globaltensor._world.watchdog import Stillness, Watchdog, stillness_of

_LOOK_EVERY_S = 0.005
_AFTER_LOAN_S = 0.0005
# A thread that loops for ever would keep the watchdog from seeing a real deadlock.
_LEND_FOR_S = 10.0


class _Rank(Protocol):
    rank: int
    thread: threading.Thread | None
    voice: Voice

    def suspend(self) -> None: ...

    def resume(self) -> None: ...


class Lender:
    """Belongs to the supervising thread."""

    def __init__(self, ranks: Sequence[_Rank], watchdog: Watchdog) -> None:
        self._ranks, self._watchdog = ranks, watchdog
        self._asleep: Stillness | None = None
        self._asleep_since = 0.0

    def serve(self, holder: _Rank | None) -> float | None:
        """Lend the turn if need be. While any thread waits, return how soon to look again."""
        if not (turn.waiters and holder):
            return None
        if (now := stillness_of(holder.thread)) != self._asleep:
            self._asleep, self._asleep_since = now, time.monotonic()
        elif time.monotonic() - self._asleep_since < _LEND_FOR_S and self._is_stuck(holder):
            for thread, world in turn.waiters.copy().items():
                if guest := next(
                    (rank for rank in self._ranks if cast(World, rank) is world), None
                ):
                    self._lend(holder, guest, thread)
                    return _AFTER_LOAN_S
        return _LOOK_EVERY_S

    def _is_stuck(self, holder: _Rank) -> bool:
        is_standstill = self._watchdog.is_standstill([rank.thread for rank in self._ranks])
        return is_standstill and turn.owner is cast(World, holder) and not self._has_woken(holder)

    def _has_woken(self, holder: _Rank) -> bool:
        return stillness_of(holder.thread) != self._asleep

    def _lend(self, holder: _Rank, guest: _Rank, thread: int) -> None:
        is_held_back = holder.voice.lock.acquire(blocking=False)
        turn.take_away()
        holder.suspend()
        try:
            _resume(guest)
            turn.lend_to(thread)
            guest.suspend()
            if not is_held_back and self._has_woken(holder):
                raise woken_out_of_turn(holder.rank)
        finally:
            _resume(holder)
            turn.give_to(cast(World, holder))
            if is_held_back:
                holder.voice.lock.release()


def _resume(rank: _Rank) -> None:
    own, current.this_thread.world = current.this_thread.world, cast(World, rank)
    try:
        rank.resume()
    finally:
        current.this_thread.world = own
