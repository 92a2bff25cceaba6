"""Operators restated through others, so that a split tensor need not be gathered.

Each function returns NotImplemented when the operator's own rule serves as well.
"""

import math
from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

import torch

from globaltensor._rules.equations import named_dims
from globaltensor._rules.rule import bind
from globaltensor._tensor.conversions import relayout
from globaltensor._tensor.events import Cause, Step, observers, report
from globaltensor._tensor.piecewise import run
from globaltensor._tensor.state import State
from globaltensor._tensor.tensor import GlobalTensor, state_of, wrap
from globaltensor._torch_private import Operator, schema, torch_decomposition
from globaltensor._values.sbp import partial_sum
from globaltensor._values.spec import contiguous_spec

Decomposition = Callable[..., Any]
DECOMPOSITIONS: dict[str, Decomposition] = {}
_NONE, _MEAN, _SUM = range(3)  # a loss's `reduction`


def _decomposes(names: str) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        for name in names.split():
            DECOMPOSITIONS[name if "." in name else f"{name}.default"] = function
        return function

    return register


def _is_split(tensor: Any, dims: Collection[int] | None = None) -> bool:
    if not isinstance(tensor, GlobalTensor):
        return False
    spec = tensor._state.spec
    return any(spec.layout.parts(dim) > 1 for dim in named_dims(dims, len(spec.shape)))


