"""A grid of ranks, and the type of device on which they hold data."""

import math
import reprlib
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from globaltensor._naming import either, public
from globaltensor._values.errors import LayoutError
from globaltensor._world.current import count_nodes, current_world

_DEVICE_TYPES = ("cpu", "cuda", "meta")
_MOST_RANKS_LISTED = 16


@public("globaltensor.placement")
class Placement:
    """The ranks that hold a global tensor, arranged in a grid, and their type of device."""

    __slots__ = ("_flat", "_grid", "_hash", "_index_of", "_type")

    def __init__(
        self,
        type: str | None = None,
        ranks: Sequence[Any] | npt.NDArray[np.integer] | Mapping[int, Any] | None = None,
        hierarchy: Sequence[int] | None = None,
        *,
        device_type: str | None = None,
        device_ids: Mapping[int, Any] | None = None,
    ) -> None:
        type = either("type", type, "device_type", device_type)
        ranks = either("ranks", ranks, "device_ids", device_ids)
        if type not in _DEVICE_TYPES:
            raise LayoutError(
                f"The type of a placement is 'cpu', 'cuda' or 'meta', without an index, not "
                f'{type!r}. For example: placement("cpu", ranks=[0, 1]).'
            )
        grid = _grid_of(_ranks_of_devices(ranks) if isinstance(ranks, Mapping) else ranks)
        if hierarchy is not None:
            if not hierarchy or min(hierarchy) < 1 or math.prod(hierarchy) != grid.size:
                raise LayoutError(f"{grid.size} ranks cannot fill a grid of shape {hierarchy}.")
            grid = grid.reshape(hierarchy)
        self._type = type
        self._grid: tuple[int, ...] = grid.shape
        self._flat: tuple[int, ...] = tuple(grid.ravel().tolist())
        self._index_of = {rank: index for index, rank in enumerate(self._flat)}
        self._hash = hash((_DEVICE_TYPES.index(type), self._grid, self._flat))
        if min(self._flat) < 0:
            raise LayoutError(
                f"A rank cannot be negative, but ranks={ranks_in_short(self)} has "
                f"{min(self._flat)}. Ranks count from 0."
            )
        if len(self._index_of) < len(self._flat):
            repeated = Counter(self._flat).most_common(1)[0][0]
            raise LayoutError(
                f"A placement cannot have duplicate ranks, but ranks={ranks_in_short(self)} has "
                f"rank {repeated} more than once. List each rank once."
            )

    @staticmethod
    def all(type: str) -> "Placement":
        """Return the placement with every rank of the world on one axis."""
        return _first_ranks(type, current_world().size)

    @property
    def type(self) -> str:
        """The type of device: ``"cpu"``, ``"cuda"`` or ``"meta"``."""
        return self._type

    @property
    def ranks(self) -> npt.NDArray[np.int64]:
        """The grid of ranks, as a new NumPy array."""
        return np.array(self._flat, dtype=np.int64).reshape(self._grid)

    @property
    def device_type(self) -> str:
        """OneFlow's older name for :attr:`type`."""
        return self._type

    @property
    def hierarchy(self) -> torch.Size:
        """OneFlow's older name for ``ranks.shape``."""
        return torch.Size(self._grid)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Placement):
            return NotImplemented
        return (self._type, self._grid, self._flat) == (other._type, other._grid, other._flat)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f'placement(type="{self._type}", ranks={self.ranks.tolist()})'

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self._type, self.ranks.tolist())


@lru_cache(maxsize=16)
def _first_ranks(type: str, count: int) -> Placement:
    return Placement(type, np.arange(count))


def _ranks_of_devices(by_node: Mapping[int, Any]) -> list[int]:
    """Return the ranks that have these local ranks on these nodes."""
    nodes, ranks = count_nodes(), []
    on_each, others = divmod(current_world().size, nodes)
    for node, devices in by_node.items():
        for device in devices if isinstance(devices, Iterable) else [devices]:
            if others or node not in range(nodes) or device not in range(on_each):
                raise LayoutError(
                    f"There is no device {device!r} on node {node!r}, as the world has {nodes} "
                    f"node(s) with {on_each + others / nodes:g} rank(s) each. Pass a list of ranks."
                )
            ranks.append(node * on_each + device)
    return ranks


def _grid_of(ranks: Any) -> npt.NDArray[np.integer]:
    try:
        grid = np.asarray(ranks.tolist() if isinstance(ranks, torch.Tensor) else ranks)
    except ValueError:
        raise LayoutError(
            f"The ranks of a placement must form a rectangular grid, but {reprlib.repr(ranks)} "
            "is ragged. Give every row the same length, as in [[0, 1], [2, 3]]."
        ) from None
    if grid.size == 0:
        raise LayoutError(
            f"A placement needs at least one rank, but {reprlib.repr(ranks)} has none."
        )
    if grid.ndim == 0 or grid.dtype.kind not in "iu":
        raise TypeError(
            f"The ranks of a placement are a list of integers, such as [0, 1], or a nested list, "
            f"not {reprlib.repr(ranks)}."
        )
    return grid


def ranks_in_short(placement: Placement) -> str:
    """Return the ranks as text of bounded length, which still tells two placements apart."""
    flat = placement._flat
    if len(flat) <= _MOST_RANKS_LISTED:
        return str(placement.ranks.tolist())
    size = f"{' x '.join(map(str, placement._grid))} ranks"
    if flat != tuple(range(flat[0], flat[0] + len(flat))):
        size += f", checksum {zlib.crc32(placement.ranks.tobytes()):08x}"
    return f"[{flat[0]}, {flat[1]}, ..., {flat[-1]}] ({size})"


def in_short(placement: Placement) -> str:
    """Return the placement as an error message shows it."""
    return f'placement(type="{placement.type}", ranks={ranks_in_short(placement)})'


def members(placement: Placement) -> tuple[int, ...]:
    """Return the ranks of ``placement`` in its own order."""
    return placement._flat


def grid_shape(placement: Placement) -> tuple[int, ...]:
    """Return the number of ranks along each axis."""
    return placement._grid


def position(placement: Placement, rank: int) -> tuple[int, ...] | None:
    """Return the coordinates of ``rank`` in the grid, or None if it is outside."""
    index, grid = placement._index_of.get(rank), placement._grid
    if index is None:
        return None
    return tuple(index // math.prod(grid[axis + 1 :]) % size for axis, size in enumerate(grid))


def ranks_along(placement: Placement, at: Sequence[int], axes: Collection[int]) -> tuple[int, ...]:
    """Return the ranks whose coordinates differ from ``at`` only on these axes, in order."""
    indices = [0]
    for axis, size in enumerate(placement._grid):
        steps = range(size) if axis in axes else [at[axis]]
        indices = [index * size + step for index in indices for step in steps]
    return tuple(placement._flat[index] for index in indices)
