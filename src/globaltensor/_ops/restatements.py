"""Operators restated through others, so that a split tensor need not be gathered."""

import math
from collections.abc import Collection
from functools import reduce
from typing import Any

import torch

from globaltensor._ops.conversions import converted
from globaltensor._ops.dispatch import run
from globaltensor._ops.registry import memory_operator, restates
from globaltensor._rules.equations import MEAN, NO_REDUCTION, SUM, named_dims
from globaltensor._state.state import Cause, State
from globaltensor._state.wrapper import Wrapper, wrap
from globaltensor._torch_private import (
    Operator,
    define_operator,
    is_composite,
    run_composite,
    schema,
    torch_decomposition,
)
from globaltensor._values.arguments import by_name
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import partial_sum
from globaltensor._values.spec import contiguous_spec

aten = torch.ops.aten
# A call's arguments by name.
Named = dict[str, Any]


def _is_split(tensor: Any, dims: Collection[int] | None = None) -> bool:
    if not isinstance(tensor, Wrapper):
        return False
    spec = tensor._state.spec
    return any(spec.layout.parts(dim) > 1 for dim in named_dims(dims, len(spec.shape)))


def _is_partial(tensor: Any) -> bool:
    return isinstance(tensor, Wrapper) and partial_sum in tensor._state.spec.layout.sbp


def _has_split_operand(call: Named) -> bool:
    return any(map(_is_split, call.values()))


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _under(layout: Layout, tensor: Any, op: Operator) -> Any:
    if layout == tensor._state.spec.layout:
        return tensor
    return converted(tensor, layout, Cause(schema(op).name, is_operator=True))


def _summed_up(tensor: Any, op: Operator) -> Any:
    return _under(tensor._state.spec.layout.inherited_by(tensor.ndim), tensor, op)


# Torch's own compositions.


def _is_only_composite(op: Operator) -> bool:
    return is_composite(op) and op is not aten.linear.default


