"""Which world the calling code belongs to."""

import threading
from collections.abc import Iterable

from globaltensor._world.interface import Intent, Note, Receive, Send, World


class _Alone(World):
    """The world of a program that nothing launched: one rank."""

    def transfer(
        self,
        intent: Intent,
        members: tuple[int, ...],
        sends: Iterable[Send],
        receives: Iterable[Receive],
    ) -> None:
        raise AssertionError("a plan never sends data from a rank to itself")

    def share(self, intent: Intent, note: Note) -> tuple[Note, ...]:
        return (note,)


class _ThisThread(threading.local):
    world: World | None = None


_ALONE = _Alone(rank=0, size=1, local_rank=0)
this_thread = _ThisThread()
# The simulated rank that is running. Threads that a rank starts act on its behalf.
baton_holder: World | None = None


def current_world() -> World:
    """Return the calling rank's world."""
    return this_thread.world or baton_holder or _ALONE
