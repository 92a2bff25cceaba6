"""Running a transcript, and recording what each example did on each rank."""

import copy
import io
import linecache
import sys
from bdb import BdbQuit
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from globaltensor._gate.examples import Example, Transcript
from globaltensor._gate.flags import LEFT_OUT
from globaltensor._live.audience import Audience, Outcome
from globaltensor._live.interpreter import Interpreter, Statement
from globaltensor._world.output import LabelledStream


class Observation(NamedTuple):
    """What one example did on one rank."""

    rank: int
    position: int
    """The index of the example in its transcript."""
    printed: str = ""
    exception: str = ""
    stack: str = ""
    cut_short: str = ""
    """Why the example never came to its end."""


class Recorder(Audience):
    def __init__(self) -> None:
        self.observations: list[Observation] = []
        self._printed: dict[int, list[str]] = defaultdict(list)
        self._erring_rank = 0
        self.stderr = LabelledStream(sys.stderr, lambda: self._erring_rank)

    def write(self, rank: int, text: str, is_error: bool) -> None:
        if is_error:
            self._erring_rank = rank
            self.stderr.write(text)
        else:
            self._printed[rank].append(text)

    def ended(self, outcome: Outcome, position: int) -> bool:
        printed = "".join(self._printed.pop(outcome.rank, ()))
        # Expected output cannot show that its last line is unfinished.
        printed += "\n" if printed and not printed.endswith("\n") else ""
        self.observations.append(Observation(outcome.rank, position, printed, *outcome[1:]))
        return False

    def ask(self, rank: int, text: str, is_debugger: bool) -> str | None:
        return ""

    def leave_debugger(self, rank: int, text: str, quits: bool) -> None:
        """Nobody reads it."""


def run_transcript(
    transcript: Transcript,
    module: ModuleType | None,
    variables_by_rank: Sequence[Mapping[str, Any]],
    interpreter: Interpreter,
) -> str | None:
    """The task of one rank. If an example calls ``pytest.skip``, it returns the reason."""
    interpreter.namespace.update(vars(module) if module else {})
    interpreter.namespace.update(variables_by_rank[interpreter.rank])
    _register_sources(transcript)
    conditions: dict[str, bool] = {}
    reason, has_stopped = None, False
    for position, example in enumerate(transcript.examples):
        if example.flags_on & LEFT_OUT or (has_stopped and example.kind != "testcleanup"):
            continue
        filename = _filename(transcript, example)
        statement = Statement(example.source, filename, example.line, example.kind == "prompt")
        error = _evaluate_conditions(example, conditions, interpreter)
        if not error:
            is_wanted = all(conditions[each] for each in example.only_if)
            if not is_wanted or any(conditions[each] for each in example.skip_if):
                continue
            error = interpreter.execute(statement)
        if isinstance(error, KeyboardInterrupt):
            raise error
        if (pytest := sys.modules.get("pytest")) and isinstance(error, pytest.skip.Exception):
            reason, has_stopped = error.msg or "", True
            continue
        interpreter.report(statement, position, error)
        has_stopped |= isinstance(error, BdbQuit) or bool(error and example.kind == "testsetup")
    return reason


def copy_for_a_rank(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A sentinel has nothing but its identity, and a fixture of pytest's must be torn down."""
    shared = [x for x in variables.values() if type(x) is object or _is_pytests(x)]
    copies, memo = {}, {id(each): each for each in [*sys.modules.values(), *shared]}
    for name, value in variables.items():
        attempt = memo.copy()
        try:
            copies[name], memo = copy.deepcopy(value, attempt), attempt
        except Exception:
            copies[name] = value  # such as an open file or a lock, of which there is only one
    return copies


def _is_pytests(value: object) -> bool:
    return type(value).__module__.startswith("_pytest.")


def _evaluate_conditions(
    example: Example, conditions: dict[str, bool], interpreter: Interpreter
) -> BaseException | None:
    """Each is evaluated once, so that a block cannot change its own condition half way."""
    for text in (*example.skip_if, *example.only_if):
        if text not in conditions:
            statement = Statement(f"__skip__ = bool({text}\n)", f"<:skipif: {text}>")
            if error := interpreter.execute(statement):
                return error
            conditions[text] = interpreter.namespace.pop("__skip__")
    return None


def _filename(transcript: Transcript, example: Example) -> str:
    return f"<doctest {example.path or transcript.path}>"


def _register_sources(transcript: Transcript) -> None:
    """Give tracebacks and ``inspect`` the code without prompts, at its real line numbers."""
    files: dict[str, list[str]] = defaultdict(list)
    for example in transcript.examples:
        lines, own = files[_filename(transcript, example)], io.StringIO(example.source).readlines()
        lines += ["\n"] * (example.line - 1 - len(lines))
        lines[example.line - 1 : example.line - 1 + len(own)] = own
    for filename, lines in files.items():
        linecache.cache[filename] = (0, None, lines, filename)
