"""Keeps a long chain of views from costing the square of its length.

Each view of a tensor subclass keeps the view that it was taken from alive, with a copy of all the
steps that lead there. So now and then a view is taken anew from the base, in one step.
"""

from typing import Any

import torch

from globaltensor._state.wrapper import Wrapper, wrap_view
from globaltensor._torch_private import DispatchMode, base_of, copy_write_permission

LONGEST_CHAIN = 256


def shortened(view: Wrapper) -> Any:
    state = view._state
    if state.depth < LONGEST_CHAIN or not isinstance(base := base_of(view), Wrapper):
        return view
    # After a write, autograd takes the view again with as_strided, which must be possible.
    spec, owners = state.spec, (base._state.spec, state.root().spec)
    if spec.may_overlap or not all(
        owner.has_memory_for(spec) and (owner.conj, owner.neg) == (spec.conj, spec.neg)
        for owner in owners
    ):
        return view
    return taken_anew(view)


def taken_anew(view: Wrapper) -> Any:
    """Return an equal view, of which autograd knows only its strides in the base."""
    result = _TakeAnew.apply(view)
    copy_write_permission(result, view)
    return result


class _TakeAnew(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, view: Wrapper) -> Any:
        base: Any = base_of(view)
        ctx.result_placement = view._state.spec.layout.placement
        with _Answering(wrap_view(view, view._state.alias(view._state.spec))):
            return base.as_strided(view.shape, view.stride(), view.storage_offset())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


class _Answering(DispatchMode):
    """Gives the result that is known already, as as_strided itself would gather the base."""

    def __init__(self, result: Wrapper) -> None:
        super().__init__()
        self._result = result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._result
