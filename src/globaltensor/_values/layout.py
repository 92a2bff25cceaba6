"""A placement with one SBP for each of its axes, and the piece that this gives each rank."""

import math
import reprlib
import sys
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from globaltensor._values.box import Box, Shape, chunk, cut, extent, relative, whole
from globaltensor._values.errors import LayoutError
from globaltensor._values.placement import (
    Placement,
    grid_shape,
    in_short,
    members,
    position,
    ranks_in_short,
)
from globaltensor._values.sbp import Sbp, broadcast, partial_sum, short_name, split_dim

SbpArgument = Sbp | Sequence[Sbp]


class Layout(NamedTuple):
    placement: Placement
    sbp: tuple[Sbp, ...]
    # For a part of a larger tensor, whose cuts it keeps: that tensor's shape, and the part.
    window: tuple[Shape, Box] | None = None
    # Whether splits are cut as by `torch.chunk`, on the way to or from a DTensor.
    is_chunked: bool = False

    @property
    def ranks(self) -> tuple[int, ...]:
        return members(self.placement)

    @property
    def is_whole(self) -> bool:
        """Whether each rank of the placement holds the whole value."""
        axes = zip(self.sbp, grid_shape(self.placement), strict=True)
        return all(sbp == broadcast or size == 1 for sbp, size in axes)

    @property
    def has_copies(self) -> bool:
        """Whether several ranks hold the same part."""
        axes = zip(self.sbp, grid_shape(self.placement), strict=True)
        return any(sbp == broadcast and size > 1 for sbp, size in axes)

    @property
    def partial_axes(self) -> frozenset[int]:
        return frozenset(axis for axis, sbp in enumerate(self.sbp) if sbp == partial_sum)

    def box(self, shape: Shape, rank: int) -> Box | None:
        """Return the indices that ``rank`` holds, or None if it is outside the placement."""
        return _box(self, shape, rank)

    def piece_shape(self, shape: Shape, rank: int) -> Shape:
        """Return the shape of the piece, which is empty outside the placement."""
        box = self.box(shape, rank)
        return (0,) * max(len(shape), 1) if box is None else extent(box)

    def index_along(self, sbp: Sbp, rank: int) -> tuple[int, ...]:
        """Return the coordinates of ``rank`` on the axes that have this SBP."""
        coordinates = position(self.placement, rank) or ()
        return tuple(index for index, own in zip(coordinates, self.sbp, strict=False) if own == sbp)

    def holds_first_term(self, rank: int) -> bool:
        """Return whether ``rank`` keeps a value that becomes partial. The others hold zeros."""
        return not any(self.index_along(partial_sum, rank))

    def box_kept(self, shape: Shape, rank: int) -> Box | None:
        """Return what ``rank`` keeps of a whole value, or None if its piece is zeros or empty."""
        return self.box(shape, rank) if self.holds_first_term(rank) else None

    def parts(self, dim: int) -> int:
        """Return into how many pieces a dimension is cut."""
        axes = zip(self.sbp, grid_shape(self.placement), strict=True)
        return math.prod(size for sbp, size in axes if split_dim(sbp) == dim)

    def with_type(self, type: str) -> "Layout":
        is_alike = type == self.placement.type
        return Layout(
            self.placement if is_alike else Placement(type, self.placement.ranks), self.sbp
        )

    def without_splits(self, dims: Collection[int]) -> "Layout":
        kept = (broadcast if split_dim(sbp) in dims else sbp for sbp in self.sbp)
        return Layout(self.placement, tuple(kept))

    def along(self, axes: Collection[int], sbp: Sbp) -> "Layout":
        """Return the layout that has ``sbp`` on these axes, and is like this one on the others."""
        changed = (sbp if axis in axes else own for axis, own in enumerate(self.sbp))
        return Layout(self.placement, tuple(changed))

    def summed(self) -> "Layout":
        return self.along(self.partial_axes, broadcast)

    def inherited_by(self, ndim: int) -> "Layout":
        """Keep the splits that a tensor with ``ndim`` dimensions can have. The rest becomes B."""
        return self.without_splits_beyond(ndim).summed()

    def without_splits_beyond(self, ndim: int) -> "Layout":
        """Return the layout that has B in place of each split of a dimension from ``ndim`` on."""
        dims = map(split_dim, self.sbp)
        return self.without_splits([dim for dim in dims if dim is not None and dim >= ndim])

    def dual(self) -> "Layout":
        """Return the layout in which the gradients of the pieces make up the gradient."""
        swapped = {broadcast: partial_sum, partial_sum: broadcast}
        return Layout(self.placement, tuple(swapped.get(sbp, sbp) for sbp in self.sbp))

    def __str__(self) -> str:
        return _in_words(self)


