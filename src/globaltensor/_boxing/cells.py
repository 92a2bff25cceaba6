"""Which region each rank sends to which others. Pure, and the same on every rank.

One method serves every pair of layouts. The source's pieces and the target's pieces cut the index
space into *cells*. Under the source, a cell is a sum of *terms* (one, without P), each held by some
ranks. Every term must end up in exactly one term of the target, on all ranks that hold that one.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from globaltensor._values.box import Box, Shape, cut, extent, overlap, volume, within
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import partial_sum

# Sharing a sum among more ranks sends no fewer elements, only smaller and more messages.
_SMALLEST_SHARE = 4096

Ranks = tuple[int, ...]


class Move(NamedTuple):
    """A region that goes from one rank to others, and perhaps to its own result too."""

    key: int
    box: Box
    sender: int
    receivers: Ranks
    adds: bool


@dataclass
class Round:
    """Moves that happen in one exchange, listed by rank in the order in which terms are added."""

    outgoing: dict[int, list[Move]] = field(default_factory=dict)
    incoming: dict[int, list[Move]] = field(default_factory=dict)
    elements_sent: int = 0
    _moves: int = 0

    def add(self, box: Box, sender: int, receivers: Sequence[int], adds: bool = False) -> None:
        others = tuple(rank for rank in receivers if rank != sender)
        move = Move(self._moves, box, sender, others, adds)
        self._moves += 1
        self.elements_sent += volume(box) * len(others)
        if others:
            self.outgoing.setdefault(sender, []).append(move)
        for rank in receivers:
            self.incoming.setdefault(rank, []).append(move)


class Schedule(NamedTuple):
    """``collect`` reads the source's pieces; ``spread`` passes on the sums that it produced."""

    members: Ranks
    collect: Round
    spread: Round

    @property
    def elements_sent(self) -> int:
        return self.collect.elements_sent + self.spread.elements_sent


@lru_cache(maxsize=512)
def schedule(source: Layout, target: Layout, shape: Shape) -> Schedule:
    """Return the moves that turn pieces under ``source`` into pieces under ``target``."""
    result = Schedule(tuple(sorted({*source.ranks, *target.ranks})), Round(), Round())
    source_tiles = _tiles(source, shape)
    for target_box, target_terms in _tiles(target, shape).items():
        for source_box, source_terms in source_tiles.items():
            cell = overlap(source_box, target_box)
            if all(cell):
                for receivers, terms in _assign_terms(source_terms, target_terms):
                    _deliver(result, cell, terms, receivers)
    return result


@lru_cache(maxsize=4096)
def own_slice(source: Layout, target: Layout, shape: Shape, rank: int) -> tuple[slice, ...] | None:
    """Return where the rank's piece under ``target`` lies in its own, if no rank needs more."""
    held, wanted = source.box(shape, rank), target.box(shape, rank)
    if source.placement != target.placement or held is None or wanted is None or not all(wanted):
        return None
    axes = zip(source.sbp, target.sbp, strict=True)
    if any((old == partial_sum) != (new == partial_sum) for old, new in axes):
        return None
    return None if schedule(source, target, shape).elements_sent else within(wanted, held)


def _tiles(layout: Layout, shape: Shape) -> dict[Box, list[Ranks]]:
    """Return, for each distinct piece that is not empty, the holders of each of its terms."""
    holders: dict[Box, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in layout.ranks:
        box = layout.box(shape, rank)
        if box is not None and all(box):
            holders[box][layout.index_along(partial_sum, rank)].append(rank)
    return {box: [tuple(ranks) for ranks in terms.values()] for box, terms in holders.items()}


def _assign_terms(
    source_terms: list[Ranks], target_terms: list[Ranks]
) -> Iterator[tuple[Ranks, list[Ranks]]]:
    """Give each source term to the target term with the most ranks that hold it already."""
    if len(target_terms) == 1:
        yield target_terms[0], source_terms
        return
    term_of = {rank: index for index, ranks in enumerate(target_terms) for rank in ranks}
    assigned = defaultdict(list)
    for holders in source_terms:
        votes = [0] * len(target_terms)
        for rank in holders:
            if rank in term_of:
                votes[term_of[rank]] += 1
        assigned[votes.index(max(votes))].append(holders)
    for index, terms in assigned.items():
        yield target_terms[index], terms


def _deliver(result: Schedule, cell: Box, terms: list[Ranks], receivers: Ranks) -> None:
    """Give every receiver the sum of ``terms`` over ``cell``, sending as little as possible."""
    if len(terms) == 1 or len(receivers) == 1:
        _collect(result.collect, cell, terms, receivers)
        return
    has_a_term = {rank for holders in terms for rank in holders}
    insiders = [rank for rank in receivers if rank in has_a_term]
    cost_if_each_sums = len(terms) * len(receivers) - len(insiders)
    cost_if_one_sums = len(terms) - bool(insiders) + len(receivers) - 1
    if cost_if_each_sums <= cost_if_one_sums:
        _collect(result.collect, cell, terms, receivers)
        return
    for owner, share in _shares(cell, insiders or receivers):
        _collect(result.collect, share, terms, (owner,))
        result.spread.add(share, owner, [rank for rank in receivers if rank != owner])


def _collect(round: Round, cell: Box, terms: list[Ranks], receivers: Ranks) -> None:
    for number, holders in enumerate(terms):
        by_sender = defaultdict(list)
        local = set(holders)
        for rank in receivers:
            by_sender[rank if rank in local else holders[rank % len(holders)]].append(rank)
        for sender, ranks in by_sender.items():
            round.add(cell, sender, ranks, adds=number > 0)


def _shares(cell: Box, owners: Sequence[int]) -> Iterator[tuple[int, Box]]:
    """Divide the work of summing ``cell`` among some of ``owners``."""
    count = min(len(owners), volume(cell) // _SMALLEST_SHARE, max(extent(cell), default=0))
    if count <= 1:
        yield owners[0], cell
        return
    dim = next(dim for dim, size in enumerate(extent(cell)) if size >= count)
    for index in range(count):
        yield owners[index], cut(cell, dim, count, index)
