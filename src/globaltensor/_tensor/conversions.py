"""The three conversions (global to global, to local, and from local), and their gradients."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

from globaltensor._ops.conversions import (
    GRADIENT_OF_LEAF,
    TO_GLOBAL,
    converted,
    givers,
    handed_out,
    piece_of,
)
from globaltensor._state import fingerprints
from globaltensor._state.ledger import Twin, ledger_of
from globaltensor._state.state import Cause, State
from globaltensor._state.wrapper import AnyWrapper, Wrapper, versioned_with, wrap
from globaltensor._tensor.adoption import as_gradient
from globaltensor._torch_private import (
    alias_versioned_with,
    base_of,
    is_transformed,
    without_torch_function,
)
from globaltensor._values.device import piece_device
from globaltensor._values.geometry import viewing
from globaltensor._values.hollow import class_like
from globaltensor._values.knowledge import has_data
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import partial_sum
from globaltensor._values.spec import Spec, contiguous_spec
from globaltensor._world.copy import copy as copy_to
from globaltensor._world.current import current_world

_GRADIENT = fingerprints.of_text("gradient")
Conversion = Callable[[Any, Layout, Cause], Any]


class _Deferral(threading.local):
    def __init__(self) -> None:
        # Whether backward leaves partial gradients as they are, as it does inside `no_sync`.
        self.is_on = False
        # Those whose gradients it has left so, by id. Were they held weakly, one rank might forget
        # a leaf whose sum another still waits for.
        self.leaves: dict[int, Wrapper] = {}


deferral = _Deferral()


def relayout(
    tensor: AnyWrapper,
    layout: Layout,
    cause: Cause,
    grad_layout: Layout | None = None,
    copy: bool = False,
    convert: Conversion = converted,
) -> AnyWrapper:
    """Return ``tensor`` under ``layout``, differentiably."""
    if layout == tensor._state.spec.layout and grad_layout is None and not copy:
        return tensor
    primal, tangent = forward_ad.unpack_dual(tensor)
    if tangent is not None:
        pair = relayout(primal, layout, cause, grad_layout, copy), relayout(tangent, layout, cause)
        return forward_ad.make_dual(*pair)  # type: ignore[no-any-return]
    if needs_grad(tensor):
        keep_layout_of_gradient(tensor)
        return _Relayout.apply(tensor, layout, cause, grad_layout, convert)  # type: ignore[no-any-return]
    return convert(tensor, layout, cause)  # type: ignore[no-any-return]


def to_piece(tensor: Wrapper, copy: bool) -> Any:
    """Return the calling rank's piece, differentiably."""
    check_convertible(tensor)
    if needs_grad(tensor):
        keep_layout_of_gradient(tensor)
        return _ToPiece.apply(tensor, copy)
    return _piece(tensor, copy)


def from_pieces(
    cls: type[AnyWrapper],
    local: torch.Tensor,
    spec: Spec,
    fingerprint: int,
    *,
    copy: bool,
    requires_grad: bool,
    held_under: Layout | None = None,
    twin: Twin | None = None,
) -> AnyWrapper:
    """Return the global tensor of which ``local`` is this rank's piece, differentiably.

    Only the pieces of the ranks in ``held_under`` count: by default, the first along each B axis.
    """
    held = spec.on(held_under or givers(spec.layout))
    if not requires_grad:
        with nullcontext() if copy else viewing(local):
            return _global(cls, local, held, spec.layout, fingerprint, copy, twin)
    # Every rank must take part in backward, also one whose own tensor needs no gradient.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return _FromPieces.apply(cls, local, held, spec.layout, fingerprint, copy, twin, anchor)  # type: ignore[no-any-return]


def keep_layout_of_gradient(tensor: Wrapper) -> None:
    """See to it that the ``grad`` of a leaf that requires one gets the leaf's own layout."""
    # To ask a view whether it is a leaf makes autograd take it anew, if its base was written.
    if (base := base_of(tensor)) is not None and base.requires_grad:
        return
    if tensor.is_leaf and not hasattr(tensor, "_has_gradient_hook"):
        tensor._has_gradient_hook = True
        tensor.register_post_accumulate_grad_hook(settle_gradient)


def settle_gradient(leaf: Wrapper, may_wait: bool = True) -> None:
    has_waited = deferral.leaves.pop(id(leaf), None) is not None
    with without_torch_function():
        if leaf.grad is None:
            return
        layout = leaf._state.spec.layout
        grad = as_gradient(type(leaf), leaf.grad, layout.placement)
        arrived = grad._state.spec.layout
        if may_wait and deferral.is_on and arrived.placement == layout.placement:
            layout = layout.along(arrived.partial_axes, partial_sum)
            deferral.leaves[id(leaf)] = leaf
        settled = relayout(grad, layout, GRADIENT_OF_LEAF, copy=bool(grad._state.mirror))
        replace_gradient(leaf, settled, in_place=has_waited)


def replace_gradient(leaf: Wrapper, grad: Wrapper, in_place: bool) -> None:
    """The user may hold a gradient from an earlier backward, and expect it to follow."""
    if in_place and grad is not leaf.grad and not grad.requires_grad:
        leaf.grad.data = grad  # type: ignore[union-attr]
    else:
        leaf.grad = grad


def is_dtensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # importing its class would take a second


