"""The specification: importing this package attaches it to the public names."""

from globaltensor.docstr._registry import add_docstr

__all__ = ["add_docstr"]
