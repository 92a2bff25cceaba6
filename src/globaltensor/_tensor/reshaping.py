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

_VIEWS = ["t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided"]


def _reshape(name: str, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Let torch reshape a base, once its views are known by their strides. Replace a view."""
    if not isinstance(tensor, Wrapper):
        return NotImplemented
    if (base := base_of(tensor)) is None:
        for view in views_of(tensor):
            if _is_plain_view(view, tensor):
                _replace(name, view, taken_anew(view))
        return NotImplemented
    is_refused = base.requires_grad and base.is_leaf and torch.is_grad_enabled()
    if is_refused or (tensor.requires_grad and not base.requires_grad and tensor.is_leaf):
        return NotImplemented
    with torch.inference_mode(False), torch.enable_grad():
        _replace(name, tensor, getattr(tensor, name)(*args, **kwargs))
    torch.autograd.graph.increment_version(tensor)
    return tensor


def _is_plain_view(view: Wrapper, base: Wrapper) -> bool:
    """Strides say all about such a view, and its gradient can only be the base's."""
    kinds = {(x.dtype, x.is_conj(), x.is_neg()) for x in (view, base)}
    return len(kinds) == 1 and (base.requires_grad or not view.requires_grad)


def _replace(name: str, view: Wrapper, other: Wrapper) -> None:
    if view.retains_grad:
        raise RuntimeError(
            f"{name}_ cannot reshape a global tensor while one of its views retains its gradient. "
            f"Use {name}, which leaves the tensor as it is."
        )
    swap_contents(view, other)
    view._state, other._state = other._state, view._state


def _spellings(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name)
    functions = [getattr(owner, name) for owner in (torch, torch.Tensor) if hasattr(owner, name)]
    return [*functions, packet, *overloads(packet)]


RESHAPING: dict[Any, Callable[..., Any]] = {
    spelling: partial(_reshape, name) for name in _VIEWS for spelling in _spellings(f"{name}_")
}