def refuse_dtensor(tensor: torch.Tensor) -> None:
    if is_dtensor(tensor):
        raise TypeError("A DTensor is no local tensor. To make it global, use from_dtensor(x).")


def check_convertible(tensor: torch.Tensor) -> None:
    """Refuse a tensor of which a change between local and global would lose something."""
    refuse_dtensor(tensor)
    if is_transformed(tensor):
        raise TypeError(
            "to_global and to_local cannot convert a tensor that torch.func is transforming, be it "
            "global or local. Convert it before or after the transform."
        )
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(
            "A forward-mode tangent cannot pass between a local and a global tensor. "
            "Convert the primal and the tangent each by itself, and then call make_dual."
        )


def needs_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _piece(tensor: Wrapper, copy: bool) -> torch.Tensor:
    if copy:
        return piece_of(tensor).clone().as_subclass(tensor._local_class)
    state = tensor._state
    piece = piece_of(tensor)
    state.share_with_local()
    ledger_of(state.world).enter_piece(state.mirror or state.root())
    return alias_versioned_with(piece, tensor, class_like(piece, tensor._local_class))


def _global(
    cls: type[AnyWrapper],
    local: torch.Tensor,
    held: Spec,
    layout: Layout,
    fingerprint: int,
    copy: bool,
    twin: Twin | None,
) -> AnyWrapper:
    world = current_world()
    device = piece_device(layout.placement.type, world)
    if gives := held.layout.box(held.shape, world.rank) is not None:
        piece = copy_to(local.detach().resolve_conj().resolve_neg(), device)
        # A dry run must leave alone the memory of a tensor from outside it.
        piece = piece.clone() if copy or (world.is_dry and has_data(piece)) else piece
    else:
        shape = held.layout.piece_shape(held.shape, world.rank)
        piece = torch.empty(shape, dtype=held.dtype, device=device)
    result = handed_out(wrap(cls, State(piece, held, world, fingerprint)), layout)
    state = result._state
    if copy or device != local.device:
        state.announce_memory(state.piece, state.spec)
        return result
    state.announce_sharing(state.piece, local, state.spec)
    if world.rank not in layout.ranks:
        return result
    state.share_with_local()
    if twin is not None:
        twin.join(state)
    elif not gives and not local.is_contiguous():  # so that a twin can lie alike on every rank
        state.piece = torch.empty_like(local).copy_(state.piece)
        state.announce_sharing(state.piece, local)
    ledger_of(world).enter(state, local)
    return versioned_with(result, local) if gives else result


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
        ctx: Any,
        tensor: Wrapper,
        layout: Layout,
        cause: Cause,
        grad_layout: Layout | None,
        convert: Conversion,
    ) -> Any:
        ctx.cls, ctx.spec, ctx.result_placement = type(tensor), tensor._state.spec, layout.placement
        ctx.cause, ctx.grad_layout = cause, grad_layout
        return convert(tensor, layout, cause)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        with without_torch_function():
            arrived, source = as_gradient(ctx.cls, grad, ctx.result_placement), ctx.spec.layout
            sbp = arrived.sbp if len(arrived.sbp) == len(source.sbp) else source.sbp
            layout = ctx.grad_layout or Layout(source.placement, sbp)
            return relayout(arrived, layout, ctx.cause), None, None, None, None


class _ToPiece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Wrapper, copy: bool) -> torch.Tensor:
        ctx.cls, ctx.spec, ctx.result_placement = type(tensor), tensor._state.spec, None
        ctx.fingerprint = fingerprints.combine(tensor._state.fingerprint(), _GRADIENT)
        return _guarded(_piece(tensor, copy), copy)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if isinstance(grad, Wrapper):
            raise RuntimeError(
                "The gradient of a rank's piece must be local, but backward made a global one. "
                "Inside global_mode, make tensors in local code with ones_like, new_ones and the "
                "like, or call backward after the block."
            )
        spec = contiguous_spec(ctx.spec.layout.dual(), ctx.spec.shape, ctx.spec.dtype)
        with without_torch_function():
            again = torch.is_grad_enabled()
            whole = from_pieces(
                ctx.cls, grad, spec, ctx.fingerprint, copy=True, requires_grad=again
            )
            return whole, None


class _FromPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        cls: type[Wrapper],
        local: torch.Tensor,
        held: Spec,
        layout: Layout,
        fingerprint: int,
        copy: bool,
        twin: Twin | None,
        anchor: torch.Tensor,
    ) -> torch.Tensor:
        ctx.cls, ctx.spec, ctx.result_placement = cls, held.on(layout), layout.placement
        ctx.local = local.shape, local.dtype, local.device
        return _guarded(_global(cls, local, held, layout, fingerprint, copy, twin), copy)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        layout, (shape, dtype, device) = ctx.spec.layout, ctx.local
        _, is_wanted, *others = ctx.needs_input_grad
        with without_torch_function():
            arrived = as_gradient(ctx.cls, grad, layout.placement)
            piece = to_piece(relayout(arrived, layout.dual(), TO_GLOBAL), copy=True)
            if piece.is_meta:
                piece = torch.zeros(shape, dtype=dtype, device=device)
            elif arrived._state.world.rank not in layout.ranks:
                piece = piece.sum().real.to(dtype).repeat(shape)  # zeros that stay in the graph
            return None, piece.to(device) if is_wanted else None, *[None] * len(others)
