"""Which local memory the global tensors of a rank stand for.

A rank that gives a broadcast shares its local memory, and one that receives it does not. So two
global tensors from the same memory would be one on some ranks and two on others. With this record
they become *twins*, which are one on every rank, or else the second is a copy.
"""

import weakref
from bisect import bisect_left, insort
from operator import attrgetter
from typing import NamedTuple

import torch

from globaltensor._state import fingerprints
from globaltensor._state.state import Mirror, State
from globaltensor._values.box import Shape
from globaltensor._values.geometry import viewing
from globaltensor._values.knowledge import has_data
from globaltensor._values.layout import Layout
from globaltensor._values.spec import spec_of
from globaltensor._world.interface import World


class Span(NamedTuple):
    """Where a tensor lies in memory."""

    start: int
    stop: int
    shape: Shape
    stride: Shape
    device: torch.device
    dtype: torch.dtype
    lazy_bits: tuple[bool, bool]

    @property
    def is_dense(self) -> bool:
        return self.stop - self.start == torch.Size(self.shape).numel() * self.dtype.itemsize

    def is_same_view(self, other: "Span") -> bool:
        """The stride of a dimension with one item means nothing, and a view may change it."""
        steps = zip(self.shape, self.stride, other.stride, strict=False)
        is_alike = self._replace(stride=other.stride) == other
        return is_alike and all(size == 1 or own == theirs for size, own, theirs in steps)


class Entry(NamedTuple):
    """The piece of ``holder`` is, or was received in place of, the local tensor at ``span``."""

    span: Span
    holder: "weakref.ref[State | Mirror]"
    number: int
    # The id of that local tensor, if it is a parameter.
    parameter: int | None


class Claim(NamedTuple):
    """What a rank tells the others about the memory of its local tensor."""

    # The global tensor that it can be a twin of, and how it lies in that one.
    place: tuple[int, tuple[Shape, int] | None] | None = None
    # Whether sharing it as it is would let broadcast copies drift apart.
    would_drift: bool = False
    is_tied_parameter: bool = False
    # Of a tensor that a twin's broadcast would overwrite, which must not change it.
    checksum: int | None = None


class Ledger:
    def __init__(self) -> None:
        self._entries: list[Entry] = []  # in the order of their addresses
        self._longest = self._count = self._kept = 0
        self._handed_out: weakref.WeakSet[State | Mirror] = weakref.WeakSet()
        # By root, the states of the global parameters that lie in its memory.
        self._parameters: weakref.WeakKeyDictionary[State | Mirror, weakref.WeakSet[State]]
        self._parameters = weakref.WeakKeyDictionary()

    def enter_parameter(self, state: State) -> None:
        self._parameters.setdefault(state.root(), weakref.WeakSet()).add(state)

    def retire_parameter(self, state: State) -> None:
        self._parameters.get(state.root(), weakref.WeakSet()).discard(state)

    def is_tied(self, parameter: State) -> bool:
        """Return whether another parameter has the memory of this one."""
        root = parameter.root()
        return any(
            other is not parameter
            and (holder is not root or other.spec.offset == parameter.spec.offset)
            for holder in root.twins or [root]
            for other in self._parameters.get(holder, ())
        )

    def enter_piece(self, holder: State | Mirror) -> None:
        """Call this when the piece itself is handed out as a local tensor."""
        if holder not in self._handed_out:
            self._handed_out.add(holder)
            self.enter(holder, holder.piece)

    def enter(self, holder: State | Mirror, local: torch.Tensor) -> None:
        if (span := _span_of(local)) is None:
            return
        if len(self._entries) > 2 * self._kept:
            self._entries = [entry for entry in self._entries if entry.holder() is not None]
            self._kept = len(self._entries)
            self._longest = max((x.span.stop - x.span.start for x in self._entries), default=0)
        self._count += 1
        self._longest = max(self._longest, span.stop - span.start)
        entry = Entry(span, weakref.ref(holder), self._count, _parameter_id(local))
        insort(self._entries, entry, key=_start)

    def claim(self, local: torch.Tensor, layout: Layout) -> tuple[Claim, "Twin | None"]:
        if (span := _span_of(local)) is None:
            return Claim(), None
        if spec_of(local, layout).may_overlap:  # as after expand, which a receiver would not share
            return Claim(would_drift=layout.has_copies), None
        found = sorted(self._overlapping(span), key=lambda pair: -pair[0].number)
        twin = next(filter(None, (_as_twin(span, layout, *pair) for pair in found)), None)
        shared = [(x, holder) for x, holder in found if holder.piece.data_ptr() == x.span.start]
        own = _parameter_id(local) if span.is_dense else None
        # A module's tensors become parameters only once all of them have been converted.
        others = [x for x, holder in shared if self._parameters.get(holder, True)]
        is_at_stake = twin and layout.has_copies and any(twin.holder is x for _, x in shared)
        claim = Claim(
            place=twin and (twin.holder.fingerprint(), twin.geometry),
            would_drift=any(layout.has_copies or x.spec.layout.has_copies for _, x in shared),
            is_tied_parameter=any(
                own and x.parameter not in (None, own) and x.span.is_dense for x in others
            ),
            checksum=fingerprints.of_data(local) if is_at_stake else None,
        )
        return claim, twin

    def _overlapping(self, span: Span) -> list[tuple[Entry, State | Mirror]]:
        first = bisect_left(self._entries, span.start - self._longest, key=_start)
        last = bisect_left(self._entries, span.stop, key=_start)
        return [
            (entry, holder)
            for entry in self._entries[first:last]
            if entry.span.stop > span.start
            and entry.span.device == span.device
            and (holder := entry.holder()) is not None
        ]


