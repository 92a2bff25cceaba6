"""From a text to its examples, which are at prompts or in the directives of ``sphinx.ext.doctest``.

The syntax is doctest's. Its parser is not used, as it rewrites tabs, reads a closing Markdown
fence as output, drops the comments that are our markers, and counts lines from the docstring.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from globaltensor._gate.examples import Example, MalformedExampleError, Slot
from globaltensor._gate.flags import IGNORE_WANT, Flags, for_python, in_comments, read_flags
from globaltensor._live.notation import continues, has_code, read_marker

# Text from a web page may be indented with no-break spaces. Its examples must not go unseen.
_PROMPT = re.compile(r"[ \t\xa0]*>>>")
_BULLETS = re.compile(r"^[ \t]*(?:(?:[-*+]|\d+[.)]|#\.)[ \t]+)+")
_DIRECTIVE = re.compile(r"([ \t]*)\.\. +(doctest|test(?:code|output|setup|cleanup)) ?::(.*)")
_OPTION = re.compile(r"\s*:([\w-]+):(?:\s+(.*))?$")
# What opens a code block, a literal block or a comment. Sphinx runs no directive in those.
_QUOTATION = re.compile(
    r"[ \t]*+(\.\. +(code|code-block|sourcecode) ?::.*|(?!\.\. ).*::|\.\.( +(?!\[)((?!::).)*)?)\s*$"
)
_FENCE = re.compile(r"^[ \t]*(```|:::+\{|~~~.*\n[ \t]*>>>)", re.MULTILINE)
# Whatever can begin an example. A text without any has none.
ANCHOR = re.compile(r">>>|(?:\.\. +|\{)test(?:code|output|setup|cleanup)")


class Text(NamedTuple):
    name: str
    content: str
    is_markdown: bool = False
    lines: Sequence[int] | None = None
    """The line in the file of each line of the content, unless that is the whole file."""


class Marker(NamedTuple):
    value: int | str


class Entry(NamedTuple):
    example: Example
    groups: tuple[str, ...]


class Output(NamedTuple):
    """A ``testoutput`` block. Its example has no source."""

    example: Example
    groups: tuple[str, ...]


@dataclass
class _Block:
    """A directive. Its body is from ``start`` to before ``end``."""

    start: int
    end: int
    groups: tuple[str, ...] = ("default",)
    flags: Flags = field(default_factory=Flags)
    skip_if: tuple[str, ...] = ()


def may_have_examples(content: str) -> bool:
    return bool(re.search(rf"(?m)^[-*+#.)\d \t\xa0`~:]*({ANCHOR.pattern})", content))


def scan(text: Text, path: str) -> list[Marker | Entry | Output]:
    """Return what ``text`` has, in the order in which it is written."""
    scanner = _Scanner(text)
    try:
        return scanner.scan()
    except ValueError as error:
        raise MalformedExampleError(path, scanner.line(scanner.at), str(error)) from None


def _lines(text: Text) -> list[str | None]:
    if not (text.is_markdown or _FENCE.search(text.content)):
        return [*re.split(r"\r\n?|\n", text.content)]
    try:
        from globaltensor._gate.markdown import without_markup
    except ImportError:
        raise ValueError("To read Markdown, run: pip install markdown-it-py") from None
    return without_markup(text.content, may_quote=text.is_markdown)


class _Scanner:
    def __init__(self, text: Text) -> None:
        self._text = text
        self._lines: list[str | None] = []
        self._found: list[Marker | Entry | Output] = []
        self.at = 0
        self._doctest = _Block(0, 0)
        # Flags on a prompt of their own hold until this line.
        self._standing, self._standing_end = Flags(), 0
        self._quotation_end = 0

    def line(self, at: int) -> int:
        lines = self._text.lines
        return at + 1 if lines is None else lines[min(at, len(lines) - 1)]

    def scan(self) -> list[Marker | Entry | Output]:
        self._lines = _lines(self._text) if ANCHOR.search(self._text.content) else []
        while self.at < len(self._lines):
            if line := self._get(self.at):
                line = self._lines[self.at] = _BULLETS.sub(_blanked, line)
            if _PROMPT.match(line):
                self._read_prompts()
            elif (directive := _DIRECTIVE.match(line)) and self.at >= self._quotation_end:
                self._read_directive(*directive.groups())
            else:
                if _QUOTATION.match(line):
                    end = self._end_of_indented(_depth(line) + 1)
                    self._quotation_end = max(self._quotation_end, end)
                self.at += 1
        return self._found

    def _read_prompts(self) -> None:
        """Read examples up to an empty line."""
        block = self._doctest if self.at < self._doctest.end else _Block(0, 0)
        last: tuple[int, Example] | None = None
        for start, margin, source, expected in self._cut_at_prompts():
            flags = in_comments(source)
            if not has_code(source):
                if expected:
                    raise ValueError("A prompt without code cannot have output.")
                if (marker := read_marker(source)) is not None:
                    if last:
                        raise ValueError("A marker must be the first line of its block.")
                    self._found.append(Marker(marker))
                    self._standing_end = 0
                elif flags != Flags():
                    self._standing = self._standing_flags().then(flags)
                    self._standing_end = self._end_of_indented(_depth(margin))
                continue
            slot = Slot(
                self.line(start), self.line(start) + source.count("\n"), expected.count("\n")
            )
            if last and not last[1].expected and continues(last[1].source, source):
                # xdoctest lets every line of a statement begin with ">>>".
                self._found.pop()
                begun = last[1].source + "\n" * (start - last[0] - last[1].source.count("\n"))
                start, source, flags = last[0], begun + source, in_comments(begun + source)
            flags = block.flags.then(self._standing_flags()).then(flags)
            example = Example(
                self.line(start), source, expected, "prompt", *flags, block.skip_if, slot=slot
            )
            self._found.append(Entry(example, block.groups))
            last = start, example

    def _cut_at_prompts(self) -> Iterator[tuple[int, str, str, str]]:
        """Yield the position, margin, source and expected output of each example."""
        while _PROMPT.match(first := self._get(self.at)):
            margin, end = first.partition(">>>")[0], self.at + 1
            while self._get(end).strip() and not _PROMPT.match(self._get(end)):
                end += 1
            lines = [_without_margin(self._get(at), margin) for at in range(self.at, end)]
            code = 1 + next((n for n, x in enumerate([*lines[1:], ""]) if x[:3] != "..."))
            source = "".join(f"{_without_prompt(text)}\n" for text in lines[:code])
            yield self.at, margin, source, "".join(f"{text}\n" for text in lines[code:])
            self.at = end

    def _read_directive(self, margin: str, name: Any, argument: str) -> None:
        anchor, block = self.at, self._read_options(margin, argument)
        if name == "doctest":
            self._doctest, self.at = block, block.start
            return
        filled = [at for at in range(block.start, block.end) if self._get(at).strip()]
        start, end = (filled[0], filled[-1] + 1) if filled else (block.start, block.start)
        lines = [self._get(at) for at in range(start, end)]
        body = textwrap.dedent("".join(f"{line}\n" for line in lines))
        indent = min(
            (x[len(margin) : len(x) - len(x.lstrip())] for x in lines if x.strip()), default="   "
        )
        ignored = Flags(on=IGNORE_WANT if name in ("testsetup", "testcleanup") else 0)
        example = Example(self.line(start), "", "", name, *block.flags.then(ignored), block.skip_if)
        if name == "testoutput":
            slot = Slot(self.line(anchor), self.line(start - 1) + 1, end - start, indent)
            self._found.append(Output(example._replace(expected=body, slot=slot), block.groups))
        elif body:
            is_fenced = block.end < len(self._lines) and self._lines[block.end] is None
            slot = Slot(
                self.line(anchor), self.line(block.end if is_fenced else end - 1) + 1, 0, indent
            )
            self._found.append(Entry(example._replace(source=body, slot=slot), block.groups))
        self.at = block.end

    def _read_options(self, margin: str, argument: str) -> _Block:
        start, end = self.at + 1, self._end_of_indented(_depth(margin) + 1)
        options: dict[str, str] = {}
        while start < end and (option := _OPTION.match(self._get(start))):
            options[option[1]], depth, start = option[2] or "", _depth(option[0]), start + 1
            while start < end and self._get(start).strip() and _depth(self._get(start)) > depth:
                options[option[1]] += f" {self._get(start).strip()}"
                start += 1
        # In MyST a value may be quoted, as a string of YAML.
        options = {
            name: re.sub(r"""^(["'])((?:(?!\1).)*)\1$""", r"\2", text.strip())
            for name, text in options.items()
        }
        flags = read_flags(options.get("options", "")).then(
            for_python(options.get("pyversion", ""))
        )
        groups = tuple(name.strip() or "default" for name in argument.split(","))
        return _Block(
            start, end, groups, flags, (options["skipif"],) if "skipif" in options else ()
        )

    def _standing_flags(self) -> Flags:
        return self._standing if self.at < self._standing_end else Flags()

    def _end_of_indented(self, depth: int) -> int:
        """Return the first line below the present one that is a fence, or is indented less."""
        for at in range(self.at + 1, len(self._lines)):
            if (line := self._lines[at]) is None or (line.strip() and _depth(line) < depth):
                return at
        return len(self._lines)

    def _get(self, at: int) -> str:
        return self._lines[at] or "" if at < len(self._lines) else ""


def _blanked(match: re.Match[str]) -> str:
    return re.sub(r"\S", " ", match[0])


def _depth(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs())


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
