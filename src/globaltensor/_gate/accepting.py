"""``--doctest-accept``: writing what the ranks have printed below their examples.

How a line must be spelled depends on the markup and the kind of string around it. So each way is
tried, and the one is taken with which the file reads back as wanted, with nothing else changed.
"""

import ast
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from globaltensor._gate.examples import Example, Slot
from globaltensor._gate.finding import as_page, encoding_of
from globaltensor._gate.grouping import parse
from globaltensor._gate.parsing import Text
from globaltensor._live.notation import lines_of, merged

_LINE_END = re.compile(r"\r\n?|\n")
_ANCHOR = re.compile(r"(?P<margin>.*?)(?:>>>|(?P<opening>\.\. +|(?P<fence>[`~:]{3,}) *\{)test)")
_CLOSING_QUOTES = re.compile(r"""("{3}|'{3})(?!["']).*""")
# Right below an example these are read as its output, but they end what stands around it.
_CLOSING_MARKUP = re.compile(r"""(-->|</pre>|</code>|"{3}|'{3})\s*$""", re.MULTILINE)
_TEMPLATE_FIELD = re.compile("[{}%]")
_BLANK = "<BLANKLINE>"


class Edit(NamedTuple):
    """It is made of plain values, as it may have to travel from a worker of pytest-xdist."""

    path: str
    digest: str
    encoding: str
    start: int
    end: int
    text: str


class Original:
    """A file as it was when its examples were read."""

    def __init__(self, path: Path, configured_encoding: str) -> None:
        self._path, self._configured, self._data = path, configured_encoding, path.read_bytes()

    def edit(self, example: Example, lines_by_rank: Sequence[Sequence[str]]) -> Edit | None:
        """Return the edit that gives an example this output, if the file can hold it."""
        new_text = "\n".join(merged(lines_by_rank))
        if any(each not in new_text for each in _CLOSING_MARKUP.findall(example.expected)):
            return None
        encoding = encoding_of(self._path, self._data, self._configured)
        content = self._data.decode(encoding)
        # A label also keeps a line from being read as a prompt, or as the end of a fence.
        for may_share in True, False:
            lines = merged(lines_by_rank, may_share)
            if example.kind == "testcode":  # there, only the first and the last cannot be empty
                lines[1:-1] = ["" if line == _BLANK else line for line in lines[1:-1]]
            for start, end, text in _spellings(content, example, lines):
                changed = content[:start] + text + content[end:]
                if self._reads_back(content, changed, encoding, example, lines):
                    digest = sha256(self._data).hexdigest()
                    return Edit(str(self._path), digest, encoding, start, end, text)
        return None

    def _reads_back(
        self, content: str, changed: str, encoding: str, example: Example, lines: list[str]
    ) -> bool:
        try:
            changed.encode(encoding)
            if self._path.suffix == ".py":
                old, new = _changed_string(content, changed)
            else:
                old, new = as_page(self._path, content), as_page(self._path, changed)
            before, after = _outputs(old), _outputs(new)
            differences = {pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]}
        except (ValueError, SyntaxError):
            return False
        wanted = example.source, tuple(map(str.rstrip, lines))
        return differences == {(_output(example), wanted)}


def apply(edits: Sequence[Edit]) -> None:
    """Replace one file, all at once. Raise ``OSError`` if it is not the one that was read."""
    path, encoding = Path(edits[0].path).resolve(), edits[0].encoding
    data = path.read_bytes()
    if {edit.digest for edit in edits} != {sha256(data).hexdigest()}:
        raise OSError("it has changed since its examples were read")
    if not os.access(path, os.W_OK):
        raise OSError("it is read-only")
    content = data.decode(encoding)
    for _, edit in sorted({edit.start: edit for edit in edits}.items(), reverse=True):
        content = content[: edit.start] + edit.text + content[edit.end :]
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        (draft := Path(folder, path.name)).write_bytes(content.encode(encoding))
        shutil.copymode(path, draft)
        draft.replace(path)


