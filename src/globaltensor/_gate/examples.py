"""Examples that know their place in a file."""

import ast
import textwrap
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from globaltensor._gate.flags import IGNORE_WANT


class MalformedExampleError(ValueError):
    """An example cannot be understood, so it cannot be run."""

    def __init__(self, path: str, line: int, problem: str) -> None:
        super().__init__(f"{path}:{line}: {problem}")
        self.line = line


class Slot(NamedTuple):
    """The lines of the file on which an example's output is written, or would be."""

    anchor: int
    """The line of the prompt or the directive that they belong to."""
    first: int
    length: int
    indent: str = ""
    """How much further they are indented than the anchor."""


class Example(NamedTuple):
    """A statement or a block of code, and the output that is written below it."""

    line: int
    source: str
    expected: str = ""
    kind: Literal["prompt", "testcode", "testsetup", "testcleanup"] = "prompt"
    flags_on: int = 0
    flags_off: int = 0
    skip_if: tuple[str, ...] = ()
    """Expressions, of which any that is true on a rank leaves the example out there."""
    only_if: tuple[str, ...] = ()
    slot: Slot | None = None
    path: str = ""
    """Where it is written, if that is not the file of its transcript."""


@dataclass
class Transcript:
    """Examples that run in order and share their variables."""

    path: str
    examples: list[Example] = field(default_factory=list)
    ranks: int | None = None
    backend: str | None = None

    @property
    def checked(self) -> list[Example]:
        return [each for each in self.examples if each.kind in ("prompt", "testcode")]


def rank_setup(code: str, setting: str) -> list[Example]:
    """Return the code of a setting as examples that come before those of any page."""
    source = textwrap.dedent(code).strip("\n") + "\n"
    try:
        ast.parse(source, setting)
    except SyntaxError as error:
        raise MalformedExampleError(setting, error.lineno or 1, error.msg) from None
    return [Example(1, source, "", "testsetup", IGNORE_WANT, path=setting)] if code else []
