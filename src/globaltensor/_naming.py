"""Public names for objects that are defined in private modules, and for their arguments."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any, TypeVar

from globaltensor._torch_private import never_compiled

_Named = TypeVar("_Named", bound=Callable[..., Any])
_Value = TypeVar("_Value")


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


def either(name: str, value: _Value | None, other_name: str, other: _Value | None) -> _Value:
    """Return an argument that has two names."""
    if value is not None and other is not None:
        raise TypeError(f"{other_name} is another name for {name}. Pass only one of them.")
    if (given := other if value is None else value) is None:
        raise TypeError(f"The argument {name} is missing.")
    return given
