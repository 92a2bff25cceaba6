"""``%ranks``: IPython's cells on simulated ranks."""

import ast
import inspect
import linecache
import os
import re
import sys
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from globaltensor._live.console import Console
from globaltensor._live.interpreter import Interpreter, Statement
from globaltensor._live.keyboard import read_line
from globaltensor._live.notation import lines_of, merged, rank_count
from globaltensor._live.ranks import AFRESH, RanksLost, SimulatedRanks
from globaltensor._world.patching import Patches
from globaltensor._world.rank_state import DIRECTORY

_VALUE = "__value__"
_ABSENT = object()


class Notebook(ast.NodeTransformer):
    """Rewrites each cell so that its magics run once in the kernel, and the rest on the ranks."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._ranks: SimulatedRanks | None = None
        self._blocks: list[list[ast.stmt]] = []
        self._interpreters: list[Interpreter] = []
        # The kernel's own variables, where those of rank 0 have taken their place.
        self._covered: dict[str, Any] = {}
        self._surroundings = _Surroundings.capture()
        self._has_seen_cell = self._is_running = False

    def load(self) -> None:
        self._shell.meta.globaltensor = self
        self._shell.ast_transformers.append(self)
        self._shell.input_transformers_cleanup.append(self._obey_marker)
        self._shell.register_magic_function(self.ranks, "line")

    def unload(self) -> None:
        self._stop()
        self._shell.ast_transformers.remove(self)
        self._shell.input_transformers_cleanup.remove(self._obey_marker)
        del self._shell.magics_manager.magics["line"]["ranks"]

    def ranks(self, line: str) -> None:
        """``%ranks N`` runs each cell on N new simulated ranks, until ``%ranks off``."""
        if not (argument := _argument(line)):
            size = self._ranks.size if self._ranks else 0
            print(f"Cells run on {size} rank{'s' * (size > 1)}." if size else "The ranks are off.")
            return
        try:
            ranks = None if argument == "off" else SimulatedRanks(rank_count(argument))
        except ValueError as error:
            raise UsageError(f"{error} Write %ranks 2, or %ranks off.") from None
        self._refuse_on_rank()
        self._stop()
        self._ranks = ranks
        if ranks and not self._has_seen_cell and _has_code_below_magic():
            raise UsageError(
                "The ranks are on from the next cell. The code below %ranks has not run, as it "
                "shares its cell with %load_ext. Give it a cell of its own."
            )

    def _obey_marker(self, lines: list[str]) -> list[str]:
        """A cell that is pasted from a page may begin with ``# ranks: N``."""
        marker = re.fullmatch(r"#\s*ranks\s*:\s*(\d+)\s*", "".join(lines[:1]))
        return [f"%ranks {marker[1]}\n", *lines[1:]] if marker and self._ranks else lines

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        self._has_seen_cell, is_on, body = True, self._ranks is not None, []
        for is_magic, group in groupby(cell.body, _is_magic):
            block = list(group)
            for argument in filter(None, map(_argument_of_ranks, block)):
                is_on = argument != "off"
            if is_on and not is_magic:
                self._blocks.append(block)
                number, is_last = len(self._blocks) - 1, block[-1] is cell.body[-1]
                call = ast.parse(f"get_ipython().meta.globaltensor.run({number}, {is_last})")
                block = ast.increment_lineno(call, block[0].lineno - 1).body
            body += block
        return ast.Module(body, [])

    def run(self, number: int, is_last: bool) -> "_Shown | None":
        """Run a block of a cell. If it ends the cell with an expression, return what that shows."""
        self._refuse_on_rank()
        assert self._ranks is not None
        filename = f"<cell {len(self._shell.user_ns['In']) - 1}>"
        lines = linecache.getlines(sys._getframe(1).f_code.co_filename)
        linecache.cache[filename] = (0, None, lines, filename)
        statements = _statements(self._blocks[number], filename)
        shows = is_last and not self._shell.displayhook.quiet()
        console = Console(self._ranks.size, read_line)
        with console.listening():
            endings = self._run(self._ranks, partial(self._run_block, statements, shows), console)
            if console.failures:
                raise _with_tracebacks(endings[console.failures[0].rank], console, len(endings))
            return self._result(endings, console)

    def _run(self, ranks: SimulatedRanks, task: Any, console: Console) -> list[Any]:
        publisher = self._shell.display_pub
        self._is_running = True
        try:
            with Patches() as patches:
                for method in "publish", "clear_output":
                    collect = partial(_collect, ranks, console, getattr(publisher, method))
                    patches.replace(publisher, method, collect)
                patches.replace(sys, "breakpointhook", sys.__breakpointhook__)
                if not ranks.are_up:
                    self._uncover()
                    self._surroundings = _Surroundings.capture()
                    self._interpreters = ranks.run(self._take_imports, console)
                if (now := _Surroundings.capture()) != (before := self._surroundings):
                    self._surroundings = now
                    ranks.run(lambda _: now.apply_changes_since(before), console)
                return ranks.run(task, console)
        except RanksLost as loss:
            raise UsageError(loss.in_full()) from None
        except KeyboardInterrupt as ctrl_c:
            raise _rendered_as(ctrl_c, ["KeyboardInterrupt"]) from None
        finally:
            self._is_running = False
            self._uncover()
            if ranks.are_up:
                self._cover()
            else:
                print(AFRESH, file=sys.stderr)

    def _take_imports(self, interpreter: Interpreter) -> Interpreter:
        """Any other value would be one object on all ranks, which each of them changes in turn."""
        for name, value in self._shell.user_ns.items():
            is_defined = inspect.isclass(value) or inspect.isroutine(value)
            is_imported = is_defined and getattr(value, "__module__", None) != "__main__"
            if _is_users(name, self._shell) and (inspect.ismodule(value) or is_imported):
                interpreter.namespace[name] = value
        return interpreter

    def _run_block(self, statements: list[Statement], shows: bool, interpreter: Interpreter) -> Any:
        """Return the error, or else the formats of the last value."""
        interpreter.namespace["__formats__"] = partial(self._formats, shows, interpreter)
        for position, statement in enumerate(statements):
            error = interpreter.execute(statement)
            interpreter.report(statement, position, error)
            if error:
                return error
        return interpreter.namespace.pop(_VALUE, None)

    def _formats(self, shows: bool, interpreter: Interpreter, value: object) -> "_Shown | None":
        if value is None or not shows:
            return None
        interpreter.namespace["_"], text = value, repr(value)
        assert self._shell.display_formatter is not None
        data, metadata = self._shell.display_formatter.format(value, exclude=["text/plain"])
        return _Shown({"text/plain": text, **data}, metadata)

    def _result(self, values: list["_Shown | None"], console: Console) -> "_Shown | None":
        if all(value == values[0] for value in values):
            return values[0]
        if all(len(value.data) == 1 for value in values if value):
            texts = [lines_of(value.data["text/plain"]) if value else [] for value in values]
            return _Shown({"text/plain": "\n".join(merged(texts))}, {})
        for rank, value in enumerate(values):
            if value:
                console.display(rank, _Published(self._shell.display_pub.publish, value, {}))
        return None

    def _cover(self) -> None:
        """Let completion, ``x?`` and ``%who`` see the variables of rank 0."""
        variables = self._shell.user_ns
        for name, value in (self._interpreters[0].namespace if self._interpreters else {}).items():
            if _is_users(name, self._shell):
                self._covered[name], variables[name] = variables.get(name, _ABSENT), value

    def _uncover(self) -> None:
        while self._covered:
            name, value = self._covered.popitem()
            self._shell.user_ns[name] = value
            if value is _ABSENT:
                del self._shell.user_ns[name]

    def _stop(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._uncover()
        self._ranks, self._interpreters = None, []

    def _refuse_on_rank(self) -> None:
        if self._is_running:
            raise RuntimeError(
                "This magic cannot run on a rank. "
                "Give it a line of its own, not indented and not assigned."
            )


class _Surroundings(NamedTuple):
    """What ``%cd`` and ``%env`` change in the kernel. Each rank has its own."""

    directory: str | None
    environment: dict[str, str]

    @classmethod
    def capture(cls) -> "_Surroundings":
        return cls(DIRECTORY.read(), dict(os.environ))

    def apply_changes_since(self, before: "_Surroundings") -> None:
        if self.directory != before.directory:
            DIRECTORY.write(self.directory)
        os.environ.update(self.environment.items() - before.environment.items())


class _Shown(NamedTuple):
    data: dict[str, Any]
    metadata: dict[str, Any]

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.data, self.metadata

    def __repr__(self) -> str:
        return str(self.data["text/plain"])


class _Published(NamedTuple):
    """A call of IPython's display publisher."""

    method: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def show(self) -> None:
        self.method(*self.args, **self.kwargs)


def _collect(
    ranks: SimulatedRanks, console: Console, method: Any, /, *args: Any, **kw: Any
) -> None:
    console.display(ranks.speaker() or 0, _Published(method, args, kw))


def _statements(block: list[ast.stmt], filename: str) -> list[Statement]:
    if isinstance(last := block[-1], ast.Expr):
        formats = ast.Call(ast.Name("__formats__", ast.Load()), [last.value], [])
        kept = ast.copy_location(ast.Assign([ast.Name(_VALUE, ast.Store())], formats), last)
        block = [*block[:-1], ast.fix_missing_locations(kept)]
    return [Statement(ast.Module([each], []), filename, echoes=False) for each in block]


def _with_tracebacks(error: BaseException, console: Console, size: int) -> BaseException:
    stacks = {outcome.rank: outcome.stack for outcome in console.failures}
    return _rendered_as(error, merged([lines_of(stacks.get(rank, "")) for rank in range(size)]))


def _rendered_as(error: BaseException, lines: list[str]) -> BaseException:
    vars(error)["_render_traceback_"] = lambda: lines
    return error


def _is_users(name: str, shell: InteractiveShell) -> bool:
    return not name.startswith("_") and name not in shell.user_ns_hidden


def _is_magic(statement: ast.stmt) -> bool:
    """IPython has turned each magic and shell command into a call. Leaving is the kernel's too."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython"))))):
            return True
        case ast.Expr(ast.Name("exit" | "quit") | ast.Call(ast.Name("exit" | "quit"))):
            return True
    return False


def _argument_of_ranks(statement: ast.stmt) -> str:
    match statement:
        case ast.Expr(ast.Call(args=[ast.Constant("ranks"), ast.Constant(str(line))])):
            return _argument(line) if _is_magic(statement) else ""
    return ""


def _argument(line: str) -> str:
    return line.partition("#")[0].strip()


def _has_code_below_magic() -> bool:
    """Imports do not count, as the ranks take them over from the kernel."""
    cell = next(x for x in inspect.stack(0) if x.function == "<module>")
    below = ast.parse("".join(linecache.getlines(cell.filename))).body
    return any(
        each.lineno > cell.lineno
        and not (_is_magic(each) or isinstance(each, ast.Import | ast.ImportFrom))
        for each in below
    )
