"""Notices a simulated rank that holds the baton and will never pass it on."""

import ast
import concurrent.futures.thread
import ctypes
import gc
import linecache
import multiprocessing
import platform
import sys
import threading
import time
from collections.abc import Collection
from functools import lru_cache
from itertools import islice
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from globaltensor._world.errors import IF_ONLY_SLOW, user_line
from globaltensor._world.interface import timeout_seconds

_LOCK_PATIENCE_S = 3.0
# A thread that waits for a lock uses no processor time, however often it is seen on one line.
_IDLE_PROCESSOR_SHARE = 0.25
_IDLE_WORKER = concurrent.futures.thread._worker.__code__
_FOR_PROCESSES = str(Path(multiprocessing.__file__).parent)
_TASKS = "/proc/self/task"
_FUTEX, _FUTEX_PRIVATE = {"x86_64": "202", "aarch64": "98"}, 128


class Position(NamedTuple):
    """Where a thread is. A frame would keep its tensors alive, and autograd counts references."""

    code: CodeType
    offset: int
    path: str
    line: str
    native_id: int | None


class Stillness(NamedTuple):
    """Two of these are equal only if the thread has not run in between."""

    position: Position
    processor_time: int


class Watchdog:
    """Judges the running rank from samples that the supervising thread takes."""

    def __init__(self) -> None:
        self._timeout = timeout_seconds()
        self._background = {thread for thread in threading.enumerate() if thread.daemon}
        self._turn, self._turn_began = -1, 0.0
        self._position: Position | None = None
        self._still_since, self._processor_time = 0.0, 0.0

    def is_standstill(self, ours: Collection[threading.Thread | None]) -> bool:
        """Return whether it is certain that each thread waits for another."""
        threads = (set(threading.enumerate()) - self._background) | set(filter(None, ours))
        others = [x for x in threads if x.is_alive() and x is not threading.current_thread()]
        before = list(map(stillness_of, others))
        return all(map(waits_for_thread, others)) and before == list(map(stillness_of, others))

    def verdict(
        self, turn: int, position: Position, ours: Collection[threading.Thread | None]
    ) -> tuple[str, str] | None:
        """Return what is wrong and a way out, or None while waiting longer could help."""
        now = time.monotonic()
        if turn != self._turn:
            self._turn, self._turn_began, self._position = turn, now, None
        # A thread of the rank's own may release the lock, and end before the rank has woken.
        helpers = set(threading.enumerate()) - self._background - set(ours)
        if position != self._position or not all(map(_is_blocked, helpers)):
            self._position = position
            self._still_since, self._processor_time = now, time.process_time()
        still = now - self._still_since
        idle = time.process_time() - self._processor_time < _IDLE_PROCESSOR_SHARE * still
        if still > _LOCK_PATIENCE_S and idle and _acquires_lock(position):
            return (
                "is blocked on a Python lock that only a paused rank could release",
                "Simulated ranks take turns, so they cannot wait for each other on a lock, nor for "
                "each other's threads. Do not communicate while holding one: not while a module is "
                "being imported, nor in a functools.cached_property. Or use --backend processes.",
            )
        if now - self._turn_began > self._timeout:
            return (
                f"has kept the others waiting for {self._timeout:g} seconds",
                f"{IF_ONLY_SLOW} If it polls for another rank's work, use --backend processes.",
            )
        return None


def _is_blocked(thread: threading.Thread) -> bool:
    """Return whether it is certain that only another thread can make this one go on."""
    position = position_of(thread)
    return position is not None and (position.code is _IDLE_WORKER or bool(_by_source(position)))


def _acquires_lock(position: Position) -> bool:
    """Return whether this is in ``with lock:`` or in ``lock.acquire()`` without a timeout."""
    verdict = _by_source(position)
    return _kernel_sees_lock(position.native_id) if verdict is None else verdict


def _by_source(position: Position) -> bool | None:
    if position.path.startswith(_FOR_PROCESSES):
        return False  # another process may release it
    span = next(islice(position.code.co_positions(), max(position.offset, 0) // 2, None))
    try:
        return _source_acquires_lock(position.path, span)
    except SystemError:  # Python 3.11 can fail to parse while another thread does; ask again later
        return None


@lru_cache(maxsize=64)
def _source_acquires_lock(path: str, span: tuple[int | None, ...]) -> bool | None:
    """Return None if the source does not tell. Unlike bytecode, it is the same in every Python."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:
        return None

    def is_here(node: Any) -> bool:
        # A call of a method may be said to begin at the method's name.
        begins_before = (node.lineno, node.col_offset) <= (span[0] or 0, span[2] or 0)
        return begins_before and (node.end_lineno, node.end_col_offset) == (span[1], span[3])

    for node in ast.walk(tree):
        if isinstance(node, ast.With):
            if is_here(node) and (span[0], span[2]) == (node.lineno, node.col_offset):
                return True
            for item in node.items:
                if is_here(item.context_expr):  # a call may be under way, or be over
                    return None if isinstance(item.context_expr, ast.Call) else True
        elif isinstance(node, ast.Call) and is_here(node):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
            is_endless = all(ast.unparse(each) in ("True", "-1") for each in arguments)
            if name.endswith(("acquire", "_enter", "__enter__")):
                return is_endless or None
            return False
    return None


def waits_for_thread(thread: threading.Thread) -> bool:
    return _kernel_sees_lock(thread.native_id)


def stillness_of(thread: threading.Thread | None) -> Stillness | None:
    if (position := position_of(thread)) is None:
        return None
    try:
        return Stillness(
            position, int(Path(f"{_TASKS}/{position.native_id}/schedstat").read_text().split()[0])
        )
    except OSError:  # only Linux tells
        return Stillness(position, 0)


def _kernel_sees_lock(native_id: int | None) -> bool:
    """Return whether Linux has the thread in a wait with no timeout, which a thread must end."""
    try:
        number, _, operation, _, timeout, *_ = (
            Path(f"{_TASKS}/{native_id}/syscall").read_text().split()
        )
    except (OSError, ValueError):
        return False
    is_futex = number == _FUTEX.get(platform.machine())
    return is_futex and bool(int(operation, 16) & _FUTEX_PRIVATE) and int(timeout, 16) == 0


def position_of(thread: threading.Thread | None) -> Position | None:
    """Return where a thread is, if it is running."""
    # On Python 3.11, a garbage collection while another thread's frames are being looked at can
    # deadlock the interpreter, or let that thread leave the frames and so corrupt them.
    collects = gc.isenabled()
    gc.disable()
    try:
        frame = sys._current_frames().get(thread.ident) if thread and thread.ident else None
        if not (thread and frame):
            return None
        code, offset = frame.f_code, frame.f_lasti
        is_frozen = code.co_filename.startswith("<frozen ")
        path = frame.f_globals.get("__file__", "") if is_frozen else code.co_filename
        return Position(code, offset, path, user_line(frame), thread.native_id)
    finally:
        if collects:
            gc.enable()


def interrupt(thread: threading.Thread, error: type[BaseException]) -> None:
    """Raise ``error`` in another thread, as soon as that thread runs Python code."""
    if thread.ident is not None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident), ctypes.py_object(error)
        )
