"""Changes to Python and torch that last as long as a simulation."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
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
        """Send calls to ``wrapper(original, ...)``. A module may keep that after the run."""
        original = getattr(owner, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        update_wrapper(wrapped, original)
        # A built-in function that a class keeps does not become its method.
        is_function = isinstance(owner, type) or not hasattr(original, "__self__")
        self.replace(owner, name, wrapped if is_function else staticmethod(wrapped))
