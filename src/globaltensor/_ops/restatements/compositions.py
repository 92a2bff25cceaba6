"""Operators that are compositions or lists of others, whatever the layouts."""

from collections.abc import Collection
from functools import reduce
from typing import Any

import torch

from globaltensor._ops.registry import restates
from globaltensor._ops.restatements.operands import is_partial, is_split
from globaltensor._torch_private import Operator, is_composite, run_composite, schema

aten = torch.ops.aten


def _is_only_composite(op: Operator) -> bool:
    return is_composite(op) and op is not aten.linear.default


@restates(_is_only_composite)
@restates(aten.linear.default, when=lambda call: call["input"].ndim < 3 or call["weight"].ndim != 2)
def _composite(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """These arrive whole when autograd is off."""
    return run_composite(op, args, kwargs)


def _is_foreach(op: Operator) -> bool:
    return schema(op).name.startswith("_foreach_")


def _length_of_lists(values: Collection[Any]) -> int:
    return next(len(value) for value in values if isinstance(value, list))


@restates(_is_foreach, when=lambda call: _length_of_lists(call.values()) != 1)
def one_by_one(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """The items of a foreach operator's lists each have a layout of their own."""
    count = _length_of_lists(args)
    # A fused optimizer gets an empty list for a state that it does not keep.
    lengths = (count,) if _is_foreach(op) else (count, 0)
    if any(isinstance(arg, list) and len(arg) not in lengths for arg in args):
        raise RuntimeError(f"The lists given to {schema(op).name} must have the same length.")

    def item(arg: Any, at: int) -> Any:
        has_items = isinstance(arg, list) or (isinstance(arg, torch.Tensor) and arg.numel() > 1)
        return arg[at : at + 1] if has_items else arg

    results = [
        op(*(item(arg, at) for arg in args), **{key: item(arg, at) for key, arg in kwargs.items()})
        for at in range(count)
    ]
    return None if results[0] is None else [result[0] for result in results]


@restates(aten._foreach_norm.Scalar)
def _norms(op: Operator, tensors: Any, ord: float = 2, dtype: Any = None) -> Any:
    return [torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors]


@restates(aten.cat.default, when=lambda call: _joins_split_and_empty(call["tensors"]))
def _cat_without_empty(op: Operator, tensors: Any, dim: int = 0) -> Any:
    """Torch skips tensors of shape (0,), with which attention caches begin."""
    kept = [x for x in tensors if x.shape != (0,)]
    return op(kept, dim).to(reduce(torch.promote_types, (x.dtype for x in tensors)))


def _joins_split_and_empty(tensors: Any) -> bool:
    kept = [x for x in tensors if x.shape != (0,)]
    return len(kept) < len(tensors) and any(is_split(x) or is_partial(x) for x in kept)


@restates(
    aten._nested_tensor_from_mask_left_aligned.default,
    when=lambda call: call["t"].ndim == 3 and call["t"].size(2) > 0,
)
def _check_only_mask(op: Operator, batch: Any, mask: Any) -> Any:
    """``nn.TransformerEncoder`` asks this. Of the batch, only the first two sizes are read."""
    return op(batch.new_empty(*batch.shape[:2], 0), mask)
