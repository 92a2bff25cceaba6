"""The torch tensor that stands for a state."""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn, TypeVar

import torch

from globaltensor._state.state import State
from globaltensor._torch_private import (
    alias_versioned_with,
    base_of,
    check_data_assignments,
    forbid_data_pointer,
    make_wrapper,
    set_data,
    set_lazy_bits,
    without_torch_function,
)
from globaltensor._values.geometry import viewing
from globaltensor._values.hollow import Hollow
from globaltensor._values.knowledge import MADE_OUTSIDE
from globaltensor._values.placement import Placement, in_short
from globaltensor._world.current import current_world


class Wrapper(torch.Tensor):
    """Has the shape of the whole tensor and no memory. The piece is in its state.

    The class that users see derives from this one, so code that makes a tensor is given ``cls``.
    """

    __slots__ = (
        "_global_id",
        "_has_gradient_hook",
        "_last_cast",
        "_state",
        "_sum_to_save",
        "_views",
    )
    _global_id: int
    _has_gradient_hook: bool
    # What autocast made of it for a split layer, and a key that says of which value.
    _last_cast: tuple[Any, Any]
    _state: State
    # For a partial sum that a distributed checkpoint is saving, this rank's piece of the total.
    _sum_to_save: torch.Tensor | None
    # A tensor and its views share this set of the views that are alive.
    _views: set["weakref.ref[Wrapper]"]
    # The class of the local tensors that users see.
    _local_class: ClassVar[type[torch.Tensor]]


AnyWrapper = TypeVar("AnyWrapper", bound=Wrapper)
_STRIDED = torch.strided


def wrap(cls: type[AnyWrapper], state: State) -> AnyWrapper:
    spec = state.spec
    stride, offset = spec.unusual_geometry  # torch is slow to read them
    tensor: AnyWrapper = make_wrapper(
        cls, spec.shape, stride, offset, None, spec.dtype, _STRIDED, state.piece.device
    )
    if spec.conj or spec.neg:
        set_lazy_bits(tensor, spec.conj, spec.neg)
    forbid_data_pointer(tensor)  # or code that reads raw memory would crash
    tensor._state = state
    return tensor


def wrap_alias(base: AnyWrapper, state: State) -> AnyWrapper:
    """Return a tensor in the memory of ``base``, of which autograd will not know it as a view."""
    with viewing(base):
        return wrap(type(base), state)


def wrap_view(base: AnyWrapper, state: State) -> AnyWrapper:
    view = wrap_alias(base, state)
    views = view._views = base._views = getattr(base, "_views", None) or set()
    views.add(weakref.ref(view, views.discard))
    return view


def versioned_with(tensor: AnyWrapper, other: torch.Tensor) -> AnyWrapper:
    """Return a tensor with the same state, whose writes autograd counts with the other's."""
    sharing = alias_versioned_with(tensor, other, type(tensor))
    sharing._state = tensor._state
    return sharing


def views_of(base: Wrapper) -> list[Wrapper]:
    alive = [each() for each in list(getattr(base, "_views", ()))]
    return [view for view in alive if view is not None and base_of(view) is base]


def rebind(tensor: Wrapper, state: State, base: Wrapper | None = None) -> None:
    """Make an existing tensor stand for ``state``, which is its own memory or that of ``base``."""
    with without_torch_function():
        set_data(tensor, wrap_alias(tensor if base is None else base, state))
    tensor._state = state.alias(state.spec.as_weight()) if tensor._state.spec.is_weight else state


def _check_rebinding(target: torch.Tensor, source: torch.Tensor) -> None:
    if isinstance(source, Hollow) and not isinstance(target, Hollow | Wrapper):
        raise RuntimeError(MADE_OUTSIDE)
    if isinstance(source, Wrapper) and not isinstance(target, Wrapper):
        raise RuntimeError(
            "A local tensor cannot take the data of a global one. Convert it, or "
            "its module, with to_global first, or assign layer.weight = nn.Parameter(x)."
        )


check_data_assignments(_check_rebinding)


def state_of(tensor: Wrapper) -> State:
    """Return the state of a tensor, which must be the calling rank's own."""
    if tensor._state.world is not current_world():
        refuse_foreign(tensor._state)
    return tensor._state


def refuse_foreign(state: State) -> NoReturn:
    world = current_world()
    raise RuntimeError(
        f"This global tensor belongs to rank {state.world.rank} of {state.world.size}, but "
        f"another rank or run is using it (rank {world.rank} of {world.size}). Create global "
        "tensors inside the function that simulate runs, and return x.numpy() or x.to_local(). "
        "To keep one in a variable of an imported module, use --backend processes."
    )


def refuse_local_gradient() -> NoReturn:
    raise RuntimeError(
        "The gradient of a global tensor must be global, but a hook or a custom backward returned "
        "a local one. Compute with the global gradient itself, or convert the result with "
        "to_global(placement, sbp)."
    )


def common_placement(name: str, tensors: Sequence[torch.Tensor]) -> Placement:
    """Return where an operator runs. Only a 0-dim operand may come from elsewhere."""
    specs = [x._state.spec for x in tensors if isinstance(x, Wrapper)]
    placements = dict.fromkeys(spec.layout.placement for spec in specs if spec.shape)
    if len(placements) > 1:
        first, second, *_ = map(in_short, placements)
        raise RuntimeError(
            f"{name} needs its operands on one placement, but got {first} and {second}. "
            "Move one of them with x.to_global(placement=other.placement)."
        )
    return next(iter(placements), specs[0].layout.placement)
