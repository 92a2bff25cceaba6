"""``globaltensor repl``: each statement that is typed runs on every rank."""

import contextlib
import linecache
import math
import re
import sys
from functools import partial
from typing import Any

from globaltensor._launch.processes import refuse_windows
from globaltensor._live.console import HOLD_S, Console
from globaltensor._live.interpreter import Interpreter, Statement
from globaltensor._live.keyboard import Keyboard, line_editing
from globaltensor._live.notation import LABEL, continues, has_code, is_unfinished, read_marker
from globaltensor._live.pool import ranks_of
from globaltensor._live.ranks import AFRESH, RanksLost, Task

_PASTED_PROMPT = re.compile(r"[ \t\xa0]*(>>>|\.\.\.)(?: |$|(?=\t))")


class Prompt:
    def __init__(self, size: int, backend: str) -> None:
        refuse_windows("The prompt")
        self._backend, self._ranks = backend, ranks_of(size, backend)
        self._keyboard = Keyboard()
        self._source, self._count = "", 0
        self._is_in_example = False
        # A pasted example's output is taken to be no longer than what it has printed here.
        self._lines_to_drop = 0

    def interact(self) -> None:
        """Run statements until the input ends, or until all ranks raise ``SystemExit``."""
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._ranks.close())
            if self._keyboard.is_terminal:
                self._greet()
                stack.enter_context(line_editing(self._complete))
            while True:
                try:
                    if not (line := self._keyboard.read("... " if self._source else ">>> ")):
                        return self._run_source()
                    if not self._take(line.rstrip("\r\n")):
                        self._keyboard.put_back(line)  # the statement may read it as its input
                        self._run_source()
                except KeyboardInterrupt:
                    self._source = ""
                    self._keyboard.put_back("")
                    print("\nKeyboardInterrupt", flush=True)

    def _greet(self) -> None:
        size = self._ranks.size
        print(f"Each statement runs on {size} rank{'s' * (size > 1)} ({self._backend}).", end=" ")
        print("Ctrl-D leaves.")

    def _take(self, line: str) -> bool:
        """Return False if the line only shows that the statement before it has ended.

        So unlike at Python's prompt, a pasted block needs no empty line after it.
        """
        begun = f"{self._source.rstrip()}\n"
        is_open = is_unfinished(f"{begun}\n")  # in brackets or a string, or without a body
        prompt = None if is_open and not self._is_in_example else _PASTED_PROMPT.match(line)
        if prompt and prompt[1] == "..." and self._is_in_example and not self._lines_to_drop:
            self._add(line[prompt.end() :])
            return True
        code = line[prompt.end() :] if prompt and prompt[1] == ">>>" else line
        may_be_output = code == line and self._is_in_example and self._keyboard.is_pasted
        is_over = (may_be_output and not is_open) or not continues(begun, code)
        if self._source and code.strip() and is_over:
            return False
        if may_be_output and line.strip() and (self._lines_to_drop or LABEL.match(line.strip())):
            self._lines_to_drop = max(0, self._lines_to_drop - 1)
        else:
            self._is_in_example = code != line
            self._add(code)
        return True

    def _add(self, line: str) -> None:
        self._lines_to_drop = 0
        if not self._source and not has_code(line):
            self._obey_marker(line.strip())
            return
        self._source += f"{line}\n"
        ending = "\n" if line.strip() else "\n\n"
        is_gap_in_paste = not line.strip() and self._keyboard.has_more
        if not is_gap_in_paste and not is_unfinished(self._source.rstrip(" \t\n") + ending):
            self._run_source()

    def _obey_marker(self, comment: str) -> None:
        try:
            if (marker := read_marker(comment)) is None:
                return
            backend = marker if isinstance(marker, str) else self._backend
            ranks = ranks_of(marker if isinstance(marker, int) else self._ranks.size, backend)
        except ValueError as error:
            print(error, file=sys.stderr)
            return
        self._ranks.close()
        self._backend, self._ranks = backend, ranks
        if self._keyboard.is_terminal:
            self._greet()

    def _run_source(self) -> None:
        if not self._source:
            return
        self._count += 1
        statement, self._source = Statement(self._source, f"<stdin-{self._count}>"), ""
        self._lines_to_drop = sys.maxsize  # in case of Ctrl-C
        # What a pipe gets must not depend on the speed of the machine.
        hold = HOLD_S if self._keyboard.is_terminal else math.inf
        console = Console(self._ranks.size, self._keyboard.answer, hold)
        with console.listening():
            exits = self._run(partial(_execute, statement), console)
            if exits and all(exits):
                raise exits[0]
            console.write_tracebacks()
        self._lines_to_drop = console.lines_shown

    def _complete(self, text: str) -> list[str]:
        unheard = Console(self._ranks.size, self._keyboard.answer)
        return next(iter(self._run(partial(_completions, text), unheard)), [])

    def _run(self, task: Task[Any], console: Console) -> list[Any]:
        try:
            return self._ranks.run(task, console)
        except RanksLost as loss:
            print(loss.in_full(), file=sys.stderr)
            return []
        finally:
            if not self._ranks.are_up:
                print(AFRESH, file=sys.stderr)


def _execute(statement: Statement, interpreter: Interpreter) -> SystemExit | None:
    if "" not in sys.path:
        sys.path.insert(0, "")
    lines = str(statement.code).splitlines(keepends=True)
    linecache.cache[statement.filename] = (0, None, lines, statement.filename)
    error = interpreter.execute(statement)
    interpreter.report(statement, 0, error)
    if isinstance(error, SystemExit):
        return SystemExit(error.code if isinstance(error.code, int | None) else str(error.code))
    return None


def _completions(text: str, interpreter: Interpreter) -> list[str]:
    from rlcompleter import Completer  # importing it changes how `input` works

    completer = Completer(interpreter.namespace)
    # Every rank looks, as an attribute may be computed. That can fail in any way.
    with contextlib.suppress(Exception):
        return completer.attr_matches(text) if "." in text else completer.global_matches(text)
    return []
