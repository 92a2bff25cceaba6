"""What ``torch.distributed.checkpoint`` asks of a tensor that is spread over ranks.

Every rank first plans, and may communicate then. Later it is asked only for the pieces that it is
to write or to fill, perhaps by another thread, and nothing tells it when that is over.
"""

from typing import Any

import torch

from globaltensor._ops.conversions import converted
from globaltensor._state.state import Cause, State
from globaltensor._state.wrapper import Wrapper, state_of
from globaltensor._torch_private import ranks_saving_together, without_torch_function
from globaltensor._values.box import extent
from globaltensor._world.errors import name_ranks


def plan_writes(tensor: Wrapper, name: str, _: object) -> list[Any]:
    """Torch itself has only one of the ranks that offer the same chunk write it."""
    # This package takes a second to import, and only a program that has done so gets here.
    from torch.distributed.checkpoint import metadata, planner

    state = state_of(tensor)
    layout, world = state.spec.layout, state.world
    if others := set(layout.ranks) - set(ranks_saving_together() or [world.rank]):
        raise RuntimeError(
            f"{name} is also on {name_ranks(others)}, and the checkpoint would lack those pieces. "
            "All ranks must save together: call torch.distributed.init_process_group first, and "
            "leave out no_dist, use_collectives and process_group."
        )
    with without_torch_function():
        state.read()  # a view catches up with its base
        tensor._sum_to_save = None
        if layout.partial_axes:
            summed = converted(tensor, layout.summed(), Cause("checkpoint"))
            tensor._sum_to_save = summed._state.piece
    properties, size = metadata.TensorProperties(state.spec.dtype), torch.Size(state.spec.shape)
    return [
        planner.WriteItem(
            metadata.MetadataIndex(name, chunk.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(chunk, properties, size),
        )
        for chunk in _own_chunks(state)
    ]


def plan_reads(tensor: Wrapper) -> list[Any]:
    state = state_of(tensor)
    state.check_writable()
    if state.mirror is not None or state.spec.may_overlap:
        raise RuntimeError(
            "A checkpoint cannot be loaded into this view of a global tensor, as its base would "
            "not change with it. Load into a clone(), and copy_ that into the view."
        )
    # The load may yet fail on some ranks, and their fingerprints must still agree afterwards.
    state.note_write(state.root().fingerprint())
    with without_torch_function():
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    tensor._sum_to_save = None
    return _own_chunks(state)


def piece_for_checkpoint(tensor: Wrapper, index: object) -> torch.Tensor:
    state = tensor._state
    if tensor._sum_to_save is not None:
        return tensor._sum_to_save
    if state.spec.layout.holds_first_term(state.world.rank):
        return state.piece
    return torch.empty_like(state.piece.zero_())  # what is read for a later term is dropped


def _own_chunks(state: State) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    shape = state.spec.shape
    box = state.spec.layout.box(shape, state.world.rank)
    # Chunks go by where they start, and an empty piece may start where another does.
    if box is None or (not all(box) and all(shape)):
        return []
    starts = torch.Size(part.start for part in box)
    return [ChunkStorageMetadata(starts, torch.Size(extent(box)))]
