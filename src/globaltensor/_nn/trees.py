"""Finding the tensors in nested containers and in modules, each with its name."""

from collections import UserDict
from collections.abc import Callable, Iterator
from copy import copy as shallow_copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch

Change = Callable[[Any, str], Any]
# Python allows 1000 frames. This is deeper than any checkpoint that could ever be written.
_DEEPEST = 500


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


def check_depth(depth: int, deepest: int, path: str) -> None:
    if depth >= deepest:
        raise ValueError(
            f"Containers may be nested at most {deepest} deep, and none may contain itself. "
            f"Flatten the one at {path[:60]}..."
        )


def leaves(tree: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if (items := children(tree)) is None:
        yield path, tree
        return
    check_depth(depth, _DEEPEST, path)
    for _, step, item in items:
        yield from leaves(item, path + step, depth + 1)


def map_leaves(change: Change, tree: Any, path: str = "", *, keeps_ties: bool = False) -> Any:
    """Rebuild the containers with ``change(leaf, path)``.

    With ``keeps_ties``, a leaf or a container is changed only once, however often it appears.
    """
    return _mapped(change, tree, path, 0, {} if keeps_ties else None)


def _mapped(change: Change, node: Any, path: str, depth: int, done: dict[int, Any] | None) -> Any:
    if done and id(node) in done:
        return done[id(node)][1]
    if (items := children(node)) is None:
        result = change(node, path)
    else:
        check_depth(depth, _DEEPEST, path)
        changed = {}
        for key, step, item in items:  # a comprehension would take a second frame for each level
            changed[key] = _mapped(change, item, path + step, depth + 1, done)
        result = _rebuilt(node, changed)
    if done is not None:
        done[id(node)] = node, result  # no other object gets the id while this one lives
    return result


def _rebuilt(container: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(container, list | tuple):
        return getattr(container, "_make", type(container))(list(changed.values()))
    is_mapping = isinstance(container, dict | UserDict)
    if not is_mapping and all(item is getattr(container, key) for key, item in changed.items()):
        return container
    container = shallow_copy(container)
    for key, item in changed.items():
        if is_mapping:
            container[key] = item
        else:
            object.__setattr__(container, key, item)
    return container


def map_tensors(change: Change, tree: Any, path: str = "", *, keeps_ties: bool = False) -> Any:
    def change_tensor(leaf: Any, path: str) -> Any:
        return change(leaf, path) if torch.is_tensor(leaf) else leaf

    return map_leaves(change_tensor, tree, path, keeps_ties=keeps_ties)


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
