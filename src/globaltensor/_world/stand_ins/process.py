"""Calls that are about the whole process, when one simulated rank makes them."""

import operator
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from globaltensor._world.baton import RankThread, rank_of_thread
from globaltensor._world.patching import Patches


def apply(patches: Patches) -> None:
    patches.wrap(os, "_exit", _exit)
    patches.wrap(signal, "signal", _handle_signal)


def _exit(end_process: Callable[[int], NoReturn], status: int) -> NoReturn:
    if rank := rank_of_thread():
        rank.simulation.exit_at_once(rank, operator.index(status))
    end_process(status)


def _handle_signal(handle: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    # In a forked child, the rank's thread is the main one.
    if isinstance(thread, RankThread) and thread is not threading.main_thread():
        raise ValueError(
            "signal only works in main thread, and a simulated rank is another thread. Catch "
            "KeyboardInterrupt, or use --backend processes."
        )
    return handle(*args, **kwargs)
