"""What one rank keeps of a global tensor, and how views stay true to their base.

A view that needs no boxing is a view of the base's piece. Any other is a view of a *mirror*: a
copy of the base under another layout. A write to a mirror is passed on to its source at once, and
a mirror whose source was written is refreshed when it is next read.
"""

from copy import deepcopy
from typing import Any

import torch

from globaltensor._boxing.executor import convert
from globaltensor._boxing.planner import own_slice
from globaltensor._tensor import fingerprint
from globaltensor._tensor.events import Cause, observers
from globaltensor._torch_private import set_lazy_bits
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout, everywhere, replicated
from globaltensor._values.placement import Placement
from globaltensor._values.spec import Spec, spec_of
from globaltensor._world.copy import copy
from globaltensor._world.interface import World

_REFRESH = Cause("refresh of a view", is_operator=True)
_WRITE_BACK = Cause("write through a view", is_operator=True)


class State:
    __slots__ = (
        *("piece", "spec", "world", "origin", "history"),
        *("owner", "source", "writes", "__weakref__"),
    )

    def __init__(
        self,
        piece: torch.Tensor,
        spec: Spec,
        world: World,
        origin: int,
        view_of: "State | None" = None,
    ) -> None:
        self.piece = piece
        self.spec = spec
        self.world = world
        # The fingerprint of how the tensor was made.
        self.origin = origin
        # The state whose memory this one views.
        self.owner: State | None = view_of and (view_of.owner or view_of)
        # For a mirror, what it is a copy of.
        self.source: State | None = None
        # The fingerprint of the last write to this memory.
        self.history = 0
        # A mirror is up to date while its count equals its root's.
        self.writes = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        twin = State(deepcopy(self.piece, memo), self.spec, self.world, self.origin)
        twin.owner, twin.source = deepcopy((self.owner, self.source), memo)
        twin.history, twin.writes = self.history, self.writes
        return twin

    def root(self) -> "State":
        """Return the state that would own the memory in a single process."""
        owner = self.owner or self
        return owner if owner.source is None else owner.source.root()

    def fingerprint(self) -> int:
        is_root = self.owner is None and self.source is None
        return self.origin ^ (self if is_root else self.root()).history

    @property
    def is_mirrored(self) -> bool:
        return (self.owner or self).source is not None

    def alias(self, spec: Spec) -> "State":
        return State(self.piece, spec, self.world, self.origin, view_of=self)

    def read(self) -> torch.Tensor:
        """Return the piece, up to date."""
        owner = self.owner or self
        if owner.source is not None and owner.writes != (latest := owner.root().writes):
            owner.piece.copy_(owner.source.read_as(owner.spec.layout, _REFRESH))
            owner.writes = latest
        return self.piece

    def read_as(self, layout: Layout, cause: Cause) -> torch.Tensor:
        """Return the piece under ``layout`` for reading only, as it may share memory."""
        if layout is self.spec.layout:
            return self.read()
        index = own_slice(self.spec.layout, layout, self.spec.shape, self.world.rank)
        if index is None:
            return self.copy_as(layout, cause)
        self._announce(layout, cause)
        return self.read()[index]

    def copy_as(self, layout: Layout, cause: Cause) -> torch.Tensor:
        """Return the piece under ``layout``, in new contiguous memory."""
        piece, source, world = self.read(), self.spec.layout, self.world
        self._announce(layout, cause)
        types = {source.placement.type, layout.placement.type}
        details = cause.name, self.fingerprint()
        if len(types) == 1 or "meta" in types:
            return convert(world, piece, self.spec.shape, source, layout, *details)
        # Between device types, ranks exchange on the CPU.
        device = piece_device(layout.placement.type, world)
        on_cpu = source.with_type("cpu"), layout.with_type("cpu")
        return copy(convert(world, copy(piece, "cpu"), self.spec.shape, *on_cpu, *details), device)

    def gather(self, cause: Cause) -> torch.Tensor:
        """Return a copy of the whole value on every rank of the world."""
        return self.copy_as(everywhere(self.spec.layout.placement.type, self.world.size), cause)

    def mirror(self, layout: Layout, cause: Cause) -> "State":
        """Return a copy under ``layout`` that acts as the same memory."""
        piece = self.copy_as(layout, cause)
        if self.spec.conj or self.spec.neg or piece.is_inference():
            with torch.inference_mode(False):  # a refresh may come after that mode has ended
                resolved, piece = piece, torch.empty_like(piece)
            set_lazy_bits(piece, self.spec.conj, self.spec.neg)
            piece.copy_(resolved)
        mirror = State(piece, self.spec.on(layout), self.world, self.origin)
        mirror.source, mirror.writes = self, self.root().writes
        return mirror

    def check_writable(self) -> None:
        owner = self.owner or self
        if isinstance(owner, Borrowed):
            raise RuntimeError(
                "global_mode reads local tensors as broadcast, but cannot write a global result "
                "into one. Convert the target with to_global first."
            )
        if owner.source is not None:
            if owner.source.spec.may_overlap:
                raise RuntimeError(
                    "Cannot write into an expanded or overlapping view of a global tensor under "
                    f"{owner.source.spec.layout}. Write into its base, or clone() the view first."
                )
            owner.source.check_writable()

    def record_write(self, write: int) -> None:
        """Note that the piece has been written, and pass the new value on to its base."""
        owner = self.owner or self
        if (source := owner.source) is not None:
            # Cut loose for a moment: the new value must not be refreshed away.
            written = State(owner.piece, owner.spec, self.world, write)
            source.read().copy_(written.read_as(source.spec.layout, _WRITE_BACK))
            source.record_write(write)
        owner.history = write
        owner.writes += 1

    def _announce(self, layout: Layout, cause: Cause) -> None:
        if observers and layout != self.spec.layout:
            for observer in observers.get(self.world, ()):
                observer.before_transfer(self, layout, cause)


class Borrowed(State):
    """A local tensor that is read as broadcast, on trust that every rank has the same one."""

    __slots__ = ()

    def __init__(self, whole: torch.Tensor, placement: Placement, world: World) -> None:
        # Numbers and indices are cheap to compare, and likely to depend on the rank by mistake.
        is_cheap = whole.is_cpu and (whole.ndim == 0 or not whole.is_floating_point())
        origin = fingerprint.of_data(whole) if is_cheap else 0
        spec = spec_of(whole, replicated(placement))
        shape = spec.layout.piece_shape(spec.shape, world.rank)
        piece = whole.detach().as_subclass(torch.Tensor)
        piece = piece if shape == spec.shape else piece.new_empty(shape)
        super().__init__(copy(piece, piece_device(placement.type, world)), spec, world, origin)


def from_whole(whole: torch.Tensor, layout: Layout, world: World, origin: int) -> State:
    """Keep this rank's piece of a new tensor that every rank of the world has computed."""
    spec = spec_of(whole := whole.resolve_conj().resolve_neg(), layout)
    box = layout.box(spec.shape, world.rank)
    if box is None or not layout.holds_first_term(world.rank):
        piece = whole.new_zeros(layout.piece_shape(spec.shape, world.rank))
    elif tuple(map(len, box)) == spec.shape:
        piece = whole
    else:
        piece = whole[tuple(slice(part.start, part.stop) for part in box)].clone()
    return State(copy(piece, piece_device(layout.placement.type, world)), spec, world, origin)
