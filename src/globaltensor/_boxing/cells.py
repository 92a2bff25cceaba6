"""Which region each rank of a group sends to which others. Pure, and the same on every rank.

One method serves every pair of layouts. The source's pieces and the target's pieces cut the index
space into *cells*. Under the source, a cell is a sum of *terms* (one, without P), each held by some
ranks. Every term must end up in exactly one term of the target, on all ranks that hold that one.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import NamedTuple

from globaltensor._boxing.groups import Group, Ranks, all_groups, group_of
from globaltensor._values.box import Box, Shape, cut, extent, overlap, volume, within
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import partial_sum
from globaltensor._world.interface import Collective

# Sharing a sum among more ranks sends no fewer elements, only smaller and more messages.
_SMALLEST_SHARE = 4096


class Move(NamedTuple):
    """A region that goes from one rank to others, and perhaps to its own result too."""

    box: Box
    sender: int
    receivers: Ranks
    adds: bool = False


class Round(NamedTuple):
    """One rank's moves in one exchange. The terms of a sum come in the order of adding."""

    outgoing: list[Move]
    incoming: list[Move]


class Message(NamedTuple):
    sender: int
    receiver: int
    box: Box
    # Whether it passes on a sum, and so comes after all others.
    spreads: bool


class _Delivery(NamedTuple):
    """Each of the receivers needs the sum of these terms over a cell."""

    cell: Box
    terms: list[Ranks]
    receivers: Ranks
    # The ranks that each form a share of the sum and pass it on. If none, every receiver sums.
    summers: Sequence[int]
    # How often each element of the cell is sent.
    copies: int


