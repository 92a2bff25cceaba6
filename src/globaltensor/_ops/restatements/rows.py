"""Work along a split dimension, for which the ranks exchange a few numbers a row."""

import math
from typing import Any

import torch

from globaltensor._ops.registry import restates
from globaltensor._ops.restatements.operands import Named, is_split, summed_up
from globaltensor._ops.restatements.precision import cast, precise_dtype
from globaltensor._torch_private import Operator

aten = torch.ops.aten


def _has_split_rows(x: Any, dim: int) -> bool:
    """A short row is cheaper to gather than a few numbers from each rank."""
    if not (x.is_floating_point() and x.numel() and is_split(x, [dim])):
        return False
    return bool(x.size(dim) > 4 * x._state.spec.layout.parts(dim % x.ndim))


def _row_sums(x: Any, dim: int, op: Operator) -> Any:
    return summed_up(x.sum(dim, keepdim=True), op)


@restates(
    *(aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default),
    when=lambda call: _has_split_rows(call["self"], call["dim"]) and not call.get("dtype"),
)
def _softmax(op: Operator, x: Any, dim: int, half_to_float: bool | None = None) -> Any:
    precise = cast(summed_up(x, op), precise_dtype(x.dtype))
    largest = precise.amax(dim, keepdim=True)
    shifted = precise - largest
    sums = _row_sums(powers := shifted.exp(), dim, op)
    result = shifted - sums.log() if op is aten._log_softmax.default else powers / sums
    if op is aten._safe_softmax.default:
        result = result.masked_fill(largest == -math.inf, 0)
    return (result if half_to_float else cast(result, x.dtype)).contiguous()


def _had_split_rows(call: Named) -> bool:
    return _has_split_rows(call["output"], call["dim"])


@restates(
    aten._softmax_backward_data.default,
    aten._log_softmax_backward_data.default,
    when=_had_split_rows,
)
def _softmax_backward(op: Operator, grad: Any, result: Any, dim: int, dtype: torch.dtype) -> Any:
    grad, result = (cast(x, precise_dtype(x.dtype)) for x in (grad, result))
    if op is aten._softmax_backward_data.default:
        return cast(result * (grad - _row_sums(grad * result, dim, op)), dtype).contiguous()
    return cast(grad - result.exp() * _row_sums(grad, dim, op), dtype).contiguous()
