"""A rank's standard streams and its debugger, which all lead to the audience."""

import bdb
import io
import operator
import os
import pdb
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TextIO

from globaltensor._live.audience import Audience


class Link:
    """The way to the audience. Simulated ranks share one, as they share their logging handlers."""

    def __init__(
        self,
        audience: Audience,
        speaker: Callable[[], int | None],
        call: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> None:
        """``call`` runs a function that waits for the user."""
        self.audience, self._call = audience, call
        self._speaker, self._pid, self._stderr = speaker, os.getpid(), sys.stderr
        self._debuggers: dict[int, Debugger] = {}
        self._streams = (
            _Input(self),
            _Output(self, is_error=False, like=io.TextIOWrapper(_Bytes(self), "utf-8")),
            _Output(self, is_error=True, like=sys.stderr),
        )

    def install(self) -> None:
        """Make these the streams of the calling rank."""
        sys.stdin, sys.stdout, sys.stderr = self._streams

    def rank(self) -> int | None:
        """Return None in a forked child, and in code that has outlived its rank."""
        return self._speaker() if os.getpid() == self._pid else None

    def write(self, text: str, is_error: bool) -> None:
        if (rank := self.rank()) is None:
            self._stderr.write(text)
        else:
            self.audience.write(rank, text, is_error)

    def ask(self, rank: int, text: str, is_debugger: bool) -> str:
        line: str | None = self._call(lambda: self.audience.ask(rank, text, is_debugger))
        if line is None:
            raise KeyboardInterrupt
        return line

    def set_trace(self, *, header: str | None = None) -> None:
        """Stands in for ``pdb.set_trace``, which ``breakpoint()`` calls."""
        if (rank := self.rank()) is not None:
            debugger = self._debuggers[rank] = Debugger(rank, self)
            if header is not None:
                debugger.message(header)
            debugger.set_trace(caller := sys._getframe(1))
            debugger.set_next(caller)  # and not in whatever the rest of its line calls

    def stop_stepping(self, rank: int) -> None:
        if debugger := self._debuggers.pop(rank, None):
            debugger.set_continue()


class Debugger(pdb.Pdb):
    def __init__(self, rank: int, link: Link) -> None:
        self._rank, self._audience = rank, link.audience
        talk = self._dialogue = _Dialogue(lambda text: link.ask(rank, text, True))
        super().__init__(stdin=talk, stdout=talk, skip=["globaltensor.*", "bdb"], nosigint=True)
        self.prompt = f"(Pdb rank {rank}) "
        self.reset()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        try:
            super().interaction(frame, traceback)
        finally:
            self._audience.leave_debugger(self._rank, self._dialogue.unsaid(), self.quitting)
        if self.quitting:
            raise bdb.BdbQuit


class _Dialogue(io.StringIO):
    """What is written is shown when a line is asked for."""

    def __init__(self, ask: Callable[[str], str]) -> None:
        super().__init__()
        self._ask = ask

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        return self._ask(self.unsaid())

    def unsaid(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text


class _Output:
    def __init__(self, link: Link, is_error: bool, like: TextIO) -> None:
        self._link, self._is_error, self._like = link, is_error, like

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._link.write(str(text), self._is_error)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._like, name)


class _Bytes(io.BytesIO):
    """The buffer of standard output."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def write(self, data: Any, /) -> int:
        self._link.write(bytes(data).decode(errors="replace"), is_error=False)
        return len(data)


class _Input(io.TextIOBase):
    def __init__(self, link: Link) -> None:
        self._link = link

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        rank = self._link.rank()
        return "" if rank is None else self._link.ask(rank, "", False)

    def read(self, size: int | None = -1, /) -> str:
        return "".join(iter(self.readline, ""))

    def close(self) -> None:
        """``exit()`` calls this, and one rank's must not end the input of the others."""
