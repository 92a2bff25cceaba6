"""Functions of OneFlow's that torch lacks, or has with fewer arguments."""

from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._tensor.calls import adopt
from globaltensor._tensor.conversions import check_convertible
from globaltensor._tensor.tensor import Tensor
from globaltensor._values.dtypes import is_inexact


@public("globaltensor.matmul")
def matmul(
    input: torch.Tensor,
    other: torch.Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    *,
    out: torch.Tensor | None = None,
) -> Tensor:
    """Return ``alpha`` times the matrix product, for which either factor may be transposed."""
    if alpha != 1 and not is_inexact(input.dtype):
        if alpha != int(alpha):
            raise ValueError(f"A product of {input.dtype} needs a whole alpha, not {alpha}.")
        alpha = int(alpha)
    factors = input.mT if transpose_a else input, other.mT if transpose_b else other
    # With any keyword, even out=None, torch would flatten the batch dimensions.
    product = torch.matmul(*factors) if out is None else torch.matmul(*factors, out=out)
    if alpha != 1:
        product = product * alpha if out is None else product.mul_(alpha)
    return as_ours(product, [out])  # type: ignore[no-any-return]


@public("globaltensor.local_to_global")
def local_to_global(input: torch.Tensor, *args: Any, **options: Any) -> Tensor:
    """Call :meth:`Tensor.local_to_global`, also for a plain tensor."""
    return _with_our_methods(input).local_to_global(*args, **options)


@public("globaltensor.global_to_global")
def global_to_global(input: torch.Tensor, *args: Any, **options: Any) -> Tensor:
    """Call :meth:`Tensor.global_to_global`."""
    return _with_our_methods(input).global_to_global(*args, **options)


def as_ours(result: Any, given: list[Any]) -> Any:
    """Return what a function of torch's returned, with our class in place of the plain one."""
    result = adopt(Tensor, result, given)
    return result.as_subclass(Tensor) if type(result) is torch.Tensor else result


def _with_our_methods(input: Any) -> Tensor:
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"This converts one tensor, not a {type(input).__name__}. Use to_global.")
    check_convertible(input)
    return input if isinstance(input, Tensor) else input.as_subclass(Tensor)
