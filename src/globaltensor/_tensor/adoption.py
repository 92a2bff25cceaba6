"""Makes a broadcast tensor of a plain one that turns up where a global one belongs."""

from typing import Any

import torch

from globaltensor._state import fingerprints
from globaltensor._state.state import Borrowed, State
from globaltensor._state.wrapper import AnyWrapper, Wrapper, refuse_local_gradient, wrap
from globaltensor._values.placement import Placement, members
from globaltensor._world.current import current_world
from globaltensor._world.errors import per_rank, type_name
from globaltensor._world.interface import Intent


def as_global(cls: type[AnyWrapper], tensor: torch.Tensor, placement: Placement) -> AnyWrapper:
    """Adopt a tensor that torch made from global ones, and so is the same on every rank."""
    return _Adopt.apply(cls, tensor, placement)  # type: ignore[no-any-return]


def as_global_if_agreed(
    cls: type[AnyWrapper], tensor: torch.Tensor, placement: Placement, what: str
) -> AnyWrapper:
    """Adopt a tensor that the user's code may have made, once the ranks have compared it."""
    check_agreed(tensor, placement, what)
    return as_global(cls, tensor, placement)


def check_agreed(tensor: torch.Tensor, placement: Placement, what: str) -> int:
    """Return a fingerprint of the value, which the ranks of the placement must all have."""
    own = f"{type_name(tensor)}, checksum {fingerprints.of_data(tensor):08x}"
    shared = current_world().share(Intent("comparing", what), own)
    texts = {rank: shared[rank] for rank in members(placement)}
    if len(set(texts.values())) > 1:
        rule = f"Here {what} stands for a global tensor, so it must not vary by rank."
        raise RuntimeError(per_rank(rule, texts, "Make it global with to_global(placement, sbp)."))
    return fingerprints.of_text(texts[members(placement)[0]])


def as_gradient(cls: type[AnyWrapper], grad: torch.Tensor, placement: Placement) -> AnyWrapper:
    """Return the gradient of a global tensor as a global one."""
    if isinstance(grad, cls):
        return grad
    # Equal pieces prove nothing, as they may be the terms of a partial sum.
    if isinstance(grad, cls._local_class):
        refuse_local_gradient()
    return as_global_if_agreed(cls, grad, placement, "a plain gradient")


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cls: type[Wrapper], whole: torch.Tensor, placement: Placement) -> Wrapper:
        ctx.result_placement = placement
        state = Borrowed(whole, placement, current_world())
        return wrap(
            cls, State(state.piece.clone(), state.spec.on(state.spec.layout), state.world, 0)
        )

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # Torch's own formulas accept a global gradient for a plain tensor.
        return None, grad, None
