"""Carries out one rank's part of a schedule."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch

from globaltensor._boxing.cells import Move, Round, schedule
from globaltensor._values.box import Box, Shape, cut, within
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import partial_sum
from globaltensor._world.buffers import allocate
from globaltensor._world.interface import Intent, Receive, Send, World

# A round that sends more than this per rank goes in slices, which bounds its temporary buffers.
_SLICE_BYTES = 16 << 20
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
    device = piece_device(target.placement.type, world)
    result = allocate(target.piece_shape(shape, world.rank), piece.dtype, device)
    if partial_sum in target.sbp:
        result.zero_()
    held, wanted = source.box(shape, world.rank), target.box(shape, world.rank)
    if (held is None and wanted is None) or result.is_meta:
        return result
    moves = schedule(source, target, shape)
    dtype = str(piece.dtype).removeprefix("torch.")
    intent = Intent(action, f"of {dtype}{list(shape)} from {source} to {target}", fingerprint)
    arriving = _Region(result, wanted)
    _run(world, intent, moves.members, moves.collect, _Region(piece, held), arriving)
    if moves.spread.elements_sent:
        _run(world, intent, moves.members, moves.spread, arriving, arriving)
    return result


class _Region:
    """A piece that is indexed in the coordinates of the whole tensor."""

    def __init__(self, piece: torch.Tensor, box: Box | None) -> None:
        self.piece, self._box = piece, box

    def __getitem__(self, box: Box) -> torch.Tensor:
        assert self._box is not None
        return self.piece if box == self._box else self.piece[within(box, self._box)]


def _run(
    world: World,
    intent: Intent,
    members: tuple[int, ...],
    round: Round,
    source: _Region,
    target: _Region,
) -> None:
    outgoing, incoming = round.outgoing.get(world.rank, []), round.incoming.get(world.rank, [])
    bytes_sent = round.elements_sent * source.piece.itemsize
    count = math.ceil(bytes_sent / (len(members) * _SLICE_BYTES)) or 1
    for index in range(count):
        later_terms: dict[int, torch.Tensor] = {}
        arrivals = _remote_term_first(_sliced(incoming, count, index), world.rank)
        if bytes_sent:
            departures = _sliced(outgoing, count, index)
            sends = (Send(move.key, move.receivers, source[move.box]) for move in departures)
            receives = _receives(arrivals, world.rank, target, later_terms)
            world.transfer(intent, members, sends, receives)
        for move in arrivals:
            if move.adds:
                term = source[move.box] if move.sender == world.rank else later_terms.pop(move.key)
                _add(target[move.box], term)
            elif move.sender == world.rank:
                target[move.box].copy_(source[move.box])


def _sliced(moves: list[Move], count: int, index: int) -> list[Move]:
    """Return one of ``count`` slices of each move, cut so that contiguous memory stays so."""
    if count == 1:
        return moves
    slices = []
    for move in moves:
        sizes = [min(len(part), count) for part in move.box]
        slices.append(move._replace(box=cut(move.box, sizes.index(max(sizes)), count, index)))
    return [move for move in slices if all(move.box)]


def _remote_term_first(moves: list[Move], rank: int) -> list[Move]:
    """Swap a sum's first two terms if the first is this rank's own.

    The sum is the same, and the other term can then arrive in the result instead of in a buffer.
    """
    moves = list(moves)
    for at, (first, second) in enumerate(pairwise(moves)):
        if first.sender == rank and second.adds and not first.adds:
            moves[at : at + 2] = second._replace(adds=False), first._replace(adds=True)
    return moves


def _receives(
    moves: list[Move], rank: int, target: _Region, later_terms: dict[int, torch.Tensor]
) -> Iterator[Receive]:
    for move in moves:
        if move.sender != rank:
            buffer = target[move.box]
            if move.adds:
                buffer = later_terms[move.key] = allocate(buffer.shape, buffer.dtype, buffer.device)
            yield Receive(move.key, move.sender, buffer)


def _add(total: torch.Tensor, term: torch.Tensor) -> None:
    if (twin := _SIGNED_TWIN.get(total.dtype)) is not None:
        total.view(twin).add_(term.view(twin))
    elif total.is_floating_point() and total.itemsize == 1:  # torch cannot add float8 either
        total.copy_(total.float() + term.float())
    else:
        # Inside __torch_dispatch__, torch does not apply a lazy conjugation by itself.
        total.add_(term.resolve_conj().resolve_neg())
