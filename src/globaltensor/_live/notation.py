"""What pages and the prompt have in common: markers, rank labels, and where a statement ends."""

import codeop
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeVar

from globaltensor._world.simulated import MOST_RANKS

Output = TypeVar("Output")

BACKENDS = ("simulated", "processes")
LABEL = re.compile(r"\[ranks? (\d+(?:-\d+)?(?:, ?\d+(?:-\d+)?)*)\](?: |$)")
_MARKER = re.compile(r"#\s*(ranks|backend)\s*:(.*)\s*")
_NEXT_CLAUSE = re.compile(r"[ \t]+\S|(elif|else|except|finally)\b")
_FEWEST_IN_A_RANGE = 3


def rank_count(text: str) -> int:
    """Return the world size that ``text`` spells."""
    if not text.isdecimal() or not 1 <= int(text) <= MOST_RANKS:
        raise ValueError(f"The number of ranks must be from 1 to {MOST_RANKS}, not {text!r}.")
    return int(text)


def backend_name(text: str) -> str:
    if text not in BACKENDS:
        raise ValueError(f"The backend must be {' or '.join(BACKENDS)}, not {text!r}.")
    return text


def read_marker(source: str) -> int | str | None:
    """Return the N of ``# ranks: N``, or the name of ``# backend: NAME``."""
    if marker := _MARKER.fullmatch(source):
        return (rank_count if marker[1] == "ranks" else backend_name)(marker[2].strip())
    return None


def labelled_ranks(label: re.Match[str]) -> list[range]:
    bounds = (part.split("-") for part in label[1].split(","))
    return [range(int(each[0]), int(each[-1]) + 1) for each in bounds]


def grouped(outputs: Sequence[Output], may_share: bool = True) -> Iterator[tuple[str, Output]]:
    """Given each rank's output, yield it under labels. Output that all ranks share has none."""
    runs = [(output, len(list(run))) for output, run in groupby(outputs)]
    if len(runs) == 1 and may_share:
        yield "", outputs[0]
        return
    first = 0
    for output, count in runs:
        if count >= _FEWEST_IN_A_RANGE:
            yield f"[ranks {first}-{first + count - 1}] ", output
        else:
            yield from ((f"[rank {rank}] ", output) for rank in range(first, first + count))
        first += count


def merged(lines: Sequence[Sequence[str]], may_share: bool = True) -> list[str]:
    """Given each rank's lines, return those that a page shows."""
    return [label + line for label, own in grouped(lines, may_share) for line in own]


def lines_of(text: str) -> list[str]:
    """Unlike ``splitlines``, this cuts at line feeds only."""
    return text.removesuffix("\n").split("\n") if text else []


def has_code(source: str) -> bool:
    return any(line.strip() and not line.lstrip().startswith("#") for line in source.split("\n"))


def is_unfinished(source: str) -> bool:
    """Return whether Python's prompt would ask for another line."""
    with warnings.catch_warnings(action="ignore"):  # running the statement gives them
        try:
            return codeop.compile_command(source.removesuffix("\n")) is None
        except (SyntaxError, ValueError, OverflowError):
            return False


def continues(source: str, line: str) -> bool:
    """Return whether ``line`` belongs to the statement that ``source`` has begun."""
    if not is_unfinished(source):
        return False
    is_comment = not has_code(line) and not _MARKER.fullmatch(line)
    return is_comment or bool(_NEXT_CLAUSE.match(line)) or is_unfinished(f"{source}\n")
