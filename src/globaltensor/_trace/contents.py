"""Tells whether two transfers bring the same numbers to the same ranks."""

from collections.abc import Hashable
from itertools import count
from weakref import WeakKeyDictionary

from globaltensor._state.state import State
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import split_dim
from globaltensor._values.spec import Spec


class Contents:
    """Numbers what a memory holds from one write to the next. It keeps no tensor alive."""

    def __init__(self) -> None:
        # By root: its count of writes, and the number of what it held then.
        self._held: WeakKeyDictionary[State, tuple[int, int]] = WeakKeyDictionary()
        self._numbers = count()

    def delivery(self, source: State, moved: Spec, target: Layout) -> Hashable:
        """Return a key that is the same for all views of the whole of one value."""
        spec, window = source.spec, moved.layout.window
        part = None if _shows_all(source) and not window else (spec.shape, spec.stride, spec.offset)
        # A view may number its dimensions otherwise, but their sizes and strides tell them apart.
        cuts = tuple(
            sbp if (dim := split_dim(sbp)) is None else (spec.shape[dim], spec.stride[dim])
            for sbp in target.sbp
        )
        return self._number(source), part, window, spec.dtype, target.placement, cuts

    def note_conversion(self, source: State, result: State | None) -> None:
        if result is None:  # the piece was handed out, and writes to it are not counted
            self._held.pop(source.root(), None)
        elif _shows_all(source) and source.spec.stride == result.spec.stride:
            self._held[result.root()] = result.root().writes, self._number(source)

    def _number(self, state: State) -> int:
        root = state.root()
        if root not in self._held or self._held[root][0] != root.writes:
            self._held[root] = root.writes, next(self._numbers)
        return self._held[root][1]


def _shows_all(state: State) -> bool:
    return state.spec.shows_all_of(state.root().spec)
