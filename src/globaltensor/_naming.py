"""Public names for objects that are defined in private modules."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any, TypeVar

from globaltensor._torch_private import never_compiled

_Named = TypeVar("_Named", bound=Callable[..., Any])


def public(path: str) -> Callable[[_Named], _Named]:
    """Make a class or function known by ``path`` in pickles, tracebacks and the docs.

    Such a function may talk to other ranks, so ``torch.compile`` is told to leave it as it is.
    """

    def rename(target: _Named) -> _Named:
        target.__module__, _, name = path.rpartition(".")
        target.__name__ = target.__qualname__ = name
        # A decorator's wrapper shares its code with functions that are not ours.
        is_own_function = isfunction(target) and not hasattr(target, "__wrapped__")
        return never_compiled(target) if is_own_function else target

    return rename
