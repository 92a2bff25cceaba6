"""Which of a simulated rank's threads may communicate.

The rank's own thread has the voice, and gives it up while it rests in a wait that has a stand-in.
Nothing can hold it back when it wakes from any other wait, so there the voice is only borrowed, and
the run must end if it wakes too soon.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from globaltensor._world.watchdog import Position, Stillness, stillness_of, waits_for_thread

_AWAIT_VOICE_S = 3.0
_LOOK_EVERY_S = 0.005


class Voice:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._owner: threading.Thread | None = None
        self._among_others = threading.RLock()
        self._owner_speaks = False
        self._asleep: Stillness | None = None
        self._long_waits: set[Position] = set()

    def claim(self) -> None:
        """Make the calling thread the rank's own."""
        self._owner = threading.current_thread()
        self.lock.acquire()

    @contextlib.contextmanager
    def taken(self) -> Iterator[bool]:
        """Yield whether the calling thread has the voice in this block."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is self._owner:
                stack.callback(setattr, self, "_owner_speaks", self._owner_speaks)
                self._owner_speaks = True
                yield self._take(stack)
            elif self._among_others.acquire(timeout=_AWAIT_VOICE_S):
                stack.callback(self._among_others.release)
                yield bool(self._asleep) or self._take(stack)  # it may be borrowed further out
            else:
                yield False

    def has_woken(self) -> bool:
        """Return whether the rank's own thread has run while its voice was borrowed."""
        asleep = self._asleep
        return bool(asleep) and stillness_of(self._owner) != asleep and self._asleep is asleep

    def _take(self, stack: contextlib.ExitStack) -> bool:
        deadline, last, looks = time.monotonic() + _AWAIT_VOICE_S, None, 0
        while not self.lock.acquire(timeout=_LOOK_EVERY_S):
            is_late = time.monotonic() > deadline
            is_endless = self._owner is not None and waits_for_thread(self._owner)
            now = None if self._owner_speaks else stillness_of(self._owner)
            last, looks = now, looks + 1 if now == last else 0
            # A short wait, as for a disk, may be followed by a rest.
            if now and looks > 1 and (is_endless or is_late or now.position in self._long_waits):
                self._long_waits.add(now.position)
                self._asleep = now
                stack.callback(setattr, self, "_asleep", None)
                return True
            if is_late:
                return False
        stack.callback(self.lock.release)
        return True
