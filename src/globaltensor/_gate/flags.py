"""Option flags, as doctest, xdoctest and Sphinx spell them."""

import doctest
import os
import platform
import re
import sys
from importlib.util import find_spec
from typing import NamedTuple

IGNORE_WANT = doctest.register_optionflag("IGNORE_WANT")
_UNMET = doctest.register_optionflag("REQUIRES")
LEFT_OUT = doctest.SKIP | _UNMET

_PLATFORMS = "linux", "darwin", "win32", "posix", "nt", "cpython", "pypy"
_COMMENT = re.compile(
    r"""#\s*(x?)doctest:((?:(?:SKIP|REQUIRES|WANT)\(.*\)|[^\n'"])*)$""", re.MULTILINE
)
_FLAG = re.compile(r"([^\s,(]+)(?:\((.*?)\)(?=[\s,]*(?:[-+]|$)))?")


class Flags(NamedTuple):
    on: int = 0
    off: int = 0

    def then(self, later: "Flags") -> "Flags":
        return Flags(self.on & ~later.off | later.on, self.off & ~later.on | later.off)


def in_comments(source: str) -> Flags:
    flags = Flags()
    for is_xdoctests, text in _COMMENT.findall(source):
        flags = flags.then(read_flags(text, is_xdoctests=bool(is_xdoctests)))
    return flags


def read_flags(text: str, is_xdoctests: bool = False) -> Flags:
    flags = Flags()
    for word, argument in _FLAG.findall(text):
        sign, name = word[0], word[1:]
        if is_xdoctests and sign not in "+-":
            sign, name = "+", word
        if name == "REQUIRES" and all([*map(_is_met, argument.split(","))]):
            continue
        if sign in "+-" and (flag := doctest.OPTIONFLAGS_BY_NAME.get(name)):
            flags = flags.then(Flags(on=flag) if sign == "+" else Flags(off=flag))
        elif not is_xdoctests:  # xdoctest has more flags, which tune its own comparison
            raise ValueError(f"{word!r} is not a doctest directive, such as +ELLIPSIS.")
    return flags


def for_python(versions: str) -> Flags:
    """Return what Sphinx's ``:pyversion:`` comes to."""
    from packaging.specifiers import SpecifierSet  # pytest and Sphinx both bring it

    is_wanted = SpecifierSet(versions).contains(platform.python_version(), prereleases=True)
    return Flags(on=0 if is_wanted else doctest.SKIP)


def _is_met(requirement: str) -> bool:
    kind, _, name = (requirement := requirement.strip(" '\"")).partition(":")
    if kind == "module" and all(map(str.isidentifier, name.split("."))):
        try:
            return find_spec(name) is not None
        except ImportError:
            return False
    if kind == "env":
        name, relation, value = [*re.split("(==|!=)", name), "!=", ""][:3]
        return (os.environ.get(name, "") == value) == (relation == "==")
    if requirement.startswith("--"):
        return requirement in sys.argv
    if requirement.lower() in _PLATFORMS:
        return requirement.lower() in (sys.platform, os.name, sys.implementation.name)
    raise ValueError(
        f"REQUIRES takes module:NAME, env:NAME, a --flag or a platform, not {requirement!r}."
    )
