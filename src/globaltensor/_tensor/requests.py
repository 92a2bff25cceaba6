"""A user's call of ``to_global``: its arguments are checked, with the other ranks if need be."""

from collections.abc import Collection
from typing import Any

import torch

from globaltensor._ops.conversions import TO_GLOBAL, givers
from globaltensor._state import known
from globaltensor._state.ledger import Claim, ledger_of
from globaltensor._state.state import State
from globaltensor._state.wrapper import AnyWrapper, state_of
from globaltensor._tensor.assembly import (
    Offer,
    agree_on_layout,
    assemble,
    assume_equal,
    copies_agree,
    offer_of,
)
from globaltensor._tensor.conversions import from_pieces, relayout
from globaltensor._values.box import Shape
from globaltensor._values.errors import LayoutError
from globaltensor._values.knowledge import is_known
from globaltensor._values.layout import Layout, check_split_dims, parse_layout
from globaltensor._world.current import current_world
from globaltensor._world.devices import device_type
from globaltensor._world.interface import Intent


def local_to_global(
    cls: type[AnyWrapper],
    local: torch.Tensor,
    placement: Any,
    sbp: Any,
    check_meta: bool,
    copy: bool,
    label: str,
) -> AnyWrapper:
    """``to_global`` of a local tensor. That of a global one is ``global_to_global``, below."""
    world, twin = current_world(), None

    def parse() -> tuple[Layout, tuple[Offer, Claim]]:
        nonlocal twin
        if placement is None or sbp is None:
            raise LayoutError(
                "A local tensor needs both a placement and an sbp to become global, as in "
                'x.to_global(placement("cpu", [0, 1]), sbp.split(0)).'
            )
        layout = parse_layout(placement, sbp, world.size)
        offer = offer_of(local, layout, world)
        shares = not copy and device_type(local.device) == layout.placement.type
        claim, twin = ledger_of(world).claim(local, layout) if shares else (Claim(), None)
        return layout, (offer, claim)

    parsed = parse() if world.is_dry or not check_meta else None
    if parsed and (world.is_dry or _needs_no_asking(parsed[0], world.size)):
        layout, (offer, claim) = parsed
        whole, claims = assume_equal(layout, offer), {world.rank: claim}
    else:
        intent = Intent("to_global", f"of the local tensor {label}".rstrip())
        layout, notes = agree_on_layout(world, intent, parse)
        whole = assemble("to_global", layout, tuple(offer for offer, _ in notes))
        claims = {rank: notes[rank][1] for rank in layout.ranks}
    if not are_twins(layout, whole.shape, claims):
        twin, copy = None, copy or _needs_copy(claims.values())
    world.serial = whole.serial + 1
    spec, needs_grad = whole.spec(layout), whole.requires_grad
    result = from_pieces(
        cls, local, spec, world.serial, copy=copy, requires_grad=needs_grad, twin=twin
    )
    if world.is_dry and givers(layout).ranks == (world.rank,) and is_known(local):
        known.remember(result._state.root(), local.detach().clone())
    return result


def _needs_no_asking(layout: Layout, world_size: int) -> bool:
    """Outsiders cannot know the shape, nor can a receiver know whose memory the giver shares."""
    return len(layout.ranks) == world_size and not layout.has_copies


def are_twins(layout: Layout, shape: Shape, claims: dict[int, Claim]) -> bool:
    places = {claim.place for claim in claims.values()}
    data = {rank: claim.checksum for rank, claim in claims.items() if claim.checksum is not None}
    return len(places) == 1 and None not in places and copies_agree(layout, shape, data)


def _needs_copy(claims: Collection[Claim]) -> bool:
    if any(claim.would_drift and claim.is_tied_parameter for claim in claims):
        raise LayoutError(
            "This parameter shares memory with one that is global already, and the two cannot stay "
            "tied. Give them the same placement and sbp, and convert the larger one first. To "
            "untie them, pass copy=True to globaltensor.to_global."
        )
    return any(claim.would_drift for claim in claims)


def global_to_global(
    tensor: AnyWrapper, placement: Any, sbp: Any, grad_sbp: Any, check_meta: bool, copy: bool
) -> AnyWrapper:
    state = state_of(tensor)
    if check_meta:
        intent = Intent("to_global", "with check_meta", state.fingerprint())
        agree_on_layout(state.world, intent, lambda: (target_layout(state, placement, sbp), None))
    grad_layout = None if grad_sbp in (None, (), []) else target_layout(state, None, grad_sbp)
    return relayout(tensor, target_layout(state, placement, sbp), TO_GLOBAL, grad_layout, copy)


def target_layout(state: State, placement: Any, sbp: Any) -> Layout:
    """Return the layout that a user asks for. What is left out stays as it is."""
    own = state.spec.layout
    placement = own.placement if placement is None else placement
    layout = parse_layout(placement, own.sbp if sbp is None else sbp, state.world.size)
    check_split_dims(layout, state.spec.shape)
    return layout
