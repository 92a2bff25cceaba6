"""Whoever has given the ranks their statements, and hears what those do."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class Outcome(NamedTuple):
    """How one statement ended on one rank."""

    rank: int
    exception: str = ""
    """The type, message and notes, as at the end of a traceback."""
    stack: str = ""
    """The whole traceback."""


class Audience(ABC):
    """Simulated ranks call these methods themselves, and processes through their pool."""

    @abstractmethod
    def write(self, rank: int, text: str, is_error: bool) -> None:
        """Take what a rank has written to its standard output, or its standard error."""

    @abstractmethod
    def ended(self, outcome: Outcome, position: int) -> bool:
        """Hear of the end of a statement, and return whether to stop there in the debugger."""

    @abstractmethod
    def ask(self, rank: int, text: str, is_debugger: bool) -> str | None:
        """Show ``text``, and return a line. It is empty at the end of input, None for Ctrl-C."""

    @abstractmethod
    def leave_debugger(self, rank: int, text: str, quits: bool) -> None:
        """Show the debugger's last words. Other ranks are not heard between its first and these."""

    def deadline(self) -> float | None:
        """Return the ``time.monotonic()`` at which to give up on processes."""
        return None
