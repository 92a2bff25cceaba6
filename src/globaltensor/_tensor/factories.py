"""New tensors: local ones, or global ones if a placement and an sbp are given."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._tensor.calls import adopt
from globaltensor._tensor.creation import (
    Options,
    PieceMaker,
    copy_of,
    filled,
    made_global,
    uninitialised,
)
from globaltensor._tensor.templates import made_like
from globaltensor._tensor.tensor import GlobalTensor, Tensor
from globaltensor._torch_private import device_constructors
from globaltensor._values.arguments import operands, tensors_in
from globaltensor._values.box import Box, extent
from globaltensor._values.layout import SbpArgument
from globaltensor._values.placement import Placement

Size = int | Sequence[int]
_SHORT_SEQUENCE = 32768


@public("globaltensor.tensor")
def tensor(
    data: Any, *, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return a tensor with a copy of ``data``, which is the whole value."""
    return _made(copy_of, [data], options, placement, sbp)


@public("globaltensor.empty")
def empty(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return a tensor whose values are not initialised."""
    return _made(torch.empty, size, options, placement, sbp, uninitialised)


@public("globaltensor.zeros")
def zeros(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return a tensor of zeros."""
    return _made(torch.zeros, size, options, placement, sbp, filled(0))


@public("globaltensor.ones")
def ones(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return a tensor of ones."""
    return _made(torch.ones, size, options, placement, sbp, filled(1))


@public("globaltensor.full")
def full(
    size: Sequence[int],
    fill_value: complex,
    *,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    **options: Any,
) -> Tensor:
    """Return a tensor in which every element is ``fill_value``."""
    return _made(torch.full, (size, fill_value), options, placement, sbp, filled(fill_value))


@public("globaltensor.arange")
def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    **options: Any,
) -> Tensor:
    """Return the numbers from ``start`` up to ``end``, which is left out, ``step`` apart."""
    start, end = (0, start) if end is None else (start, end)

    def piece(box: Box, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        indices = torch.arange(box[0].start, box[0].stop, device=device)
        if like.is_floating_point():
            return indices.double().mul_(step).add_(start).to(like.dtype)
        return indices.mul_(int(step)).add_(int(start)).to(like.dtype)

    args = start, end, step
    return _made(torch.arange, args, options, placement, sbp, _as_torch(torch.arange, args, piece))


@public("globaltensor.linspace")
def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    **options: Any,
) -> Tensor:
    """Return ``steps`` evenly spaced numbers from ``start`` to ``end``."""

    def piece(box: Box, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        first, last = (
            (start, end)
            if like.is_floating_point() or like.is_complex()
            else (int(start), int(end))
        )
        step = (last - first) / max(steps - 1, 1)
        at = torch.arange(box[0].start, box[0].stop, dtype=torch.float64, device=device)
        # Each half counts from its own end, so that both ends are exact.
        is_early = at < max(steps // 2, 1)
        return torch.where(is_early, first + step * at, last - step * (steps - 1 - at)).to(
            like.dtype
        )

    args, make = (start, end, steps), torch.linspace
    return _made(make, args, options, placement, sbp, _as_torch(make, args, piece))


def _as_torch(make: Any, args: Sequence[Any], by_formula: PieceMaker) -> PieceMaker:
    """Only torch itself knows how it rounds a sequence, so a short one is cut from torch's."""

    def piece(box: Box, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        if like.numel() > _SHORT_SEQUENCE:
            return by_formula(box, like, device)
        whole: torch.Tensor = make(*args, dtype=like.dtype, device=device)
        return whole[box[0].start : box[0].stop].clone()

    return piece


@public("globaltensor.eye")
def eye(
    n: int,
    m: int | None = None,
    *,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
    **options: Any,
) -> Tensor:
    """Return a matrix with ones on the diagonal and zeros elsewhere."""

    def piece(box: Box, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        result = like.new_zeros(extent(box), device=device)
        result.diagonal(box[0].start - box[1].start).fill_(1)
        return result

    return _made(torch.eye, (n, n if m is None else m), options, placement, sbp, piece)


@public("globaltensor.rand")
def rand(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return random numbers that are uniform on [0, 1)."""
    return _made(torch.rand, size, options, placement, sbp)


@public("globaltensor.randn")
def randn(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return random numbers from the standard normal distribution."""
    return _made(torch.randn, size, options, placement, sbp)


@public("globaltensor.randint")
def randint(
    *args: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return random integers: ``randint(high, size)`` or ``randint(low, high, size)``."""
    return _made(torch.randint, args, options, placement, sbp)


@public("globaltensor.randperm")
def randperm(
    n: int, *, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return the integers below ``n`` in random order."""
    return _made(torch.randperm, (n,), options, placement, sbp)


def taking_layout(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let any other factory of torch's take ``placement`` and ``sbp`` too."""

    def from_template(input: Any, *args: Any, **options: Any) -> Any:
        return made_like(GlobalTensor, function, input, args, options)

    def from_numbers(*args: Any, placement: Any = None, sbp: Any = None, **options: Any) -> Any:
        if (placement is not None or sbp is not None) and operands(args, options):
            raise TypeError(
                f"With a placement, {function.__name__} takes numbers and no tensors. Leave the "
                "layout out, and convert the tensors or the result with to_global."
            )
        if function is torch.normal:
            args, options = _with_size_as_tuple(args, options)
        return _made(function, args, options, placement, sbp)

    if function.__name__.endswith("_like"):
        return wraps(function)(from_template)
    is_factory = function in device_constructors() or function is torch.normal
    # These two may return their argument, so they are conversions.
    is_factory &= function not in (torch.as_tensor, torch.asarray)
    return wraps(function)(from_numbers) if is_factory else function


def _with_size_as_tuple(args: tuple[Any, ...], options: Options) -> tuple[tuple[Any, ...], Options]:
    """OneFlow's ``normal`` takes one integer for a size too."""
    if len(args) == 3 and isinstance(args[2], int):
        return (*args[:2], args[2:]), options
    size = options.get("size")
    return args, {**options, "size": (size,)} if isinstance(size, int) else options


def _made(
    make: Any,
    args: Sequence[Any],
    options: Options,
    placement: Any,
    sbp: Any,
    piece_of: PieceMaker | None = None,
) -> Tensor:
    if placement is None and sbp is None:
        return adopt(Tensor, make(*args, **options), tensors_in(options.values()))  # type: ignore[no-any-return]
    return made_global(GlobalTensor, make, args, options, placement, sbp, piece_of)
