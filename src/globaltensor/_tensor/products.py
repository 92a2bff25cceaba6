"""``matmul`` and ``linear`` with batch dimensions.

Torch flattens those dimensions before it dispatches, which would gather a tensor that is split
unevenly, or by heads. So the product runs on the tensors as they are, under every layout. Each
function returns NotImplemented when there is nothing to flatten, or torch should raise its error.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from globaltensor._ops.dispatch import run
from globaltensor._rules.tables.products import matmul as matmul_operator
from globaltensor._state.wrapper import Wrapper
from globaltensor._tensor.conversions import needs_grad
from globaltensor._tensor.flat_products import Terms, as_flat_product
from globaltensor._torch_private import without_torch_function, write_count

_BATCH = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def matmul(input: Any = None, other: Any = None, **options: Any) -> Any:
    if getattr(input, "ndim", 0) <= 2 and getattr(other, "ndim", 0) <= 2:
        return NotImplemented
    if options or not (isinstance(input, Wrapper) and isinstance(other, Wrapper)):
        return NotImplemented
    of_a, of_b = input.shape, other.shape
    batches = len(of_a[:-2]), len(of_b[:-2])
    if not (of_a and of_b) or max(batches) > len(_BATCH) or of_a[-1] != of_b[-2:][0]:
        return NotImplemented
    a, b = autocast(input), autocast(other)
    pairs = zip(of_a[-3::-1], of_b[-3::-1], strict=False)
    if a.dtype != b.dtype or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return NotImplemented
    first, second, both = (_BATCH[len(_BATCH) - count :] for count in (*batches, max(batches)))
    m, n = "m" * (len(of_a) > 1), "n" * (len(of_b) > 1)  # a vector has no rows or no columns
    return contract(a, b, (f"{first}{m}k", f"{second}k{n}", both + m + n))


def linear(input: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
    tensors = [input, weight] if bias is None else [input, weight, bias]
    if options or not all(isinstance(x, Wrapper) for x in tensors):
        return NotImplemented
    if not 2 <= input.ndim <= len(_BATCH) or weight.ndim != 2 or input.size(-1) != weight.size(1):
        return NotImplemented
    shares_cast = not weight._state.spec.layout.is_whole and needs_grad(input) and not input.is_leaf
    x = _autocast_once(input) if shares_cast else input
    if x.ndim == 2:
        return NotImplemented if x is input else torch.nn.functional.linear(x, weight, bias)
    x, w, *added = tensors = list(map(autocast, [x, *tensors[1:]]))
    if any(each.dtype != x.dtype for each in tensors):
        return NotImplemented
    if bias is not None and bias.shape != w.shape[:1]:
        check_broadcasts(bias, (*x.shape[:-1], len(w)))
    batch = _BATCH[: x.ndim - 1]
    return _Product.apply(x, w, next(iter(added), None), (f"{batch}k", "nk", f"{batch}n"), True)


def contract(a: Wrapper, b: Wrapper, terms: Terms) -> Any:
    """Multiply factors of one dtype. Each letter must be in at least two of the terms."""
    return _Product.apply(a, b, None, terms, False)


def by_route(route: Callable[..., Any], function: Callable[..., Any], *args: Any) -> Any:
    """Call torch's function if its route leaves the call to torch."""
    result = route(*args)
    return function(*args) if result is NotImplemented else result


def check_broadcasts(addend: torch.Tensor, shape: Sequence[int]) -> None:
    """Torch adds a bias or a mask in place, so it refuses one that would enlarge the product."""
    if torch.broadcast_shapes(addend.shape, shape) != tuple(shape):
        raise RuntimeError(
            f"A bias or mask of shape {tuple(addend.shape)} does not broadcast to the shape of the "
            f"product, {tuple(shape)}."
        )


def autocast(x: Wrapper) -> Any:
    """Cast an operand of a product as ``torch.autocast`` would."""
    spec = x._state.spec
    kind, dtype = spec.layout.placement.type, spec.dtype
    is_eligible = dtype.is_floating_point and dtype != torch.float64 and kind != "meta"
    if is_eligible and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _autocast_once(x: Wrapper) -> Any:
    """Split layers that read one tensor share its cast, where their partial gradients then meet."""
    kind = x._state.spec.layout.placement.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return x
    key = (
        x._state,
        x._state.root().writes,
        write_count(x),
        torch.get_autocast_dtype(kind),
        x.grad_fn,
    )
    known, cast = getattr(x, "_last_cast", (None, None))
    if known != key and (cast := autocast(x)) is not x:
        x._last_cast = key, cast
    return cast


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, bias: Any, terms: Terms, is_layer: bool) -> Any:
        ctx.terms, ctx.result_placement = terms, a._state.spec.layout.placement
        wants_a, wants_b, *_ = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.save_for_forward(a, b)
        if is_layer:
            multiply = partial(run, torch.ops.aten.linear.default, a, b, bias)
        else:
            multiply = partial(run, matmul_operator, a, b, "{},{}->{}".format(*terms))
        return as_flat_product(multiply, a, b, bias, terms)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        (a, b), (of_a, of_b, of_result) = ctx.saved_tensors, ctx.terms
        with without_torch_function():
            a, b = (x if x is None else x.conj() for x in (a, b))
        for_a = None if b is None else _product(grad, b, (of_result, of_b, of_a))
        for_b = None if a is None else _product(grad, a, (of_result, of_a, of_b))
        # Autograd sums a gradient over the dimensions along which its tensor was broadcast.
        return for_a, for_b, grad if ctx.needs_input_grad[2] else None, None, None

    @staticmethod
    def jvp(ctx: Any, for_a: Any, for_b: Any, for_bias: Any, *_: Any) -> Any:
        a, b = ctx.saved_tensors
        tangent = _product(for_a, b, ctx.terms) + _product(a, for_b, ctx.terms)
        return tangent if for_bias is None else tangent + for_bias


def _product(a: Any, b: Any, terms: Terms) -> Any:
    if not (isinstance(a, Wrapper) and isinstance(b, Wrapper)):  # autograd makes plain zeros
        return matmul_operator(a, b, "{},{}->{}".format(*terms))
    return contract(a, b, terms)
