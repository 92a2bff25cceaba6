"""What the rest of the package needs from a set of ranks."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from globaltensor._world.debuggers import is_in_debugger

Note = TypeVar("Note")
Collective = Literal["all-reduce", "reduce-scatter", "all-gather", "all-to-all"]

_DEFAULT_TIMEOUT_S = 1800.0
# Ranks that will go on after Ctrl-C get this long to stop together, at an exchange among all.
STOP_TOGETHER_WITHIN_S = 1.0
# Rank 0 gets this many announcements ahead of a rank, at most. A generator's state has 5 KB.
MOST_AHEAD = 4096


class Intent(NamedTuple):
    """What a rank believes an exchange is for. Data moves only between ranks that agree."""

    action: str
    detail: str = ""
    fingerprint: int = 0

    def __str__(self) -> str:
        return f"{self.action} {self.detail}".rstrip()


class Send(NamedTuple):
    receivers: Sequence[int]
    data: torch.Tensor


class Receive(NamedTuple):
    sender: int
    buffer: torch.Tensor


class World(ABC):
    """One rank's handle on all of the ranks."""

    # True for the one rank of a dry run. Its tensors have no data, and the other ranks do not run.
    is_dry = False

    def __init__(self, rank: int, size: int, local_rank: int) -> None:
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        # Counts the global tensors that are built from local data. Each takes the count as its
        # fingerprint, since their pieces differ by rank.
        self.serial = 0
        # True for a simulated rank whose run has returned. Its tensors can only be looked at.
        self.is_over = False
        # True for a simulated rank that waits for the next statement of a prompt or a notebook.
        self.is_idle = False
        # The tools that are watching this rank's work.
        self.observers: tuple[Any, ...] = ()
        # The meshes made for DTensors. They are kept, as each has process groups of its own.
        self.meshes: dict[Any, Any] = {}

    def is_halted(self) -> bool:
        """Return whether the program stands still, so that no other rank would answer this one."""
        return self.is_over or self.is_idle or is_in_debugger()

    @abstractmethod
    def transfer(
        self,
        intent: Intent,
        members: tuple[int, ...],
        device: torch.device,
        sends: Iterable[Send],
        receives: Iterable[Receive],
    ) -> None:
        """Wait for every member, then fill each buffer with the next data that its sender sends."""

    @abstractmethod
    def share(
        self, intent: Intent, note: Note, members: tuple[int, ...] | None = None
    ) -> tuple[Note, ...]:
        """Wait for the members, or the whole world, and return each one's small, immutable note."""

    def announce(self, intent: Intent, note: Note) -> Note:
        """Return rank 0's small, immutable note. Every rank calls this, and waits for rank 0 alone.

        Rank 0 puts off its own wait for a rank until their next exchange, until it is
        ``MOST_AHEAD`` of that rank, or until :meth:`settle`. That is where it learns of a mistake.
        """
        note, has_ctrl_c = self._announce(intent, (note, self._is_ctrl_c_due()))
        if has_ctrl_c:
            self.share(intent, None)
        return note

    def settle(self) -> None:  # noqa: B027 (a rank that is alone has nothing to settle)
        """On rank 0, wait for every rank to come to all that has been announced."""

    @abstractmethod
    def _announce(self, intent: Intent, note: Note) -> Note: ...

    def _is_ctrl_c_due(self) -> bool:
        """Return whether the next exchange among all would end in a KeyboardInterrupt."""
        return False

    def offers(self, kind: Collective, members: tuple[int, ...], data: torch.Tensor) -> bool:
        """Return whether :meth:`collective` is the way to move such data. All members agree."""
        return False

    def collective(
        self,
        intent: Intent,
        members: tuple[int, ...],
        kind: Collective,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        """Run the backend's own collective. Each list has one tensor, or one for each member."""
        raise NotImplementedError


def timeout_seconds() -> float:
    """Return how long ranks wait for one that is merely slow."""
    text = os.environ.get("GLOBALTENSOR_TIMEOUT", "")
    try:
        seconds = float(text or _DEFAULT_TIMEOUT_S)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise ValueError(
            f"GLOBALTENSOR_TIMEOUT must be a positive number of seconds, not {text!r}."
        )
    return seconds
