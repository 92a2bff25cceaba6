"""What the rest of the package needs from a set of ranks."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

Note = TypeVar("Note")

_DEFAULT_TIMEOUT_S = 1800.0


class Intent(NamedTuple):
    """What a rank believes an exchange is for. Data moves only between ranks that agree."""

    action: str
    detail: str = ""
    fingerprint: int = 0

    def __str__(self) -> str:
        return f"{self.action} {self.detail}".rstrip()


class Send(NamedTuple):
    key: int
    receivers: Sequence[int]
    data: torch.Tensor


class Receive(NamedTuple):
    key: int
    sender: int
    buffer: torch.Tensor


class World(ABC):
    """One rank's handle on all of the ranks."""

    def __init__(self, rank: int, size: int, local_rank: int) -> None:
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        # Counts the global tensors that are built from local data. Each takes the count as its
        # fingerprint, since their pieces differ by rank.
        self.serial = 0
        # True for a simulated rank whose run has returned. Its tensors can only be looked at.
        self.is_over = False
        # The tools that are watching this rank's work.
        self.observers: tuple[Any, ...] = ()

    @abstractmethod
    def transfer(
        self,
        intent: Intent,
        members: tuple[int, ...],
        sends: Iterable[Send],
        receives: Iterable[Receive],
    ) -> None:
        """Wait for every member, then fill each buffer with the data sent under its key.

        Both iterables are in order of key.
        """

    @abstractmethod
    def share(self, intent: Intent, note: Note) -> tuple[Note, ...]:
        """Wait for the whole world and return each rank's note, which is small and immutable."""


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
