"""Torch's names, offered as ours."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from globaltensor._tensor.factories import taking_layout
from globaltensor._tensor.functions import as_ours
from globaltensor._tensor.typed import TORCH_TYPE, in_torch, tensor_type
from globaltensor._values.arguments import operands

_GRAPH_MODE = "OneFlow's graph mode is not provided. Call the module itself, which runs eagerly."
_INTERNALS = "OneFlow's own operators and internals are not provided. Use torch's public functions."
_LEFT_OUT = {
    "globaltensor.nn.Graph": _GRAPH_MODE,
    "globaltensor.nn.graph": _GRAPH_MODE,
    "globaltensor._C": _INTERNALS,
    "globaltensor._oneflow_internal": _INTERNALS,
}


def torch_name(source: ModuleType, name: str, owner: str) -> Any:
    """Return a public attribute of a torch module, on behalf of our module ``owner``."""
    if name.startswith("_") or not hasattr(source, name):
        reason = _LEFT_OUT.get(f"{owner}.{name}")
        missing = f"module {owner!r} has no attribute {name!r}"
        raise AttributeError(f"{missing}. {reason}" if reason else missing)
    return getattr(source, name)


def all_names_of(source: ModuleType) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return ``__getattr__`` and ``__dir__`` for a module that stands in for one of torch's."""
    return partial(getattr, source), partial(dir, source)


def forwarded(name: str) -> Any:
    """Return ``torch.<name>``. What makes tensors is made to return ours."""
    value = torch_name(torch, name, "globaltensor")
    if isinstance(value, TORCH_TYPE):
        return tensor_type(value)
    if value is torch.set_default_tensor_type:
        return wraps(value)(lambda t: value(in_torch(t)))
    return _returning_ours(taking_layout(value), name) if inspect.isroutine(value) else value


def _returning_ours(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return as_ours(function(*args, **kwargs), operands(args, kwargs))

    call.__module__, call.__qualname__ = "globaltensor", name
    return call


class TorchModules(MetaPathFinder, Loader):
    """Makes ``import globaltensor.optim.lr_scheduler`` give torch's own module, not a copy.

    Likewise ``import oneflow.nn`` gives ours, if ``sys.modules["oneflow"]`` is this package.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        root, dot, rest = name.partition(".")
        if not dot or sys.modules.get(root) is not sys.modules.get("globaltensor", ...):
            return None
        if reason := _LEFT_OUT.get(own_name := f"globaltensor.{rest}"):
            # With a `name`, `from ... import` would put its own words in the place of these.
            raise ModuleNotFoundError(f"No module named {name!r}. {reason}")
        if name != own_name:
            return ModuleSpec(name, self, loader_state=own_name) if find_spec(own_name) else None
        if rest.startswith("_"):
            return None
        parent, _, child = name.rpartition(".")
        is_in_ours, theirs = sys.modules[parent].__name__ == parent, f"torch.{rest}"
        if is_in_ours and (PathFinder.find_spec(name, path) or not find_spec(theirs)):
            return None
        # Python will set the module on its parent, where it must not displace a function.
        if not isinstance(getattr(sys.modules[parent], child, torch), ModuleType):
            raise ModuleNotFoundError(f"Import {child} from {parent} instead.", name=name)
        return ModuleSpec(name, self, loader_state=theirs)

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)
