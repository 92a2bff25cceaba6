"""Torch's names, offered as ours."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from globaltensor._tensor.calls import adopt
from globaltensor._tensor.tensor import Tensor
from globaltensor._values.arguments import operands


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
        result = adopt(Tensor, function(*args, **kwargs), operands(args, kwargs))
        return result.as_subclass(Tensor) if type(result) is torch.Tensor else result

    call.__module__, call.__qualname__ = "globaltensor", name
    return call


class TorchModules(MetaPathFinder, Loader):
    """Makes ``import globaltensor.optim.lr_scheduler`` give torch's own module, not a copy."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("globaltensor.") or "._" in name:
            return None
        parent, _, child = name.rpartition(".")
        is_in_ours = sys.modules[parent].__name__ == parent
        if is_in_ours and (PathFinder.find_spec(name, path) or not find_spec(_in_torch(name))):
            return None
        # Python will set the module on its parent, where it must not displace a function.
        if not isinstance(getattr(sys.modules[parent], child, torch), ModuleType):
            raise ModuleNotFoundError(f"Import {child} from {parent} instead.", name=name)
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_in_torch(module.__name__))


def _in_torch(name: str) -> str:
    return name.replace("globaltensor", "torch", 1)
