"""Comparing what one rank did with the part of the expected output that is meant for it."""

import difflib
import doctest
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from globaltensor._gate.examples import Example, Transcript
from globaltensor._gate.flags import IGNORE_WANT
from globaltensor._gate.running import Observation
from globaltensor._live.notation import LABEL, labelled_ranks, lines_of

# Nobody can see them, and editors add and strip them.
_TRAILING_BLANKS = re.compile(r"(?<![ \t])[ \t]+$", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last):\n"
_EXPECTED_EXCEPTION = re.compile(
    r"(?P<printed>.*?)^Traceback \(most recent call last\):[ \t]*\n"
    r"(?P<stack>.*?)(?:^(?P<exception>\w.*)|\Z)",
    re.MULTILINE | re.DOTALL,
)
_WORD = re.compile(r"\.\.\.|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Judge:
    """Decides whether the ranks have done what a transcript says."""

    transcript: Transcript
    world_size: int
    flags: int = doctest.ELLIPSIS
    checker: doctest.OutputChecker = field(default_factory=doctest.OutputChecker)

    def is_right(self, seen: Observation) -> bool:
        example = self.transcript.examples[seen.position]
        if seen.cut_short:
            return False
        # Shared output may itself have labels: those of a simulation inside the example.
        if self._matches(example.expected, seen):
            return True
        return not self.flaw_in_labels(example) and self._matches(_own(example, seen.rank), seen)

    def is_broken(self, seen: Observation) -> bool:
        """Return whether more is wrong than the text, so that what follows cannot be trusted."""
        own = _own(self.transcript.examples[seen.position], seen.rank)
        is_unexpected = seen.exception and not _EXPECTED_EXCEPTION.match(own)
        return bool(seen.cut_short or is_unexpected) and not self.is_right(seen)

    def flaw_in_labels(self, example: Example) -> str:
        lines = lines_of(example.expected)
        labels = [label for line in lines if (label := LABEL.match(line))]
        if 0 < len(labels) < len(lines):
            return "Where ranks differ, every line of the output must start with [rank N].\n"
        spans = [span for label in labels for span in labelled_ranks(label)]
        if not all(spans):
            return "A range of ranks must begin with the lower one, as in [ranks 0-2].\n"
        if (highest := max((span[-1] for span in spans), default=0)) >= self.world_size:
            return (
                f"Output is expected from rank {highest}, which does not exist.\n"
                f'To run on more ranks, begin with ">>> # ranks: {highest + 1}".\n'
            )
        return ""

    def corrected(self, position: int, observations: Iterable[Observation]) -> list[list[str]]:
        """Return the lines that each rank should have below an example. What is true stays."""
        example = self.transcript.examples[position]
        texts = [_own(example, rank) for rank in range(self.world_size)]
        heard = {seen.rank: seen for seen in observations if seen.position == position}
        for rank, seen in heard.items():
            if not self._matches(texts[rank], seen):
                actual = _as_written(seen, texts[rank])
                elided = self._with_ellipses(texts[rank], actual, seen)
                texts[rank] = elided if self._matches(elided, seen) else actual
        if example.skip_if or example.only_if:  # a rank that has left it out has no say
            distinct = {texts[rank] for rank in heard}
            rest = distinct.pop() if len(distinct) == 1 else ""
            texts = [text if rank in heard else rest for rank, text in enumerate(texts)]
        return [[line if line.strip() else "<BLANKLINE>" for line in lines_of(x)] for x in texts]

    def _with_ellipses(self, expected: str, actual: str, seen: Observation) -> str:
        if "..." not in expected:
            return actual
        old, new, kept = _WORD.findall(expected), _WORD.findall(actual), ""
        for _, *bounds in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            before, now = "".join(old[slice(*bounds[:2])]), "".join(new[slice(*bounds[2:])])
            kept += before if "..." in before and self._same(before, now, seen) else now
        return kept

    def _flags_of(self, seen: Observation) -> int:
        example = self.transcript.examples[seen.position]
        return (self.flags | example.flags_on) & ~example.flags_off

    def _matches(self, expected: str, seen: Observation) -> bool:
        if not seen.exception:
            return bool(self._flags_of(seen) & IGNORE_WANT) or self._same(
                expected, seen.printed, seen
            )
        parts = _EXPECTED_EXCEPTION.match(expected)
        if not parts or not parts["exception"]:
            return False
        # As in doctest, what was printed before an exception may be left out.
        if parts["printed"] and not self._same(parts["printed"], seen.printed, seen):
            return False
        if self._flags_of(seen) & doctest.IGNORE_EXCEPTION_DETAIL:
            return self._same(_type_name(parts["exception"]), _type_name(seen.exception), seen)
        return self._same(parts["exception"], seen.exception, seen)

    def _same(self, expected: str, actual: str, seen: Observation) -> bool:
        expected, actual = _TRAILING_BLANKS.sub("", expected), _TRAILING_BLANKS.sub("", actual)
        if "\t" in expected or "\t" in actual:  # a tab has no one width
            expected, actual = (re.sub(r"[ \t]+", " ", text) for text in (expected, actual))
        return self.checker.check_output(expected, actual, self._flags_of(seen))


def _own(example: Example, rank: int) -> str:
    """Return the lines that have this rank's label, or none."""
    own = ""
    for line in lines_of(example.expected):
        if not (label := LABEL.match(line)):
            own += f"{line}\n"
        elif any(rank in span for span in labelled_ranks(label)):
            own += f"{line[label.end() :]}\n"
    return own


def _as_written(seen: Observation, before: str) -> str:
    if not seen.exception:
        return seen.printed
    parts = _EXPECTED_EXCEPTION.match(before)
    return seen.printed + _TRACEBACK + (parts["stack"] if parts else "") + seen.exception


def _type_name(exception: str) -> str:
    return re.split(r"[:\n]", exception)[0].rpartition(".")[2]
