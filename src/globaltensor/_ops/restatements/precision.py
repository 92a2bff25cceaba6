"""Torch's kernels compute in at least float32 and round once. A restatement must do the same."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from globaltensor._ops.deciding import map_results
from globaltensor._torch_private import Operator
from globaltensor._values.arguments import operands, substitute

_NARROW = torch.float16, torch.bfloat16


def precise_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def cast(x: Any, dtype: torch.dtype) -> Any:
    return x if x is None or x.dtype == dtype else x.to(dtype)


def rounding_once(restatement: Callable[..., Any]) -> Callable[..., Any]:
    """Run a restatement in float32 if its operands have a narrower type, and round its results."""

    @wraps(restatement)
    def widened(op: Operator, *args: Any, **kwargs: Any) -> Any:
        tensors = operands(args, kwargs)
        dtype = tensors[0].dtype
        if dtype not in _NARROW or kwargs.get("dtype") not in (None, dtype):
            return restatement(op, *args, **kwargs)
        # Torch refuses most mixtures of dtypes, and widening must not hide one.
        if any(x.is_floating_point() and x.dtype != dtype for x in tensors):
            return restatement(op, *args, **kwargs)
        # A partial sum is summed for its cast, so cast a tensor that is given twice only once.
        distinct = {id(x): x for x in tensors}
        wide = {key: x.float() if x.dtype == dtype else x for key, x in distinct.items()}
        kwargs.pop("dtype", None)
        given, options = substitute(args, kwargs, (wide[id(x)] for x in tensors))
        return map_results(lambda result: cast(result, dtype), restatement(op, *given, **options))

    return widened
