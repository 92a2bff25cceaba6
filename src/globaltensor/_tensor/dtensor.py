"""To and from torch's DTensor, whose module is imported late, as that takes a second.

In both kinds of tensor a gradient is that of the whole value, under whatever layout it has. So the
gradient of each conversion is the other one.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from globaltensor._naming import public
from globaltensor._ops.conversions import converted
from globaltensor._state.ledger import Claim, ledger_of
from globaltensor._state.state import Cause
from globaltensor._state.wrapper import state_of, versioned_with
from globaltensor._tensor.adoption import as_gradient
from globaltensor._tensor.assembly import agree_on_layout
from globaltensor._tensor.conversions import (
    check_convertible,
    from_pieces,
    keep_layout_of_gradient,
    needs_grad,
    relayout,
    to_piece,
)
from globaltensor._tensor.requests import are_twins
from globaltensor._tensor.tensor import GlobalTensor, Tensor
from globaltensor._torch_private import (
    dtensor_versioned_with,
    without_torch_function,
)
from globaltensor._values.bounds import piece_shapes
from globaltensor._values.box import Shape, extent
from globaltensor._values.errors import LayoutError
from globaltensor._values.hollow import class_like
from globaltensor._values.layout import Layout, check_split_dims, parse_layout
from globaltensor._values.placement import Placement
from globaltensor._values.sbp import Sbp, broadcast, partial_sum, split, split_dim
from globaltensor._values.spec import contiguous_spec
from globaltensor._world.current import current_world
from globaltensor._world.default_group import ensure_default_group
from globaltensor._world.errors import per_rank, type_name
from globaltensor._world.interface import Intent

_TO, _FROM = Cause("to_dtensor"), Cause("from_dtensor")


@public("globaltensor.to_dtensor")
def to_dtensor(input: Tensor, device_mesh: Any = None) -> torch.Tensor:
    """Return a global tensor as a ``DTensor`` of the same value and layout."""
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(input, GlobalTensor):
        raise TypeError("to_dtensor needs a global tensor. Convert this one with to_global first.")
    if not isinstance(device_mesh, DeviceMesh | None):
        raise TypeError(f"device_mesh must be a DeviceMesh, not {device_mesh!r}.")
    with without_torch_function():
        check_convertible(input)
        own = state_of(input).spec.layout
        mesh = _mesh_for(own.placement) if device_mesh is None else device_mesh
        placement = _placement_of(mesh, input.is_meta)
        tensor = relayout(input, parse_layout(placement, own.sbp, current_world().size), _TO)
        if not needs_grad(tensor):
            return _as_dtensor(tensor, mesh)  # type: ignore[no-any-return]
        keep_layout_of_gradient(tensor)
        return _ToDTensor.apply(tensor, mesh)  # type: ignore[no-any-return]


@public("globaltensor.from_dtensor")
def from_dtensor(input: torch.Tensor) -> Tensor:
    """Return a ``DTensor`` as a global tensor of the same value and layout."""
    from torch.distributed.tensor import DTensor, Replicate

    if not isinstance(input, DTensor):
        raise TypeError(f"from_dtensor needs a DTensor, not {type(input).__name__}.")
    with without_torch_function():
        kept = tuple(Replicate() if _sbp_of(x) is None else x for x in input.placements)
        dtensor = input if kept == input.placements else input.redistribute(placements=kept)
        return _FromDTensor.apply(dtensor) if needs_grad(dtensor) else _as_global(dtensor)


class _ToDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: GlobalTensor, mesh: Any) -> torch.Tensor:
        # Autograd could not follow a write to the result, and refuses one to a view.
        return torch.ops.aten.alias(_as_dtensor(tensor, mesh))  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return from_dtensor(grad.clone()), None  # a leaf may keep the memory, and add to it


class _FromDTensor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtensor: Any) -> torch.Tensor:
        result = _as_global(dtensor)
        ctx.mesh, ctx.result_placement = dtensor.device_mesh, result.placement
        ctx.grad_layout = result._state.spec.layout.summed()
        return torch.ops.aten.alias(result)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        with without_torch_function():
            # As in DTensor's own `redistribute`, the gradient returns in the layout of the input.
            arrived = as_gradient(GlobalTensor, grad, ctx.result_placement)
            own = relayout(arrived, ctx.grad_layout, _FROM, copy=True)
            return to_dtensor(own, ctx.mesh)


def _as_dtensor(tensor: GlobalTensor, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    spec = tensor._state.spec
    layout, tensor = _cut_as_dtensor(spec.layout, spec.shape), tensor.detach()  # type: ignore[assignment]
    tensor = tensor if layout == spec.layout else converted(tensor, layout, _TO)
    piece = to_piece(tensor, copy=False)
    piece.__class__ = class_like(piece, torch.Tensor)
    others = {broadcast: Replicate(), partial_sum: Partial()}
    placements = [others[x] if (dim := split_dim(x)) is None else Shard(dim) for x in layout.sbp]
    # DTensor takes a view of the piece wherever these strides allow one of the whole.
    order = piece.dim_order() if piece.ndim == len(spec.shape) else range(len(spec.shape))
    dense = torch.empty_permuted(spec.shape, list(order), device="meta")
    stride = spec.unusual_geometry[0] or dense.stride()
    result = DTensor.from_local(piece, mesh, placements, shape=dense.shape, stride=stride)
    return dtensor_versioned_with(result, tensor)  # so that autograd notices writes to either


class _Note(NamedTuple):
    """What a rank tells the others of its DTensor."""

    description: str
    fits: bool
    claim: Claim
    serial: int


def _as_global(dtensor: Any) -> GlobalTensor:
    world, shape, twin = current_world(), tuple(dtensor.shape), None
    piece = dtensor.detach().to_local()

    def parse() -> tuple[Layout, _Note]:
        nonlocal twin
        placement = _placement_of(dtensor.device_mesh, dtensor.is_meta)
        layout = parse_layout(placement, list(map(_sbp_of, dtensor.placements)), world.size)
        check_split_dims(layout, shape)
        box = _cut_as_dtensor(layout, shape).box(shape, world.rank)
        fits = box is None or piece.shape == extent(box)
        claim, twin = ledger_of(world).claim(piece, layout)
        return layout, _Note(type_name(dtensor), fits, claim, world.serial)

    layout, notes = agree_on_layout(world, Intent(_FROM.name), parse)
    if len({note.description for note in notes}) > 1 or not all(note.fits for note in notes):
        texts = [
            x.description if x.fits else f"{x.description}, with a piece of another shape"
            for x in notes
        ]
        rule = "from_dtensor needs the same DTensor on every rank, in the pieces of torch.chunk."
        way_out = "If the pieces are uneven, pass shape and stride to DTensor.from_local."
        raise LayoutError(per_rank(rule, dict(enumerate(texts)), way_out))
    world.serial = max(note.serial for note in notes) + 1
    held = _cut_as_dtensor(layout, shape)
    claims = {rank: notes[rank].claim for rank in layout.ranks}
    result = from_pieces(
        GlobalTensor,
        piece,
        contiguous_spec(held, shape, dtensor.dtype),
        world.serial,
        copy=False,
        requires_grad=False,
        held_under=held,
        twin=twin if held == layout and are_twins(layout, shape, claims) else None,
    )
    return versioned_with(result, dtensor) if held == layout else converted(result, layout, _FROM)


def _cut_as_dtensor(layout: Layout, shape: Shape) -> Layout:
    chunked = layout._replace(is_chunked=True)
    is_alike = np.array_equal(piece_shapes(chunked, shape), piece_shapes(layout, shape))
    return layout if is_alike else chunked


def _sbp_of(placement: Any) -> Sbp | None:
    """Return None for what has no SBP, such as a partial maximum or a strided shard."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if type(placement) is Shard:
        return split(placement.dim)
    if type(placement) is Partial and placement.reduce_op == "sum":
        return partial_sum
    return broadcast if type(placement) is Replicate else None


def _placement_of(mesh: Any, is_meta: bool) -> Placement:
    placement = Placement("meta" if is_meta else mesh.device_type, mesh.mesh)
    if not _ascends(placement.ranks):
        raise LayoutError(
            "DTensor's collectives join pieces in the order of the ranks, so the ranks of its mesh "
            f"must ascend along every axis. These do not: {placement.ranks.tolist()}."
        )
    return placement


def _ascends(ranks: Any) -> bool:
    return all((np.diff(ranks, axis=axis) > 0).all() for axis in range(ranks.ndim))


def _mesh_for(placement: Placement) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    kind, ranks = "cuda" if placement.type == "cuda" else "cpu", placement.ranks
    ranks = ranks if _ascends(ranks) else np.sort(ranks, axis=None).reshape(ranks.shape)
    ensure_default_group(kind)
    known = current_world().meshes
    key = torch.distributed.group.WORLD, Placement(kind, ranks)
    if key not in known:
        known[key] = DeviceMesh(kind, torch.from_numpy(ranks))
    return known[key]
