"""The texts in a file that hold examples, and where exactly they are written.

Docstrings are read from the source, since an object's ``__module__`` need not name its file.
"""

import ast
import codecs
import io
import re
import tokenize
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path

from globaltensor._docstrings import Attachment, attachments
from globaltensor._gate.examples import MalformedExampleError
from globaltensor._gate.parsing import ANCHOR, Text, may_have_examples

_MARKED = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def encoding_of(path: Path, data: bytes, configured: str) -> str:
    """A byte order mark overrides the configured encoding of a page, and is decoded with it."""
    if path.suffix == ".py":
        return tokenize.detect_encoding(io.BytesIO(data).readline)[0]
    return next((name for mark, name in _MARKED.items() if data.startswith(mark)), configured)


def read_page(path: Path, encoding: str = "utf-8") -> Text:
    """Return the whole of a text file."""
    data = path.read_bytes()
    encoding = encoding_of(path, data, encoding)
    try:
        content = data.decode(encoding, "strict" if _has_anchor(data) else "replace")
    except UnicodeDecodeError as error:
        problem = f"This line is not {encoding}. Save the file as UTF-8, or set doctest_encoding."
        line = data.count(b"\n", 0, error.start) + 1
        raise MalformedExampleError(str(path), line, problem) from None
    return as_page(path, content)


def as_page(path: Path, content: str) -> Text:
    return Text(path.name, content.removeprefix("\ufeff"), path.suffix.lower() == ".md")


class PythonFile:
    """The source of a module."""

    def __init__(self, path: Path) -> None:
        self._path = path
        data = path.read_bytes()
        source = decode_source(data) if _has_anchor(data) else ""
        self._lines = source.split("\n")
        self._tree = ast.parse(source, path)

    def may_attach_examples(self) -> bool:
        """Return whether importing the module could add to :meth:`attached`."""
        return any("add_docstr" in line for line in self._lines) and any(self._literals())

    def docstrings(self) -> list[Text]:
        """Return the ordinary docstrings that have examples."""
        return [
            Text(name or self._path.stem, content, lines=self._lines_of(content, node))
            for name, node in _docstrings(self._tree, "")
            if isinstance(content := node.value, str) and may_have_examples(content)
        ]

    def attached(self) -> list[Text]:
        """Return the texts with examples that this file has passed to ``add_docstr``."""
        callers = {attachment.path for attachment in attachments.values()}
        here = {caller for caller in callers if Path(caller).resolve() == self._path.resolve()}
        distinct = {
            (attachment.line, attachment.text): attachment
            for attachment in attachments.values()
            if attachment.path in here and may_have_examples(attachment.text)
        }
        calls = [node for node in ast.walk(self._tree) if isinstance(node, ast.Call)]
        literals = list(self._literals())
        return [self._locate(attachment, calls, literals) for attachment in distinct.values()]

    def _literals(self) -> Iterator[ast.Constant]:
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Constant) and may_have_examples(str(node.value)):
                yield node

    def _locate(
        self, attachment: Attachment, calls: list[ast.Call], literals: list[ast.Constant]
    ) -> Text:
        text, line = attachment.text, attachment.line
        call = next(call for call in calls if call.lineno <= line <= (call.end_lineno or line))
        name = getattr(attachment.target, "__qualname__", None) or ast.unparse(
            call.args[0] if call.args else call.func
        )
        # The text is written in the call, or else it is a constant that the call names.
        equal = [literal for literal in literals if literal.value == text]
        in_call = any(literal in equal for literal in ast.walk(call))
        node = equal[0] if equal and not in_call else call
        return Text(name, text, lines=self._lines_of(text, node))

    def _lines_of(self, content: str, node: ast.expr) -> list[int]:
        """Lines are counted from the last anchor, as escapes can add or remove line ends."""
        span = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        written = [line for line in span for _ in ANCHOR.finditer(self._lines[line - 1])]
        counts = [len(ANCHOR.findall(line)) for line in re.split(r"\r\n?|\n", content)]
        if len(written) != sum(counts):  # the text was put together from several places
            return [node.lineno] * len(counts)
        lines = [node.lineno - 1]
        for count in counts:
            lines.append(written[0] if count else lines[-1] + 1)
            del written[:count]
        return lines[1:]


def _has_anchor(data: bytes) -> bool:
    return bool(ANCHOR.search(data.decode("latin-1")))


def _docstrings(node: ast.AST, name: str) -> Iterator[tuple[str, ast.Constant]]:
    """Yield what ``help`` can reach: the inside of a function is left out."""
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        name = f"{name}.{node.name}".lstrip(".")
    match node:
        case (
            ast.Module(body=[ast.Expr(ast.Constant() as text), *_])
            | ast.ClassDef(body=[ast.Expr(ast.Constant() as text), *_])
            | ast.FunctionDef(body=[ast.Expr(ast.Constant() as text), *_])
            | ast.AsyncFunctionDef(body=[ast.Expr(ast.Constant() as text), *_])
        ):
            yield name, text
        case ast.Assign([ast.Attribute(owner, "__doc__")], ast.Constant() as text):
            yield ast.unparse(owner), text
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _docstrings(child, name)
