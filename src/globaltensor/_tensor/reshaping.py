"""Operators such as ``t_``, which change a tensor's shape in place.

After a write, autograd takes a view of a global tensor anew from its base, by the steps that first
led there. Those steps no longer hold if the base or the view has changed its shape.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from globaltensor._state.wrapper import Wrapper, views_of
from globaltensor._tensor.view_chains import taken_anew
from globaltensor._torch_private import base_of, overloads, swap_contents

_NAMES = "t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"


def _reshape(name: str, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Make autograd know the views by their strides: a base's before, a view's own afterwards."""
    if not isinstance(tensor, Wrapper):
        return NotImplemented
    is_base = base_of(tensor) is None
    views = [view for view in (views_of(tensor) if is_base else [tensor]) if _is_plain_view(view)]
    if any(view.retains_grad for view in views):
        raise RuntimeError(
            f"{name} cannot reshape a global view that retains its gradient, or the base of one. "
            f"Use {name.removesuffix('_')}, which leaves the tensor as it is."
        )
    if is_base:
        _take_anew(views)
    getattr(tensor, name)(*args, **kwargs)
    if not is_base:
        _take_anew(views)
    return tensor


def _is_plain_view(view: Wrapper) -> bool:
    """Strides say all about such a view, and its gradient can only be the base's."""
    base: Any = base_of(view)
    kinds = {(x.dtype, x.is_conj(), x.is_neg()) for x in (view, base)}
    return len(kinds) == 1 and (base.requires_grad or not view.requires_grad)


def _take_anew(views: list[Wrapper]) -> None:
    for view in views:
        swap_contents(view, taken_anew(view))
    if not torch.is_grad_enabled():  # they have no grad_fn until autograd takes them again
        torch.autograd.graph.increment_version(views)


def _spellings(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name)
    functions = [getattr(owner, name) for owner in (torch, torch.Tensor) if hasattr(owner, name)]
    return [*functions, packet, *overloads(packet)]


RESHAPING: dict[Any, Callable[..., Any]] = {
    spelling: partial(_reshape, name) for name in _NAMES for spelling in _spellings(name)
}
