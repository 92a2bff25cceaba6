"""How much each rank sends in a conversion, in time that hardly grows with the number of ranks."""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from globaltensor._boxing.cells import plans_of_groups
from globaltensor._boxing.cost import copies_sent
from globaltensor._boxing.groups import axes_crossed_in_place
from globaltensor._values.bounds import Integers, bounds
from globaltensor._values.box import Shape, volume
from globaltensor._values.layout import Layout
from globaltensor._values.placement import grid_shape
from globaltensor._values.sbp import broadcast, partial_sum


class Loads(NamedTuple):
    """Each array has a row for each group that sends anything, and a column for each rank."""

    ranks: Integers
    sent: Integers
    # A column with the most that must pass through one rank's link, in one direction.
    heaviest: Integers
    # How many messages follow one another.
    steps: int
    # Those of the grid that data crosses, or None if it goes to other ranks.
    axes: tuple[int, ...] | None


@lru_cache(maxsize=4096)
def count_elements_sent(source: Layout, target: Layout, shape: Shape) -> int:
    """Return how many elements all ranks of all groups send together."""
    if collective := _collective(source, target, shape):
        return sum(collective.totals)
    plans = plans_of_groups(source, target, shape)
    return sum(volume(each.cell) * each.copies for plan in plans for each in plan.deliveries())


def loads(source: Layout, target: Layout, shape: Shape, itemsize: int) -> Loads:
    """Return the bytes. The ranks of a collective have equal shares of them, as on a ring."""
    if collective := _collective(source, target, shape):
        ranks, totals, lacking, rounds, axes = collective
        size, busy = ranks.shape[1], [at for at, total in enumerate(totals) if total]
        shares = np.array([divmod(totals[at] * itemsize, size) for at in busy], np.int64)
        sent = shares[:, :1] + (np.arange(size) < shares[:, 1:])
        heaviest = np.maximum(sent, lacking[busy] * itemsize).max(axis=1, keepdims=True)
        return Loads(ranks[busy], sent, heaviest, rounds * (size - 1), axes)
    rows, steps = [], 1
    for plan in plans_of_groups(source, target, shape):
        if plan.sends_anything:
            counts: tuple[Counter[int], Counter[int]] = Counter(), Counter()
            for *ends, box, _ in plan.messages():
                for count, rank in zip(counts, ends, strict=True):
                    count[rank] += volume(box) * itemsize
            rows.append([plan.members, *([count[x] for x in plan.members] for count in counts)])
            steps = max(steps, 1 + plan.spreads)
    ranks, sent, received = np.array(rows, np.int64).swapaxes(0, 1)
    return Loads(ranks, sent, np.maximum(sent, received).max(axis=1, keepdims=True), steps, None)


class _Collective(NamedTuple):
    ranks: Integers
    totals: list[int]
    # The elements that each rank has to receive, on any route.
    lacking: Integers
    rounds: int
    axes: tuple[int, ...]


def _collective(source: Layout, target: Layout, shape: Shape) -> _Collective | None:
    """Count what :mod:`cells` would send in each group, if the conversion stays on its grid."""
    if (found := axes_crossed_in_place(source, target)) is None:
        return None
    (target, axes), grid = found, grid_shape(source.placement)
    if not axes:
        ranks = source.placement.ranks.reshape(-1, 1)
        return _Collective(ranks, [], np.zeros_like(ranks), 1, ())
    changes = [(source.sbp[axis], target.sbp[axis], grid[axis]) for axis in axes]
    # As in `cost`, an element is a sum of `terms` that some `receivers` need. It is sent less often
    # if it is *kept*: if some of these, the `insiders`, hold a term of it.
    terms = math.prod(size for old, _, size in changes if old == partial_sum)
    receivers = math.prod(size for _, new, size in changes if new == broadcast)
    insiders = math.prod(size for *change, size in changes if change == [partial_sum, broadcast])
    copies, copies_if_kept = copies_sent(terms, receivers, insiders)

    def by_group(values: Integers) -> Integers:
        last = np.moveaxis(values.reshape(grid), axes, range(-len(axes), 0))
        return last.reshape(-1, math.prod(size for *_, size in changes))

    (held_from, held_to), (starts, stops) = bounds(source, shape), bounds(target, shape)
    overlap = np.maximum(np.minimum(held_to, stops) - np.maximum(held_from, starts), 0)
    wanted, kept = (by_group(sizes.prod(axis=1)) for sizes in (stops - starts, overlap))
    # Each receiver, and each insider, has counted the element.
    counts = (wanted.sum(axis=1) // receivers).tolist(), (kept.sum(axis=1) // insiders).tolist()
    totals = [(n - k) * copies + k * copies_if_kept for n, k in zip(*counts, strict=True)]
    lacking = wanted - kept if terms == 1 else wanted
    rounds = 2 if terms > 1 and receivers > 1 else 1
    crossed = tuple(axis for axis in axes if grid[axis] > 1)
    return _Collective(by_group(source.placement.ranks), totals, lacking, rounds, crossed)
