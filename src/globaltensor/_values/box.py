"""Rectangular regions of a tensor's index space."""

import math

Shape = tuple[int, ...]
Box = tuple[range, ...]


def whole(shape: Shape) -> Box:
    return tuple(range(size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def cut(box: Box, dim: int, parts: int, index: int) -> Box:
    """Return one of ``parts`` balanced pieces. The first pieces get the extra elements."""
    size, extra = divmod(len(box[dim]), parts)
    start = box[dim].start + index * size + min(index, extra)
    return (*box[:dim], range(start, start + size + (index < extra)), *box[dim + 1 :])


def chunk(box: Box, dim: int, parts: int, index: int) -> Box:
    """Return one of ``parts`` pieces, which have one size for as long as the elements last."""
    size = -(-len(box[dim]) // parts)
    return (*box[:dim], box[dim][index * size : (index + 1) * size], *box[dim + 1 :])


def overlap(first: Box, second: Box) -> Box:
    return tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def relative(inner: Box, outer: Box) -> Box:
    """Return the part of ``inner`` that lies in ``outer``, counted from the start of ``outer``."""
    return tuple(
        range(*(min(max(end - b.start, 0), len(b)) for end in (a.start, a.stop)))
        for a, b in zip(inner, outer, strict=True)
    )


def within(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Return the index that selects ``inner`` from a tensor that holds ``outer``."""
    return as_index(relative(inner, outer))


def as_index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in box)
