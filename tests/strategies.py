"""Hypothesis strategies for shapes, dtypes and layouts, and random data that sums exactly."""

from typing import NamedTuple

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import globaltensor as flow
from globaltensor import reference

WORLD_SIZE = 8

DIFFERENTIABLE_DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.complex64, torch.complex128),
]
DTYPES = [
    *DIFFERENTIABLE_DTYPES,
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz),
    torch.complex32,
]

_GRIDS = [
    *((2,), (3,), (2, 2), (4,), (2, 3), (3, 2), (1,), (5,), (8,)),
    *((1, 2), (3, 1), (2, 4), (2, 2, 2), (2, 1, 3)),
]


def seeded(examples):
    """Return settings under which a test tries the same examples on every run."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )


class Layout(NamedTuple):
    """A layout as plain data: ``reference.pieces(x, *layout)``, ``x.to_global(**layout.flow)``."""

    ranks: list
    sbp: tuple[str, ...]

    @property
    def members(self):
        return np.ravel(self.ranks).tolist()

    @property
    def flow(self):
        named = {"B": flow.sbp.broadcast, "P": flow.sbp.partial_sum}
        sbp = tuple(named.get(name) or flow.sbp.split(int(name[1:])) for name in self.sbp)
        return {"placement": flow.placement("cpu", self.ranks), "sbp": sbp}

    def replacing(self, **names):
        """Return this layout with other SBPs: ``layout.replacing(B="P", P="B")`` is its dual."""
        return Layout(self.ranks, tuple(names.get(name, name) for name in self.sbp))


def shapes(min_dims=0, max_dims=3):
    """Mostly sizes above 1 that split unevenly; sometimes 0 or 1."""
    sizes = st.sampled_from([5, 2, 3, 4, 6, 7, 8, 9, 11, 1, 0])
    dims = [
        ndim for ndim in (2, 1, 3, 2, 0, *range(3, max_dims + 1)) if min_dims <= ndim <= max_dims
    ]
    return st.sampled_from(dims).flatmap(lambda ndim: st.tuples(*[sizes] * ndim))


@st.composite
def grids(draw, world_size=WORLD_SIZE):
    """Some of the world's ranks, in any order, on one to three axes."""
    shape = draw(st.sampled_from([grid for grid in _GRIDS if np.prod(grid) <= world_size]))
    ranks = draw(st.permutations(range(world_size)))
    return np.reshape(ranks[: np.prod(shape)], shape).tolist()


@st.composite
def layouts(draw, ndim, world_size=WORLD_SIZE, *, ranks=None, partial=True):
    """A layout for a tensor of ``ndim`` dimensions, on the grid ``ranks`` if that is given."""
    ranks = draw(grids(world_size)) if ranks is None else ranks
    names = st.sampled_from([*(f"S{dim}" for dim in range(ndim)), "B", *["P"] * partial])
    return Layout(ranks, draw(st.tuples(*[names] * np.ndim(ranks))))


@st.composite
def layout_pairs(draw, ndim, world_size=WORLD_SIZE, *, partial=True):
    """Two layouts, on one placement or on two that may overlap."""
    first = draw(layouts(ndim, world_size, partial=partial))
    ranks = draw(st.sampled_from([None, first.ranks]))
    return first, draw(layouts(ndim, world_size, ranks=ranks, partial=partial))


def generators():
    """NumPy generators, to fill arrays faster than hypothesis would."""
    return st.integers(0, 2**32 - 1).map(np.random.default_rng)


def random_array(rng, shape, dtype=torch.float64, terms=WORLD_SIZE):
    """Return data that uses the precision of ``dtype``, yet sums exactly in any order.

    Integers span their whole range, so their sums wrap around.
    """
    kind = numpy_dtype(dtype)
    if kind.kind == "b":
        return np.asarray(rng.random(shape) < 0.3)
    if kind.kind in "iu":
        limits = np.iinfo(kind)
        return rng.integers(limits.min, limits.max, shape, dtype=kind, endpoint=True)
    # finfo overstates the precision of float8_e5m2fnuz, which has that of float8_e5m2.
    eps = torch.finfo(torch.float8_e5m2 if dtype == torch.float8_e5m2fnuz else dtype).eps
    most = max(1, int(2 / eps) // terms)
    real, imaginary = rng.integers(-most, most, (2, *shape), endpoint=True) / 4
    return np.asarray(real + 1j * imaginary if kind.kind == "c" else real, dtype=kind)


def random_pieces(rng, shape, layout, dtype=torch.float64, terms=WORLD_SIZE):
    """Return unrelated data for each rank, in the shape of its piece. Even replicas differ."""
    pieces = reference.pieces(np.zeros(shape), *layout)
    return {rank: random_array(rng, piece.shape, dtype, terms) for rank, piece in pieces.items()}


def numpy_dtype(dtype):
    """Return NumPy's ``dtype``, or a wider one where NumPy has none."""
    try:
        return torch.empty(0, dtype=_WIDER.get(dtype, dtype)).numpy().dtype
    except TypeError:
        return np.dtype(np.float32)


_WIDER = {torch.complex32: torch.complex64}


def to_torch(array, dtype=None):
    """Return a copy of ``array`` as a local tensor."""
    return flow.tensor(array, dtype=dtype)


def to_numpy(tensor):
    """Return a copy of a local tensor, in ``numpy_dtype(tensor.dtype)``."""
    return np.array(tensor.tolist(), dtype=numpy_dtype(tensor.dtype)).reshape(tuple(tensor.shape))
