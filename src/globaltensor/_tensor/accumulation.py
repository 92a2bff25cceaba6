"""``no_sync``: gradients add up as partial sums, which one exchange then completes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from globaltensor._naming import public
from globaltensor._ops.conversions import GRADIENT_OF_LEAF
from globaltensor._state.wrapper import Wrapper, views_of
from globaltensor._tensor.conversions import deferral, relayout, replace_gradient, settle_gradient
from globaltensor._torch_private import (
    accumulated_leaf,
    base_of,
    in_backward,
    never_compiled,
    without_torch_function,
)
from globaltensor._values.sbp import partial_sum


@public("globaltensor.no_sync")
@contextmanager
def no_sync() -> Iterator[None]:
    """Inside this block, backward leaves a gradient that arrives as a partial sum as one."""
    _watch_optimizers()
    was_on, deferral.is_on = deferral.is_on, True
    try:
        yield
    finally:
        deferral.is_on = was_on


@contextmanager
def accumulating(nodes: Sequence[Any]) -> Iterator[None]:
    """Go around a backward pass through these nodes that adds to the leaves' ``grad``."""
    placements = set()
    with ExitStack() as hooks:
        for node in nodes if deferral.is_on or deferral.leaves else ():
            if isinstance(leaf := accumulated_leaf(node), Wrapper):
                placements.add(leaf._state.spec.layout.placement)
                hooks.callback(node.register_prehook(partial(_as_like_terms, leaf)).remove)
        yield
    # A leaf that this pass did not reach is due as well, unless it is of another pipeline stage.
    if not deferral.is_on and not in_backward():
        _settle(x for x in deferral.leaves.values() if x._state.spec.layout.placement in placements)


def _as_like_terms(leaf: Any, arriving: Sequence[Any]) -> Sequence[Any] | None:
    """Make the old and the new gradient both P where either is, so that adding sends nothing."""
    with without_torch_function():
        pair = leaf.grad, arriving[0]
        if not all(isinstance(x, Wrapper) for x in pair):
            return None
        old, new = (x._state.spec.layout for x in pair)
        # A gradient that shares its memory, as with a flat buffer, must stay in it.
        if old.placement != new.placement or base_of(pair[0]) is not None or views_of(pair[0]):
            return None
        axes = old.partial_axes | (new.partial_axes if deferral.is_on else frozenset())
        held, grad = (
            relayout(x, x._state.spec.layout.along(axes, partial_sum), GRADIENT_OF_LEAF)
            for x in pair
        )
        replace_gradient(leaf, held, in_place=True)
        return (grad,)


def _settle(leaves: Iterable[Wrapper]) -> None:
    for leaf in list(leaves):
        settle_gradient(leaf, may_wait=False)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_settle_before_step)


@never_compiled
def _settle_before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Or state such as a momentum, which begins as a copy of the gradient, would stay partial."""
    if waiting := deferral.leaves:
        _settle(x for group in optimizer.param_groups for x in group["params"] if id(x) in waiting)
