"""A simulated rank ends its script as a process does: it joins its threads, and runs ``atexit``."""

import atexit
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from globaltensor._world.baton import calling_rank, rank_of_thread
from globaltensor._world.current import innermost_import
from globaltensor._world.errors import is_programs
from globaltensor._world.patching import Patches, caller
from globaltensor._world.stand_ins.concurrency import finish_work

_handlers: dict[object, list[tuple[Any, Callable[[], object]]]] = defaultdict(list)


@contextmanager
def own_exit_handlers() -> Iterator[None]:
    """In this block, what a rank's program gives to ``atexit`` is kept for that rank's end."""
    with Patches() as patches:
        patches.callback(_handlers.clear)
        patches.wrap(atexit, "register", _register)
        patches.wrap(atexit, "unregister", _unregister)
        yield


@contextmanager
def ending_as_a_process() -> Iterator[None]:
    rank = calling_rank()
    handlers = _handlers[rank]
    try:
        yield
        finish_work(rank)
    finally:
        while handlers:
            function, call = handlers.pop()
            try:
                call()
            except (Exception, SystemExit):
                print(f"Exception ignored in atexit callback: {function!r}", file=sys.stderr)
                traceback.print_exc()


def _register(register: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # A module or a library registers once for all ranks, and so must wait for the last.
    is_own = is_programs(caller()) and not innermost_import()
    if not (is_own and callable(function) and (rank := rank_of_thread()) in _handlers):
        return register(function, *args, **kwargs)
    _handlers[rank].append((function, partial(function, *args, **kwargs)))
    return function


def _unregister(unregister: Callable[[Any], None], function: Any, /) -> None:
    handlers = _handlers.get(rank_of_thread(), [])
    handlers[:] = [each for each in handlers if each[0] != function]
    unregister(function)
