"""``embedding_bag`` as a look-up and a sum for each bag, so that only pooled rows are sent.

What must not count, such as padding, goes into a spare bag after the last one.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

from globaltensor._ops.dispatch import run
from globaltensor._ops.registry import memory_operator
from globaltensor._ops.restatements.precision import precise_dtype
from globaltensor._rules.tables.bags import least_in_bags, number_bags
from globaltensor._rules.tables.pointwise import cast_terms
from globaltensor._state.state import Cause, State
from globaltensor._state.wrapper import wrap
from globaltensor._tensor.conversions import relayout
from globaltensor._tensor.rehearsal import rehearsed
from globaltensor._torch_private import Operator, define_operator
from globaltensor._values.arguments import tensors_in
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import broadcast, partial_sum, split, split_dim
from globaltensor._values.spec import contiguous_spec

_CAUSE = Cause("embedding_bag", is_operator=True)
_STACK_TERMS = define_operator("stack_terms(Tensor self) -> Tensor")


def embedding_bag(input: Any, weight: Any, **options: Any) -> Any:
    """Torch names every option when it hands the call over."""
    if not _is_served(input, weight, options):
        return NotImplemented
    offsets, scales, mode = options["offsets"], options["per_sample_weights"], options["mode"]
    has_end, padding = bool(options["include_last_offset"]), options["padding_idx"]
    count = 1 if offsets is None else len(offsets) - has_end
    # Indices are the cheapest to send. They stay split only as whole bags, beside a whole table.
    sbp = (
        own if (own, other) == (split(0), broadcast) and offsets is None else broadcast
        for own, other in zip(input.sbp, weight.sbp, strict=True)
    )
    layout = Layout(input.placement, tuple(sbp))
    input = relayout(input, layout, _CAUSE)
    bags = run(number_bags, input, offsets, len(weight), has_end)
    if padding is not None:
        bags = bags.masked_fill(input == padding % len(weight), count)
    bags = bags.unsqueeze(-1)

    rows = F.embedding(input, weight)
    if mode == "max":
        bags = bags.where(_are_first_maxima(rows.detach(), weight, input, bags, count), count)
    else:
        rows = _cast(rows, precise_dtype(weight.dtype))
    if scales is not None:
        rows = rows * relayout(scales, layout, _CAUSE).to(rows.dtype).unsqueeze(-1)
    pooled = _sum_in_bags(rows, bags, count)
    if mode == "mean":
        pooled = pooled / _sum_in_bags(torch.ones_like(bags), bags, count).clamp(min=1)
    return _cast(pooled, weight.dtype)


def _is_served(input: Any, weight: Any, options: dict[str, Any]) -> bool:
    if options["max_norm"] is not None or options["sparse"] or options["scale_grad_by_freq"]:
        return False
    like, scales = (
        rehearsed(F.embedding_bag, input, weight, **options),
        options["per_sample_weights"],
    )
    if like is None or not (weight.is_floating_point() and like.numel() and weight.numel()):
        return False
    # Torch's own kernel is faster, but runs on all ranks of the world.
    layouts = [x._state.spec.layout for x in tensors_in([input, weight, *options.values()])]
    must_send = any(not x.is_whole or len(x.ranks) < weight._state.world.size for x in layouts)
    return must_send and (scales is None or scales.dtype == weight.dtype)


def _sum_in_bags(rows: Any, bags: Any, count: int) -> Any:
    layout = rows._state.spec.layout
    zeros = relayout(rows.new_zeros(*rows.shape[:-2], count + 1, rows.shape[-1]), layout, _CAUSE)
    sums = zeros.scatter_add(-2, bags.expand(rows.shape), rows)
    sums = sums[:count] if sums.ndim == 2 else sums[:, 0]
    # Under any other layout, the gradient would be sent later, when it is as large as the table.
    layout = sums._state.spec.layout
    return relayout(sums, layout, _CAUSE, grad_layout=layout.inherited_by(2))


def _are_first_maxima(rows: Any, table: Any, input: Any, bags: Any, count: int) -> Any:
    """Flag the one item that torch takes from each column of a bag. A NaN wins only if first."""
    if partial_sum in table.sbp:
        rows = relayout(rows, rows._state.spec.layout.inherited_by(rows.ndim), _CAUSE)
    keys, last = -run(_STACK_TERMS, rows), bags.shape[-2]

    def least(stacked: Any, if_empty: float) -> Any:
        """Give each item the least value in its bag. Each rank sends only its own least."""
        found = run(least_in_bags, stacked, bags, count + 1, if_empty).amin(0)
        return found.gather(-2, bags.expand(*bags.shape[:-1], found.shape[-1]))

    positions = torch.ones_like(bags).cumsum(-2, dtype=torch.int32)
    is_nan, is_first = keys.isnan(), positions == least(positions.unsqueeze(0), last)
    keys = keys.masked_fill(is_nan, math.inf).masked_fill(is_nan & is_first, -math.inf)
    if len(keys) > 1:  # the zeros for other ranks' rows must not win
        is_held = run(_STACK_TERMS, F.embedding(input, table.new_ones(len(table)).unsqueeze(1)))
        keys = keys.masked_fill(is_held == 0, math.inf)
    return positions == least(positions.where(keys == least(keys, math.inf), last), last)


@memory_operator(_STACK_TERMS)
def _stack_terms(op: Operator, fingerprint: int, tensor: Any) -> Any:
    """Return the terms of a partial sum along a new first dimension, each on its own rank."""
    state, layout = tensor._state, tensor._state.spec.layout
    shifted = (x if (dim := split_dim(x)) is None else split(dim + 1) for x in layout.sbp)
    layout = layout._replace(sbp=tuple(split(0) if x == partial_sum else x for x in shifted))
    spec = contiguous_spec(layout, (layout.parts(0), *tensor.shape), tensor.dtype)
    piece = state.read().reshape(layout.piece_shape(spec.shape, state.world.rank)).clone()
    return wrap(type(tensor), State(piece, spec, state.world, fingerprint))


def _cast(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor if tensor.dtype == dtype else _CastTerms.apply(tensor, dtype)


class _CastTerms(torch.autograd.Function):
    """``to`` would first take the sum of a partial value."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, dtype: torch.dtype) -> Any:
        ctx.dtype, ctx.result_placement = tensor.dtype, tensor._state.spec.layout.placement
        return run(cast_terms, tensor, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad.to(ctx.dtype), None
