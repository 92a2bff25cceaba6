"""Checks that the ranks agree on a layout, and that their local tensors fit it."""

import reprlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch

from globaltensor._tensor.conversions import check_convertible, needs_grad
from globaltensor._values.box import Shape
from globaltensor._values.errors import LayoutError
from globaltensor._values.layout import Layout, check_split_dims
from globaltensor._values.placement import position
from globaltensor._values.sbp import partial_sum, split_dim
from globaltensor._values.spec import Spec, check_dense, contiguous_spec
from globaltensor._world.errors import per_rank
from globaltensor._world.interface import Intent, World

Note = TypeVar("Note")


class Offer(NamedTuple):
    """One rank's local tensor, without its data."""

    shape: Shape
    dtype: str
    requires_grad: bool
    is_weight: bool
    serial: int

    def spec(self, layout: Layout) -> Spec:
        return contiguous_spec(layout, self.shape, dtype_named(self.dtype), self.is_weight)


def offer_of(local: torch.Tensor, layout: Layout, world: World) -> Offer:
    check_dense(local)
    check_convertible(local)
    if local.is_meta and layout.placement.type != "meta" and world.rank in layout.ranks:
        raise LayoutError('A tensor on "meta" has no data, so it needs a "meta" placement.')
    if world.is_dry and not local.numel() and world.rank not in layout.ranks:
        raise LayoutError(
            "A dry run has only rank 0, whose local tensor stands for those of all ranks, and it "
            "is empty. Pass a tensor of the right shape also outside the placement."
        )
    is_weight = isinstance(local, torch.nn.Parameter)
    return Offer(tuple(local.shape), str(local.dtype), needs_grad(local), is_weight, world.serial)


def agree_on_layout(
    world: World, intent: Intent, parse: Callable[[], tuple[Layout, Note]]
) -> tuple[Layout, tuple[Note, ...]]:
    """Return the layout and each rank's note. If ``parse`` raises on one rank, all ranks raise."""
    try:
        layout, note = parse()
        mine: tuple[str, str, Note | None] = "", str(layout), note
    except (TypeError, ValueError) as error:
        mine = "TypeError" if isinstance(error, TypeError) else "ValueError", str(error), None
    errors, texts, notes = zip(*world.share(intent, mine), strict=True)
    kind = TypeError if "TypeError" in errors else LayoutError
    if len(set(texts)) > 1:
        rule = f"{intent.action} needs the same valid placement and sbp on every rank."
        raise kind(
            per_rank(rule, dict(enumerate(texts)), "Pass arguments that do not vary by rank.")
        )
    if errors[0]:
        raise kind(texts[0])
    return layout, notes


@lru_cache(maxsize=8)
def assemble(action: str, layout: Layout, offers: tuple[Offer, ...]) -> Offer:
    """Return the global tensor that the ranks' local ones make up."""
    inside = {rank: offers[rank] for rank in layout.ranks}
    dtypes = {rank: f"dtype {offer.dtype}" for rank, offer in inside.items()}
    if len(set(dtypes.values())) > 1:
        rule = f"{action} needs the same dtype on every rank of the placement."
        raise LayoutError(per_rank(rule, dtypes, "Cast them to one dtype first, with x.to(dtype)."))
    return Offer(
        _whole_shape(action, layout, {rank: offer.shape for rank, offer in inside.items()}),
        offers[layout.ranks[0]].dtype,
        any(offer.requires_grad for offer in inside.values()),
        offers[layout.ranks[0]].is_weight,
        max(offer.serial for offer in offers),
    )


def copies_agree(layout: Layout, shape: Shape, checksums: Mapping[int, int]) -> bool:
    """Return whether those of these ranks that hold the same part have the same data."""
    parts = {
        rank: (layout.box(shape, rank), layout.index_along(partial_sum, rank)) for rank in checksums
    }
    return len({(parts[rank], checksums[rank]) for rank in checksums}) == len(set(parts.values()))


def check_copies(
    layout: Layout, shape: Shape, checksums: Mapping[int, int], rule: str, way_out: str
) -> None:
    if not copies_agree(layout, shape, checksums):
        texts = {rank: f"checksum {value:08x}" for rank, value in checksums.items()}
        raise LayoutError(per_rank(rule, texts, way_out))


def assume_equal(layout: Layout, offer: Offer) -> Offer:
    """Return the global tensor that results if every rank's local one is like ``offer``."""
    check_split_dims(layout, offer.shape)
    return offer._replace(
        shape=tuple(size * layout.parts(dim) for dim, size in enumerate(offer.shape))
    )


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def _whole_shape(action: str, layout: Layout, shapes: Mapping[int, Shape]) -> Shape:
    def refuse(rule: str, way_out: str) -> LayoutError:
        values = {rank: f"shape {shape}" for rank, shape in shapes.items()}
        return LayoutError(per_rank(f"{action} to {layout} needs {rule}.", values, way_out))

    first = shapes[layout.ranks[0]]
    if any(len(shape) != len(first) for shape in shapes.values()):
        raise refuse("local shapes of the same length", "Reshape them to one number of dimensions.")
    check_split_dims(layout, first)
    whole = tuple(_whole_size(layout, shapes, dim) for dim in range(len(first)))
    for dim in range(len(first)):
        wanted = {rank: layout.piece_shape(whole, rank)[dim] for rank in shapes}
        if all(shapes[rank][dim] == size for rank, size in wanted.items()):
            continue
        if layout.parts(dim) == 1:
            raise refuse(
                f"local shapes that match in every dimension that is not split; {dim} differs",
                f"To join the pieces along it, use sbp.split({dim}).",
            )
        raise refuse(
            f"balanced pieces, the larger ones first; dimension {dim} is not balanced",
            f"Give the ranks {reprlib.repr(list(wanted.values()))} of its {whole[dim]} items, as "
            "torch.tensor_split does.",
        )
    return whole


def _whole_size(layout: Layout, shapes: Mapping[int, Shape], dim: int) -> int:
    """Add up the pieces along ``dim``, where the index on every other axis of the grid is 0."""
    others = [axis for axis, sbp in enumerate(layout.sbp) if split_dim(sbp) != dim]
    return sum(
        shape[dim]
        for rank, shape in shapes.items()
        if not any((position(layout.placement, rank) or ())[axis] for axis in others)
    )
