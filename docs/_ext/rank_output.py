"""Highlights examples so that code, shared output and each rank's output look different."""

import re

from pygments.lexer import Lexer
from pygments.lexers import BashSessionLexer, PythonLexer
from pygments.token import Generic

_EXAMPLE = re.compile(r"(?P<code>^>>>.*\n(?:\.\.\.(?: .*)?\n)*)|.*\n", re.MULTILINE)
_LABEL = re.compile(r"\[rank (\d+)\]")
_COLOURS = 4  # as many as site.css has


class TranscriptLexer(Lexer):
    """Unlike Pygments' own, this counts a traceback as output, which a copy button leaves out."""

    name = "Python session on several ranks"

    def get_tokens_unprocessed(self, text):
        for match in _EXAMPLE.finditer(text):
            for token, value in (_code if match["code"] else _output)(match[0]):
                yield match.start(), token, value


class ShellLexer(BashSessionLexer):
    def get_tokens_unprocessed(self, text):
        for at, kind, written in super().get_tokens_unprocessed(text):
            for token, value in _output(written) if kind is Generic.Output else [(kind, written)]:
                yield at, token, value


def _code(text):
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


def _output(line):
    if label := _LABEL.match(line):
        colour = f"Rank{int(label[1]) % _COLOURS}"
        yield getattr(Generic.Output.Label, colour), label[0]
        line = line[label.end() :]
    yield Generic.Output, line


def setup(app):
    app.add_lexer("console", ShellLexer)
    app.add_lexer("pycon", TranscriptLexer)
    return {"parallel_read_safe": True}
