"""What one rank keeps of a global tensor, and how views stay true to their base.

A view that needs no boxing is a view of the base's piece. Any other is a view of a *mirror*: a
copy of the base, or of a window of it, under another layout. A write to a mirror is passed on to
its source at once, and a mirror whose source was written is refreshed when it is next read.
"""

from copy import copy as shallow_copy
from copy import deepcopy
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from globaltensor._boxing.cells import own_slice
from globaltensor._boxing.executor import convert
from globaltensor._boxing.groups import group_of
from globaltensor._state import fingerprints, known
from globaltensor._state.totals import Total, Totals
from globaltensor._torch_private import set_lazy_bits
from globaltensor._values.box import Box, as_index, extent, within
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout, everywhere, replicated
from globaltensor._values.placement import Placement
from globaltensor._values.spec import Spec, spec_of
from globaltensor._world.copy import copy
from globaltensor._world.interface import Intent, World


class Cause(NamedTuple):
    """Why a tensor changes layout: an operator needs it, or a call such as ``to_global`` asks."""

    name: str
    is_operator: bool = False


_REFRESH = Cause("refresh of a view", is_operator=True)
_WRITE_BACK = Cause("write through a view", is_operator=True)


class State:
    __slots__ = (
        *("piece", "spec", "world", "_fingerprint"),
        *("base", "mirror", "depth", "writes", "twins", "totals", "is_shared", "__weakref__"),
    )

    def __init__(self, piece: torch.Tensor, spec: Spec, world: World, fingerprint: int) -> None:
        self.piece = piece
        self.spec = spec
        self.world = world
        # A view keeps its difference from its base's, so that a write changes those of all views.
        self._fingerprint = fingerprint
        # For a view, the state that would own its memory in a single process.
        self.base: State | None = None
        # For a view that needed boxing, the copy that its piece lies in.
        self.mirror: Mirror | None = None
        # How many views were taken, one of the other, to get this one.
        self.depth = 0
        # How often this memory has been written. Only a root counts.
        self.writes = 0
        # The roots that were made from the same local memory, this one among them.
        self.twins: WeakSet[State] | None = None
        # For a root under P, what it and its views have been summed to.
        self.totals: Totals | None = None
        # For a root, whether a local tensor on this rank has its memory, and may write it unseen.
        self.is_shared = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        if self.piece.numel() and not self.piece.untyped_storage().nbytes():  # a released weight
            self.read()
        made = shallow_copy(self)
        made.piece, made.base, made.mirror = deepcopy((self.piece, self.base, self.mirror), memo)
        made.totals = None
        if self.twins is not None:
            made.twins = memo.setdefault(id(self.twins), WeakSet())
            made.twins.add(made)
        return made

    def root(self) -> "State":
        return self.base or self

    def fingerprint(self) -> int:
        """Return a number that stands for how the present value was computed."""
        base = self.base
        return self._fingerprint if base is None else self._fingerprint ^ base._fingerprint

    def view(self, piece: torch.Tensor, spec: Spec, fingerprint: int) -> "State":
        """Return the state of a view, given a view of this state's piece."""
        base = self.base or self
        view = State(piece, spec, self.world, fingerprint ^ base._fingerprint)
        view.base, view.mirror, view.depth = base, self.mirror, self.depth + 1
        return view

    def alias(self, spec: Spec) -> "State":
        """Return another state for the same value and memory."""
        alias = self.view(self.piece, spec, self.fingerprint())
        alias.depth = 0
        return alias

    def mirrored(self, layout: Layout, cause: Cause, window: Box | None = None) -> "State":
        """Return a view of this state, or of a window of it, that has another layout."""
        return self.view_of(Mirror(self, layout, cause, window))

    def view_of(self, mirror: "Mirror") -> "State":
        view = self.view(mirror.piece, mirror.spec, self.fingerprint())
        # Only some ranks may need a mirror, and torch knows nothing of it.
        view.mirror, view.depth = mirror, self.depth
        return view

    def read(self) -> torch.Tensor:
        """Return the piece, up to date."""
        if self.mirror is not None:
            self.mirror.refresh()
        return self.piece

    def read_as(self, layout: Layout, cause: Cause) -> torch.Tensor:
        """Return the piece under ``layout`` for reading only, as it may share memory."""
        if layout == self.spec.layout:
            return self.read()
        piece, spec = self._nearest(layout, cause)
        if layout == spec.layout:
            return piece
        index = own_slice(spec.layout, layout, spec.shape, self.world.rank)
        if index is None:
            result = self._convert(piece, spec, layout, cause)
        else:
            self._announce(spec, layout, cause)
            result = piece[index]
        if self.world.observers:  # all ranks must tell the same, also one whose piece is empty
            if own_slice(spec.layout, layout, spec.shape, layout.ranks[0]) is None:
                self.announce_memory(result, spec.on(layout))
            else:
                self.announce_sharing(result, piece)
        if spec is self.spec:
            self.note_total(Total(layout, result))
        return result

    def copy_as(self, layout: Layout, cause: Cause, window: Box | None = None) -> torch.Tensor:
        """Return the piece under ``layout``, in new contiguous memory."""
        piece, spec = self._nearest(layout, cause)
        piece, spec = _part(piece, spec, window, self.world.rank)
        result = self._convert(piece, spec, layout, cause)
        if self.world.observers:
            self.announce_memory(result, spec.on(layout))
        return result

    def gather(self, cause: Cause) -> torch.Tensor:
        """Return a copy of the whole value on every rank of the world."""
        layout = everywhere(self.spec.layout.placement.type, self.world.size)
        whole = self.copy_as(layout, cause)
        if self.spec.layout.partial_axes:
            self.note_total(Total(layout, whole.clone()))
        if self.world.is_dry and known.steers(self.spec):
            return known.recall(self).clone(memory_format=torch.contiguous_format)
        return whole

    def note_total(self, total: Total, owner: "State | None" = None) -> None:
        """Remember the value under another layout, if that has summed terms."""
        own, root = self.spec.layout, self.base or self
        is_sum = len(total.layout.partial_axes) < len(own.partial_axes)
        if is_sum and total.layout.placement.type == own.placement.type and not total.layout.window:
            root.totals = root.totals or Totals(root.spec, root.piece, root.is_shared)
            root.totals.add(self.spec, None if self.mirror else self.piece, total, owner)
            if total.piece is not None and self.world.observers:
                self.announce_memory(total.piece, self.spec.on(total.layout))

    def announce_memory(self, piece: torch.Tensor, spec: Spec) -> None:
        """Tell observers of a piece that is no step's result."""
        for observer in self.world.observers:
            observer.on_memory(piece, spec)

    def announce_sharing(
        self, piece: torch.Tensor, source: torch.Tensor, spec: Spec | None = None
    ) -> None:
        for observer in self.world.observers:
            observer.on_sharing(piece, source, spec)

    def summed_under(self) -> Layout | None:
        """Return the layout of a total that is known on this placement."""
        totals = (self.base or self).totals
        return totals.layout_at_home(self.spec) if totals else None

    def known_total(self, target: Layout) -> Total | None:
        """Return a total that shortens the way to ``target``. This does not communicate."""
        totals, terms = (self.base or self).totals, None if self.mirror else self.piece
        return totals.nearest(self.spec, terms, target) if totals else None

    def share_with_local(self) -> None:
        """Call this before the piece becomes the memory of a local tensor."""
        root = self.base or self
        root.is_shared = (self.mirror or root).is_shared = True
        if root.totals:
            root.totals.watch()

    def check_writable(self) -> None:
        if type(self.base or self) is Borrowed:
            raise RuntimeError(
                "global_mode reads local tensors as broadcast, but cannot write a global result "
                "into one. Convert the target with to_global first."
            )
        if self.mirror is not None:
            self.mirror.check_writable()

    def note_write(self, fingerprint: int) -> None:
        """Call this after writing the piece. It passes the new value on to the base."""
        if self.mirror is not None:
            self.mirror.write_back(fingerprint)
        else:
            root = self.base or self
            root._fingerprint = fingerprint
            root.totals = None  # a twin's are watched, as a local tensor shares its memory
            for written in root.twins or (root,):
                written.writes += 1

    def _nearest(self, target: Layout, cause: Cause) -> tuple[torch.Tensor, Spec]:
        """Return the piece and the spec from which to reach ``target``: a total's, or these."""
        terms, spec, world = self.read(), self.spec, self.world
        if (total := self.known_total(target)) is None:
            return terms, spec
        layout, piece = total
        if not terms.is_meta and any(
            x.box(spec.shape, world.rank) is not None for x in (spec.layout, layout)
        ):
            summers = group_of(spec.layout, layout, world.rank).members
            intent = Intent(cause.name, f"of a known sum, from {spec.layout}", self.fingerprint())
            piece = piece if all(world.share(intent, piece is not None, summers)) else None
        if piece is None and layout == target:
            return terms, spec
        if piece is None:  # other groups may have their totals, and all must go on from there
            piece = self._convert(terms, spec, layout, cause)
            self.note_total(Total(layout, piece))
        return piece, spec.on(layout)

    def _convert(
        self, piece: torch.Tensor, spec: Spec, layout: Layout, cause: Cause
    ) -> torch.Tensor:
        self._announce(spec, layout, cause)
        types = {spec.layout.placement.type, layout.placement.type}
        world, details = self.world, (cause.name, self.fingerprint())
        if len(types) == 1 or "meta" in types:
            return convert(world, piece, spec.shape, spec.layout, layout, *details)
        # Between device types, ranks exchange on the CPU.
        device = piece_device(layout.placement.type, world)
        on_cpu = spec.layout.with_type("cpu"), layout.with_type("cpu")
        return copy(convert(world, copy(piece, "cpu"), spec.shape, *on_cpu, *details), device)

    def _announce(self, moved: Spec, target: Layout, cause: Cause) -> None:
        for observer in self.world.observers:
            if target != moved.layout:
                observer.before_transfer(self, moved, target, cause)