@lru_cache(maxsize=8192)
def _box(layout: Layout, shape: Shape, rank: int) -> Box | None:
    coordinates = position(layout.placement, rank)
    if coordinates is None:
        return None
    box = whole(layout.window[0] if layout.window else shape)
    for sbp, size, index in zip(layout.sbp, grid_shape(layout.placement), coordinates, strict=True):
        if (dim := split_dim(sbp)) is not None:
            box = (chunk if layout.is_chunked else cut)(box, dim, size, index)
    return relative(box, layout.window[1]) if layout.window else box


@lru_cache(maxsize=1024)
def _in_words(layout: Layout) -> str:
    names, placement = ",".join(map(short_name, layout.sbp)), layout.placement
    return f"{names} on {placement.type} {ranks_in_short(placement)}"


def replicated(placement: Placement) -> Layout:
    """Return the layout in which every rank of ``placement`` holds the whole value."""
    return Layout(placement, (broadcast,) * len(grid_shape(placement)))


@lru_cache(maxsize=64)
def everywhere(type: str, world_size: int) -> Layout:
    """Return the layout in which every rank of the world holds the whole value."""
    return replicated(Placement(type, range(world_size)))


def parse_layout(placement: Any, sbp: Any, world_size: int) -> Layout:
    """Return the layout that a user's arguments describe, or say what is wrong with them."""
    if not isinstance(placement, Placement):
        raise TypeError(
            'placement must be a placement, such as placement("cpu", [0, 1]), '
            f"not {reprlib.repr(placement)}."
        )
    entries = tuple(sbp) if isinstance(sbp, list | tuple) else (sbp,)
    if not all(isinstance(entry, Sbp) for entry in entries):
        raise TypeError(
            "sbp must be sbp.split(dim), sbp.broadcast or sbp.partial_sum, or a list of them, "
            f"not {sbp!r}."
        )
    if (highest := max(members(placement))) >= world_size:
        raise LayoutError(
            f"Every rank of a placement must exist, but {in_short(placement)} has rank {highest} "
            f"and the world size is {world_size}. Use ranks below {world_size}, or start more: "
            + _way_to_start(highest + 1)
        )
    if len(entries) != (axes := len(grid_shape(placement))):
        raise LayoutError(
            "sbp needs one entry for each dimension of the placement's grid, but "
            f"{in_short(placement)} has {axes} and sbp={list(entries)} has {len(entries)}. "
            f"Pass {axes} of them, such as sbp={[broadcast] * axes}."
        )
    return Layout(placement, entries)


def parse_placement(placement: Any, world_size: int) -> Placement:
    sbp = replicated(placement).sbp if isinstance(placement, Placement) else ()
    return parse_layout(placement, sbp, world_size).placement


def check_split_dims(layout: Layout, shape: Shape) -> None:
    """Raise unless a tensor of this shape has every dimension that ``layout`` splits."""
    for sbp in layout.sbp:
        if (dim := split_dim(sbp)) is not None and dim >= len(shape):
            choice = f"split a dimension below {len(shape)}, or use" if shape else "use"
            raise LayoutError(
                f"The split dimension is out of range: {sbp} needs at least {dim + 1} "
                f"dimension{'s' * (dim > 0)}, but the shape is {tuple(shape)}. "
                f"Instead, {choice} sbp.broadcast."
            )


def _way_to_start(ranks: int) -> str:
    if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
        return f"run %load_ext globaltensor, and then %ranks {ranks}"
    return f"globaltensor repl -n {ranks}, or globaltensor run -n {ranks} script.py"
