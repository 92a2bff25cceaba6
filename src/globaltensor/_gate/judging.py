"""Comparing one rank's outcome with the part of the expected output that is meant for it."""

import difflib
import doctest
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from textwrap import indent

from globaltensor._gate.parsing import Example, Transcript
from globaltensor._gate.running import Outcome
from globaltensor._world.errors import name_ranks

_LABEL = re.compile(r"\[rank (\d+)\](?: |$)")
# Nobody can see them, and editors add and strip them.
_TRAILING_BLANKS = re.compile(r"(?<![ \t])[ \t]+$", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last):\n"
_EXPECTED_EXCEPTION = re.compile(
    r"(?P<printed>.*?)^Traceback \(most recent call last\):[ \t]*$.*?^(?P<exception>\w.*)",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Judge:
    """Decides whether outcomes are what a transcript says, and explains those that are not."""

    transcript: Transcript
    world_size: int
    flags: int = doctest.ELLIPSIS
    checker: doctest.OutputChecker = field(default_factory=doctest.OutputChecker)

    def complaint(self, outcome: Outcome) -> str:
        """Return what is wrong with ``outcome``, or an empty string."""
        if outcome.skipped is not None:
            return ""
        if outcome.cut_short:
            return f"{outcome.cut_short}\n"
        example = self.transcript.examples[outcome.position]
        flags = (self.flags | example.flags_on) & ~example.flags_off
        # Shared output may itself have labels: those of a simulation inside the example.
        if self._matches(example.expected, outcome, flags):
            return ""
        lines = example.expected.split("\n")[:-1]
        labels = [label for line in lines if (label := _LABEL.match(line))]
        if not labels:
            return _difference(example.expected, outcome)
        if len(labels) < len(lines):
            hint = "Where ranks differ, every line of the output must start with [rank N].\n"
            return _difference(example.expected, outcome) + hint
        if (highest := max(int(label[1]) for label in labels)) >= self.world_size:
            return (
                f"output is expected from rank {highest}, which does not exist.\n"
                f'To run on more ranks, begin with ">>> # ranks: {highest + 1}".\n'
            )
        own = "".join(
            f"{label.string[label.end() :]}\n" for label in labels if int(label[1]) == outcome.rank
        )
        return "" if self._matches(own, outcome, flags) else _difference(own, outcome)

    def reports(self, outcomes: Iterable[Outcome]) -> list[str]:
        """Return a report for each example that failed on any rank, in the order of the text."""
        failures: dict[int, dict[str, list[int]]] = {}
        for outcome in sorted(outcomes):
            if complaint := self.complaint(outcome):
                ranks = failures.setdefault(outcome.position, {}).setdefault(complaint, [])
                ranks.append(outcome.rank)
        return [
            self._report(self.transcript.examples[position], failures[position])
            for position in sorted(failures)
        ]

    def _report(self, example: Example, complaints: dict[str, list[int]]) -> str:
        failed = name_ranks(rank for ranks in complaints.values() for rank in ranks)
        heading = f"{self.transcript.path}:{example.line}: failed on {failed} of {self.world_size}"
        source = ">>> " + example.source.rstrip("\n").replace("\n", "\n... ")
        details = [f"{name_ranks(ranks)}: {text}" for text, ranks in complaints.items()]
        return "\n".join([heading, indent(source, "  | "), *details])

    def _matches(self, expected: str, outcome: Outcome, flags: int) -> bool:
        if not outcome.exception:
            return self._same(expected, outcome.printed, flags)
        parts = _EXPECTED_EXCEPTION.match(expected)
        # As in doctest, what was printed before an exception may be left out.
        if not parts or (
            parts["printed"] and not self._same(parts["printed"], outcome.printed, flags)
        ):
            return False
        if flags & doctest.IGNORE_EXCEPTION_DETAIL:
            return self._same(_type_name(parts["exception"]), _type_name(outcome.exception), flags)
        return self._same(parts["exception"], outcome.exception, flags)

    def _same(self, expected: str, actual: str, flags: int) -> bool:
        expected, actual = _TRAILING_BLANKS.sub("", expected), _TRAILING_BLANKS.sub("", actual)
        if "\t" in expected or "\t" in actual:  # a tab has no one width
            expected, actual = (re.sub(r"[ \t]+", " ", text) for text in (expected, actual))
        return self.checker.check_output(expected, actual, flags)


def _type_name(exception: str) -> str:
    return re.split(r"[:\n]", exception)[0].rpartition(".")[2]


def _difference(expected: str, outcome: Outcome) -> str:
    if outcome.exception and not _EXPECTED_EXCEPTION.match(expected):
        return "unexpected exception\n" + indent(outcome.stack, "    ")
    actual = outcome.printed + (_TRACEBACK + outcome.exception if outcome.exception else "")
    actual_lines = [line or "<BLANKLINE>" for line in actual.split("\n")[:-1]]
    changes = list(difflib.unified_diff(expected.split("\n")[:-1], actual_lines))[2:]
    shown = "".join(f"    {line[0]} {line[1:]}\n" for line in changes if not line.startswith("@@"))
    return "output differs (- expected, + actual)\n" + shown
