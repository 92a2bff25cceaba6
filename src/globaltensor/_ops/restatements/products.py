"""Where a product is a partial sum, every rank would add the bias. So it is added afterwards."""

from typing import Any

import torch

from globaltensor._ops.registry import restates
from globaltensor._ops.restatements.operands import Named, is_inexact, is_partial, is_split
from globaltensor._ops.restatements.precision import rounding_once
from globaltensor._state.wrapper import Wrapper
from globaltensor._torch_private import Operator

aten = torch.ops.aten


def _is_partial_product(a: Any, b: Any, summed_dim_of_b: int) -> bool:
    is_sum_split = is_split(a, [-1]) or is_split(b, [summed_dim_of_b])
    return is_sum_split or is_partial(a) or is_partial(b)


def _adds_to_partial_product(call: Named) -> bool:
    bias, a, b, *_ = call.values()
    # For integers, torch truncates `alpha` and `beta`. If `alpha` is 0, it may skip the product.
    is_plain = bias.dtype == a.dtype and is_inexact(a.dtype) and call["alpha"] != 0
    has_real_factors = call["alpha"].imag == call["beta"].imag == 0
    return _is_partial_product(a, b, -2) and is_plain and (has_real_factors or a.is_complex())


@restates(
    aten.addmm.default, aten.addmv.default, aten.baddbmm.default, when=_adds_to_partial_product
)
def _multiply_then_add(
    op: Operator, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1
) -> Any:
    # A factor may be a bool, or complex with no imaginary part, which `add` and `mul` treat apart.
    beta, alpha = (x if x.imag else float(x.real) for x in (beta, alpha))
    if beta == 0:  # which is a plain product, and may stay partial
        return _scaled_product(a, b, alpha)
    return _add_to_product(op, bias, a, b, beta, alpha)


def _scaled_product(a: Any, b: Any, alpha: Any) -> Any:
    product = torch.matmul(a, b)
    return product if alpha == 1 else product * alpha


@rounding_once
def _add_to_product(op: Operator, bias: Any, a: Any, b: Any, beta: Any, alpha: Any) -> Any:
    product = _scaled_product(a, b, alpha)
    bias = bias.expand(product.shape) if bias.shape != product.shape[-1:] else bias
    return torch.add(product, bias, alpha=beta)


def _has_unfit_bias(call: Named) -> bool:
    x, weight, bias = call.values()
    if not isinstance(bias, Wrapper) or not isinstance(weight, Wrapper):
        return bias is not None
    follows_weight = bias.ndim == 1 and bias._state.spec.layout == weight._state.spec.layout
    return not follows_weight or _is_partial_product(x, weight, -1)


@restates(aten.linear.default, when=_has_unfit_bias)
@rounding_once
def _linear_then_add(op: Operator, x: Any, weight: Any, bias: Any) -> Any:
    return op(x, weight) + bias


@restates(
    aten.convolution.default,
    when=lambda call: call["bias"] is not None and is_split(call["input"], [1]),
)
@rounding_once
def _convolve_then_add(op: Operator, image: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    return op(image, weight, None, *geometry) + bias.view(-1, *[1] * (weight.ndim - 2))


@restates(
    aten.convolution_backward.default,
    when=lambda call: call["output_mask"][2] and is_split(call["input"], [1]),
)
def _gradient_of_bias_apart(op: Operator, grad: Any, image: Any, *rest: Any) -> Any:
    *others, wanted = rest
    for_image, for_weight, _ = op(grad, image, *others, [*wanted[:2], False])
    return for_image, for_weight, grad.sum([0, *range(2, grad.ndim)])
