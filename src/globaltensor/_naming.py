"""Public names for objects that are defined in private modules."""

from collections.abc import Callable
from typing import Any, TypeVar

_Named = TypeVar("_Named", bound=Callable[..., Any])


def public(path: str) -> Callable[[_Named], _Named]:
    """Make a class or function known by ``path`` in pickles, tracebacks and the docs."""

    def rename(target: _Named) -> _Named:
        target.__module__, _, name = path.rpartition(".")
        target.__name__ = target.__qualname__ = name
        return target

    return rename
