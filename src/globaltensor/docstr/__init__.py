"""The specification: importing this package attaches it to the public names."""

import importlib
import pkgutil

from globaltensor._docstrings import add_docstr

__all__ = ["add_docstr"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
