"""One rank's variables, and running a statement among them."""

import ast
import codeop
import contextlib
import copy
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from globaltensor._live.audience import Outcome
from globaltensor._live.streams import Debugger, Link
from globaltensor._world.baton import Stopped
from globaltensor._world.current import current_world
from globaltensor._world.errors import is_users_file
from globaltensor._world.rank_state import seed_generators

_DISPLAY = "__display__"
_PACKAGE = Path(__file__).parents[1]


class Statement(NamedTuple):
    """Code, and where it is written. For tracebacks, ``linecache`` must know the file."""

    code: str | ast.Module
    filename: str
    line: int = 1
    echoes: bool = True
    """Whether expression statements show their value, as at Python's prompt."""


class Interpreter:
    """It is made on its rank, whose streams it takes over and whose generators it seeds."""

    def __init__(self, rank: int, link: Link) -> None:
        self.rank, self._link = rank, link
        self._module = ModuleType("__main__")
        self.namespace: dict[str, Any] = vars(self._module)
        self.namespace[_DISPLAY] = self._display
        self._compile = codeop.Compile()  # it remembers `from __future__ import ...`
        link.install()
        seed_generators(rank)

    def become_main(self) -> None:
        """Let pickle find the classes that statements define."""
        sys.modules["__main__"] = self._module

    def close(self) -> None:
        """Drop the variables. The garbage collector could close a file without flushing it."""
        self.namespace.clear()

    def execute(self, statement: Statement) -> BaseException | None:
        """Run a statement, and return what it has raised."""
        error = _raised_by(lambda: self._run(statement))
        # A draw that some rank has not made is an error of this statement, and not of a later one.
        unsettled = _raised_by(current_world().settle)
        return error or unsettled

    def report(self, statement: Statement, position: int, error: BaseException | None) -> None:
        """Tell the audience how a statement has ended, and stop there if it wishes."""
        outcome = Outcome(self.rank, *_describe(error)) if error else Outcome(self.rank)
        if self._link.audience.ended(outcome, position):
            # Without an exception there is no frame left to stop in, so this makes one.
            frames = error and error.__traceback__
            stand_in = self.execute(statement._replace(code="raise Exception"))
            assert stand_in is not None
            with contextlib.suppress(BdbQuit):
                debugger = Debugger(self.rank, self._link)
                debugger.interaction(None, frames or stand_in.__traceback__)

    def _run(self, statement: Statement) -> None:
        try:
            exec(self._compile(_tree(statement), statement.filename, "exec"), self.namespace)  # type: ignore[arg-type]
        finally:
            self._link.stop_stepping(self.rank)

    def _display(self, value: object) -> None:
        # Python's own hook keeps `_` among the builtins, which simulated ranks share.
        if value is not None:
            print(repr(value))
            self.namespace["_"] = value


class _DisplayExpressions(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        if isinstance(node, ast.Expr):
            node.value = ast.Call(ast.Name(_DISPLAY, ast.Load()), [node.value], [])
            return ast.fix_missing_locations(node)
        return self.generic_visit(node)


def _raised_by(action: Callable[[], None]) -> BaseException | None:
    try:
        action()
    except Stopped:
        raise
    except BaseException as error:
        return error.with_traceback(_from_statement(error.__traceback__))
    return None


def _tree(statement: Statement) -> ast.AST:
    if isinstance(statement.code, str):
        tree = ast.parse("\n" * (statement.line - 1) + statement.code, statement.filename)
    else:
        tree = copy.deepcopy(statement.code)
    return _DisplayExpressions().visit(tree) if statement.echoes else tree


def _from_statement(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and not is_users_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    return frames


def _describe(error: BaseException) -> tuple[str, str]:
    summary = traceback.TracebackException.from_exception(error)
    ending = list(summary.format_exception_only())
    while ending[0].startswith(" "):  # a SyntaxError begins with its place
        del ending[0]
    _hide_our_frames(summary)
    return "".join(ending), "".join(summary.format())


def _hide_our_frames(summary: traceback.TracebackException) -> None:
    """Leave out this package and what it calls in torch, which can differ from rank to rank."""
    kept, is_inside = [], False
    for frame in summary.stack:
        is_ours = Path(frame.filename).is_relative_to(_PACKAGE)
        is_inside = is_ours or (is_inside and not is_users_file(frame.filename))
        if not is_inside:
            kept.append(frame)
    summary.stack[:] = kept
    for other in filter(
        None, [summary.__cause__, summary.__context__, *(summary.exceptions or ())]
    ):
        _hide_our_frames(other)
