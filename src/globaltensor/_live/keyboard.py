"""Where the prompt's lines come from: a terminal with history and completion, or a pipe."""

import contextlib
import select
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

_HISTORY_LENGTH = 1000


class Keyboard:
    def __init__(self) -> None:
        self.is_terminal = sys.stdin.isatty()
        self.has_more = False
        """Whether more input was already waiting behind the last line, as when it is pasted."""
        self.is_pasted = False
        """Whether the last line has come together with the one before."""
        self._put_back = ""
        # Without a buffer, `select` knows of all that has not been read.
        self._pipe = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
        self._encoding = sys.stdin.encoding

    def read(self, prompt: str) -> str:
        """Return a line with its end, or an empty string at the end of input."""
        if line := self._put_back:
            self._put_back = ""
            return line
        self.is_pasted, self.has_more = self.has_more or not self.is_terminal, False
        if self.is_terminal:
            line = read_line(prompt)
        else:
            line = self._pipe.readline().decode(self._encoding, "replace").removeprefix("\ufeff")
        self.has_more = bool(select.select([self._pipe], [], [], 0)[0])
        return line

    def put_back(self, line: str) -> None:
        self._put_back = line

    def answer(self, question: str) -> str:
        """Read a line for a rank. A pipe gets no prompts, but it does get these questions."""
        if not self.is_terminal:
            print(question, flush=True)
        return self.read(question)


def read_line(prompt: str) -> str:
    try:
        return f"{input(prompt)}\n"
    except EOFError:
        print()
        return ""


def unless_ctrl_c(read: Callable[[str], str], prompt: str) -> str | None:
    """Read a line for a rank. Ctrl-C is then for that rank alone, and gives None."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return read(prompt)
    except KeyboardInterrupt:
        print()
        return None
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def line_editing(complete: Callable[[str], list[str]]) -> Iterator[None]:
    """In this block ``input`` has history, which is kept in a file, and completes on Tab."""
    import readline  # importing it changes how `input` works

    matches: list[str] = []

    def next_match(text: str, index: int) -> str | None:
        if index == 0:
            matches[:] = complete(text) if text else ["    "]
        return matches[index] if index < len(matches) else None

    readline.set_completer(next_match)
    is_libedit = "libedit" in (readline.__doc__ or "")
    readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")
    readline.set_history_length(_HISTORY_LENGTH)
    history = Path.home() / ".globaltensor_history"
    with contextlib.suppress(OSError):
        readline.read_history_file(history)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            readline.write_history_file(history)
