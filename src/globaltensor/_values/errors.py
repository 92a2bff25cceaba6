"""The error for a layout that is wrong in itself, or that a tensor does not fit."""

from typing import Any


class LayoutError(ValueError, RuntimeError):
    """Our first release raised ``ValueError``, and OneFlow raises ``RuntimeError``."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, self.args, vars(self)  # its name would lead to the built-in class


def _unpickled(*args: Any) -> LayoutError:
    return LayoutError(*args)


# A doctest compares the name in the traceback, and those that users wrote say ValueError.
LayoutError.__module__ = "builtins"
LayoutError.__name__ = LayoutError.__qualname__ = "ValueError"
