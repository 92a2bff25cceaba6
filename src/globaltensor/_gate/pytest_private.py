"""Every private pytest API that the gate uses, so that an upgrade has one file to check."""

from types import ModuleType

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
