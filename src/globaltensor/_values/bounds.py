"""The pieces of all ranks at once, as arrays in the order of the placement."""

import math
from functools import lru_cache

import numpy as np
import numpy.typing as npt

from globaltensor._values.box import Shape
from globaltensor._values.layout import Layout
from globaltensor._values.placement import grid_shape
from globaltensor._values.sbp import split_dim

Integers = npt.NDArray[np.int64]


def bounds(layout: Layout, shape: Shape) -> tuple[Integers, Integers]:
    """Return what ``layout.box`` does: the starts and the stops, with a row for each rank."""
    grid = grid_shape(layout.placement)
    sizes = np.tile(
        np.array(layout.window[0] if layout.window else shape, np.int64), (math.prod(grid), 1)
    )
    starts = np.zeros_like(sizes)
    for sbp, parts, indices in zip(layout.sbp, grid, np.indices(grid), strict=True):
        if (dim := split_dim(sbp)) is not None:
            ends, length = indices.ravel() + np.array([[0], [1]]), sizes[:, dim]
            if layout.is_chunked:
                start, stop = np.minimum(ends * -(-length // parts), length)
            else:
                start, stop = ends * (length // parts) + np.minimum(ends, length % parts)
            starts[:, dim] += start
            sizes[:, dim] = stop - start
    if layout.window is None:
        return starts, starts + sizes
    starts -= np.array([part.start for part in layout.window[1]], np.int64)
    return np.clip(starts, 0, shape), np.clip(starts + sizes, 0, shape)


@lru_cache(maxsize=128)
def piece_shapes(layout: Layout, shape: Shape) -> Integers:
    starts, stops = bounds(layout, shape)
    return stops - starts
