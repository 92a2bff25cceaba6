"""Carries out one rank's part of a plan."""

from collections.abc import Iterator

import torch

from globaltensor._boxing.planner import Round, plan
from globaltensor._values.box import Box, Shape, within
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import partial_sum
from globaltensor._world.interface import Intent, Receive, Send, World

# torch cannot add these, and two's complement addition gives the same bits.
_SIGNED_TWIN = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def convert(
    world: World,
    piece: torch.Tensor,
    shape: Shape,
    source: Layout,
    target: Layout,
    action: str,
    fingerprint: int,
) -> torch.Tensor:
    """Return this rank's piece under ``target``, in new contiguous memory."""
    if source.placement.type == "meta" != target.placement.type:
        raise RuntimeError(f'{action} needs data, but a tensor on a "meta" placement has none.')
    allocate = torch.zeros if partial_sum in target.sbp else torch.empty
    result = allocate(
        target.piece_shape(shape, world.rank),
        dtype=piece.dtype,
        device=piece_device(target.placement.type, world),
    )
    held, wanted = source.box(shape, world.rank), target.box(shape, world.rank)
    if (held is None and wanted is None) or result.is_meta:
        return result
    steps = plan(source, target, shape)
    dtype = str(piece.dtype).removeprefix("torch.")
    intent = Intent(action, f"of {dtype}{list(shape)} from {source} to {target}", fingerprint)
    arriving = _Region(result, wanted)
    _run(world, intent, steps.members, steps.collect, _Region(piece, held), arriving)
    _run(world, intent, steps.members, steps.spread, arriving, arriving)
    return result


class _Region:
    """A piece that is indexed in the coordinates of the whole tensor."""

    def __init__(self, piece: torch.Tensor, box: Box | None) -> None:
        self._piece, self._box = piece, box

    def __getitem__(self, box: Box) -> torch.Tensor:
        assert self._box is not None
        return self._piece if box == self._box else self._piece[within(box, self._box)]


def _run(
    world: World,
    intent: Intent,
    members: tuple[int, ...],
    round: Round,
    source: _Region,
    target: _Region,
) -> None:
    incoming = round.incoming.get(world.rank, [])
    later_terms: dict[int, torch.Tensor] = {}

    def receives() -> Iterator[Receive]:
        for move in incoming:
            if move.sender != world.rank:
                buffer = target[move.box]
                if move.adds:
                    buffer = later_terms[move.key] = buffer.new_empty(buffer.shape)
                yield Receive(move.key, move.sender, buffer)

    if round.elements_sent:
        outgoing = round.outgoing.get(world.rank, [])
        sends = (Send(move.key, move.receivers, source[move.box]) for move in outgoing)
        world.transfer(intent, members, sends, receives())
    for move in incoming:
        if move.adds:
            term = source[move.box] if move.sender == world.rank else later_terms.pop(move.key)
            _add(target[move.box], term)
        elif move.sender == world.rank:
            target[move.box].copy_(source[move.box])


def _add(total: torch.Tensor, term: torch.Tensor) -> None:
    if (twin := _SIGNED_TWIN.get(total.dtype)) is not None:
        total.view(twin).add_(term.view(twin))
    elif total.is_floating_point() and total.itemsize == 1:  # torch cannot add float8 either
        total.copy_(total.float() + term.float())
    else:
        # Inside __torch_dispatch__, torch does not apply a lazy conjugation by itself.
        total.add_(term.resolve_conj().resolve_neg())