class Twin(NamedTuple):
    holder: State
    # The strides and the offset in the holder's piece, or None for the piece itself.
    geometry: tuple[Shape, int] | None

    def join(self, state: State) -> None:
        """Move the piece of a new state into the holder's memory."""
        piece = self.holder.piece
        with viewing(piece):
            if self.geometry is not None:
                stride, offset = self.geometry
                piece = piece.as_strided(state.piece.shape, stride, piece.storage_offset() + offset)
            if piece.data_ptr() != state.piece.data_ptr():
                state.piece = piece.copy_(state.piece)
        state.twins = self.holder.twins = self.holder.twins or weakref.WeakSet([self.holder])
        state.twins.add(state)


_ledgers: weakref.WeakKeyDictionary[World, Ledger] = weakref.WeakKeyDictionary()
_start = attrgetter("span.start")


def ledger_of(world: World) -> Ledger:
    return _ledgers.get(world) or _ledgers.setdefault(world, Ledger())


def _span_of(tensor: torch.Tensor) -> Span | None:
    if not has_data(tensor) or tensor.numel() == 0:
        return None
    start, shape, stride = tensor.data_ptr(), tuple(tensor.shape), tensor.stride()
    reach = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    kind = tensor.device, tensor.dtype, (tensor.is_conj(), tensor.is_neg())
    return Span(start, start + reach * tensor.itemsize, shape, stride, *kind)


def _parameter_id(tensor: torch.Tensor) -> int | None:
    return id(tensor) if isinstance(tensor, torch.nn.Parameter) else None


def _as_twin(span: Span, layout: Layout, entry: Entry, holder: State | Mirror) -> Twin | None:
    held = entry.span
    if not isinstance(holder, State) or holder.spec.layout != layout:
        return None
    if (held.dtype, held.lazy_bits) != (span.dtype, span.lazy_bits):
        return None
    if held.is_same_view(span):
        return Twin(holder, None)
    is_inside = held.start <= span.start and span.stop <= held.stop
    if not is_inside or not held.is_dense or holder.piece.stride() != held.stride:
        return None
    return Twin(holder, (span.stride, (span.start - held.start) // span.dtype.itemsize))
