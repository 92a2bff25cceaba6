"""``to_global`` and ``to_local`` for tensors, modules, and containers of them."""

import copy as copying
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from globaltensor._naming import public
from globaltensor._nn.modules import ModuleSbp, module_to_global, module_to_local
from globaltensor._tensor import conversions
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._values.layout import SbpArgument
from globaltensor._values.placement import Placement, members
from globaltensor._values.sbp import Sbp
from globaltensor._world.current import current_world
from globaltensor._world.interface import Intent

SbpChooser = Callable[[Any, torch.Tensor], SbpArgument]


class _Hole(NamedTuple):
    """Stands for a tensor in what is sent to ranks that passed None."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@public("globaltensor.to_global")
def to_global(
    input: Any,
    placement: Placement | None = None,
    sbp: ModuleSbp | SbpChooser | None = None,
    *,
    grad_sbp: SbpArgument | None = None,
    check_meta: bool | None = None,
    copy: bool = False,
) -> Any:
    """Make a tensor, a module, or every tensor in a nested container global."""
    options: dict[str, Any] = {"grad_sbp": grad_sbp, "check_meta": check_meta, "copy": copy}
    input = _given_to_outsiders(input, placement)

    def convert(leaf: Any, path: str) -> Any:
        if isinstance(leaf, torch.nn.Module):
            module_to_global(leaf, placement, sbp, **options)
        elif isinstance(leaf, torch.Tensor):
            own = sbp(input, leaf) if callable(sbp) and not isinstance(sbp, Sbp) else sbp
            return conversions.to_global(leaf, placement, own, label=path, **options)
        return leaf

    return map_leaves(convert, input)


@public("globaltensor.to_local")
def to_local(input: Any, *, copy: bool = False) -> Any:
    """Return the calling rank's pieces of a tensor, a module or a nested container."""

    def convert(leaf: Any, path: str) -> Any:
        if isinstance(leaf, torch.nn.Module):
            module_to_local(leaf, copy)
        return leaf.to_local(copy=copy) if isinstance(leaf, GlobalTensor) else leaf

    return map_leaves(convert, input)


def map_leaves(change: Callable[[Any, str], Any], tree: Any) -> Any:
    """Rebuild dicts, lists and tuples with ``change(leaf, path)``, called once per tensor."""
    changed: dict[int, Any] = {}

    def visit(node: Any, path: str) -> Any:
        if isinstance(node, dict):
            rebuilt = copying.copy(node)
            for key, item in node.items():
                name = repr(key) if isinstance(key, str | int) else "..."
                rebuilt[key] = visit(item, f"{path}[{name}]")
            return rebuilt
        if isinstance(node, list | tuple) and not isinstance(node, _Hole):
            items = [visit(item, f"{path}[{index}]") for index, item in enumerate(node)]
            return getattr(node, "_make", type(node))(items)
        if not isinstance(node, torch.Tensor | torch.nn.Module | _Hole):
            return change(node, path)
        if id(node) not in changed:
            changed[id(node)] = change(node, path)
        return changed[id(node)]

    return visit(tree, "")


def _given_to_outsiders(tree: Any, placement: Any) -> Any:
    """A rank outside the placement that passed None gets the first rank's structure."""
    world, leaves = current_world(), []
    map_leaves(lambda leaf, path: leaves.append(leaf), tree)
    if not isinstance(placement, Placement) or max(members(placement)) >= world.size:
        return tree
    is_known_to_all = any(isinstance(leaf, GlobalTensor | torch.nn.Module) for leaf in leaves)
    if len(members(placement)) == world.size or is_known_to_all:
        return tree
    intent, first = Intent("to_global", "of a container"), members(placement)[0]
    if not any(world.share(intent, tree is None)):
        return tree

    def hollow(leaf: Any, path: str) -> Any:
        return _Hole(tuple(leaf.shape), leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf

    def fill(leaf: Any, path: str) -> Any:
        if isinstance(leaf, _Hole):
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
        return copying.deepcopy(leaf)

    skeleton = world.share(intent, map_leaves(hollow, tree) if world.rank == first else None)[first]
    return map_leaves(fill, skeleton) if tree is None else tree
