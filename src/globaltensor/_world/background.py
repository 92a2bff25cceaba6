"""Threads that wait in a backend, where a wait cannot be interrupted and may never end."""

import threading
import time
from collections.abc import Callable, Iterable
from weakref import WeakSet

from globaltensor._torch_private import hidden_from_profiler

_threads: WeakSet[threading.Thread] = WeakSet()
_starting = threading.Lock()


def in_background(job: Callable[[], object], name: str) -> threading.Thread:
    # Torch's profiler can watch all threads, and writes to freed memory if a transfer outlasts it.
    thread = threading.Thread(target=hidden_from_profiler()(job), name=name, daemon=True)
    with _starting:
        thread.start()
        _threads.add(thread)
    return thread


def join(threads: Iterable[threading.Thread], patience: float) -> None:
    deadline = time.monotonic() + patience
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def join_all(patience: float) -> None:
    """A thread that wakes inside a backend while Python exits aborts the process."""
    with _starting:
        threads = list(_threads)
    join(threads, patience)
