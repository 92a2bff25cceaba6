"""Which world the calling code belongs to."""

import os
import sys
import threading
import warnings
from collections.abc import Iterable
from functools import cache
from types import FrameType

import torch

from globaltensor._world.errors import child_cannot_communicate, is_programs, is_users
from globaltensor._world.interface import Intent, Note, Receive, Send, World
from globaltensor._world.processes import ProcessWorld
from globaltensor._world.rendezvous import find_parents_seat, find_seat


class _Alone(World):
    """The world of a program that nothing launched: one rank."""

    def transfer(
        self,
        intent: Intent,
        members: tuple[int, ...],
        device: torch.device,
        sends: Iterable[Send],
        receives: Iterable[Receive],
    ) -> None:
        raise AssertionError("a plan never sends data from a rank to itself")

    def share(
        self, intent: Intent, note: Note, members: tuple[int, ...] | None = None
    ) -> tuple[Note, ...]:
        return (note,)

    def _announce(self, intent: Intent, note: Note) -> Note:
        return note


class _Child(World):
    """The world of a worker process, which knows its parent's rank but cannot speak for it."""

    def transfer(self, intent: Intent, *_: object, **__: object) -> None:
        raise child_cannot_communicate(self.rank, intent)

    def share(
        self, intent: Intent, note: Note, members: tuple[int, ...] | None = None
    ) -> tuple[Note, ...]:
        raise child_cannot_communicate(self.rank, intent)

    def _announce(self, intent: Intent, note: Note) -> Note:
        raise child_cannot_communicate(self.rank, intent)


class _ThisThread(threading.local):
    world: World | None = None


_child = cache(_Child)
_ALONE = _Alone(rank=0, size=1, local_rank=0)
this_thread = _ThisThread()
# The simulated rank that is running. Threads that belong to no rank act on its behalf.
baton_holder: World | None = None
_this_process: World | None = None
_joining = threading.Lock()


def current_world() -> World:
    """Return the calling rank's world."""
    return this_thread.world or baton_holder or _this_process or _join_job()


def count_nodes() -> int:
    """Return on how many machines the launcher says that the world runs."""
    world = current_world()
    if not isinstance(world, ProcessWorld | _Child):
        return 1
    on_each = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    return int(os.environ.get("GROUP_WORLD_SIZE", -(-world.size // on_each)))


def in_dry_run() -> bool:
    """Unlike :func:`current_world`, this never joins a job."""
    return this_thread.world is not None and this_thread.world.is_dry


def check_not_importing(name: str = "", spares_libraries: bool = False) -> None:
    """Simulated ranks share imported modules, so a rank kept in one would be wrong for the rest.

    Code that merely copies the environment does not ask for the rank: it has to ``name`` it.
    """
    world = this_thread.world or baton_holder
    if world is None or world.is_over or world.size == 1:
        return
    importer = innermost_import()
    asker = importer and sys._getframe(1)
    while asker and not is_users(asker):
        asker = None if asker is importer else asker.f_back
    if not asker or (name and name not in asker.f_code.co_consts):
        return
    message = (
        "A module asks for its rank while it is imported, but simulated ranks share "
        "imported modules. Ask inside a function, or use --backend processes."
    )
    # The user cannot mend an installed library, which may want the rank only for its log.
    if is_programs(asker) or not spares_libraries:
        raise RuntimeError(message)
    warnings.warn_explicit(message, RuntimeWarning, asker.f_code.co_filename, asker.f_lineno)


def innermost_import() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != "<frozen importlib._bootstrap>":
        frame = frame.f_back
    return frame


def _join_job() -> World:
    # Being alone is never remembered, as the program may yet initialise a process group.
    global _this_process
    if parents := find_parents_seat():
        return _child(*parents)
    seat = find_seat()
    if seat is None or seat.size == 1:
        return _ALONE
    with _joining:
        _this_process = _this_process or ProcessWorld(seat)
    return _this_process
