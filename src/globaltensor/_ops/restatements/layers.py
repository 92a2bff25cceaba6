"""Normalisation."""

from typing import Any

import torch

from globaltensor._ops.registry import restates
from globaltensor._ops.restatements.precision import cast
from globaltensor._torch_private import Operator, torch_decomposition

aten = torch.ops.aten


@restates(aten.native_batch_norm.default, aten.native_batch_norm_backward.default)
@restates(aten.cudnn_batch_norm.default, aten.cudnn_batch_norm_backward.default)
def _batch_norm(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Its kernel writes the running statistics without declaring it."""
    return torch_decomposition(op)(*args, **kwargs)


@restates(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(
    op: Operator, grad: Any, x: Any, shape: Any, scale: Any, weight: Any, wanted: Any
) -> Any:
    """Only CUDA gets here. Forward is a composition, as on the CPU, and gave ``scale``."""
    dtype, dims = x.dtype, list(range(x.ndim - len(shape), x.ndim))
    grad, x, weight = (cast(each, scale.dtype) for each in (grad, x, weight))
    normal, for_x, for_weight = x * scale, None, None
    if wanted[0]:
        weighted = grad if weight is None else grad * weight
        for_x = (weighted - normal * (weighted * normal).mean(dims, keepdim=True)) * scale
    if wanted[1] and weight is not None:
        for_weight = (grad * normal).sum_to_size(shape)
    return cast(for_x, dtype), cast(for_weight, dtype)
