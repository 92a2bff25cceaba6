"""Which ranks take part in a conversion together. Pure, and the same on every rank.

Data seldom has to cross every axis of a grid. The ranks that differ only along the axes that it
does cross are a *group*, and each group converts without the others.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from globaltensor._values.layout import Layout, replicated
from globaltensor._values.placement import grid_shape, position, ranks_along
from globaltensor._values.sbp import broadcast, partial_sum, split_dim

Ranks = tuple[int, ...]


class Group(NamedTuple):
    """The ranks of the source and those of the target, each in the order of its placement."""

    holders: Ranks
    receivers: Ranks

    @property
    def members(self) -> Ranks:
        return tuple(sorted({*self.holders, *self.receivers}))


def group_of(source: Layout, target: Layout, rank: int) -> Group:
    """Return the group of a rank that is in one of the two placements.

    >>> from globaltensor import placement, sbp
    >>> grid = placement("cpu", [[0, 1, 2], [3, 4, 5]])
    >>> summed = Layout(grid, (sbp.split(0), sbp.broadcast))
    >>> group_of(Layout(grid, (sbp.split(0), sbp.partial_sum)), summed, rank=4).members
    (3, 4, 5)
    """
    target, crossed = _crossed_axes(source, target)
    if crossed is None:
        return Group(source.ranks, target.ranks)
    at = position(source.placement, rank) or position(target.placement, rank) or ()
    holders, receivers = (ranks_along(x.placement, at, crossed) for x in (source, target))
    # Where B becomes P, the first rank of the axis keeps the value and the others get zeros.
    axes = zip(source.sbp, target.sbp, at, strict=True)
    if any(
        (old, new) == (broadcast, partial_sum) and index and axis not in crossed
        for axis, (old, new, index) in enumerate(axes)
    ):
        return Group((), (rank,))
    return Group(holders, receivers)


def all_groups(source: Layout, target: Layout) -> Iterator[Group]:
    seen: set[int] = set()
    for rank in target.ranks:
        if rank not in seen:
            group = group_of(source, target, rank)
            seen.update(group.receivers)
            yield group


def axes_crossed_in_place(source: Layout, target: Layout) -> tuple[Layout, tuple[int, ...]] | None:
    """For a collective on the source's grid, return its target on that grid, and its axes."""
    target, crossed = _crossed_axes(source, target)
    if crossed is None or source.ranks != target.ranks:
        return None
    return None if crossed and target.partial_axes - source.partial_axes else (target, crossed)


@lru_cache(maxsize=1024)
def _crossed_axes(source: Layout, target: Layout) -> tuple[Layout, tuple[int, ...] | None]:
    """Return the target on a grid like the source's, and the axes; or None if there is no such."""
    if target.is_whole and set(source.ranks) == set(target.ranks):
        target = replicated(source.placement)
    stays = source.ranks == target.ranks
    if grid_shape(source.placement) != grid_shape(target.placement):
        return target, None
    if not stays and not set(source.ranks).isdisjoint(target.ranks):
        return target, None
    crossed = []
    is_cut_alike = (source.window, source.is_chunked) == (target.window, target.is_chunked)
    # An axis that cuts one of these dimensions cuts different pieces before and after.
    recut: set[int | None] = set()
    for axis, (old, new) in enumerate(zip(source.sbp, target.sbp, strict=True)):
        dim = split_dim(old)
        same_cut = old == new and dim not in {None, *recut} and is_cut_alike
        if old != new:
            recut |= {dim, split_dim(new)}
        # Under P a rank can keep what it has. Else it has all that its own index on the axis needs
        # if the source is whole there, or is cut as the target is.
        if not (stays if new == partial_sum else old == broadcast or same_cut):
            crossed.append(axis)
    return target, tuple(crossed)
