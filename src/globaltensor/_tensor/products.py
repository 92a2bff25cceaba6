"""Matrix products with batch dimensions, and attention.

Torch flattens the batch dimensions before it dispatches, which would gather a tensor that is split
unevenly, or by heads. Each function returns NotImplemented when torch's own way serves.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from globaltensor._rules.matmul import matmul
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._torch_private import without_torch_function

_BATCH = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, terms: tuple[str, str, str]) -> Any:
        ctx.terms = terms
        wants_a, wants_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        return matmul(a, b, "{},{}->{}".format(*terms))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        (a, b), (of_a, of_b, of_result) = ctx.saved_tensors, ctx.terms
        with without_torch_function():
            for_a = None if b is None else _Product.apply(grad, b.conj(), (of_result, of_b, of_a))
            for_b = None if a is None else _Product.apply(grad, a.conj(), (of_result, of_a, of_b))
        return for_a, for_b, None


def _is_distributed(*tensors: Any) -> bool:
    return all(isinstance(x, GlobalTensor) for x in tensors) and not all(
        x._state.spec.layout.is_whole for x in tensors
    )


def _autocast(x: torch.Tensor) -> torch.Tensor:
    kind = x.device.type
    is_eligible = x.is_floating_point() and x.dtype != torch.float64 and kind != "meta"
    return (
        x.to(torch.get_autocast_dtype(kind))
        if is_eligible and torch.is_autocast_enabled(kind)
        else x
    )


def _matmul(input: Any = None, other: Any = None, **options: Any) -> Any:
    if options or not _is_distributed(input, other):
        return NotImplemented
    ranks = input.ndim - 2, other.ndim - 2
    if min(ranks) < 0 or max(ranks) == 0 or input.shape[-1] != other.shape[-2]:
        return NotImplemented
    a, b = _autocast(input), _autocast(other)
    if a.dtype != b.dtype:
        return NotImplemented
    of_a, of_b, of_result = (_BATCH[len(_BATCH) - count :] for count in (*ranks, max(ranks)))
    return _Product.apply(a, b, (f"{of_a}mk", f"{of_b}kn", f"{of_result}mn"))


def _linear(input: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    if options or input.ndim <= 2 or weight.ndim != 2 or not _is_distributed(input, weight):
        return NotImplemented
    bias = None if bias is None else _autocast(bias)
    if bias is not None and bias.dtype != _autocast(weight).dtype:
        return NotImplemented
    product = _matmul(input, weight.t())
    return product if bias is None or product is NotImplemented else product + bias


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Only the fused CPU kernel has a rule. This takes the steps of torch's other, plain way."""
    if not _is_distributed(query, key, value) or _is_fused(query, key, value, attn_mask, dropout_p):
        return NotImplemented
    query, key, value = map(_autocast, (query, key, value))
    dtype = query.dtype
    mask_dtypes = () if is_causal else (torch.bool, torch.float32, dtype)
    is_valid = attn_mask is None or _autocast(attn_mask).dtype in mask_dtypes
    if not is_valid or not query.is_floating_point() or not key.dtype == value.dtype == dtype:
        return NotImplemented
    with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):
        precise = torch.promote_types(dtype, torch.float32)
        query, key, value = (x.to(precise) for x in (query, key, value))
        if enable_gqa:
            key, value = (
                x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value)
            )
        scale = 1 / math.sqrt(query.size(-1)) if scale is None else scale
        scores = _any_matmul(query * scale, key.mT)
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
        if attn_mask is not None:
            is_flags = attn_mask.dtype == torch.bool
            scores = scores.masked_fill(~attn_mask, -math.inf) if is_flags else scores + attn_mask
        weights = F.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p)
        return _any_matmul(weights, value).to(dtype)


def _is_fused(query: Any, key: Any, value: Any, mask: Any, dropout_p: float) -> bool:
    return (
        query.is_cpu
        and dropout_p == 0
        and torch.backends.cuda.flash_sdp_enabled()  # which governs the CPU too
        and all(x.ndim == 4 and x.stride(-1) == 1 for x in (query, key, value))
        and query.shape[::3] == key.shape[::3] == value.shape[::3]
        and (mask is None or (mask.ndim in (2, 4) and not mask.requires_grad))
    )


def _any_matmul(a: torch.Tensor, b: torch.Tensor) -> Any:
    product = _matmul(a, b)
    return a @ b if product is NotImplemented else product


PRODUCTS: dict[Any, Callable[..., Any]] = {
    torch.matmul: _matmul,
    torch.linalg.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch.Tensor.__matmul__: _matmul,
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
}
