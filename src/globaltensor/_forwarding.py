"""Torch's names, offered as ours."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch

from globaltensor._tensor.calls import adopt
from globaltensor._tensor.operands import operands
from globaltensor._tensor.tensor import Tensor


def torch_name(source: ModuleType, name: str, owner: str) -> Any:
    """Return a public attribute of a torch module, on behalf of our module ``owner``."""
    if name.startswith("_") or not hasattr(source, name):
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")
    return getattr(source, name)


def forwarded(name: str) -> Any:
    """Return ``torch.<name>``. A function is made to return our tensors."""
    value = torch_name(torch, name, "globaltensor")
    return _returning_ours(value, name) if inspect.isroutine(value) else value


def _returning_ours(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = adopt(function(*args, **kwargs), operands(args, kwargs))
        return result.as_subclass(Tensor) if type(result) is torch.Tensor else result

    call.__module__, call.__qualname__ = "globaltensor", name
    return call
