"""Lets a tool give the conversions and global factories another meaning for a while."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch.overrides import handle_torch_function, has_torch_function_unary

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def seen_by_modes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Offer each call to the active ``TorchFunctionMode``, as torch's own functions are."""

    @wraps(function)
    def offered(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if has_torch_function_unary(None):  # only a mode has an interest in None
            return handle_torch_function(offered, (), *args, **kwargs)
        return function(*args, **kwargs)

    return offered
