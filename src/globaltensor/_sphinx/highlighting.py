"""Highlights examples so that code, shared output and each rank's output look different."""

import re
from collections.abc import Iterator
from typing import Any

from pygments.lexer import Lexer
from pygments.lexers.python import PythonLexer
from pygments.lexers.shell import BashSessionLexer
from pygments.token import Generic
from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

from globaltensor._live.notation import LABEL, labelled_ranks

_EXAMPLE = re.compile(r"(?P<code>^>>>.*\n(?:\.\.\.(?: .*)?\n)*)|.*\n", re.MULTILINE)
# A line of a table, a matrix or a drawing has gaps, or is a rule or a frame.
_ALIGNED = re.compile(r"\S  +\S|[|]|--|^ {3}")
_COLOURS = 4  # as many as globaltensor.css has


class TranscriptLexer(Lexer):
    """Unlike Pygments' own, this counts a traceback as output, which a copy button leaves out."""

    def get_tokens_unprocessed(self, text: str) -> Iterator[tuple[int, Any, str]]:
        for match in _EXAMPLE.finditer(text):
            for token, value in (_code if match["code"] else _output)(match[0]):
                yield match.start(), token, value


class ShellLexer(BashSessionLexer):
    def get_tokens_unprocessed(self, text: str) -> Iterator[tuple[int, Any, str]]:
        for at, kind, written in super().get_tokens_unprocessed(text):
            for token, value in _output(written) if kind is Generic.Output else [(kind, written)]:
                yield at, token, value


def _code(text: str) -> Iterator[tuple[Any, str]]:
    lines = text.splitlines()
    prompts = (line[:4] for line in lines)
    source = "".join(f"{line[4:]}\n" for line in lines)
    starts_line = True
    for _, token, value in PythonLexer().get_tokens_unprocessed(source):
        for part in value.splitlines(keepends=True):
            if starts_line:
                yield Generic.Prompt, next(prompts)
            yield token, part
            starts_line = part.endswith("\n")


def _output(line: str) -> Iterator[tuple[Any, str]]:
    if label := LABEL.match(line):
        colour, name = f"Rank{labelled_ranks(label)[0].start % _COLOURS}", label[0].rstrip()
        yield getattr(Generic.Output.Label, colour), name
        line = line.removeprefix(name)
    yield Generic.Output if _ALIGNED.search(line) else Generic.Output.Sentence, line


def setup(app: Sphinx) -> ExtensionMetadata:
    app.add_lexer("console", ShellLexer)
    app.add_lexer("pycon", TranscriptLexer)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