def _part(
    piece: torch.Tensor, spec: Spec, window: Box | None, rank: int
) -> tuple[torch.Tensor, Spec]:
    """Return the part of a piece that lies in ``window``, and the spec of such parts."""
    if window is None:
        return piece, spec
    held = spec.layout.box(spec.shape, rank)
    return piece if held is None else piece[within(window, held)], spec.part(window)


class Mirror:
    """A copy of ``source``, or of a window of it, under another layout."""

    is_shared = is_released = False
    refreshed_for = _REFRESH

    def __init__(
        self, source: State, layout: Layout, cause: Cause, window: Box | None = None
    ) -> None:
        piece, spec = source.copy_as(layout, cause, window), source.spec
        if spec.conj or spec.neg or piece.is_inference():
            with torch.inference_mode(False):  # a refresh may come after that mode has ended
                resolved, piece = piece, torch.empty_like(piece)
            set_lazy_bits(piece, spec.conj, spec.neg)
            piece.copy_(resolved)
        self.piece, self.source, self.window = piece, source, window
        self.spec = (spec if window is None else spec.part(window)).on(layout)
        self._writes_seen = source.root().writes

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mirror":
        made = shallow_copy(self)
        made.piece, made.source = deepcopy((self.piece, self.source), memo)
        return made

    def is_stale(self) -> bool:
        return self._writes_seen != self.source.root().writes

    def refresh(self) -> None:
        if self.is_stale():
            self.piece.copy_(self.source.copy_as(self.spec.layout, self.refreshed_for, self.window))
            self._writes_seen = self.source.root().writes

    def check_writable(self) -> None:
        if self.source.spec.may_overlap:
            raise RuntimeError(
                "Cannot write into an expanded or overlapping view of a global tensor under "
                f"{self.source.spec.layout}. Write into its base, or clone() the view first."
            )
        self.source.check_writable()

    def write_back(self, fingerprint: int) -> None:
        source = self.source
        target, spec = _part(source.read(), source.spec, self.window, source.world.rank)
        written = State(self.piece, self.spec, source.world, fingerprint)
        target.copy_(written.read_as(spec.layout, _WRITE_BACK))
        source.note_write(fingerprint)
        self._writes_seen += 1


