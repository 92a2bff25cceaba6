"""Carries out one rank's part of a conversion."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch

from globaltensor._boxing.cells import Move, Plan, Round, plan_for
from globaltensor._values.box import Box, Shape, cut, overlap, within
from globaltensor._values.device import piece_device
from globaltensor._values.hollow import hollow
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import partial_sum
from globaltensor._world.buffers import allocate
from globaltensor._world.interface import Collective, Intent, Receive, Send, World

# A conversion in which a rank moves more than this goes in slices, which bounds its buffers.
_SLICE_BYTES = 16 << 20
# torch cannot add these, and two's complement addition gives the same bits.
_SIGNED_TWIN = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

_rounds_of = lru_cache(maxsize=2048)(Plan.rounds_of)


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
    require_data(source, target, action)
    device = piece_device(target.placement.type, world)
    if world.is_dry and device.type != "meta":
        return hollow(target.piece_shape(shape, world.rank), piece.dtype, device)
    result = allocate(target.piece_shape(shape, world.rank), piece.dtype, device)
    if partial_sum in target.sbp:
        result.zero_()
    held, wanted = source.box(shape, world.rank), target.box(shape, world.rank)
    if (held is None and wanted is None) or result.is_meta:
        return result
    plan = plan_for(source, target, shape, world.rank)
    dtype = str(piece.dtype).removeprefix("torch.")
    intent = Intent(action, f"of {dtype}{list(shape)} from {source} to {target}", fingerprint)
    slices = math.ceil(plan.heaviest_load * piece.itemsize / _SLICE_BYTES)
    run = _Run(world, intent, plan, slices if plan.sends_anything else 1)
    leaving, arriving = _Region(piece, source, shape, held), _Region(result, target, shape, wanted)
    if plan.collective and world.offers(plan.collective, plan.members, result):
        run.collective(plan.collective, leaving, arriving)
        return result
    collect, spread = _rounds_of(plan, world.rank)
    run.round(collect, leaving, arriving)
    if plan.spreads:
        run.round(spread, arriving, arriving)
    return result


def require_data(source: Layout, target: Layout, action: str) -> None:
    if source.placement.type == "meta" != target.placement.type:
        raise RuntimeError(f'{action} needs data, but a tensor on a "meta" placement has none.')


class _Region(NamedTuple):
    """A piece, whose parts are named in the coordinates of the whole tensor."""

    piece: torch.Tensor
    layout: Layout
    shape: Shape
    box: Box | None

    def part(self, box: Box) -> torch.Tensor:
        assert self.box is not None
        return self.piece if box == self.box else self.piece[within(box, self.box)]

    def cells(self, other: "_Region", ranks: Sequence[int]) -> list[Box]:
        """Return the distinct regions that this piece has in common with the ranks' others."""
        boxes = dict.fromkeys(other.layout.box(self.shape, rank) for rank in ranks)
        return [overlap(self.box or (), box or ()) for box in boxes]


class _Run(NamedTuple):
    world: World
    intent: Intent
    plan: Plan
    slices: int

    def collective(self, kind: Collective, source: _Region, target: _Region) -> None:
        members = self.plan.members
        sent, received = source.cells(target, members), target.cells(source, members)
        for index in range(self.slices):
            inputs = [source.part(self._slice(cell, index)) for cell in sent]
            outputs = [target.part(self._slice(cell, index)) for cell in received]
            if inputs[0].numel():
                self.world.collective(self.intent, members, kind, inputs, outputs)

    def round(self, moves: Round, source: _Region, target: _Region) -> None:
        rank = self.world.rank
        for index in range(self.slices):
            later_terms: deque[torch.Tensor] = deque()
            arrivals = _remote_term_first(self._sliced(moves.incoming, index), rank)
            if self.plan.sends_anything:
                departures = self._sliced(moves.outgoing, index)
                sends = (Send(move.receivers, source.part(move.box)) for move in departures)
                receives = _receives(arrivals, rank, target, later_terms)
                device = target.piece.device
                self.world.transfer(self.intent, self.plan.members, device, sends, receives)
            for move in arrivals:
                if move.adds:
                    term = source.part(move.box) if move.sender == rank else later_terms.popleft()
                    _add(target.part(move.box), term)
                elif move.sender == rank:
                    target.part(move.box).copy_(source.part(move.box))

    def _sliced(self, moves: list[Move], index: int) -> list[Move]:
        if self.slices == 1:
            return moves
        sliced = (move._replace(box=self._slice(move.box, index)) for move in moves)
        return [move for move in sliced if all(move.box)]

    def _slice(self, box: Box, index: int) -> Box:
        """Return one slice of a box, cut so that contiguous memory stays so."""
        sizes = [min(len(part), self.slices) for part in box]
        return cut(box, sizes.index(max(sizes)), self.slices, index) if box else box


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
    moves: list[Move], rank: int, target: _Region, later_terms: deque[torch.Tensor]
) -> Iterator[Receive]:
    for move in moves:
        if move.sender != rank:
            buffer = target.part(move.box)
            if move.adds:
                later_terms.append(buffer := allocate(buffer.shape, buffer.dtype, buffer.device))
            yield Receive(move.sender, buffer)


def _add(total: torch.Tensor, term: torch.Tensor) -> None:
    if (twin := _SIGNED_TWIN.get(total.dtype)) is not None:
        total.view(twin).add_(term.view(twin))
    elif total.is_floating_point() and total.itemsize == 1:  # torch cannot add float8 either
        total.copy_(total.float() + term.float())
    else:
        # Inside __torch_dispatch__, torch does not apply a lazy conjugation by itself.
        total.add_(term.resolve_conj().resolve_neg())
