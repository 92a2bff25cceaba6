"""Notices a simulated rank that holds the baton and will never pass it on."""

import ctypes
import dis
import gc
import sys
import threading
import time
from collections.abc import Collection
from types import CodeType
from typing import NamedTuple

from globaltensor._world.errors import IF_ONLY_SLOW, user_line
from globaltensor._world.interface import timeout_seconds

_LOCK_PATIENCE_S = 3.0
# A thread that waits for a lock uses no processor time, however often it is seen on one line.
_IDLE_PROCESSOR_SHARE = 0.25
_CALL_PREPARATION = {"PRECALL", "PUSH_NULL", "CACHE"}


class Position(NamedTuple):
    """Where a thread is. A frame would keep its tensors alive, and autograd counts references."""

    code: CodeType
    offset: int
    line: str


class Watchdog:
    """Judges the running rank from samples that the supervising thread takes."""

    def __init__(self) -> None:
        self._timeout = timeout_seconds()
        self._background = {thread for thread in threading.enumerate() if thread.daemon}
        self._turn, self._turn_began = -1, 0.0
        self._position: Position | None = None
        self._still_since, self._processor_time = 0.0, 0.0

    def verdict(
        self, turn: int, position: Position, ours: Collection[threading.Thread | None]
    ) -> tuple[str, str] | None:
        """Return what is wrong and a way out, or None while waiting longer could help."""
        now = time.monotonic()
        if turn != self._turn:
            self._turn, self._turn_began, self._position = turn, now, None
        # A thread of the rank's own may release the lock, and end before the rank has woken.
        helpers = set(threading.enumerate()) - self._background - set(ours)
        if position != self._position or helpers:
            self._position = position
            self._still_since, self._processor_time = now, time.process_time()
        still = now - self._still_since
        idle = time.process_time() - self._processor_time < _IDLE_PROCESSOR_SHARE * still
        if still > _LOCK_PATIENCE_S and idle and _acquires_lock(position):
            return (
                "is blocked on a Python lock that only a paused rank could release",
                "Simulated ranks take turns, so they cannot wait for each other on a lock. "
                "Do not communicate while holding one: not while a module is being imported, "
                "nor in a functools.cached_property.",
            )
        if now - self._turn_began > self._timeout:
            return f"has kept the others waiting for {self._timeout:g} seconds", IF_ONLY_SLOW
        return None


def _acquires_lock(position: Position) -> bool:
    """Return whether this is in ``with lock:`` or in ``lock.acquire()`` without a timeout."""
    *earlier, current = (
        instruction
        for instruction in dis.get_instructions(position.code)
        if instruction.offset <= position.offset and instruction.opname not in _CALL_PREPARATION
    )
    # Python 3.11 may already run the callee while it prepares the call.
    callee = earlier[-1] if current.opname == "CALL" else current
    return current.opname == "BEFORE_WITH" or callee.argrepr.endswith(("acquire", "__enter__"))


def position_of(thread: threading.Thread | None) -> Position | None:
    """Return where a thread is, if it is running."""
    # On Python 3.11, a garbage collection while another thread's frames are being looked at can
    # deadlock the interpreter, or let that thread leave the frames and so corrupt them.
    collects = gc.isenabled()
    gc.disable()
    try:
        frame = sys._current_frames().get(thread.ident) if thread and thread.ident else None
        return Position(frame.f_code, frame.f_lasti, user_line(frame)) if frame else None
    finally:
        if collects:
            gc.enable()


def interrupt(thread: threading.Thread, error: type[BaseException]) -> None:
    """Raise ``error`` in another thread, as soon as that thread runs Python code."""
    if thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident), ctypes.py_object(error)
        )
