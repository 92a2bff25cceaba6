"""What a picture of a tensor says, whether it is then written as text or as SVG."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from globaltensor._tools.escaping import printable
from globaltensor._values.box import Box, Shape
from globaltensor._values.layout import Layout
from globaltensor._values.placement import grid_shape, position
from globaltensor._values.sbp import partial_sum, split_dim
from globaltensor._world.errors import name_ranks

# In characters. A wider grid becomes a list, with one piece to a row.
_WIDEST = 100
_MOST_RANKS_LISTED = 16
_MOST_RANKS_IN_A_ROW = 4


class Contents(NamedTuple):
    """The values of one rank's piece."""

    lines: tuple[str, ...]
    checksum: int


_UNSEEN = Contents((), 0)


class Piece(NamedTuple):
    rank: int
    lines: Sequence[str]
    is_term: bool
    # In elements. The last dimension runs across the page, and all others down it.
    rows: int
    columns: int

    @property
    def label(self) -> str:
        return f"rank {self.rank}"

    @property
    def width(self) -> int:
        return max(map(len, [self.label, *self.lines]))


# The holders of one region of the tensor, with signs such as " + " and " = " between them.
Cell = list[Piece | str]


class Drawing(NamedTuple):
    # In phrases, between which a line may break.
    caption: list[str]
    column_labels: list[str]
    row_labels: list[str]
    rows: list[list[Cell]]
    note: str


def width_of(cell: Cell) -> int:
    return sum(len(item) if isinstance(item, str) else item.width for item in cell)


def height_of(row: Sequence[Cell]) -> int:
    """Return the number of lines in the tallest piece, with its label."""
    return 1 + max(len(item.lines) for cell in row for item in cell if isinstance(item, Piece))


def draw(
    name: str, shape: Shape, layout: Layout, world_size: int, contents: Mapping[int, Contents]
) -> Drawing:
    dims = range(len(shape))
    regions = [
        _grouped((_index(layout, rank, dims[-1:]), rank) for rank in row)
        for row in _grouped((_index(layout, rank, dims[:-1]), rank) for rank in layout.ranks)
    ]
    boxes = [[layout.box(shape, ranks[0]) or () for ranks in row] for row in regions]
    rows = [[_cell(layout, shape, ranks, contents) for ranks in row] for row in regions]
    row_labels = [_row_label(row[0]) for row in boxes]
    column_labels = [_column_label(box) for box in boxes[0]]
    width = max(
        sum(max(width_of(cell), len(column_labels[-1])) + 3 for cell in row) for row in rows
    )
    if len(row_labels[-1]) + width > _WIDEST and len(column_labels) > 1:
        rows, column_labels = [[cell] for row in rows for cell in row], [""]
        row_labels = [region(box) for row in boxes for box in row]
    outside = set(range(world_size)).difference(layout.ranks)
    note = f"outside the placement: {name_ranks(outside)}" if outside else ""
    return Drawing(_caption(name, shape, layout), column_labels, row_labels, rows, note)


def piece_of(rank: int, shape: Shape, layout: Layout, contents: Mapping[int, Contents]) -> Piece:
    *others, columns = 1, *layout.piece_shape(shape, rank)
    rows = math.prod(others)
    lines = contents.get(rank, _UNSEEN).lines if rows * columns else ("(empty)",)
    is_term = any(grid_shape(layout.placement)[axis] > 1 for axis in layout.partial_axes)
    return Piece(rank, lines, is_term, rows, columns)


def region(box: Box) -> str:
    return f"[{_ranges(box) or '...'}]"


def _index(layout: Layout, rank: int, dims: range) -> tuple[int, ...]:
    """Return which piece of these dimensions a rank holds. Boxes cannot tell empty ones apart."""
    axes = list(zip(layout.sbp, position(layout.placement, rank) or (), strict=True))
    return tuple(index for dim in dims for sbp, index in axes if split_dim(sbp) == dim)


def _grouped(keyed_ranks: Iterable[tuple[tuple[int, ...], int]]) -> list[list[int]]:
    groups = defaultdict(list)
    for key, rank in keyed_ranks:
        groups[key].append(rank)
    return [groups[key] for key in sorted(groups)]


def _cell(layout: Layout, shape: Shape, ranks: list[int], contents: Mapping[int, Contents]) -> Cell:
    terms = _grouped((layout.index_along(partial_sum, rank), rank) for rank in ranks)

    def replicas(ranks: list[int]) -> Cell:
        held = [contents.get(rank, _UNSEEN) for rank in ranks]
        pieces: list[Cell] = [[piece_of(rank, shape, layout, contents)] for rank in ranks]
        signs = [" = " if a.checksum == b.checksum else " != " for a, b in pairwise(held)]
        cell = _joined(pieces, signs, ranks, may_shorten=not contents)
        return ["(", *cell, ")"] if len(ranks) > 1 and len(terms) > 1 else cell

    firsts, signs = [term[0] for term in terms], [" + "] * (len(terms) - 1)
    return _joined(list(map(replicas, terms)), signs, firsts, may_shorten=not contents)


def _joined(parts: list[Cell], signs: list[str], ranks: list[int], may_shorten: bool) -> Cell:
    """Ranks are left out only where the reader can tell which they are."""
    is_regular = len({b - a for a, b in pairwise(ranks)}) == 1
    if may_shorten and is_regular and len(parts) > _MOST_RANKS_IN_A_ROW:
        parts, signs = [*parts[:2], parts[-1]], [signs[0], f"{signs[0]}...{signs[0]}"]
    return [item for sign, part in zip(["", *signs], parts, strict=True) for item in (sign, *part)]


def _ranges(box: Box) -> str:
    return ", ".join(f"{part.start}:{part.stop}" for part in box)


def _row_label(box: Box) -> str:
    return {0: "", 1: "", 2: "rows {}"}.get(len(box), "[{}, ...]").format(_ranges(box[:-1]))


def _column_label(box: Box) -> str:
    return {0: "", 1: "items {}", 2: "cols {}"}.get(len(box), "[..., {}]").format(_ranges(box[-1:]))


def _caption(name: str, shape: Shape, layout: Layout) -> list[str]:
    grid = layout.placement.ranks
    ranks = f"ranks {grid.tolist()}"
    if grid.size > _MOST_RANKS_LISTED:
        ranks = name_ranks(layout.ranks)
        ranks += f" in a grid of {' x '.join(map(str, grid.shape))}" if grid.ndim > 1 else ""
    names = [repr(sbp).removeprefix("sbp.").replace("dim=", "") for sbp in layout.sbp]
    sbp = names[0] if len(names) == 1 else f"({', '.join(names)})"
    named = [f"{printable(name)}:"] if name else []
    return [*named, f"shape {shape},", f"{ranks},", f"sbp {sbp}"]
