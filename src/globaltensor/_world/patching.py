"""Changes to Python and torch that last as long as a simulation."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from pkgutil import resolve_name
from types import FrameType, MethodType
from typing import Any


class Patches(ExitStack):
    """Leaving the block undoes every change."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls to ``wrapper(original, ...)``, which must also work after the run."""
        original = getattr(owner, name)
        setattr(owner, name, wrapped := _Wrapped(owner, name, wrapper))

        @self.callback
        def undo() -> None:
            if getattr(owner, name) is wrapped:  # a library may have wrapped it in turn
                setattr(owner, name, original)


class _Wrapped:
    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        update_wrapper(self, original, updated=())
        self._owner, self._name, self._original, self._wrapper = owner, name, original, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and isinstance(self._owner, type)
        return MethodType(self, instance) if is_method else self

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._owner, type):
            return getattr, (self._owner, self._name)
        return resolve_name, (f"{self._owner.__name__}:{self._name}",)


def caller() -> FrameType:
    """Return the frame that has called the wrapped function which is running."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code is not _Wrapped.__call__.__code__:
        frame = frame.f_back
    while frame.f_back and frame.f_code in _GO_BETWEENS:
        frame = frame.f_back
    return frame


_GO_BETWEENS = _Wrapped.__call__.__code__, importlib.import_module.__code__
