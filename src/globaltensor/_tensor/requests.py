"""A user's call of ``to_global``: its arguments are checked, with the other ranks if need be."""

from typing import Any

import torch

from globaltensor._ops.conversions import TO_GLOBAL
from globaltensor._state.wrapper import AnyWrapper, state_of
from globaltensor._tensor.assembly import Offer, agree_on_layout, assemble, assume_equal, offer_of
from globaltensor._tensor.conversions import from_pieces, relayout
from globaltensor._values.layout import Layout, check_split_dims, parse_layout
from globaltensor._world.current import current_world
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
    world = current_world()

    def parse() -> tuple[Layout, Offer]:
        if placement is None or sbp is None:
            raise ValueError(
                "A local tensor needs both a placement and an sbp to become global, as in "
                'x.to_global(placement("cpu", [0, 1]), sbp.split(0)).'
            )
        layout = parse_layout(placement, sbp, world.size)
        return layout, offer_of(local, layout, world)

    # Ranks outside the placement cannot know the shape without asking.
    if not check_meta and len((parsed := parse())[0].ranks) == world.size:
        layout, whole = parsed[0], assume_equal(*parsed)
    else:
        intent = Intent("to_global", f"of the local tensor {label}".rstrip())
        layout, offers = agree_on_layout(world, intent, parse)
        whole = assemble("to_global", layout, offers)
    world.serial = whole.serial + 1
    return from_pieces(
        cls, local, whole.spec(layout), world.serial, copy=copy, requires_grad=whole.requires_grad
    )


def global_to_global(
    tensor: AnyWrapper, placement: Any, sbp: Any, grad_sbp: Any, check_meta: bool, copy: bool
) -> AnyWrapper:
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
    return relayout(tensor, parse(placement, sbp), TO_GLOBAL, grad_layout, copy)
