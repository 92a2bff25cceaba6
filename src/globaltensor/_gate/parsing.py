"""From text with prompts to examples that know their line in the file.

The syntax is doctest's. Its parser is not used, as it rewrites tabs, reads a closing Markdown
fence as output, drops the comments that are our markers, and counts lines from the docstring.
"""

import doctest
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from globaltensor._world.simulated import MOST_RANKS

BACKENDS = ("simulated", "processes")

# Text from a web page may be indented with no-break spaces. Its examples must not go unseen.
PROMPT = re.compile(r"^[ \t\xa0]*>>>", re.MULTILINE)
_FENCE = re.compile(r"\s*(?:(?:[-*+]|\d+[.)])\s+)*(```+|~~~+)[^`]*$")
_QUOTATION = re.compile(r"(?:^[ \t]*>(?:[ \t].*)?\r?(?:\n|\Z))+", re.MULTILINE)
_MARKER = re.compile(r"#\s*(ranks|backend)\s*:(.*)\s*")
_DIRECTIVES = re.compile(r"""#\s*doctest:([^\n'"]*)$""", re.MULTILINE)


class MalformedExampleError(ValueError):
    """An example cannot be understood, so it cannot be run."""

    def __init__(self, path: str, line: int, problem: str) -> None:
        super().__init__(f"{path}:{line}: {problem}")
        self.line = line


class Example(NamedTuple):
    """One statement, and the output that is written below it."""

    line: int
    source: str
    expected: str
    flags_on: int = 0
    flags_off: int = 0


@dataclass
class Transcript:
    """Examples that run in order and share their variables. A marker starts a new transcript."""

    path: str
    examples: list[Example] = field(default_factory=list)
    ranks: int | None = None
    backend: str | None = None


def parse(text: str, path: str, prompt_lines: Sequence[int] | None = None) -> list[Transcript]:
    """Return the transcripts in ``text``.

    ``prompt_lines`` has the line in the file of each prompt, unless ``text`` is the whole file.
    """
    transcripts = [Transcript(path)]
    for count, (index, lines, opens_block) in enumerate(_cut_at_prompts(text)):
        line = prompt_lines[count] if prompt_lines else index + 1
        try:
            example = _example(line, lines)
            if marker := _MARKER.fullmatch(example.source):
                if transcripts[-1].examples:
                    if not opens_block:
                        raise ValueError("A marker must be the first line of its block.")
                    transcripts.append(Transcript(path))
                _apply_marker(transcripts[-1], marker[1], marker[2].strip())
            if _has_code(example.source):
                transcripts[-1].examples.append(example)
            elif example.expected or example.flags_on or example.flags_off:
                raise ValueError("A prompt without code can have neither output nor directives.")
        except ValueError as error:
            raise MalformedExampleError(path, line, str(error)) from None
    return [transcript for transcript in transcripts if transcript.examples]


def unquoted(markdown: str) -> str:
    """Return the text without the marks of those block quotes that hold examples."""

    def unquote(quotation: re.Match[str]) -> str:
        inner = unquoted(re.sub(r"(?m)^[ \t]*> ?", "", quotation[0]))
        return inner if PROMPT.search(inner) else quotation[0]

    return _QUOTATION.sub(unquote, markdown)


def rank_count(text: str) -> int:
    """Return the world size that ``text`` spells."""
    if not text.isdecimal() or not 1 <= int(text) <= MOST_RANKS:
        raise ValueError(f"The number of ranks must be from 1 to {MOST_RANKS}, not {text!r}.")
    return int(text)


def _cut_at_prompts(text: str) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each example's position and lines, and whether it is the first of its block."""
    lines = re.split(r"\r\n?|\n", text)
    fence, block_start, index = "", 0, 0

    def closes_fence(line: str) -> bool:
        return bool(fence) and line.strip().startswith(fence) and not line.strip().strip(fence)

    def continues_example(line: str) -> bool:
        return bool(line.strip()) and not PROMPT.match(line) and not closes_fence(line)

    while index < len(lines):
        start, index = index, index + 1
        if PROMPT.match(lines[start]):
            while index < len(lines) and continues_example(lines[index]):
                index += 1
            yield start, lines[start:index], start == block_start
            continue
        block_start = index
        if closes_fence(lines[start]):
            fence = ""
        elif not fence and (opening := _FENCE.match(lines[start])):
            fence = opening[1]


def _example(line: int, lines: list[str]) -> Example:
    margin = lines[0].partition(">>>")[0]
    lines = [_without_margin(text, margin) for text in lines]
    end = next((n for n, text in enumerate(lines) if n and not text.startswith("...")), len(lines))
    source = "".join(f"{_without_prompt(text)}\n" for text in lines[:end])
    expected = "".join(f"{text}\n" for text in lines[end:])
    return Example(line, source, expected, *_directives(source))


def _without_margin(text: str, margin: str) -> str:
    if not text.startswith(margin):
        rest = text.lstrip(" \t")
        text, margin = text.removesuffix(rest).expandtabs() + rest, margin.expandtabs()
    if not text.startswith(margin):
        raise ValueError(
            f"{text.strip()!r} is indented less than its prompt. "
            "Indent it, or end the example with a blank line."
        )
    return text.removeprefix(margin)


def _without_prompt(text: str) -> str:
    if text.startswith("...\t"):
        return text[3:]  # this tab is the code's indentation as well
    if text[3:4].strip():
        raise ValueError(f"{text!r} needs a space after {text[:3]!r}.")
    return text[4:]


def _directives(source: str) -> tuple[int, int]:
    flags = {"+": 0, "-": 0}
    for word in " ".join(_DIRECTIVES.findall(source)).replace(",", " ").split():
        sign, name = word[0], word[1:]
        if sign not in flags or name not in doctest.OPTIONFLAGS_BY_NAME:
            raise ValueError(f"{word!r} is not a doctest directive, such as +ELLIPSIS.")
        flags[sign] |= doctest.OPTIONFLAGS_BY_NAME[name]
    return flags["+"], flags["-"]


def _apply_marker(transcript: Transcript, name: str, value: str) -> None:
    if name == "ranks":
        transcript.ranks = rank_count(value)
    elif value in BACKENDS:
        transcript.backend = value
    else:
        raise ValueError(f"The backend must be {' or '.join(BACKENDS)}, not {value!r}.")


def _has_code(source: str) -> bool:
    return any(line.strip() and not line.lstrip().startswith("#") for line in source.split("\n"))