def _is_partial(tensor: Any) -> bool:
    return isinstance(tensor, GlobalTensor) and partial_sum in tensor.sbp


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@_decomposes("addmm addmv baddbmm")
def _add_product(op: Operator, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    """Where the product is a partial sum, every rank would add the bias."""
    sums_over_ranks = _is_split(a, [-1]) or _is_split(b, [-2]) or _is_partial(a) or _is_partial(b)
    is_integral = not (a.is_floating_point() or a.is_complex())  # then torch truncates the factors
    if not sums_over_ranks or bias.dtype != a.dtype or is_integral:
        return NotImplemented
    product = torch.matmul(a, b)
    product = product if alpha == 1 else product * alpha
    bias = bias.expand(product.shape) if bias.shape != product.shape[-1:] else bias
    return product if beta == 0 else torch.add(product, bias, alpha=beta)


@_decomposes("cat")
def _cat(op: Operator, tensors: Any, dim: int = 0) -> Any:
    """Torch skips tensors of shape (0,), with which attention caches begin."""
    kept = [x for x in tensors if x.shape != (0,)]
    if len(kept) == len(tensors) or not any(map(_is_split, kept)):
        return NotImplemented
    return op(kept, dim).to(reduce(torch.promote_types, (x.dtype for x in tensors)))


@_decomposes("convolution")
def _convolution(op: Operator, image: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    if bias is None or not _is_split(image, [1]):
        return NotImplemented
    return op(image, weight, None, *geometry) + bias.view(-1, *[1] * (weight.ndim - 2))


@_decomposes("convolution_backward")
def _convolution_backward(op: Operator, grad: Any, image: Any, *rest: Any) -> Any:
    *others, wanted = rest
    if not wanted[2] or not _is_split(image, [1]):
        return NotImplemented
    for_image, for_weight, _ = op(grad, image, *others, [*wanted[:2], False])
    return for_image, for_weight, grad.sum([0, *range(2, grad.ndim)])


@_decomposes("mean mean.dim")
def _mean(op: Operator, x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    dtype = dtype or x.dtype
    if not _is_split(x, dim) or not (dtype.is_floating_point or dtype.is_complex):
        return NotImplemented
    count = math.prod(x.shape[each] for each in named_dims(dim, x.ndim))
    total = run(torch.ops.aten.sum.dim_IntList, x.to(_precise(dtype)), dim, keepdim)
    return run(torch.ops.aten.div.Tensor, total, count).to(dtype)


@_decomposes("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(
    op: Operator, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    if not _is_split(x, dim) or not x.is_floating_point():
        return NotImplemented
    name, precise = schema(op).name, x.to(_precise(x.dtype))
    count = math.prod(x.shape[each] for each in named_dims(dim, x.ndim))
    mean = _summed_up(precise.mean(dim, keepdim=True), name)
    squares = _summed_up((precise - mean).square().sum(dim, keepdim), name)
    variance = squares / max(count - (1 if correction is None else correction), 0)
    spread = (variance.sqrt() if name.startswith("std") else variance).to(x.dtype)
    return (spread, mean.view(spread.shape).to(x.dtype)) if name.endswith("mean") else spread


def _summed_up(tensor: Any, name: str) -> Any:
    layout = tensor._state.spec.layout.inherited_by(tensor.ndim)
    return relayout(tensor, layout, Cause(name, is_operator=True))


@_decomposes("max min amax amin any any.dim any.dims all all.dim all.dims prod prod.dim_int")
@_decomposes("logsumexp linalg_vector_norm")
def _in_two_stages(op: Operator, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Reduce each piece, and then the ranks' results."""
    arguments, state = bind(op, (x, *args), kwargs), state_of(x)
    layout, dims = state.spec.layout, named_dims(arguments.get("dim"), x.ndim)
    has_empty_pieces = any(size < layout.parts(dim) for dim, size in enumerate(x.shape))
    composes = arguments.get("ord") != 0 and arguments.get("dim") != [] and not x.is_complex()
    if not _is_split(x, dims) or _is_partial(x) or has_empty_pieces or not composes:
        return NotImplemented
    shape = tuple(layout.parts(dim) if dim in dims else size for dim, size in enumerate(x.shape))
    piece, piece_shape = state.read(), layout.piece_shape(shape, state.world.rank)
    if state.world.rank in layout.ranks:
        piece = op(piece, *args, **kwargs).reshape(piece_shape)
    else:
        piece = op(piece.new_ones([1] * x.ndim), *args, **kwargs).new_empty(piece_shape)
    staged = State(
        piece, contiguous_spec(layout, shape, piece.dtype), state.world, state.fingerprint()
    )
    cause = Cause(schema(op).name, is_operator=True)
    if observers:
        report(state.world, Step(cause, [state], [layout], [staged]))
    whole = layout.without_splits(dims)
    return run(op, relayout(wrap(staged), whole, cause), *args, **kwargs)


@_decomposes("_foreach_norm.Scalar")
def _norms(op: Operator, tensors: Any, ord: float = 2, dtype: Any = None) -> Any:
    return [torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors]


@_decomposes("nll_loss_forward nll_loss2d_forward")
def _nll_loss(op: Operator, x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    if reduction != _MEAN or not (_is_split(x) or _is_split(target)):
        return NotImplemented
    total, total_weight = op(x, target, weight, _SUM, ignored)
    total_weight = _summed_up(total_weight, schema(op).name)
    return total / total_weight, total_weight


@_decomposes("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(op: Operator, *args: Any) -> Any:
    """Only a mean reads the total weight."""
    *others, total_weight = args
    if bind(op, args, {})["reduction"] == _MEAN or not _is_partial(total_weight):
        return NotImplemented
    return op(*others, torch.ones_like(total_weight))


@_decomposes("mse_loss smooth_l1_loss huber_loss soft_margin_loss")
@_decomposes("binary_cross_entropy binary_cross_entropy_with_logits")
def _elementwise_loss(op: Operator, *args: Any) -> Any:
    arguments = bind(op, args, {})
    if arguments["reduction"] == _NONE or not any(map(_is_split, args)):
        return NotImplemented
    losses = op(**{**arguments, "reduction": _NONE})
    return losses.mean() if arguments["reduction"] == _MEAN else losses.sum()


@_decomposes("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
@_decomposes("soft_margin_loss_backward binary_cross_entropy_backward")
def _elementwise_loss_backward(op: Operator, grad: Any, x: Any, *rest: Any) -> Any:
    arguments = bind(op, (grad, x, *rest), {})
    if arguments["reduction"] == _NONE or not any(map(_is_split, (x, *rest))):
        return NotImplemented
    grad = grad / x.numel() if arguments["reduction"] == _MEAN else grad
    return op(**{**arguments, "grad_output": grad, "reduction": _NONE})


@_decomposes("native_batch_norm native_batch_norm_backward")
@_decomposes("cudnn_batch_norm cudnn_batch_norm_backward")
def _batch_norm(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """These also write the running statistics without declaring it."""
    return torch_decomposition(op)(*args, **kwargs)


@_decomposes("log_sigmoid_forward log_sigmoid_backward")
def _log_sigmoid(op: Operator, *args: Any) -> Any:
    """The shape of the buffer that these pass on depends on the device."""
    return torch_decomposition(op)(*args) if any(map(_is_split, args)) else NotImplemented