@restates(_is_only_composite)
@restates(aten.linear.default, when=lambda call: call["input"].ndim < 3 or call["weight"].ndim != 2)
def _composite(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """These arrive whole when autograd is off."""
    return run_composite(op, args, kwargs)


@restates(aten.native_batch_norm.default, aten.native_batch_norm_backward.default)
@restates(aten.cudnn_batch_norm.default, aten.cudnn_batch_norm_backward.default)
@restates(
    aten.log_sigmoid_forward.default, aten.log_sigmoid_backward.default, when=_has_split_operand
)
def _decomposed(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Batch norm writes its running statistics without declaring it, and the buffer that
    ``log_sigmoid`` passes to its backward has a shape that depends on the device.
    """
    return torch_decomposition(op)(*args, **kwargs)


def _is_foreach(op: Operator) -> bool:
    return schema(op).name.startswith("_foreach_")


def _length_of_lists(values: Collection[Any]) -> int:
    return next(len(value) for value in values if isinstance(value, list))


@restates(_is_foreach, when=lambda call: _length_of_lists(call.values()) != 1)
def _one_by_one(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """The items of a foreach operator's lists each have a layout of their own."""
    count = _length_of_lists(args)
    if any(isinstance(arg, list) and len(arg) != count for arg in args):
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
    return len(kept) < len(tensors) and any(_is_split(x) or _is_partial(x) for x in kept)


# Where a product is a partial sum, every rank would add the bias. So it is added afterwards.


def _is_partial_product(a: Any, b: Any, summed_dim_of_b: int) -> bool:
    is_sum_split = _is_split(a, [-1]) or _is_split(b, [summed_dim_of_b])
    return is_sum_split or _is_partial(a) or _is_partial(b)


def _adds_to_partial_product(call: Named) -> bool:
    bias, a, b, *_ = call.values()
    # For integers, torch truncates `alpha` and `beta`.
    return _is_partial_product(a, b, -2) and bias.dtype == a.dtype and _is_inexact(a.dtype)


@restates(
    aten.addmm.default, aten.addmv.default, aten.baddbmm.default, when=_adds_to_partial_product
)
def _multiply_then_add(
    op: Operator, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1
) -> Any:
    product = torch.matmul(a, b)
    product = product if alpha == 1 else product * alpha
    bias = bias.expand(product.shape) if bias.shape != product.shape[-1:] else bias
    return product if beta == 0 else torch.add(product, bias, alpha=beta)


def _has_unfit_bias(call: Named) -> bool:
    x, weight, bias = call.values()
    if not isinstance(bias, Wrapper) or not isinstance(weight, Wrapper):
        return bias is not None
    follows_weight = bias.ndim == 1 and bias._state.spec.layout == weight._state.spec.layout
    return not follows_weight or _is_partial_product(x, weight, -1)


@restates(aten.linear.default, when=_has_unfit_bias)
def _linear_then_add(op: Operator, x: Any, weight: Any, bias: Any) -> Any:
    return op(x, weight) + bias


@restates(
    aten.convolution.default,
    when=lambda call: call["bias"] is not None and _is_split(call["input"], [1]),
)
def _convolve_then_add(op: Operator, image: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    return op(image, weight, None, *geometry) + bias.view(-1, *[1] * (weight.ndim - 2))


@restates(
    aten.convolution_backward.default,
    when=lambda call: call["output_mask"][2] and _is_split(call["input"], [1]),
)
def _gradient_of_bias_apart(op: Operator, grad: Any, image: Any, *rest: Any) -> Any:
    *others, wanted = rest
    for_image, for_weight, _ = op(grad, image, *others, [*wanted[:2], False])
    return for_image, for_weight, grad.sum([0, *range(2, grad.ndim)])


# Reductions over a split dimension.


def _reduces_split(call: Named) -> bool:
    return _is_split(call["self"], call.get("dim"))


@restates(
    aten.mean.default,
    aten.mean.dim,
    when=lambda call: _reduces_split(call) and _is_inexact(call["dtype"] or call["self"].dtype),
)
def _sum_then_divide(
    op: Operator, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    dtype = dtype or x.dtype
    count = math.prod(x.shape[each] for each in named_dims(dim, x.ndim))
    total = run(aten.sum.dim_IntList, _cast(x, _precise(dtype)), dim, keepdim)
    return _cast(run(aten.div.Tensor, total, count), dtype)


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x if x.dtype == dtype else x.to(dtype)


@restates(
    *(op.correction for op in (aten.var, aten.std, aten.var_mean, aten.std_mean)),
    when=lambda call: _reduces_split(call) and call["self"].is_floating_point(),
)
def _variance_from_sums(
    op: Operator, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    name, precise = schema(op).name, x.to(_precise(x.dtype))
    count = math.prod(x.shape[each] for each in named_dims(dim, x.ndim))
    mean = _summed_up(precise.mean(dim, keepdim=True), op)
    squares = _summed_up((precise - mean).square().sum(dim, keepdim), op)
    variance = squares / max(count - (1 if correction is None else correction), 0)
    spread = (variance.sqrt() if name.startswith("std") else variance).to(x.dtype)
    return (spread, mean.view(spread.shape).to(x.dtype)) if name.endswith("mean") else spread


_REDUCE_PIECES = define_operator(
    "reduce_pieces(Tensor self, Any cause, Any op, Any dims, Any args, Any options) -> Tensor"
)


def _reduces_in_stages(call: Named) -> bool:
    x = call["self"]
    if not _reduces_split(call) or _is_partial(x) or x.is_complex():
        return False
    layout = x._state.spec.layout
    has_empty_pieces = any(size < layout.parts(dim) for dim, size in enumerate(x.shape))
    return not has_empty_pieces and call.get("ord") != 0 and call.get("dim") != []


@restates(
    *(op.default for op in (aten.max, aten.min, aten.amax, aten.amin, aten.any, aten.all)),
    *(aten.any.dim, aten.any.dims, aten.all.dim, aten.all.dims),
    *(aten.prod.default, aten.prod.dim_int, aten.logsumexp.default),
    aten.linalg_vector_norm.default,
    when=_reduces_in_stages,
)
def _in_two_stages(op: Operator, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Reduce each piece, and then the ranks' results."""
    dims = named_dims(by_name(op, (x, *args), kwargs).get("dim"), x.ndim)
    cause = Cause(schema(op).name, is_operator=True)
    staged = run(_REDUCE_PIECES, x, cause, op, sorted(dims), args, tuple(kwargs.items()))
    return op(_under(x._state.spec.layout.without_splits(dims), staged, op), *args, **kwargs)


@memory_operator(_REDUCE_PIECES)
def _reduce_pieces(
    _: Operator, fingerprint: int, x: Any, cause: Cause, op: Any, dims: Any, args: Any, options: Any
) -> Any:
    """Return a tensor that has one item for each piece, along the dimensions that are reduced."""
    state, layout, kwargs = x._state, x._state.spec.layout, dict(options)
    shape = tuple(layout.parts(dim) if dim in dims else size for dim, size in enumerate(x.shape))
    piece, piece_shape = state.read(), layout.piece_shape(shape, state.world.rank)
    if state.world.rank in layout.ranks:
        piece = op(piece, *args, **kwargs).reshape(piece_shape)
    else:
        piece = op(piece.new_ones([1] * x.ndim), *args, **kwargs).new_empty(piece_shape)
    spec = contiguous_spec(layout, shape, piece.dtype)
    return wrap(type(x), State(piece, spec, state.world, fingerprint))


# Losses.


def _averages_split_targets(call: Named) -> bool:
    return call["reduction"] == MEAN and (_is_split(call["self"]) or _is_split(call["target"]))


@restates(
    aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, when=_averages_split_targets
)
def _nll_loss(op: Operator, x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    total, total_weight = op(x, target, weight, SUM, ignored)
    total_weight = _summed_up(total_weight, op)
    return total / total_weight, total_weight


@restates(
    aten.nll_loss_backward.default,
    aten.nll_loss2d_backward.default,
    when=lambda call: call["reduction"] != MEAN and _is_partial(call["total_weight"]),
)
def _nll_loss_backward(op: Operator, *args: Any) -> Any:
    """Only a mean reads the total weight."""
    *others, total_weight = args
    return op(*others, torch.ones_like(total_weight))


def _reduces_split_losses(call: Named) -> bool:
    return call["reduction"] != NO_REDUCTION and _has_split_operand(call)


_LOSSES = "mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"


@restates(
    *(getattr(aten, name).default for name in (*_LOSSES, "binary_cross_entropy_with_logits")),
    when=_reduces_split_losses,
)
def _elementwise_loss(op: Operator, *args: Any) -> Any:
    call = by_name(op, args, {})
    losses = op(**{**call, "reduction": NO_REDUCTION})
    return losses.mean() if call["reduction"] == MEAN else losses.sum()


@restates(
    *(getattr(aten, f"{name}_backward").default for name in _LOSSES), when=_reduces_split_losses
)
def _elementwise_loss_backward(op: Operator, grad: Any, x: Any, *rest: Any) -> Any:
    call = by_name(op, (grad, x, *rest), {})
    grad = grad / x.numel() if call["reduction"] == MEAN else grad
    return op(**{**call, "grad_output": grad, "reduction": NO_REDUCTION})
