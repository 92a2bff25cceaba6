"""Lets a tool give the conversions and global factories another meaning for a while."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch.overrides import handle_torch_function, has_torch_function_unary

from globaltensor._torch_private import in_transform, never_compiled, outside_transforms

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def seen_by_modes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Offer each call to the active ``TorchFunctionMode``, as torch's own functions are."""

    @wraps(function)
    def offered(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if has_torch_function_unary(None):  # only a mode has an interest in None
            return handle_torch_function(offered, (), *args, **kwargs)
        if in_transform():  # which would take hold of the operators on pieces
            with outside_transforms():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    return never_compiled(offered)
