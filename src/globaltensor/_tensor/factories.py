"""New tensors: local ones, or global ones if a placement and an sbp are given."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._tensor import fingerprint
from globaltensor._tensor.assembly import agree_on_layout
from globaltensor._tensor.calls import adopt
from globaltensor._tensor.operands import tensors_in
from globaltensor._tensor.random import drawing_alike
from globaltensor._tensor.state import State, from_whole
from globaltensor._tensor.tensor import GlobalTensor, Tensor, wrap
from globaltensor._torch_private import without_torch_function
from globaltensor._values.box import Box, extent
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout, SbpArgument, check_split_dims, parse_layout
from globaltensor._values.placement import Placement
from globaltensor._values.spec import spec_of
from globaltensor._world.current import current_world
from globaltensor._world.errors import per_rank
from globaltensor._world.interface import Intent

Size = int | Sequence[int]
Options = dict[str, Any]
# Given the indices of a piece, a meta tensor like the whole and a device, returns the piece.
PieceMaker = Callable[[Box, torch.Tensor, torch.device], torch.Tensor]
_RANDOM = (torch.rand, torch.randn, torch.randint, torch.randperm)


@public("globaltensor.tensor")
def tensor(
    data: Any, *, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return a tensor with a copy of ``data``, which is the whole value."""
    if placement is None and sbp is None:
        return _local(_copy_of, [data], options)
    world, requires_grad = current_world(), options.pop("requires_grad", False)
    with without_torch_function():
        whole = _copy_of(data._whole("tensor") if isinstance(data, Tensor) else data, **options)
        digest = fingerprint.of_data(whole)
        note = f"{whole.dtype} of shape {tuple(whole.shape)}, checksum {digest:08x}"
        layout, notes = agree_on_layout(
            world, Intent("tensor"), lambda: (_layout(placement, sbp, options), note)
        )
        if len(set(notes)) > 1:
            raise ValueError(
                per_rank(
                    "tensor takes the whole value, so data must be the same on every rank.",
                    dict(enumerate(notes)),
                    "To join different local tensors, use tensor(data).to_global(placement, sbp).",
                )
            )
        check_split_dims(layout, whole.shape)
        return _leaf(from_whole(whole, layout, world, digest), requires_grad)


def _copy_of(data: Any, requires_grad: bool = False, **options: Any) -> torch.Tensor:
    if isinstance(data, torch.Tensor):  # for which torch.tensor would warn
        return data.detach().to(**options, copy=True).requires_grad_(requires_grad)
    return torch.tensor(data, requires_grad=requires_grad, **options)


@public("globaltensor.empty")
def empty(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return a tensor whose values are not initialised."""

    def piece(box: Box, like: torch.Tensor, device: torch.device) -> torch.Tensor:
        return like.new_empty(extent(box), device=device)

    return _constant(torch.empty, size, options, placement, sbp, piece)


@public("globaltensor.zeros")
def zeros(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return a tensor of zeros."""
    return _constant(torch.zeros, size, options, placement, sbp, _filled(0))


@public("globaltensor.ones")
def ones(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return a tensor of ones."""
    return _constant(torch.ones, size, options, placement, sbp, _filled(1))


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
    return _constant(torch.full, (size, fill_value), options, placement, sbp, _filled(fill_value))


def _filled(value: complex) -> PieceMaker:
    return lambda box, like, device: like.new_full(extent(box), value, device=device)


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

    return _constant(torch.arange, (start, end, step), options, placement, sbp, piece)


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

    return _constant(torch.linspace, (start, end, steps), options, placement, sbp, piece)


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

    return _constant(torch.eye, (n, n if m is None else m), options, placement, sbp, piece)


@public("globaltensor.rand")
def rand(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return random numbers that are uniform on [0, 1)."""
    return _random(torch.rand, size, options, placement, sbp)


@public("globaltensor.randn")
def randn(
    *size: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return random numbers from the standard normal distribution."""
    return _random(torch.randn, size, options, placement, sbp)


@public("globaltensor.randint")
def randint(
    *args: Size, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return random integers: ``randint(high, size)`` or ``randint(low, high, size)``."""
    return _random(torch.randint, args, options, placement, sbp)


@public("globaltensor.randperm")
def randperm(
    n: int, *, placement: Placement | None = None, sbp: SbpArgument | None = None, **options: Any
) -> Tensor:
    """Return the integers below ``n`` in random order."""
    return _random(torch.randperm, (n,), options, placement, sbp)


def made_whole(make: Any, args: Sequence[Any], options: Options, layout: Layout) -> Tensor:
    """Run a torch factory on every rank, and keep each rank's piece."""
    world = current_world()
    device = piece_device(layout.placement.type, world)
    options = {**options, "device": device}
    requires_grad = options.pop("requires_grad", False)
    with without_torch_function():
        draws = make in _RANDOM
        name = make.__name__
        with (
            drawing_alike(name, device, options.get("generator"))
            if draws
            else nullcontext(0) as seed
        ):
            whole = make(*args, **options).detach()
        check_split_dims(layout, whole.shape)
        has_values = not draws and not name.startswith("empty")
        origin = hash((seed, *whole.shape, fingerprint.of_data(whole) if has_values else 0))
        return _leaf(from_whole(whole, layout, world, origin), requires_grad)


def _random(make: Any, args: Sequence[Any], options: Options, placement: Any, sbp: Any) -> Tensor:
    if placement is None and sbp is None:
        return _local(make, args, options)
    return made_whole(make, args, options, _layout(placement, sbp, options))


def _constant(
    make: Any, args: Sequence[Any], options: Options, placement: Any, sbp: Any, piece_of: PieceMaker
) -> Tensor:
    if placement is None and sbp is None:
        return _local(make, args, options)
    world, layout = current_world(), _layout(placement, sbp, options)
    device = piece_device(layout.placement.type, world)
    with without_torch_function():
        like = make(*args, **{**options, "device": "meta"})
        spec = spec_of(like, layout)
        check_split_dims(layout, spec.shape)
        box = layout.box(spec.shape, world.rank)
        if box is not None and layout.holds_first_term(world.rank):
            piece = piece_of(box, like, device)
        else:
            piece = like.new_zeros(layout.piece_shape(spec.shape, world.rank), device=device)
        origin = fingerprint.of_text(f"{make.__name__} {args} {spec.shape}")
        return _leaf(State(piece, spec, world, origin), like.requires_grad)


def _local(make: Any, args: Sequence[Any], options: Options) -> Tensor:
    return adopt(make(*args, **options), tensors_in(options.values()))  # type: ignore[no-any-return]


def _layout(placement: Any, sbp: Any, options: Options) -> Layout:
    if placement is None or sbp is None:
        raise ValueError("A global tensor needs both placement and sbp, and a local one neither.")
    for name in ("device", "out"):
        if options.get(name) is not None:
            raise ValueError(f"{name} is for local tensors. With a placement, leave it out.")
    return parse_layout(placement, sbp, current_world().size)


def _leaf(state: State, requires_grad: bool) -> GlobalTensor:
    result = wrap(state)
    result.requires_grad_(requires_grad)
    return result
