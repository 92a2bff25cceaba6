"""Running a transcript, and recording what each example did on each rank."""

import ast
import contextlib
import io
import linecache
import traceback
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import pytest
import torch.distributed as dist

from globaltensor._gate.parsing import Example, Transcript
from globaltensor._world.current import current_world
from globaltensor._world.rank_state import seed_generators
from globaltensor._world.simulated import simulate

_DISPLAY = "__display__"


class Outcome(NamedTuple):
    """What one example did on one rank."""

    rank: int
    position: int
    """The index of the example in its transcript."""
    printed: str
    exception: str = ""
    """The type, message and notes, as at the end of a traceback."""
    stack: str = ""
    cut_short: str = ""
    """Why the example never came to its end."""
    skipped: str | None = None
    """The reason, if the example called ``pytest.skip``."""


def run_simulated(
    transcript: Transcript, world_size: int, variables: Mapping[str, Any]
) -> list[Outcome]:
    """Run ``transcript`` on simulated ranks, each starting from its own copy of ``variables``."""

    def run_rank() -> list[Outcome]:
        dist.init_process_group("gloo")
        return list(run_on_this_rank(transcript, dict(variables)))

    by_rank = simulate(run_rank, world_size)
    return [outcome for outcomes in by_rank for outcome in outcomes]


def run_on_this_rank(transcript: Transcript, namespace: dict[str, Any]) -> Iterator[Outcome]:
    """Run each example in ``namespace``. Ranks wait for each other only where examples do."""

    def display(value: object) -> None:
        # Python's own hook keeps `_` among the builtins, which simulated ranks share.
        if value is not None:
            print(repr(value))
            namespace["_"] = value

    namespace[_DISPLAY] = display
    namespace.setdefault("__name__", "__main__")
    filename = _register_source(transcript)
    rank = current_world().rank
    seed_generators(rank)
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        for position, example in enumerate(transcript.examples):
            exception = stack = ""
            try:
                exec(_compile(example, filename), namespace)
            except pytest.skip.Exception as skip:
                yield Outcome(rank, position, "", skipped=skip.msg or "")
                return
            except (Exception, SystemExit) as error:
                exception, stack = _describe(error, filename)
            yield Outcome(rank, position, _drain(stdout), exception, stack)


class _DisplayExpressions(ast.NodeTransformer):
    """Makes expression statements show their value, as at the interactive prompt."""

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        if isinstance(node, ast.Expr):
            node.value = ast.Call(ast.Name(_DISPLAY, ast.Load()), [node.value], [])
            return ast.fix_missing_locations(node)
        return self.generic_visit(node)


def _compile(example: Example, filename: str) -> CodeType:
    tree = ast.parse("\n" * (example.line - 1) + example.source, filename)
    _DisplayExpressions().visit(tree)
    return compile(tree, filename, "exec", dont_inherit=True)


def _register_source(transcript: Transcript) -> str:
    """Give tracebacks and ``inspect`` the code without prompts, at its real line numbers."""
    lines: list[str] = []
    for example in transcript.examples:
        lines += ["\n"] * (example.line - 1 - len(lines))
        lines += io.StringIO(example.source).readlines()
    filename = f"<doctest {transcript.path}>"
    linecache.cache[filename] = (0, None, lines, filename)
    return filename


def _describe(error: BaseException, filename: str) -> tuple[str, str]:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != filename:
        frames = frames.tb_next
    ending = traceback.format_exception_only(error)
    while ending[0].startswith(" "):  # a SyntaxError begins with its place
        del ending[0]
    return "".join(ending), "".join(traceback.format_exception(error.with_traceback(frames)))


def _drain(stream: io.StringIO) -> str:
    text = stream.getvalue()
    stream.seek(0)
    stream.truncate()
    # Expected output cannot show that its last line is unfinished.
    return text if not text or text.endswith("\n") else f"{text}\n"
