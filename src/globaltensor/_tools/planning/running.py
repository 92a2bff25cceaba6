"""Running a module's own ``forward`` under a plan.

The plan only says where each call runs. Operands that are elsewhere are copied, so another batch
size, eval mode or a branch that the example did not take can change the cost but not the values.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch

from globaltensor._state.state import State
from globaltensor._tensor.mode import global_mode
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tools.plain import CallId, Interceptor
from globaltensor._tools.planning.marks import copied_to, mark
from globaltensor._torch_private import device_constructors
from globaltensor._values.arguments import operands, substitute, tensors_in
from globaltensor._values.placement import Placement

_READ_NO_VALUES = ("__get__", "__len__", "dim", "numel", "size")


class PlannedRun(Interceptor):
    def __init__(self, places: Mapping[CallId, Placement], names: Mapping[int, str]) -> None:
        super().__init__()
        self._places, self._names = places, names
        self._copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        # For some memory, all that would be the same in one process, with its count of writes.
        self._twins: dict[State, list[tuple[State, int]]] = {}
        self._made: WeakSet[State] = WeakSet()

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = operands(args, kwargs)
        call_id = self.call_id(
            func, tuple(self._names[id(x)] for x in given if id(x) in self._names)
        )
        target = self._places.get(call_id)
        if func is mark:
            return self.move(self.move(args[0], args[1]), target or args[1])
        placed = [x for x in given if isinstance(x, GlobalTensor)]
        if call_id.function not in _READ_NO_VALUES:
            self._refuse_stale(_memory_of(placed))
        if target is None and len({x.placement for x in placed}) > 1:
            target = max(placed, key=lambda x: id(x) in self._names).placement
        if target is not None:
            given = [self.move(x, target) if isinstance(x, GlobalTensor) else x for x in given]
            args, kwargs = substitute(args, kwargs, given)
        with global_mode(target) if target and func in device_constructors() else nullcontext():
            result = func(*args, **kwargs)
        self._made.update(_memory_of([result]) - _memory_of(given))
        return result

    def finish(self, results: Iterable[Any]) -> None:
        """Whatever outlives the call counts as read: its results, and all that it did not make."""
        self._refuse_stale(_memory_of(results) | {x for x in self._twins if x not in self._made})

    def move(self, tensor: torch.Tensor, placement: Placement) -> torch.Tensor:
        """Copy a value to a placement at most once."""
        if not isinstance(tensor, GlobalTensor):
            return copied_to(tensor, placement, copy=True)
        if tensor.placement == placement:
            return tensor
        memory = tensor._state.root()
        key = id(tensor), placement, memory.writes, torch.is_grad_enabled()
        if key not in self._copies:
            self._refuse_stale([memory])
            copy = copied_to(tensor, placement)
            self._copies[key] = tensor, copy  # the source too, so that its id stays its own
            self._link(memory, copy._state.root())  # type: ignore[attr-defined]
        return self._copies[key][1]

    def _refuse_stale(self, memories: Iterable[State]) -> None:
        for memory in memories:
            if any(twin.writes != writes for twin, writes in self._twins.get(memory, ())):
                raise RuntimeError(
                    "The plan copied a tensor to another placement. One of the two was then "
                    "changed in place, and the other is still in use. Write `h = h + y` for "
                    "`h += y`, or keep the consumer in place with on_placement(..., fixed=True)."
                )

    def _link(self, source: State, copy: State) -> None:
        self._made.add(copy)
        family = [source, *(twin for twin, _ in self._twins.get(source, ()))]
        self._twins[copy] = [(member, member.writes) for member in family]
        for member in family:
            self._twins.setdefault(member, []).append((copy, copy.writes))


def _memory_of(values: Iterable[Any]) -> set[State]:
    return {x._state.root() for x in tensors_in(values) if isinstance(x, GlobalTensor)}
