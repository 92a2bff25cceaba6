"""The report of an example that has failed."""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from textwrap import indent

from globaltensor._gate.judging import Judge
from globaltensor._gate.running import Observation
from globaltensor._live.notation import lines_of, merged
from globaltensor._world.errors import name_ranks


def reports(judge: Judge, observations: Sequence[Observation]) -> dict[int, str]:
    """Return a report for each example that failed on any rank, by its position."""
    wrong = defaultdict(list)
    for seen in sorted(observations):
        if not judge.is_right(seen):
            wrong[seen.position].append(seen)
    return {at: _report(judge, wrong[at], observations) for at in sorted(wrong)}


def _report(judge: Judge, wrong: list[Observation], observations: Sequence[Observation]) -> str:
    example = judge.transcript.examples[position := wrong[0].position]
    place = f"{example.path or judge.transcript.path}:{example.line}"
    source = example.source.rstrip("\n")
    source = ">>> " + source.replace("\n", "\n... ") if example.kind == "prompt" else source
    complaints = defaultdict(list)
    for seen in filter(judge.is_broken, wrong):
        stack = "unexpected exception\n" + indent(seen.stack, "    ")
        complaints[f"{seen.cut_short}\n" if seen.cut_short else stack].append(seen.rank)
    if differing := [seen.rank for seen in wrong if not judge.is_broken(seen)]:
        corrected = merged(judge.corrected(position, observations))
        difference = _difference(lines_of(example.expected), corrected)
        complaints[difference + judge.flaw_in_labels(example) + _to_paste(corrected)] = differing
    return "\n".join(
        [
            f"{place}: failed on {name_ranks(seen.rank for seen in wrong)} of {judge.world_size}",
            indent(source, "  | "),
            *(f"{name_ranks(ranks)}: {text}" for text, ranks in complaints.items()),
        ]
    )


def _difference(expected: list[str], actual: list[str]) -> str:
    changes = list(difflib.unified_diff(expected, actual))[2:]
    shown = "".join(f"    {line[0]} {line[1:]}\n" for line in changes if not line.startswith("@@"))
    return "output differs (- expected, + actual)\n" + shown


def _to_paste(lines: list[str]) -> str:
    text = "".join(f"{line}\n" for line in lines)
    return f"If that is right, pass --doctest-accept, or paste this:\n{text}" if text else ""
