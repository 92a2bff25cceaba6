"""Lets tools watch a rank's work, so that the core need not know of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from globaltensor._values.layout import Layout
from globaltensor._world.interface import World

if TYPE_CHECKING:
    from globaltensor._tensor.state import State


class Cause(NamedTuple):
    """Why a tensor changes layout: an operator needs it, or a call such as ``to_global`` asks."""

    name: str
    is_operator: bool = False


class Step(NamedTuple):
    """An operator or a conversion that has run."""

    cause: Cause
    inputs: Sequence["State"]
    # The layouts in which the step used its inputs.
    layouts: Sequence[Layout]
    outputs: Sequence["State"]
    is_fallback: bool = False
    # Whether the output is the input's value under another layout.
    is_conversion: bool = False


class Observer:
    def before_transfer(self, source: "State", target: Layout, cause: Cause) -> None:
        """Called on every rank, also if nothing is sent. Raising prevents the transfer."""

    def after_step(self, step: Step) -> None:
        """Called after the transfers that the step needed."""


observers: dict[World, tuple[Observer, ...]] = {}


@contextmanager
def observing(world: World, observer: Observer, *, first: bool = False) -> Iterator[None]:
    """An observer that may refuse a transfer goes ``first``, so that no other counts it."""
    others = observers.get(world, ())
    observers[world] = (observer, *others) if first else (*others, observer)
    try:
        yield
    finally:
        if others := tuple(other for other in observers.pop(world) if other is not observer):
            observers[world] = others


def report(world: World, step: Step) -> None:
    for observer in observers.get(world, ()):
        observer.after_step(step)
