"""The texts in a file that hold examples, and where exactly they are written.

Docstrings are read from the source, since an object's ``__module__`` need not name its file.
"""

import ast
import codecs
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from globaltensor._docstrings import Attachment, attachments
from globaltensor._gate.parsing import PROMPT, MalformedExampleError, unquoted


class Text(NamedTuple):
    name: str
    content: str
    prompt_lines: list[int] | None = None


def read_page(path: Path, encoding: str = "utf-8") -> Text:
    """Return the whole of a text file. A byte order mark overrides ``encoding``."""
    data = path.read_bytes()
    if data.startswith(codecs.BOM_UTF8):
        encoding = "utf-8-sig"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        content = data.decode(encoding, "strict" if b">>>" in data else "replace")
    except UnicodeDecodeError as error:
        problem = f"This line is not {encoding}. Save the file as UTF-8, or set doctest_encoding."
        line = data.count(b"\n", 0, error.start) + 1
        raise MalformedExampleError(str(path), line, problem) from None
    return Text(path.name, unquoted(content) if path.suffix.lower() == ".md" else content)


class PythonFile:
    """The source of a module."""

    def __init__(self, path: Path) -> None:
        self._path = path
        data = path.read_bytes()
        source = decode_source(data) if b">>>" in data else ""
        self._lines = source.split("\n")
        self._tree = ast.parse(source, path)

    def may_attach_examples(self) -> bool:
        """Return whether importing the module could add to :meth:`attached`."""
        return any("add_docstr" in line for line in self._lines) and any(self._literals())

    def docstrings(self) -> list[Text]:
        """Return the ordinary docstrings that have examples."""
        return [
            Text(name or self._path.stem, content, self._prompt_lines(content, node))
            for name, node in _docstrings(self._tree, "")
            if isinstance(content := node.value, str) and PROMPT.search(content)
        ]

    def attached(self) -> list[Text]:
        """Return the texts with examples that this file has passed to ``add_docstr``."""
        callers = {attachment.path for attachment in attachments.values()}
        here = {caller for caller in callers if Path(caller).resolve() == self._path.resolve()}
        distinct = {
            (attachment.line, attachment.text): attachment
            for attachment in attachments.values()
            if attachment.path in here and PROMPT.search(attachment.text)
        }
        calls = [node for node in ast.walk(self._tree) if isinstance(node, ast.Call)]
        literals = list(self._literals())
        return [self._locate(attachment, calls, literals) for attachment in distinct.values()]

    def _literals(self) -> Iterator[ast.Constant]:
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Constant) and PROMPT.search(str(node.value)):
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
        return Text(
            name, text, self._prompt_lines(text, equal[0] if equal and not in_call else call)
        )

    def _prompt_lines(self, content: str, node: ast.expr) -> list[int]:
        """Match prompts to lines by counting them, as escapes can add or remove line ends."""
        span = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        written = [line for line in span for _ in range(self._lines[line - 1].count(">>>"))]
        prompts = [content.count(">>>", 0, match.start()) for match in PROMPT.finditer(content)]
        if len(written) != content.count(">>>"):  # the text was put together from several places
            return [node.lineno] * len(prompts)
        return [written[position] for position in prompts]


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
