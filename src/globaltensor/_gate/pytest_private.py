"""Every private pytest API that the gate uses, so that an upgrade has one file to check."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import pytest
from _pytest.doctest import DoctestModule, DoctestTextfile, _get_checker, get_optionflags

# What pytest's own doctest plugin collects, how it compares output, and with which flags.
DOCTEST_COLLECTORS = DoctestModule, DoctestTextfile
output_checker = _get_checker
configured_flags = get_optionflags


class LazyModule(pytest.Module):
    """A collector whose file is imported only if it calls :meth:`import_file`."""

    imported: ModuleType | None = None

    def import_file(self) -> None:
        self.imported = super()._getobj()

    def _getobj(self) -> ModuleType:
        # pytest asks for the module behind each collector, which a page does not have.
        return self.imported or ModuleType(self.path.stem)


@contextmanager
def terminal_lent(config: pytest.Config, streams: tuple[Any, Any, Any]) -> Iterator[None]:
    """In this block the standard streams are the terminal's. ``streams`` are those of the test."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    ranks = sys.stdin, sys.stdout, sys.stderr
    sys.stdin, sys.stdout, sys.stderr = streams
    if capture:
        capture.suspend(in_=True)
    try:
        yield
    finally:
        if capture:
            capture.resume()
        sys.stdin, sys.stdout, sys.stderr = ranks
