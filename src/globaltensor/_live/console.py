"""The audience of a prompt or a notebook, which shows the ranks' output as a page does."""

import contextlib
import math
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from globaltensor._live.audience import Audience, Outcome
from globaltensor._live.keyboard import unless_ctrl_c
from globaltensor._live.notation import grouped, merged
from globaltensor._world.output import LabelledStream

# Only at its end is it known whether a statement's output is shared, but a long one must speak.
HOLD_S = 3.0
_TICK_S = 0.1


@dataclass
class _Piece:
    """A line, or something with a ``show`` method."""

    content: Any
    written: float
    is_whole: bool = True


class Console(Audience):
    """It serves one task, inside :meth:`listening`."""

    def __init__(self, size: int, read: Callable[[str], str], hold: float = HOLD_S) -> None:
        """``read`` shows a prompt and returns a line, or an empty string at the end of input."""
        self.failures: list[Outcome] = []
        self.lines_shown = 0
        self._input_is_refused = False
        self._read, self._hold = read, hold
        self._stdout, self._streams = sys.stdout, (sys.stdin, sys.stdout, sys.stderr)
        self._erring_rank = 0
        self._stderr = LabelledStream(sys.stderr, lambda: self._erring_rank)
        self._errors: deque[tuple[int, str]] = deque()
        self._positions = [0] * size
        # By statement, and then by rank.
        self._held: dict[int, list[list[_Piece]]] = defaultdict(lambda: [[] for _ in range(size)])
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Show output when it is overdue, and the rest at the end of the block."""
        is_over = threading.Event()

        def tick() -> None:
            while not is_over.wait(_TICK_S):
                self._show(written_before=time.monotonic() - self._hold)

        threading.Thread(target=tick, name="console", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
            self._show()
            self._stderr.finish()

    def write(self, rank: int, text: str, is_error: bool = False) -> None:
        if is_error:
            self._errors.append((rank, text))
            return
        with self._lock:
            pieces, now = self._held[self._positions[rank]][rank], time.monotonic()
            *lines, rest = (self._take_unfinished(rank) + text).split("\n")
            pieces += [_Piece(line, now) for line in lines]
            if rest:
                pieces.append(_Piece(rest, now, is_whole=False))

    def display(self, rank: int, content: object) -> None:
        """Take output that is not text. It is shared if it is equal on all ranks."""
        with self._lock:
            self._held[self._positions[rank]][rank].append(_Piece(content, time.monotonic()))

    def write_tracebacks(self) -> None:
        for outcome in self.failures:
            with self._lock:
                begun = self._take_unfinished(outcome.rank)
                self.write(outcome.rank, f"{begun}\n{outcome.stack}" if begun else outcome.stack)

    def ended(self, outcome: Outcome, position: int) -> bool:
        if outcome.exception:
            self.failures.append(outcome)
        else:
            with self._lock:
                begun = self._take_unfinished(outcome.rank)
                self._positions[outcome.rank] = position + 1
                self.write(outcome.rank, begun)
        return False

    def ask(self, rank: int, text: str, is_debugger: bool) -> str | None:
        if self._input_is_refused and not is_debugger:
            return None
        with self._lock:
            if not is_debugger:
                text = f"[rank {rank}] {self._take_unfinished(rank)}"
            self._show(written_before=math.inf)
        said, _, prompt = text.rpartition("\n")
        self._say([said] if said else [])
        # While a simulated rank runs the streams are its own, and `input` needs the real ones.
        own = sys.stdin, sys.stdout, sys.stderr
        sys.stdin, sys.stdout, sys.stderr = self._streams
        try:
            line = unless_ctrl_c(self._read, prompt)
        finally:
            sys.stdin, sys.stdout, sys.stderr = own
        self._input_is_refused |= line is None and not is_debugger
        return line

    def leave_debugger(self, rank: int, text: str, quits: bool) -> None:
        self._say(text.splitlines())

    def _take_unfinished(self, rank: int) -> str:
        pieces = self._held[self._positions[rank]][rank]
        return str(pieces.pop().content) if pieces and not pieces[-1].is_whole else ""

    def _show(self, written_before: float | None = None) -> None:
        with self._lock:
            while self._errors:
                self._erring_rank, text = self._errors.popleft()
                self._stderr.write(text)
                self._stderr.flush()
            for position in sorted(self._held):
                held = self._held[position]
                for counts in _batches(held, written_before):
                    batch = [
                        [x.content for x in own[:n]] for own, n in zip(held, counts, strict=True)
                    ]
                    for own, count in zip(held, counts, strict=True):
                        del own[:count]
                    self._show_batch(batch)

    def _show_batch(self, batch: list[list[Any]]) -> None:
        """Text and other output are merged apart, so a shared picture is always drawn once."""
        while any(batch):
            is_text = any(isinstance(own[0], str) for own in batch if own)
            runs = [list(takewhile(lambda x: isinstance(x, str) == is_text, own)) for own in batch]  # noqa: B023
            batch = [own[len(run) :] for own, run in zip(batch, runs, strict=True)]
            if is_text:
                self._say(merged(runs))
                continue
            for label, run in grouped(runs):
                self._say([label.rstrip()] if label and run else [])
                for content in run:
                    content.show()

    def _say(self, lines: list[str]) -> None:
        if lines:
            self.lines_shown += len(lines)
            self._stdout.write("".join(f"{line}\n" for line in lines))
            self._stdout.flush()


def _batches(held: list[list[_Piece]], written_before: float | None) -> Iterator[list[int]]:
    """Yield how many pieces to take from each rank: all, or those that have been held too long."""
    if written_before is None:
        yield [len(own) for own in held]
        return

    def is_due(piece: _Piece) -> bool:
        return piece.is_whole and piece.written < written_before

    def is_shared(pieces: tuple[_Piece, ...]) -> bool:
        alike = all(x.is_whole and x.content == pieces[0].content for x in pieces)
        return alike and any(map(is_due, pieces))

    yield [len(list(takewhile(is_shared, zip(*held, strict=False))))] * len(held)
    # A picture waits for the other ranks, however long they take.
    yield [
        len(list(takewhile(lambda x: is_due(x) and isinstance(x.content, str), own)))
        for own in held
    ]
