"""Finding the tensors in nested containers and in modules, each with its name."""

from collections import UserDict
from collections.abc import Callable, Iterator
from copy import copy as shallow_copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch


def children(tree: Any) -> list[tuple[Any, str, Any]] | None:
    """Return a container's items, each with its key and its path. Anything else gives None."""
    if isinstance(tree, dict | UserDict):
        # Paths are compared between ranks, and the text of other keys may hold an address.
        return [
            (key, f"[{key!r}]" if isinstance(key, str | int) else f"[#{at}]", item)
            for at, (key, item) in enumerate(tree.items())
        ]
    if isinstance(tree, list | tuple):
        return [(at, f"[{at}]", item) for at, item in enumerate(tree)]
    if is_dataclass(tree) and not isinstance(tree, type):
        names = [field.name for field in fields(tree) if hasattr(tree, field.name)]
        return [(name, f".{name}", getattr(tree, name)) for name in names]
    return None


def leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    if (items := children(tree)) is None:
        yield path, tree
    for _, step, item in items or ():
        yield from leaves(item, path + step)


def map_leaves(change: Callable[[Any, str], Any], tree: Any, path: str = "") -> Any:
    """Rebuild the containers with ``change(leaf, path)``."""
    if (items := children(tree)) is None:
        return change(tree, path)
    changed = {key: map_leaves(change, item, path + step) for key, step, item in items}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(list(changed.values()))
    is_mapping = isinstance(tree, dict | UserDict)
    if not is_mapping and all(changed[key] is item for key, _, item in items):
        return tree
    tree = shallow_copy(tree)
    for key, item in changed.items():
        if is_mapping:
            tree[key] = item
        else:
            object.__setattr__(tree, key, item)
    return tree


def map_tensors(change: Callable[[torch.Tensor, str], Any], tree: Any, path: str = "") -> Any:
    return map_leaves(lambda x, at: change(x, at) if torch.is_tensor(x) else x, tree, path)


def keeping_ties(change: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Change a tensor or a module only once, however often it appears."""
    changed: dict[int, Any] = {}

    def once(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, torch.Tensor | torch.nn.Module):
            return change(leaf, path)
        if id(leaf) not in changed:
            changed[id(leaf)] = change(leaf, path)
        return changed[id(leaf)]

    return once


def named_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return a module's parameters and buffers under every name that they have."""
    return [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]


def held_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a module's parameters, its buffers, and the tensors that are mere attributes."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}".lstrip("."), value