class Borrowed(State):
    """A local tensor that is read as broadcast, on trust that every rank has the same one."""

    __slots__ = ()

    def __init__(
        self, whole: torch.Tensor, placement: Placement, world: World, fingerprint: int = 0
    ) -> None:
        spec = spec_of(whole, replicated(placement))
        shape = spec.layout.piece_shape(spec.shape, world.rank)
        piece = whole.detach().as_subclass(torch.Tensor)
        piece = piece if shape == spec.shape else piece.new_empty(shape)
        piece = copy(piece, piece_device(placement.type, world))
        super().__init__(piece, spec, world, fingerprint or fingerprints.of_local(whole))
        self.announce_sharing(piece, whole)
        if world.is_dry:
            known.remember(self, whole.detach().as_subclass(torch.Tensor))


def from_whole(whole: torch.Tensor, layout: Layout, world: World, fingerprint: int) -> State:
    """Keep this rank's piece of a new tensor that every rank of the world has computed."""
    spec = spec_of(whole := whole.resolve_conj().resolve_neg(), layout)
    if (box := layout.box_kept(spec.shape, world.rank)) is None:
        piece = whole.new_zeros(layout.piece_shape(spec.shape, world.rank))
    elif extent(box) == spec.shape:
        piece = whole
    else:
        piece = whole[as_index(box)].clone()
    state = State(copy(piece, piece_device(layout.placement.type, world)), spec, world, fingerprint)
    for observer in world.observers:
        observer.on_whole(spec)
    if world.is_dry:
        known.remember(state, whole)
    return state