class Plan:
    """What the ranks of a group share of a conversion. It takes time in proportion to the group."""

    def __init__(self, source: Layout, target: Layout, shape: Shape, group: Group) -> None:
        self.members = group.members
        self._source, self._target, self._shape = source, target, shape
        self._held = _tiles(source, shape, group.holders)
        self._wanted = _tiles(target, shape, group.receivers)
        self._held_ranges = _ranges(self._held)
        self.sends_anything = any(delivery.copies for delivery in self.deliveries())
        # The tiles of a layout all have as many terms, and the terms as many holders.
        self._terms = len(next(iter(self._held.values()), ()))
        self._replicas = len(next(iter(self._wanted.values()), [(0,)])[0])
        may_spread = self._terms > 1 and self._replicas > 1
        self.spreads = may_spread and any(delivery.summers for delivery in self.deliveries())
        # About the most elements that one rank sends or receives.
        held, wanted = (max(map(volume, tiles), default=0) for tiles in (self._held, self._wanted))
        self.heaviest_load = max(held, wanted, wanted * self._terms // self._replicas)

    def deliveries(self) -> Iterator[_Delivery]:
        for wanted in self._wanted:
            for held in self._held_in(wanted):
                yield from self._deliveries(held, wanted)

    def messages(self) -> Iterator[Message]:
        """Yield all that is sent."""
        for cell, terms, receivers, summers, _ in self.deliveries():
            for summer, share in (
                _shares(cell, summers) if summers else ((x, cell) for x in receivers)
            ):
                ends = [(_sender(holders, summer), summer, False) for holders in terms]
                ends += [(summer, receiver, True) for receiver in receivers] if summers else []
                yield from (Message(a, b, share, spreads) for a, b, spreads in ends if a != b)

    def rounds_of(self, rank: int) -> tuple[Round, Round]:
        """Return the round that reads the source's pieces, and the one that passes on sums."""
        collect, spread = Round([], []), Round([], [])
        holds, wants = self._source.box(self._shape, rank), self._target.box(self._shape, rank)
        own_tiles = [holds] if holds in self._held else []
        for wanted in self._wanted:
            for held in self._held_in(wanted) if wanted == wants else own_tiles:
                for delivery in self._deliveries(held, wanted):
                    _add_moves(collect, spread, delivery, rank)
        return collect, spread

    @cached_property
    def collective(self) -> Collective | None:
        """The collective that does this conversion, if one does with parts of equal shape."""
        size = len(self.members)
        sums, splits = self._terms == size, len(self._held) == size
        to_all, to_each = self._replicas == size, len(self._wanted) == size
        if not (self.sends_anything and (sums or splits) and (to_all or to_each)):
            return None
        for held, wanted in zip(self._held_ranges, _ranges(self._wanted), strict=True):
            lengths = (volume(overlap((a,), (b,))) for a, b in product(held, wanted))
            if not (first := next(lengths)) or any(length != first for length in lengths):
                return None
        if sums:
            return "all-reduce" if to_all else "reduce-scatter"
        return "all-gather" if to_all else "all-to-all"

    def _held_in(self, box: Box) -> Iterator[Box]:
        """Yield the source's tiles that overlap ``box``, without looking at the others."""
        if self._held:
            yield from product(*map(_overlapping, self._held_ranges, box))

    def _deliveries(self, held: Box, wanted: Box) -> Iterator[_Delivery]:
        if all(cell := overlap(held, wanted)):
            for receivers, terms in _assign_terms(self._held[held], self._wanted[wanted]):
                yield _cheapest_delivery(cell, terms, receivers)


_plan = lru_cache(maxsize=512)(Plan)


@lru_cache(maxsize=4096)
def plan_for(source: Layout, target: Layout, shape: Shape, rank: int) -> Plan:
    """Return the plan of the group of ``rank``, which is in one of the two placements."""
    return _plan(source, target, shape, group_of(source, target, rank))


def plans_of_groups(source: Layout, target: Layout, shape: Shape) -> Iterator[Plan]:
    return (_plan(source, target, shape, group) for group in all_groups(source, target))


@lru_cache(maxsize=4096)
def own_slice(source: Layout, target: Layout, shape: Shape, rank: int) -> tuple[slice, ...] | None:
    """Return where the rank's piece under ``target`` lies in its own, if nothing need move."""
    held, wanted = source.box(shape, rank), target.box(shape, rank)
    if source.placement != target.placement or held is None or wanted is None or not all(wanted):
        return None
    axes = zip(source.sbp, target.sbp, strict=True)
    if overlap(held, wanted) != wanted or any(
        (old == partial_sum) != (new == partial_sum) for old, new in axes
    ):
        return None
    return None if plan_for(source, target, shape, rank).sends_anything else within(wanted, held)


def _tiles(layout: Layout, shape: Shape, ranks: Ranks) -> dict[Box, list[Ranks]]:
    """Return, for each distinct piece that is not empty, the holders of each of its terms."""
    holders: dict[Box, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        box = layout.box(shape, rank)
        if box is not None and all(box):
            holders[box][layout.index_along(partial_sum, rank)].append(rank)
    return {box: [tuple(ranks) for ranks in terms.values()] for box, terms in holders.items()}


def _ranges(tiles: dict[Box, list[Ranks]]) -> list[list[range]]:
    """Return the sorted ranges of each dimension. Every choice of one from each is a tile."""
    return [sorted(set(parts), key=lambda part: part.start) for parts in zip(*tiles, strict=True)]


def _overlapping(ranges: list[range], part: range) -> list[range]:
    first = bisect_right(ranges, part.start, key=lambda each: each.stop)
    return ranges[first : bisect_left(ranges, part.stop, key=lambda each: each.start)]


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


def _cheapest_delivery(cell: Box, terms: list[Ranks], receivers: Ranks) -> _Delivery:
    insiders = list(filter(set().union(*terms).__contains__, receivers))
    cost_if_each_sums = len(terms) * len(receivers) - len(insiders)
    cost_if_one_sums = len(terms) - bool(insiders) + len(receivers) - 1
    if cost_if_each_sums <= cost_if_one_sums:
        return _Delivery(cell, terms, receivers, (), cost_if_each_sums)
    return _Delivery(cell, terms, receivers, insiders or receivers, cost_if_one_sums)


def _add_moves(collect: Round, spread: Round, delivery: _Delivery, rank: int) -> None:
    """Add the moves of a delivery in which ``rank`` sends or receives."""
    cell, terms, receivers, summers, _ = delivery
    own_term = next((holders for holders in terms if rank in holders), None)
    is_receiver = rank in receivers

    def gather_terms(box: Box, takers: Ranks, takes: bool) -> None:
        served = [x for x in takers if own_term and x != rank and _sender(own_term, x) == rank]
        if served:
            collect.outgoing.append(Move(box, rank, tuple(served)))
        for number, holders in enumerate(terms if takes else ()):
            collect.incoming.append(Move(box, _sender(holders, rank), (rank,), adds=number > 0))

    if not summers:
        gather_terms(cell, receivers, is_receiver)
        return
    for summer, share in _shares(cell, summers):
        gather_terms(share, (summer,), summer == rank)
        if summer == rank:
            spread.outgoing.append(Move(share, rank, tuple(x for x in receivers if x != rank)))
        elif is_receiver:
            spread.incoming.append(Move(share, summer, (rank,)))


def _sender(holders: Ranks, receiver: int) -> int:
    return receiver if receiver in holders else holders[receiver % len(holders)]


def _shares(cell: Box, owners: Sequence[int]) -> Iterator[tuple[int, Box]]:
    """Divide the work of summing ``cell`` among some of ``owners``."""
    count = min(len(owners), volume(cell) // _SMALLEST_SHARE, max(extent(cell), default=0))
    if count <= 1:
        yield owners[0], cell
        return
    dim = next(dim for dim, size in enumerate(extent(cell)) if size >= count)
    for index in range(count):
        yield owners[index], cut(cell, dim, count, index)
