"""Conversions as operators, without their gradients. They take the same path as torch's."""

from functools import lru_cache
from typing import Any

import torch

from globaltensor._ops.dispatch import run
from globaltensor._ops.registry import memory_operator
from globaltensor._state.gathered import Gathered
from globaltensor._state.state import Cause, State
from globaltensor._state.totals import Total
from globaltensor._state.wrapper import AnyWrapper, Wrapper, versioned_with, wrap, wrap_alias
from globaltensor._torch_private import Operator, define_operator
from globaltensor._values.layout import Layout
from globaltensor._values.placement import Placement
from globaltensor._values.sbp import broadcast

TO_GLOBAL, TO_LOCAL = Cause("to_global"), Cause("to_local")
GRADIENT_OF_LEAF = Cause("gradient of a leaf")

_CONVERT = define_operator("convert(Tensor self, Any layout, Any cause) -> Tensor")
HAND_OUT = define_operator("hand_out(Tensor self, Any layout, Any cause) -> Tensor")
_TAKE_PIECE = define_operator("take_piece(Tensor self, Any cause) -> Tensor")
_MIRROR = define_operator("mirror(Tensor self, Any layout, Any cause) -> Tensor")
CONVERSIONS = _CONVERT, _MIRROR, HAND_OUT, _TAKE_PIECE


def converted(tensor: AnyWrapper, layout: Layout, cause: Cause) -> AnyWrapper:
    """Return a copy under ``layout``."""
    return run(_CONVERT, tensor, layout, cause)  # type: ignore[no-any-return]


def mirrored(weight: AnyWrapper, layout: Layout, cause: Cause, kept: State | None) -> AnyWrapper:
    """Return a weight under ``layout``, in a :class:`Gathered`: that of ``kept``, or a new one."""
    if kept and isinstance(kept.mirror, Gathered) and kept.mirror.source is weight._state:
        kept.mirror.look_for_local_writes()
        result = wrap_alias(weight, kept.alias(kept.spec))
    else:
        result = run(_MIRROR, weight, layout, cause)
    # So that autograd notices a write to the weight between forward and backward.
    return versioned_with(result, weight)


def handed_out(given: AnyWrapper, layout: Layout) -> AnyWrapper:
    """Pass a tensor on from the :func:`givers` of ``layout``, who keep the memory they have."""
    return run(HAND_OUT, given, layout, TO_GLOBAL)  # type: ignore[no-any-return]


def piece_of(tensor: Wrapper) -> torch.Tensor:
    return run(_TAKE_PIECE, tensor, TO_LOCAL)  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def givers(layout: Layout) -> Layout:
    """Return the ranks whose local data counts: the first along each broadcast axis."""
    first = tuple(slice(1 if sbp == broadcast else None) for sbp in layout.sbp)
    return Layout(Placement(layout.placement.type, layout.placement.ranks[first]), layout.sbp)


@memory_operator(_CONVERT)
def _convert(op: Operator, fingerprint: int, tensor: Any, layout: Layout, cause: Cause) -> Any:
    state = tensor._state
    # Whether a leaf's gradient must be copied may differ by rank.
    fingerprint = state.fingerprint() if layout == state.spec.layout else fingerprint
    made = State(state.copy_as(layout, cause), state.spec.on(layout), state.world, fingerprint)
    state.note_total(Total(layout, made.piece), owner=made)
    return wrap(type(tensor), made)


@memory_operator(_MIRROR)
def _mirror(op: Operator, fingerprint: int, weight: Any, layout: Layout, cause: Cause) -> Any:
    return wrap_alias(weight, weight._state.view_of(Gathered(weight._state, layout, cause)))


@memory_operator(HAND_OUT)
def _hand_out(op: Operator, fingerprint: int, given: Any, layout: Layout, cause: Cause) -> Any:
    state = given._state
    held = state.spec.layout
    received = state.piece if held == layout else state.copy_as(layout, cause)
    piece = received if held.box(state.spec.shape, state.world.rank) is None else state.piece
    return wrap(type(given), State(piece, state.spec.on(layout), state.world, fingerprint))


@memory_operator(_TAKE_PIECE)
def _take_piece(op: Operator, fingerprint: int, tensor: Any, cause: Cause) -> Any:
    return tensor._state.read()
