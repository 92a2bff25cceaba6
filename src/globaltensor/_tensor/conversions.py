"""``to_global`` and ``to_local``, and their gradients."""

from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch

from globaltensor._tensor.assembly import (
    Offer,
    agree_on_layout,
    assemble,
    assume_equal,
    dtype_named,
)
from globaltensor._tensor.events import Cause, Step, observers, report
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._tensor.state import Borrowed, State
from globaltensor._tensor.tensor import GlobalTensor, Tensor, state_of, viewing, wrap
from globaltensor._torch_private import alias_versioned_with, without_torch_function
from globaltensor._values.device import piece_device
from globaltensor._values.layout import (
    Layout,
    check_split_dims,
    parse_layout,
    replicated,
)
from globaltensor._values.placement import Placement
from globaltensor._values.sbp import broadcast
from globaltensor._values.spec import Spec, contiguous_spec
from globaltensor._world.copy import copy as copy_to
from globaltensor._world.current import current_world
from globaltensor._world.interface import Intent

TO_GLOBAL = Cause("to_global")
_TO_LOCAL = Cause("to_local")
GRADIENT_OF_LEAF = Cause("gradient of a leaf")


@seen_by_modes
def to_global(
    tensor: torch.Tensor,
    placement: Any,
    sbp: Any,
    grad_sbp: Any = None,
    check_meta: bool | None = None,
    copy: bool = False,
    label: str = "",
) -> GlobalTensor:
    """``label`` names the tensor within a module or container, so that ranks cannot mix them up."""
    if isinstance(tensor, GlobalTensor):
        return _global_to_global(tensor, placement, sbp, grad_sbp, bool(check_meta), copy)
    return _local_to_global(tensor, placement, sbp, check_meta is None or check_meta, copy, label)


def _local_to_global(
    local: torch.Tensor, placement: Any, sbp: Any, check_meta: bool, copy: bool, label: str
) -> GlobalTensor:
    world = current_world()

    def parse() -> tuple[Layout, Offer]:
        if placement is None or sbp is None:
            raise ValueError(
                "A local tensor needs both a placement and an sbp to become global, as in "
                'x.to_global(placement("cpu", [0, 1]), sbp.split(0)).'
            )
        if local.layout != torch.strided or local.is_nested or local.is_quantized:
            raise TypeError("A global tensor is dense: it cannot be sparse, nested or quantized.")
        layout = parse_layout(placement, sbp, world.size)
        if local.is_meta and layout.placement.type != "meta" and world.rank in layout.ranks:
            raise ValueError('A tensor on "meta" has no data, so it needs a "meta" placement.')
        traits = str(local.dtype), _needs_grad(local), isinstance(local, torch.nn.Parameter)
        return layout, Offer(tuple(local.shape), *traits, world.serial)

    with without_torch_function():
        # Ranks outside the placement cannot know the shape without asking.
        if not check_meta and len((parsed := parse())[0].ranks) == world.size:
            layout, whole = parsed[0], assume_equal(*parsed)
        else:
            intent = Intent("to_global", f"of the local tensor {label}".rstrip())
            layout, offers = agree_on_layout(world, intent, parse)
            whole = assemble(layout, offers)
        world.serial = whole.serial + 1
        spec = contiguous_spec(layout, whole.shape, dtype_named(whole.dtype), whole.is_weight)
        return _assembled(local, spec, hash((whole.serial, 1)), copy, whole.requires_grad)


def _global_to_global(
    tensor: GlobalTensor, placement: Any, sbp: Any, grad_sbp: Any, check_meta: bool, copy: bool
) -> GlobalTensor:
    state = state_of(tensor)
    spec, world = state.spec, state.world

    def parse(placement: Any, sbp: Any) -> Layout:
        placement = spec.layout.placement if placement is None else placement
        layout = parse_layout(placement, spec.layout.sbp if sbp is None else sbp, world.size)
        check_split_dims(layout, spec.shape)
        return layout

    if check_meta:
        intent = Intent("to_global", "with check_meta", state.fingerprint())
        agree_on_layout(world, intent, lambda: (parse(placement, sbp), None))
    grad_layout = None if grad_sbp is None else parse(None, grad_sbp)
    with without_torch_function():
        return relayout(tensor, parse(placement, sbp), TO_GLOBAL, grad_layout, copy)


def relayout(
    tensor: GlobalTensor,
    layout: Layout,
    cause: Cause,
    grad_layout: Layout | None = None,
    copy: bool = False,
) -> GlobalTensor:
    """Return ``tensor`` under ``layout``, differentiably."""
    if layout == tensor._state.spec.layout and grad_layout is None and not copy:
        return tensor
    if _needs_grad(tensor):
        keep_layout_of_gradient(tensor)
        return _Relayout.apply(tensor, layout, cause, grad_layout)  # type: ignore[no-any-return]
    return wrap(converted(tensor._state, layout, cause))


def converted(state: State, layout: Layout, cause: Cause) -> State:
    origin = state.fingerprint()
    origin = origin if layout == state.spec.layout else hash((origin, 2))
    result = State(state.copy_as(layout, cause), state.spec.on(layout), state.world, origin)
    if observers:
        report(state.world, Step(cause, [state], [layout], [result], is_conversion=True))
    return result


@seen_by_modes
def to_local(tensor: GlobalTensor, copy: bool = False) -> Tensor:
    with without_torch_function():
        if tensor._state.world.is_over:
            piece = tensor._state.piece
            return (piece.clone() if copy else piece).as_subclass(Tensor)
        state_of(tensor)
        if _needs_grad(tensor):
            keep_layout_of_gradient(tensor)
            return _ToLocal.apply(tensor, copy)  # type: ignore[no-any-return]
        return _piece_of(tensor, copy)