def _spellings(content: str, example: Example, lines: list[str]) -> Iterator[tuple[int, int, str]]:
    """Yield where to cut, which is from the end of one line to the end of another, and the text."""
    written, slot = _LINE_END.split(content), example.slot
    ends = [match.start() for match in _LINE_END.finditer(content)] + [len(content)]
    if not slot or (last := slot.first + slot.length - 2) >= len(written):
        return
    if not (anchor := _ANCHOR.match(written[slot.anchor - 1].removeprefix("\ufeff"))):
        return
    newline = _LINE_END.search(content, ends[slot.anchor - 1]) or _LINE_END.search(content + "\n")
    assert newline is not None
    tail = _CLOSING_QUOTES.search(written[last], anchor.end() if last == slot.anchor - 1 else 0)
    # A prompt right behind a docstring's quotes has no margin, wherever those stand.
    margins = re.sub(r"[^>\s]", " ", anchor["margin"]), ""
    for cut, margin, escape in product({0, len(tail[0]) if tail else 0}, margins, _ESCAPES):
        end = ends[last] - cut
        start = min(ends[slot.first - 2], end)
        # Lines that stay keep their spelling.
        spelled = _LINE_END.split(content[start:end])[1:]
        old = dict(zip(_output(example)[1], spelled, strict=False))
        head, indent, foot = _frame(anchor, slot, bool(lines))
        new = [
            old.get(line.rstrip()) or (margin + indent + escape(line)).rstrip(" ") for line in lines
        ]
        head, foot = ([(margin + line).rstrip(" ") for line in part] for part in (head, foot))
        yield start, end, "".join(newline[0] + line for line in [*head, *new, *foot])


def _frame(anchor: re.Match[str], slot: Slot, has_lines: bool) -> tuple[list[str], str, list[str]]:
    """Return the markup that must come before the output, its indentation, and what follows it."""
    fence, rest = anchor["fence"], anchor.string[anchor.end() :]
    if anchor["opening"] and rest.startswith("code"):
        opening = f"{anchor['opening']}testoutput{rest.removeprefix('code')}"
        return (["", opening], "", [fence]) if fence else (["", opening, ""], slot.indent, [])
    needs_gap = anchor["opening"] and not fence and not slot.length and has_lines
    return [""] if needs_gap else [], "" if fence else slot.indent, []


def _in_string(line: str) -> str:
    line = "".join(x if x.isprintable() and x != "\\" else repr(x)[1:-1] for x in line)
    return re.sub(r"""(["'])(?=\1\1)""", r"\\\1", line)


_ESCAPES: tuple[Callable[[str], str], ...] = (
    _in_string,
    str,
    lambda line: re.sub(
        r"""(?<!\\)(["'])""", r"\\\1", _in_string(line)
    ),  # next to the closing ones
    lambda line: re.sub(r"([{}])", r"\1\1", _in_string(line)),  # in an f-string
)


def _changed_string(content: str, changed: str) -> tuple[Text, Text]:
    """Raise ``ValueError`` unless two modules differ in exactly one string, and harmlessly."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(content)
        nodes = zip(ast.walk(tree), ast.walk(ast.parse(changed)), strict=True)
    ((node, other),) = (pair for pair in nodes if _value(pair[0]) != _value(pair[1]))
    if not isinstance(old := _value(node), str) or not isinstance(new := _value(other), str):
        raise ValueError("The code has changed.")
    is_template = any(node in ast.walk(each) for each in ast.walk(tree) if _fills_template(each))
    if is_template and _TEMPLATE_FIELD.findall(old) != _TEMPLATE_FIELD.findall(new):
        raise ValueError("The fields of a template have changed.")
    return Text("", old), Text("", new)


def _fills_template(node: ast.AST) -> bool:
    match node:
        case ast.BinOp(op=ast.Mod()) | ast.Attribute(attr="format" | "format_map"):
            return True
    return False


def _value(node: ast.AST) -> Any:
    return node.value if isinstance(node, ast.Constant) else type(node)


def _outputs(text: Text) -> list[tuple[str, tuple[str, ...]]]:
    return [_output(example) for each in parse(text, "") for example in each.examples]


def _output(example: Example) -> tuple[str, tuple[str, ...]]:
    return example.source, tuple(map(str.rstrip, lines_of(example.expected)))
