"""A text stream that says which rank wrote each line."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TextIO

_AFTER_LINE_END = re.compile(r"(?<=\n)|(?<=\r)(?!\n)")


class LabelledStream:
    """Starts each line with ``[rank N]``, and keeps the lines of different ranks apart.

    All ranks share one such stream, so that a logging handler that one of them creates labels
    the lines of the others correctly.
    """

    def __init__(self, target: TextIO, writer: Callable[[], int | None]) -> None:
        self._target = target
        self._writer = writer
        self._unwritten: dict[int, str] = {}
        self._owner_of_open_line: int | None = None

    def write(self, text: str) -> int:
        rank = self._writer()
        if rank is None:
            return self._target.write(text)
        *lines, rest = _AFTER_LINE_END.split(self._unwritten.pop(rank, "") + text)
        self._unwritten[rank] = rest
        for line in lines:
            self._emit(rank, line)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        rank = self._writer()
        if rank is not None:
            self._emit(rank, self._unwritten.pop(rank, ""))
        self._target.flush()

    def finish(self) -> None:
        """Write out the lines that ranks left unfinished."""
        for rank in sorted(self._unwritten):
            self._emit(rank, self._unwritten.pop(rank, ""))
        self._end_open_line()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def _emit(self, rank: int, text: str) -> None:
        if not text:
            return
        if self._owner_of_open_line != rank:
            self._end_open_line()
            text = f"[rank {rank}] {text}"
        self._target.write(text)
        self._owner_of_open_line = None if text.endswith(("\n", "\r")) else rank

    def _end_open_line(self) -> None:
        if self._owner_of_open_line is not None:
            self._target.write("\n")
            self._owner_of_open_line = None
