"""``to_global`` and ``to_local`` for tensors, modules, and containers of them."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._nn.modules import ModuleSbp, module_to_global, module_to_local
from globaltensor._nn.trees import children, leaves, map_leaves, map_tensors
from globaltensor._tensor.conversions import check_convertible
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tensor.tensor import to_global as tensor_to_global
from globaltensor._torch_private import is_transformed
from globaltensor._values.layout import SbpArgument
from globaltensor._values.placement import Placement, members
from globaltensor._values.sbp import Sbp
from globaltensor._world.current import current_world
from globaltensor._world.interface import Intent

SbpChooser = Callable[[Any, torch.Tensor], SbpArgument]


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
    if not _is_convertible(input):
        raise TypeError(
            "to_global needs a tensor, a module, or a dict, list, tuple or dataclass of them, "
            f"not {type(input).__name__}."
        )
    input = _given_to_outsiders(input, placement)

    def convert(leaf: Any, path: str) -> Any:
        if isinstance(leaf, torch.nn.Module):
            module_to_global(leaf, placement, sbp, **options)
        elif isinstance(leaf, torch.Tensor):
            own = sbp(input, leaf) if callable(sbp) and not isinstance(sbp, Sbp) else sbp
            return tensor_to_global(leaf, placement, own, label=path, **options)
        return leaf

    return map_leaves(convert, input, keeps_ties=True)


@public("globaltensor.utils.global_view.to_global")
def lenient_to_global(
    input: Any,
    placement: Placement | None = None,
    sbp: ModuleSbp | SbpChooser | None = None,
    warn_on_non_tensor_leaf: bool = False,
    **options: Any,
) -> Any:
    """Do as :func:`globaltensor.to_global` does, but return any other input as it is."""
    for path, leaf in leaves(input, "input") if warn_on_non_tensor_leaf else ():
        if not _is_convertible(leaf):
            warnings.warn(f"{path} is no tensor, and stays a {type(leaf).__name__}.", stacklevel=2)
    return to_global(input, placement, sbp, **options) if _is_convertible(input) else input


def _is_convertible(input: Any) -> bool:
    return isinstance(input, torch.Tensor | torch.nn.Module | None) or children(input) is not None


@public("globaltensor.to_local")
def to_local(input: Any, *, copy: bool = False) -> Any:
    """Return the calling rank's pieces of a tensor, a module or a nested container."""

    def convert(leaf: Any, path: str) -> Any:
        if isinstance(leaf, torch.nn.Module):
            module_to_local(leaf, copy)
        elif isinstance(leaf, torch.Tensor) and is_transformed(leaf):
            check_convertible(leaf)  # it may stand for a global one
        return leaf.to_local(copy=copy) if isinstance(leaf, GlobalTensor) else leaf

    return map_leaves(convert, input, keeps_ties=True)


def _given_to_outsiders(tree: Any, placement: Any) -> Any:
    """A rank outside the placement that passed None gets the first rank's structure."""
    world = current_world()
    if not isinstance(placement, Placement) or max(members(placement)) >= world.size:
        return tree
    is_known_to_all = any(
        isinstance(x, GlobalTensor | torch.nn.Module) for _, x in leaves(tree, "")
    )
    if len(members(placement)) == world.size or is_known_to_all:
        return tree
    intent, first = Intent("to_global", "of a container"), members(placement)[0]
    if not any(world.share(intent, tree is None)):
        return tree

    def hollow(x: torch.Tensor, path: str) -> torch.Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    own = map_tensors(hollow, tree, keeps_ties=True) if world.rank == first else None
    outline = world.share(intent, own)[first]
    return deepcopy(outline) if tree is None else tree
