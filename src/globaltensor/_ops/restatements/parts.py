"""Parts of a split tensor, as slices, joins and indices, which move no more than the part."""

from itertools import accumulate
from typing import Any

import torch

from globaltensor._ops.registry import restates
from globaltensor._ops.restatements.operands import Named, is_split
from globaltensor._torch_private import Operator

aten = torch.ops.aten


@restates(
    *(aten.split.Tensor, aten.unsafe_split.Tensor),
    *(aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default),
    when=lambda call: is_split(call["self"], [call["dim"]]),
)
def _slices(op: Operator, x: Any, sizes: Any, dim: int = 0) -> Any:
    lengths = [part.shape[dim] for part in op(x._state.spec.meta(), sizes, dim)]
    ends = zip(accumulate(lengths), lengths, strict=True)
    return [aten.slice.Tensor(x, dim, end - length, end) for end, length in ends]


def _joined_with_filling(x: Any, dim: int, before: int, after: int, value: Any) -> Any:
    def filling(length: int) -> Any:
        return x.new_full((), value).expand(*x.shape[:dim], length, *x.shape[dim + 1 :])

    return torch.cat([filling(before), x, filling(after)], dim)


def _padded_split_dim(x: Any, pad: list[int]) -> int:
    """Return one, counted from the last as ``pad`` counts them, or 0. Torch refuses a bad pad."""
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        return 0
    for count, ends in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        keeps_some = x.size(-count) + sum(min(end, 0) for end in ends) > 0
        is_modest = sum(ends) <= x.size(-count)  # or the result would be dearer to move than `x`
        if any(ends) and keeps_some and is_modest and is_split(x, [-count]):
            return count
    return 0


@restates(
    aten.constant_pad_nd.default, when=lambda call: _padded_split_dim(call["self"], call["pad"])
)
def _pad(op: Operator, x: Any, pad: list[int], value: Any = 0) -> Any:
    count, like = _padded_split_dim(x, pad), op(x._state.spec.meta(), pad, value)
    *earlier, before, after = pad[: 2 * count]
    if min(before, after) < 0:
        x = aten.slice.Tensor(x, -count, max(-before, 0), x.size(-count) + min(after, 0))
    x = _joined_with_filling(x, x.ndim - count, max(before, 0), max(after, 0), value)
    others = [*earlier, 0, 0, *pad[2 * count :]]
    x = op(x, others, value) if any(others) else x
    is_alike = x.stride() == like.stride()
    return x if is_alike else x.new_empty_strided(like.shape, like.stride()).copy_(x)


def _undoes_split_slice(call: Named) -> bool:
    """The gradient of a short slice is gathered, which is cheap whatever layout its base has."""
    grad, dim = call["grad_output"], call["dim"]
    is_most = grad.shape[dim] < call["input_sizes"][dim] <= 2 * grad.shape[dim]
    return is_most and call["step"] == 1 and is_split(grad, [dim])


@restates(aten.slice_backward.default, when=_undoes_split_slice)
def _slice_backward(op: Operator, grad: Any, shape: Any, dim: int, start: int, *_: int) -> Any:
    before = slice(start, None).indices(shape[dim])[0]
    after = shape[dim] - before - grad.shape[dim]
    return _joined_with_filling(grad, dim % grad.ndim, before, after, 0).contiguous()


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype == torch.bool


def _masks_split(call: Named) -> bool:
    """A mask that does not fit is left to torch, which raises."""
    x, dim = call["self"], 0
    for index in call["indices"]:
        if _is_mask(index) and (not index.ndim or index.shape != x.shape[dim : dim + index.ndim]):
            return False
        dim += index.ndim if _is_mask(index) else 1
    return any(map(_is_mask, call["indices"])) and is_split(x)


_PUTS = aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default


def _fills_by_mask(call: Named) -> bool:
    has_one_index = sum(index is not None for index in call["indices"]) == 1
    is_fill = call["values"].ndim == 0 and call["values"].dtype == call["self"].dtype
    return has_one_index and is_fill and not call["accumulate"] and _masks_split(call)


@restates(*_PUTS, when=_fills_by_mask)
def _masked_fill(op: Operator, x: Any, indices: Any, value: Any, *_: bool) -> Any:
    dim, mask = next(pair for pair in enumerate(indices) if pair[1] is not None)
    mask = mask.view(*mask.shape, *[1] * (x.ndim - dim - mask.ndim))
    return (x.clone() if op is aten.index_put.default else x).masked_fill_(mask, value)


@restates(
    aten.index.Tensor, *_PUTS, when=lambda call: _masks_split(call) and not call["self"].is_meta
)
def _by_positions(op: Operator, x: Any, indices: Any, *rest: Any) -> Any:
    """Only the mask is gathered."""
    listed = (index.nonzero().unbind(1) if _is_mask(index) else [index] for index in indices)
    return op(x, [index for several in listed for index in several], *rest)
