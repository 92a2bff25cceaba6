"""Finding the tensors in nested containers and in modules, each with its name."""

from collections.abc import Callable, Iterator
from copy import copy as shallow_copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch


def leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield what nested dicts, lists, tuples and dataclasses hold, with its path."""
    if isinstance(tree, dict):
        for key, item in tree.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(tree, list | tuple):
        for index, item in enumerate(tree):
            yield from leaves(item, f"{path}[{index}]")
    elif is_dataclass(tree) and not isinstance(tree, type):
        for field in fields(tree):
            yield from leaves(getattr(tree, field.name), f"{path}.{field.name}")
    else:
        yield path, tree


def map_tensors(change: Callable[[torch.Tensor, str], Any], tree: Any, path: str) -> Any:
    """Rebuild what :func:`leaves` walks, with ``change(tensor, path)`` for each tensor."""
    if isinstance(tree, torch.Tensor):
        return change(tree, path)
    if isinstance(tree, list | tuple):
        items = [map_tensors(change, item, f"{path}[{at}]") for at, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    if isinstance(tree, dict):
        tree = shallow_copy(tree)
        for key, item in list(tree.items()):
            tree[key] = map_tensors(change, item, f"{path}[{key!r}]")
    elif is_dataclass(tree) and not isinstance(tree, type):
        tree = shallow_copy(tree)
        for field in fields(tree):
            item = map_tensors(change, getattr(tree, field.name), f"{path}.{field.name}")
            object.__setattr__(tree, field.name, item)
    return tree


def held_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a module's parameters, its buffers, and the tensors that are mere attributes."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}".lstrip("."), value
