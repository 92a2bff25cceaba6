"""``nn.MultiheadAttention`` with the sequence, the batch and the heads as dimensions of their own.

Torch flattens them in pairs, which would gather a split batch.
"""

import math
from functools import reduce
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from globaltensor._tensor.attention import attention
from globaltensor._tensor.products import autocast, by_route, linear, matmul
from globaltensor._tensor.rehearsal import rehearsed

_NAMES = tuple(signature(F.multi_head_attention_forward).parameters)


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Torch gives every argument when it hands the call over."""
    call = SimpleNamespace(**dict(zip(_NAMES, args, strict=False)), **kwargs)
    if call.query.ndim != 3 or call.static_k is not None or call.static_v is not None:
        return NotImplemented
    if rehearsed(F.multi_head_attention_forward, *args, **kwargs) is None:
        return NotImplemented
    query, key, value = _heads(call)
    dropout_p = call.dropout_p if call.training else 0.0
    # The hint that the mask is causal stands for it only if nothing must be added to the mask.
    is_causal = call.is_causal and call.key_padding_mask is None and not call.need_weights
    mask, weights = None if is_causal else _mask(call, key.size(2)), None
    if call.need_weights:
        scores = by_route(matmul, torch.matmul, query * math.sqrt(1 / query.size(-1)), key.mT)
        if mask is not None and (mask := autocast(mask)).dtype != scores.dtype:
            return NotImplemented
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
        mixed = by_route(matmul, torch.matmul, weights, value)
        weights = weights.mean(1) if call.average_attn_weights else weights
    else:
        operands = query, key, value, mask, dropout_p, is_causal
        mixed = by_route(attention, F.scaled_dot_product_attention, *operands)
    joined = mixed.permute(2, 0, 1, 3).flatten(2)
    return by_route(linear, F.linear, joined, call.out_proj_weight, call.out_proj_bias), weights


def _heads(call: Any) -> list[Any]:
    """Return the query, the key and the value, each as (batch, head, position, feature)."""
    inputs, packed, bias = (
        (call.query, call.key, call.value),
        call.in_proj_weight,
        call.in_proj_bias,
    )
    if call.query is call.key is call.value and not call.use_separate_proj_weight:
        query, *memory = by_route(linear, F.linear, call.query, packed, bias).chunk(3, -1)
    else:
        apart = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
        weights = apart if call.use_separate_proj_weight else packed.chunk(3)
        layers = zip(inputs, weights, [None] * 3 if bias is None else bias.chunk(3), strict=True)
        query, *memory = (by_route(linear, F.linear, *layer) for layer in layers)
    if call.bias_k is not None:
        pairs = zip(memory, (call.bias_k, call.bias_v), strict=True)
        memory = [torch.cat([x, learned.expand(1, *x.shape[1:])]) for x, learned in pairs]
    if call.add_zero_attn:
        memory = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in memory]
    return [x.unflatten(2, (call.num_heads, -1)).permute(1, 2, 0, 3) for x in (query, *memory)]


def _mask(call: Any, length: int) -> Any:
    """Return what to add to the scores of ``length`` keys, or None."""
    masks = []
    if (mask := call.attn_mask) is not None:
        masks.append(mask if mask.ndim == 2 else mask.unflatten(0, (-1, call.num_heads)))
    if call.key_padding_mask is not None:
        masks.append(call.key_padding_mask[:, None, None])
    if not masks:
        return None
    total = reduce(torch.add, (_as_addend(x, call.query.dtype) for x in masks))
    return total if total.size(-1) == length else F.pad(total, (0, length - total.size(-1)))


def _as_addend(mask: Any, dtype: torch.dtype) -> Any:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
