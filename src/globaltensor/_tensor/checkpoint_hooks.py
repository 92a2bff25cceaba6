"""What ``torch.distributed.checkpoint`` asks of a tensor that is spread over ranks.

Every rank first plans, and may communicate then. Later it is asked only for the pieces that it is
to write or to fill, perhaps by another thread, and nothing tells it when that is over.
"""

from typing import Any

import torch

from globaltensor._ops.conversions import converted
from globaltensor._state import fingerprints
from globaltensor._state.state import Cause, State
from globaltensor._state.wrapper import Wrapper, state_of
from globaltensor._tensor.assembly import check_copies
from globaltensor._torch_private import without_torch_function
from globaltensor._values.box import extent
from globaltensor._world.interface import Intent


def plan_writes(tensor: Wrapper, name: str, _: object) -> list[Any]:
    """Torch itself has only one of the ranks that offer the same chunk write it."""
    # This package takes a second to import, and only a program that has done so gets here.
    from torch.distributed.checkpoint import metadata, planner

    state = state_of(tensor)
    layout, world = state.spec.layout, state.world
    if world.size > 1 and not torch.distributed.is_initialized():
        raise RuntimeError(
            "torch.distributed.checkpoint needs a process group, or the ranks would overwrite each "
            'other\'s pieces. First call torch.distributed.init_process_group("gloo").'
        )
    with without_torch_function():
        state.read()  # a view catches up with its base
        if world.rank in layout.ranks:
            compare_copies(state, name, tuple(sorted(layout.ranks)))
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


def compare_copies(state: State, name: str, ranks: tuple[int, ...]) -> None:
    """A file gets one copy of a broadcast tensor, which must not hide that the others differ."""
    layout = state.spec.layout
    if layout.has_copies:
        intent = Intent("save", f"of {name}", state.fingerprint())
        shared = state.world.share(intent, fingerprints.of_data(state.read()), ranks)
        checksums = dict(zip(ranks, shared, strict=True))
        check_copies(
            layout,
            state.spec.shape,
            {rank: checksums[rank] for rank in layout.ranks},
            f"Nothing was saved, as the broadcast copies of the global tensor {name} differ.",
            "A rank has written to its own piece, through to_local() or the local tensor that it "
            "gave. To keep the first rank's copy, save x.to_local().to_global(x.placement, x.sbp).",
        )


def _own_chunks(state: State) -> list[Any]:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    shape = state.spec.shape
    box = state.spec.layout.box(shape, state.world.rank)
    # Chunks go by where they start, and an empty piece may start where another does.
    if box is None or (not all(box) and all(shape)):
        return []
    starts = torch.Size(part.start for part in box)
    return [ChunkStorageMetadata(starts, torch.Size(extent(box)))]