def as_global(tensor: torch.Tensor, placement: Placement) -> GlobalTensor:
    """Return a tensor that torch made from global ones, and so is the same on every rank, as B."""
    if isinstance(tensor, GlobalTensor):
        return tensor
    return _Adopt.apply(tensor, placement)  # type: ignore[no-any-return]


def keep_layout_of_gradient(tensor: GlobalTensor) -> None:
    """See to it that the ``grad`` of a leaf that requires one gets the leaf's own layout."""
    if tensor.is_leaf and not hasattr(tensor, "_has_gradient_hook"):
        tensor._has_gradient_hook = True
        tensor.register_post_accumulate_grad_hook(settle_gradient)


def settle_gradient(leaf: GlobalTensor) -> None:
    with without_torch_function():
        if leaf.grad is not None:
            layout = leaf._state.spec.layout
            grad = as_global(leaf.grad, layout.placement)
            leaf.grad = relayout(grad, layout, GRADIENT_OF_LEAF, copy=grad._state.is_mirrored)


def _needs_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _piece_of(tensor: GlobalTensor, copy: bool) -> Tensor:
    piece = tensor._state.read()
    if observers:
        state = tensor._state
        report(state.world, Step(_TO_LOCAL, [state], [state.spec.layout], []))
    if copy:
        return piece.clone().as_subclass(Tensor)
    return alias_versioned_with(piece, tensor, Tensor)


def _assembled(
    local: torch.Tensor, spec: Spec, origin: int, copy: bool, requires_grad: bool
) -> GlobalTensor:
    if not requires_grad:
        with nullcontext() if copy else viewing(local):
            return _from_pieces(local, spec, origin, copy)
    # Every rank must take part in backward, also one whose own tensor needs no gradient.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _FromPieces.apply(local, anchor, spec, origin, copy)  # type: ignore[no-any-return]


def _from_pieces(local: torch.Tensor, spec: Spec, origin: int, copy: bool) -> GlobalTensor:
    world, layout = current_world(), spec.layout
    device, givers = piece_device(layout.placement.type, world), _givers(layout)
    gives = givers.box(spec.shape, world.rank) is not None
    if gives:
        piece = copy_to(local.detach().resolve_conj().resolve_neg(), device)
        piece = piece.clone() if copy else piece
    else:
        shape = givers.piece_shape(spec.shape, world.rank)
        piece = torch.empty(shape, dtype=spec.dtype, device=device)
    given = State(piece, spec.on(givers), world, origin)
    if givers != layout:
        received = given.copy_as(layout, TO_GLOBAL)
        piece = piece if gives else received
    state = State(piece, spec, world, origin)
    if observers:
        report(world, Step(TO_GLOBAL, [given], [layout], [state]))
    if copy or not gives or piece.device != local.device:
        return wrap(state)
    result = alias_versioned_with(wrap(state), local, GlobalTensor)
    result._state = state
    return result


@lru_cache(maxsize=256)
def _givers(layout: Layout) -> Layout:
    """Return the ranks whose local data counts: the first along each broadcast axis."""
    first = tuple(slice(1 if sbp == broadcast else None) for sbp in layout.sbp)
    return Layout(Placement(layout.placement.type, layout.placement.ranks[first]), layout.sbp)


def _guarded(result: torch.Tensor, copy: bool) -> torch.Tensor:
    """Autograd refuses in-place writes to a view that a Function returns.

    It could not follow such a write to the tensor that shares this one's memory.
    """
    if copy:
        return result
    view = result.view_as(result)
    view.__class__ = type(result)
    return view


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: GlobalTensor, layout: Layout, cause: Cause, grad_layout: Layout | None
    ) -> GlobalTensor:
        ctx.spec, ctx.target = tensor._state.spec, layout
        ctx.cause, ctx.grad_layout = cause, grad_layout
        return wrap(converted(tensor._state, layout, cause))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        with without_torch_function():
            arrived, source = as_global(grad, ctx.target.placement), ctx.spec.layout
            sbp = arrived.sbp if len(arrived.sbp) == len(source.sbp) else source.sbp
            layout = ctx.grad_layout or Layout(source.placement, sbp)
            return relayout(arrived, layout, ctx.cause), None, None, None


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: GlobalTensor, copy: bool) -> torch.Tensor:
        ctx.spec, ctx.origin = tensor._state.spec, hash((tensor._state.fingerprint(), 3))
        return _guarded(_piece_of(tensor, copy), copy)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        with without_torch_function():
            spec = contiguous_spec(ctx.spec.layout.dual(), ctx.spec.shape, ctx.spec.dtype)
            return _assembled(grad, spec, ctx.origin, True, torch.is_grad_enabled()), None


class _FromPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, local: torch.Tensor, anchor: torch.Tensor, spec: Spec, origin: int, copy: bool
    ) -> torch.Tensor:
        ctx.spec, ctx.local = spec, (local.shape, local.dtype, local.device)
        return _guarded(_from_pieces(local, spec, origin, copy), copy)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        layout, (shape, dtype, device) = ctx.spec.layout, ctx.local
        with without_torch_function():
            arrived = as_global(grad, layout.placement)
            piece: torch.Tensor = to_local(relayout(arrived, layout.dual(), TO_GLOBAL), copy=True)
            if arrived._state.world.rank not in layout.ranks or piece.is_meta:
                piece = torch.zeros(shape, dtype=dtype, device=device)
            return piece.to(device) if ctx.needs_input_grad[0] else None, None, None, None, None


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, placement: Placement) -> GlobalTensor:
        state = Borrowed(whole, placement, current_world())
        return wrap(
            State(state.piece.clone(), state.spec.on(replicated(placement)), state.world, 4)
        )

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # Torch's own formulas accept a global gradient for a plain tensor.
        return grad, None
