"""The meaning of layouts in plain NumPy. The tests hold the torch implementation to it.

A forward kernel returns new arrays. A backward kernel takes the gradient of the output and adds
to the gradient of the input, in place.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

__all__ = [
    "cast",
    "cast_backward",
    "combine",
    "combine_backward",
    "partition",
    "partition_backward",
    "pieces",
    "pieces_backward",
    "reduce",
    "reduce_backward",
    "replicate",
    "replicate_backward",
    "reverse",
    "reverse_backward",
    "value",
    "value_backward",
]

_Array = NDArray[Any]


def partition(x: _Array, dim: int, parts: int) -> list[_Array]:
    """Cut ``x`` along ``dim`` into balanced pieces."""
    return [piece.copy() for piece in np.array_split(x, parts, axis=dim)]


def partition_backward(output_grads: Sequence[_Array], input_grad: _Array, dim: int) -> None:
    """Add the gradients of the pieces, joined, to the gradient of the whole."""
    _accumulate(input_grad, combine(output_grads, dim))


def combine(xs: Sequence[_Array], dim: int) -> _Array:
    """Join balanced pieces along ``dim``."""
    whole = np.concatenate(xs, axis=dim, casting="no")
    sizes = [x.shape[dim] for x in xs]
    if sizes != (balanced := [x.shape[dim] for x in partition(whole, dim, len(xs))]):
        raise ValueError(f"The pieces must have the balanced sizes {balanced}, not {sizes}.")
    return whole


def combine_backward(output_grad: _Array, input_grads: Sequence[_Array], dim: int) -> None:
    """Add to the gradient of each piece its part of the gradient of the whole."""
    for grad, part in zip(input_grads, partition(output_grad, dim, len(input_grads)), strict=True):
        _accumulate(grad, part)


def replicate(x: _Array, copies: int) -> list[_Array]:
    """Return copies of ``x``."""
    return [x.copy() for _ in range(copies)]


def replicate_backward(output_grads: Sequence[_Array], input_grad: _Array) -> None:
    """Add the gradients of all copies to the gradient of the original."""
    _accumulate(input_grad, reduce(output_grads))


def reduce(xs: Sequence[_Array]) -> _Array:
    """Return the sum of the terms ``xs``."""
    total = np.array(xs[0])
    for term in xs[1:]:
        _accumulate(total, term)
    return total


def reduce_backward(output_grad: _Array, input_grads: Sequence[_Array]) -> None:
    """Add the gradient of the sum to the gradient of every term."""
    for grad in input_grads:
        _accumulate(grad, output_grad)


def cast(x: _Array, dtype: DTypeLike) -> _Array:
    """Convert ``x`` to another dtype."""
    return x.astype(dtype)


def cast_backward(output_grad: _Array, input_grad: _Array) -> None:
    """Add the gradient of the result, converted back, to the gradient of the input."""
    kept = output_grad if np.iscomplexobj(input_grad) else output_grad.real
    _accumulate(input_grad, cast(kept, input_grad.dtype))


def reverse(x: _Array, dim: int) -> _Array:
    """Reverse the order of ``x`` along ``dim``."""
    return np.flip(x, axis=dim).copy()


def reverse_backward(output_grad: _Array, input_grad: _Array, dim: int) -> None:
    """Add the gradient of the result, reversed, to the gradient of the input."""
    _accumulate(input_grad, reverse(output_grad, dim))


def pieces(x: _Array, ranks: ArrayLike, sbp: Sequence[str]) -> dict[int, _Array]:
    """Return the piece of ``x`` that each rank holds under a layout."""
    grid = _grid(ranks, sbp)
    if not sbp:
        return {int(grid): np.array(x)}
    if sbp[0] == "B":
        parts = replicate(x, len(grid))
    elif sbp[0] == "P":
        parts = [x, *replicate(np.zeros_like(x), len(grid) - 1)]
    else:
        parts = partition(x, int(sbp[0][1:]), len(grid))
    rows = [pieces(part, row, sbp[1:]) for part, row in zip(parts, grid, strict=True)]
    return {rank: piece for row in rows for rank, piece in row.items()}


def value(xs: Mapping[int, _Array], ranks: ArrayLike, sbp: Sequence[str]) -> _Array:
    """Return the whole value that the ranks' pieces stand for under a layout."""
    grid = _grid(ranks, sbp)
    if not sbp:
        return np.array(xs[int(grid)])
    parts = [value(xs, row, sbp[1:]) for row in grid]
    if sbp[0] == "B":
        return parts[0]
    return reduce(parts) if sbp[0] == "P" else combine(parts, int(sbp[0][1:]))


def pieces_backward(
    output_grads: Mapping[int, _Array], input_grad: _Array, ranks: ArrayLike, sbp: Sequence[str]
) -> None:
    """Add what the gradients of the ranks' pieces stand for to the gradient of the whole."""
    _accumulate(input_grad, value(output_grads, ranks, _dual(sbp)))


def value_backward(
    output_grad: _Array, input_grads: Mapping[int, _Array], ranks: ArrayLike, sbp: Sequence[str]
) -> None:
    """Add to the gradient of each rank's piece its share of the gradient of the whole."""
    for rank, share in pieces(output_grad, ranks, _dual(sbp)).items():
        _accumulate(input_grads[rank], share)


def _dual(sbp: Sequence[str]) -> list[str]:
    # The backward of replicate is reduce, and the backward of reduce is replicate.
    return [{"B": "P", "P": "B"}.get(name, name) for name in sbp]


def _grid(ranks: ArrayLike, sbp: Sequence[str]) -> _Array:
    grid = np.asarray(ranks)
    if grid.dtype.kind not in "iu" or not 0 < grid.size == np.unique(grid).size:
        raise ValueError(f"ranks must be a grid of distinct integers, not {ranks!r}.")
    if len(sbp) != grid.ndim or not all(re.fullmatch(r"S\d+|B|P", str(name)) for name in sbp):
        raise ValueError(f'sbp must list "S<dim>", "B" or "P" for each axis of ranks, not {sbp!r}.')
    return grid


def _accumulate(total: _Array, term: _Array) -> None:
    if total.shape != term.shape:  # NumPy would broadcast, and hide the mistake
        raise ValueError(f"Cannot add shape {term.shape} to shape {total.shape}.")
    np.add(total, term, out=total, casting="no")
