"""The commonest calls, answered without torch's dispatcher when nothing else needs to see them."""

from functools import lru_cache
from typing import Any

import torch

from globaltensor._tensor.decision import decide
from globaltensor._tensor.events import observers
from globaltensor._tensor.piecewise import runner
from globaltensor._tensor.state import State
from globaltensor._tensor.tensor import GlobalTensor, wrap
from globaltensor._torch_private import Operator, dispatcher_has_work, without_subclass_functions
from globaltensor._values.spec import Spec
from globaltensor._world.current import current_world

aten = torch.ops.aten

# Given two tensors (for a product, two matrices), each of these functions is just one operator.
BINARY: dict[Any, Operator] = {
    function: op
    for op, names in {
        aten.add.Tensor: "add __add__",
        aten.sub.Tensor: "sub __sub__",
        aten.mul.Tensor: "mul __mul__",
        aten.mm.default: "mm matmul __matmul__",
    }.items()
    for name in names.split()
    for owner in (torch, torch.Tensor)
    if (function := getattr(owner, name, None))
}

_ATTRIBUTES = "shape dtype ndim layout requires_grad is_leaf grad grad_fn is_sparse is_meta"
# These have one operand, and read no data.
QUERIES = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split()]
    + [getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")]
)


def binary(func: Any, a: Any, b: Any) -> GlobalTensor | None:
    """Return ``func(a, b)``, or None if that takes more than calling it on the two pieces."""
    if type(a) is not GlobalTensor or type(b) is not GlobalTensor or observers:
        return None
    first, second, world = a._state, b._state, current_world()
    if first.world is not world or second.world is not world:
        return None
    with without_subclass_functions():
        needs_grad = (a.requires_grad or b.requires_grad) and torch.is_grad_enabled()
    if needs_grad or dispatcher_has_work(first.spec.layout.placement.type):
        return None
    if (known := _outcome(func, first.spec, second.spec, world.rank)) is None:
        return None
    spec, digest = known
    origin = hash((digest, first.fingerprint(), second.fingerprint()))
    return wrap(State(func(first.read(), second.read()), spec, world, origin))


@lru_cache(maxsize=1024)
def _outcome(func: Any, first: Spec, second: Spec, rank: int) -> tuple[Spec, int] | None:
    op, placement = BINARY[func], first.layout.placement
    inputs = [first, second]
    decision = decide(op, [spec.meta() for spec in inputs], {}, inputs, placement, written=[])
    if decision is None or decision.pieces(rank).is_idle:
        return None
    # Torch may resolve a lazy conjugation first, which is another operator.
    if decision.layouts != [first.layout, second.layout] or any(x.conj or x.neg for x in inputs):
        return None
    return decision.result, runner(op).digest([])
