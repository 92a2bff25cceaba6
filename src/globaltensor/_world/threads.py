"""The threads that simulated ranks start.

Such a thread runs freely, but the process's generators, settings and groups are those of one rank
at a time. So before it calls anything that uses them, it waits for the turn of its own rank.
"""

import os
import pickle
import random
import sys
import threading
import time
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from globaltensor._torch_private import DEVICE_START_UP
from globaltensor._world import current
from globaltensor._world.errors import is_users
from globaltensor._world.interface import World

# A call that lasts longer has read the settings long ago, or waits for something.
_FINISH_CALL_WITHIN_S = 2.0
_LET_GO_S = 0.001
_FILES = f"{Path(torch.__file__).parent}{os.sep}", warnings.simplefilter.__code__.co_filename
_NATIVE_MODULES = {"torch", "_pickle", "_warnings", "_posixsubprocess"}
_NATIVE_NAMES = {"fork", "forkpty", "system", "posix_spawn", "posix_spawnp", "chdir"}
_RELEASES = {"release", "__exit__"}
_PYTHON_GENERATOR = random.random.__self__  # type: ignore[attr-defined]
# A pickler looks functions up in `__main__`. The methods of a subclass name no native module.
_NATIVE_CLASSES = torch.Tensor, pickle.Pickler, pickle.Unpickler
# These take a lock that every rank needs, so a thread must not wait inside them.
_UNBROKEN = {"_find_and_load", "Handler.handle", *DEVICE_START_UP}


class _Turn:
    """Whose state the process has, and which threads are using it."""

    def __init__(self) -> None:
        self.owner: World | None = None
        # Ranks differ in their streams or their directory, which any line of a program may use.
        self.covers_all_code = False
        self.renew()

    def renew(self) -> None:
        self._changed = threading.Condition()
        self._users: set[int] = set()
        # By thread, the longest wait first.
        self.waiters: dict[int, World] = {}
        self._guest: int | None = None
        self.numpy_lock = threading.RLock()

    def give_to(self, owner: World | None) -> None:
        with self._changed:
            self.owner, self._guest = owner, None
            self._changed.notify_all()

    def take_away(self) -> None:
        """Return once no thread is using the state, which can then be changed."""
        with self._changed:
            self.owner = None
            if self._users:
                self._changed.wait_for(lambda: not self._users, _FINISH_CALL_WITHIN_S)
                self._users.clear()

    def lend_to(self, thread: int) -> None:
        """Let a waiting thread make one call, and hold it after that until :meth:`give_to`."""
        with self._changed:
            self._guest = thread
            self._users.add(thread)
            self._changed.notify_all()
            self.take_away()

    def use(self, rank: World) -> bool:
        """Return whether the thread has had to borrow another rank's turn."""
        me = threading.get_ident()
        if me not in self._users or not (self.owner is rank or self._guest == me):
            with self._changed:
                self.leave()
                self.waiters[me] = rank
                self._changed.wait_for(
                    lambda: self.owner is rank or rank.is_over or me in self._users
                )
                del self.waiters[me]
                if not rank.is_over:
                    self._users.add(me)
        return self._guest == me

    def leave(self) -> None:
        if (me := threading.get_ident()) in self._users:
            with self._changed:
                self._users.discard(me)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._guest != me)


turn = _Turn()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=turn.renew)


class _Minder:
    """The profile function of a rank's thread, as only that sees calls of native functions."""

    def __init__(self, rank: World, outlives_run: bool) -> None:
        self.rank = rank
        self._outlives_run = outlives_run
        self._unbroken: FrameType | None = None
        self.is_in_the_way = False

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if self._unbroken is not None:
            if event != "return" or frame is not self._unbroken:
                return
            self._unbroken = None
        running = frame.f_back if event == "return" else frame
        if _native_uses_state(function) if event == "c_call" else _uses_state(running):
            self.is_in_the_way |= turn.use(self.rank)
        else:
            turn.leave()
        if self.is_in_the_way and event == "c_return" and function.__name__ in _RELEASES:
            # Python's locks are not fair, so it could take this one again before any waiter.
            self.is_in_the_way = turn.owner is not self.rank
            time.sleep(_LET_GO_S)
        if self.rank.is_over:
            turn.leave()
            sys.setprofile(None)
            if self._outlives_run:
                current.this_thread.world = None
        elif event == "call" and frame.f_code.co_qualname in _UNBROKEN:
            self._unbroken = frame


def adopt(rank: World | None, outlives_run: bool) -> None:
    """Make the calling thread one of the rank's. One that outlives the run is then free again."""
    sys.setprofile(None)
    turn.leave()
    current.this_thread.world = rank
    if rank:
        sys.setprofile(_Minder(rank, outlives_run))


class Unminded:
    """In this block a rank's thread is not stopped. With ``in_turn``, it first waits for a turn."""

    def __init__(self, in_turn: bool) -> None:
        self._in_turn = in_turn
        self._minder: _Minder | None = None

    def __enter__(self) -> None:
        if isinstance(minder := sys.getprofile(), _Minder):
            self._minder = minder
            sys.setprofile(None)
            if self._in_turn:
                minder.is_in_the_way |= turn.use(minder.rank)
            else:
                turn.leave()

    def __exit__(self, *_: object) -> None:
        if self._minder:
            sys.setprofile(self._minder)


class _NumpyLock(threading.local):
    """A profile function does not see NumPy's draws, but each of them takes a lock."""

    def __init__(self) -> None:
        self._blocks: list[Unminded] = []

    def __enter__(self) -> None:
        self._blocks.append(block := Unminded(in_turn=True))
        block.__enter__()
        turn.numpy_lock.acquire()

    def __exit__(self, *_: object) -> None:
        turn.numpy_lock.release()
        self._blocks.pop().__exit__()


def set_numpy_generator(generator: Any, is_minded: bool = True) -> None:
    """Make this the bit generator behind the functions of ``np.random``."""
    install: Callable[[Any], None] = np.random.set_bit_generator  # type: ignore[attr-defined]
    lock = _NumpyLock() if is_minded else generator.lock
    install(SimpleNamespace(capsule=generator.capsule, lock=lock))
    np.random.mtrand._rand._bit_generator = generator


def _uses_state(frame: FrameType | None) -> bool:
    if frame is None:
        return False
    return _code_uses_state(frame.f_code) or (turn.covers_all_code and is_users(frame))


@lru_cache(maxsize=4096)
def _code_uses_state(code: CodeType) -> bool:
    return code.co_filename.startswith(_FILES) or code.co_qualname.startswith("_Environ.")


def _native_uses_state(function: Any) -> bool:
    owner, name = getattr(function, "__self__", None), function.__name__
    module = getattr(function, "__module__", None) or type(owner).__module__
    if module.partition(".")[0] in _NATIVE_MODULES:
        return bool(name != "wait")
    if module == "posix":
        return name in _NATIVE_NAMES
    is_output = name == "print" and turn.covers_all_code
    return is_output or owner is _PYTHON_GENERATOR or issubclass(type(owner), _NATIVE_CLASSES)
