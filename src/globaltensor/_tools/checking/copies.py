"""Bringing a tensor's value to every rank, without trusting that its copies agree."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

from globaltensor._state import fingerprints
from globaltensor._state.state import Cause, State
from globaltensor._state.wrapper import state_of
from globaltensor._tensor.assembly import dtype_named
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._values.layout import Layout, replicated
from globaltensor._values.placement import Placement, grid_shape
from globaltensor._values.sbp import broadcast
from globaltensor._values.spec import Spec, contiguous_spec
from globaltensor._world.current import current_world
from globaltensor._world.errors import per_rank
from globaltensor._world.interface import Intent

Note = TypeVar("Note")
# Each distinct whole value, under the ranks that hold it. There is one if all is well.
Copies = dict[tuple[int, ...], torch.Tensor]
CAUSE = Cause("check")


def share(note: Note) -> tuple[Note, ...]:
    return current_world().share(Intent("check"), note)


def same_on_all_ranks(duty: str, names: Sequence[str]) -> None:
    lists = share(tuple(names))
    if len(set(lists)) > 1:
        common = set.intersection(*map(set, lists))
        extra = [", ".join(x for x in own if x not in common) for own in lists]
        values = {rank: text or "nothing more" for rank, text in enumerate(extra)}
        rule = f"check needs every rank to {duty}, in the same order. Not all of them have:"
        raise ValueError(per_rank(rule, values, "Keep what depends on the rank inside the code."))


def copies_of(tensor: torch.Tensor) -> Copies:
    """A local tensor counts as broadcast over the ranks on which it is not empty."""
    if not isinstance(tensor, GlobalTensor):
        copies = _local_copies(tensor)
        return {ranks: x for ranks, x in copies.items() if x.numel()} or copies
    state = state_of(tensor)
    piece = state.read()
    data_fingerprints = share(fingerprints.of_data(piece))
    alike: dict[tuple[int, ...], list[Layout]] = {}
    for replica in _replicas(state.spec.layout):
        alike.setdefault(tuple(data_fingerprints[rank] for rank in replica.ranks), []).append(
            replica
        )
    return {
        tuple(rank for replica in group for rank in replica.ranks): _gathered(
            piece, state.spec.on(group[0]), state.fingerprint()
        )
        for group in alike.values()
    }


def gradient_copies(source: torch.Tensor, gradient: torch.Tensor | None) -> Copies | None:
    """For a local source, each rank has a term of the gradient."""
    has_one = share(gradient is not None)
    if not any(has_one):
        return None
    gradient = torch.zeros_like(source) if gradient is None else gradient
    if isinstance(source, GlobalTensor):
        return copies_of(gradient)
    terms = [len(ranks) * term for ranks, term in _local_copies(gradient).items()]
    fitting = [term for term in terms if term.shape == terms[0].shape]  # else it is not compared
    return {tuple(range(len(has_one))): torch.stack(fitting).sum(0)}


def _replicas(layout: Layout) -> list[Layout]:
    """Return the smallest parts of the grid that each hold the whole value."""
    axes = zip(layout.sbp, grid_shape(layout.placement), strict=True)
    counts = [size if sbp == broadcast else 1 for sbp, size in axes]
    grids = [layout.placement.ranks]
    for axis, count in enumerate(counts):
        grids = [part for grid in grids for part in np.split(grid, count, axis)]
    return [Layout(Placement(layout.placement.type, grid), layout.sbp) for grid in grids]


def _local_copies(tensor: torch.Tensor) -> Copies:
    piece = tensor.detach().resolve_conj().resolve_neg().cpu()
    notes = share((tuple(piece.shape), str(piece.dtype), fingerprints.of_data(piece)))
    copies = {}
    for note in dict.fromkeys(notes):
        ranks = tuple(rank for rank, own in enumerate(notes) if own == note)
        layout = replicated(Placement("cpu", ranks[:1]))
        copies[ranks] = _gathered(piece, contiguous_spec(layout, note[0], dtype_named(note[1])), 0)
    return copies


def _gathered(piece: torch.Tensor, spec: Spec, fingerprint: int) -> torch.Tensor:
    world = current_world()
    if world.rank not in spec.layout.ranks:
        piece = piece.new_empty(spec.layout.piece_shape(spec.shape, world.rank), dtype=spec.dtype)
    return State(piece, spec, world, fingerprint).gather(CAUSE).cpu()
