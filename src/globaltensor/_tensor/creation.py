"""How the factories make a global tensor: piece by piece, or whole on every rank."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from globaltensor._ops.random import drawing_alike
from globaltensor._state import fingerprints, known
from globaltensor._state.state import Cause, State, from_whole
from globaltensor._state.wrapper import AnyWrapper, Wrapper, state_of, wrap
from globaltensor._tensor.assembly import agree_on_layout
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._torch_private import without_torch_function
from globaltensor._values.box import Box, extent
from globaltensor._values.device import piece_device
from globaltensor._values.errors import LayoutError
from globaltensor._values.layout import Layout, check_split_dims, parse_layout
from globaltensor._values.spec import spec_of
from globaltensor._world.current import current_world
from globaltensor._world.errors import per_rank
from globaltensor._world.interface import Intent

Options = dict[str, Any]
# Given the indices of a piece, a meta tensor like the whole and a device, returns the piece.
PieceMaker = Callable[[Box, torch.Tensor, torch.device], torch.Tensor]


@seen_by_modes
def made_global(
    cls: type[AnyWrapper],
    make: Any,
    args: Sequence[Any],
    options: Options,
    placement: Any,
    sbp: Any,
    piece_of: PieceMaker | None = None,
    is_default_sbp: bool = False,
) -> AnyWrapper:
    """Return the global tensor whose value is ``make(*args, **options)``."""
    with without_torch_function():
        if make is copy_of:
            return _from_data(cls, args[0], options, placement, sbp, is_default_sbp)
        layout = _layout(placement, sbp, options)
        if piece_of is None:
            return made_whole(cls, make, args, options, layout, is_default_sbp)
        return _made_in_pieces(cls, make, args, options, layout, is_default_sbp, piece_of)


def copy_of(data: Any, requires_grad: bool = False, **options: Any) -> torch.Tensor:
    if isinstance(data, torch.Tensor):  # for which torch.tensor would warn
        return data.detach().to(**options, copy=True).requires_grad_(requires_grad)
    return torch.tensor(data, requires_grad=requires_grad, **options)


def uninitialised(box: Box, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return like.new_empty(extent(box), device=device)


def filled(value: complex) -> PieceMaker:
    return lambda box, like, device: like.new_full(extent(box), value, device=device)


def made_whole(
    cls: type[AnyWrapper],
    make: Any,
    args: Sequence[Any],
    options: Options,
    layout: Layout,
    is_default_sbp: bool,
) -> AnyWrapper:
    """Run a torch factory on every rank, and keep each rank's piece."""
    world, name = current_world(), make.__name__
    draws = name.startswith(("rand", "normal"))
    device = piece_device(layout.placement.type, world)
    intent = Intent(name, f"with {list(args)} {_shared(options) or ''}".rstrip() if draws else "")
    drawing = drawing_alike(intent, layout.ranks, device, options.get("generator"))
    with without_torch_function():
        with drawing if draws else nullcontext(0) as seed:
            made = make(*args, **{**options, "device": device})
        whole = made.detach()
        layout = _fitted(layout, is_default_sbp, whole.shape)
        has_values = not draws and not name.startswith("empty")
        of_values = fingerprints.of_data(whole) if has_values else seed
        fingerprint = fingerprints.combine(of_values, *whole.shape)
        return _leaf(cls, from_whole(whole, layout, world, fingerprint), made.requires_grad)


def _made_in_pieces(
    cls: type[AnyWrapper],
    make: Any,
    args: Sequence[Any],
    options: Options,
    layout: Layout,
    is_default_sbp: bool,
    piece_of: PieceMaker,
) -> AnyWrapper:
    world = current_world()
    device = piece_device(layout.placement.type, world)
    like = make(*args, **{**options, "device": "meta"})
    layout = _fitted(layout, is_default_sbp, like.shape)
    spec = spec_of(like, layout)
    if (box := layout.box_kept(spec.shape, world.rank)) is not None:
        piece = piece_of(box, like, device)
    else:
        piece = like.new_zeros(layout.piece_shape(spec.shape, world.rank), device=device)
    fingerprint = fingerprints.of_text(f"{make.__name__} {args} {_shared(options)} {spec.shape}")
    state = State(piece, spec, world, fingerprint)
    if world.is_dry:
        known.remember(state, make(*args, **{**options, "device": device}).detach())
    return _leaf(cls, state, like.requires_grad)


def _from_data(
    cls: type[AnyWrapper],
    data: Any,
    options: Options,
    placement: Any,
    sbp: Any,
    is_default_sbp: bool,
) -> AnyWrapper:
    world = current_world()
    data = state_of(data).gather(Cause("tensor")) if isinstance(data, Wrapper) else data
    made = copy_of(data, **{name: value for name, value in options.items() if name != "device"})
    whole, of_values = made.detach(), fingerprints.of_data(made)
    note = f"{whole.dtype} of shape {tuple(whole.shape)}, checksum {of_values:08x}"
    layout, notes = agree_on_layout(
        world, Intent("tensor"), lambda: (_layout(placement, sbp, options), note)
    )
    if len(set(notes)) > 1:
        raise LayoutError(
            per_rank(
                "tensor takes the whole value, so data must be the same on every rank.",
                dict(enumerate(notes)),
                "To join different local tensors, use tensor(data).to_global(placement, sbp).",
            )
        )
    layout = _fitted(layout, is_default_sbp, whole.shape)
    fingerprint = fingerprints.combine(of_values, *whole.shape)
    return _leaf(cls, from_whole(whole, layout, world, fingerprint), made.requires_grad)


def _layout(placement: Any, sbp: Any, options: Options) -> Layout:
    if placement is None or sbp is None:
        raise LayoutError("A global tensor needs both placement and sbp, and a local one neither.")
    for name in ("device", "out"):
        if options.get(name) is not None:
            raise LayoutError(f"{name} is for local tensors. With a placement, leave it out.")
    return parse_layout(placement, sbp, current_world().size)


def _fitted(layout: Layout, is_default_sbp: bool, shape: torch.Size) -> Layout:
    """A split of a dimension that the tensor lacks is an error only if the user asked for it."""
    layout = layout.without_splits_beyond(len(shape)) if is_default_sbp else layout
    check_split_dims(layout, shape)
    return layout


def _shared(options: Options) -> Options:
    """Return those that must not vary by rank."""
    return {name: options[name] for name in sorted(options.keys() - {"generator", "device"})}


def _leaf(cls: type[AnyWrapper], state: State, requires_grad: bool) -> AnyWrapper:
    state.announce_memory(state.piece, state.spec)
    result = wrap(cls, state)
    result.requires_grad_(requires_grad)
    return result
