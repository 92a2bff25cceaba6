"""The ``forward`` of a sharded module, during which gathered weights hide its parameters."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch

from globaltensor._ops.conversions import mirrored
from globaltensor._state.gathered import SHARD, Gathered
from globaltensor._state.state import State
from globaltensor._tensor.backward import STANDS_FOR
from globaltensor._tensor.conversions import relayout
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._tensor.tensor import GlobalTensor, to_global
from globaltensor._torch_private import (
    in_backward,
    never_compiled,
    registered_tensors,
    without_torch_function,
)
from globaltensor._values.sbp import Sbp, broadcast

# By a parameter's name in a module, the SBPs under which it is stored.
Stored = dict[str, tuple[Sbp, ...]]


class _StandIn(NamedTuple):
    parameter: GlobalTensor
    whole: GlobalTensor
    # The state that `whole` began with.
    state: State
    mirror: Gathered

    def is_current(self) -> bool:
        same_data = self.mirror.source is self.parameter._state
        with without_torch_function():
            same_role = self.whole.requires_grad == self.parameter.requires_grad
        return same_data and (same_role or torch.is_inference_mode_enabled())


class Gatherer:
    def __init__(self, axis: int, releases: bool) -> None:
        self._axis, self._releases = axis, releases
        # Both are by the id of a parameter. Weights are kept unless they are released.
        self._in_use: dict[int, _StandIn] = {}
        self._kept: dict[int, State] = {}

    def __reduce__(self) -> Any:
        return Gatherer, (self._axis, self._releases)

    def serve(self, module: torch.nn.Module, stored: Stored) -> None:
        # Unlike a hook, this also cleans up after Ctrl-C. Unlike a closure, it can be copied.
        forward = partial(self._forward, module, stored, module.forward)
        module.forward = update_wrapper(forward, module.forward, updated=())

    @never_compiled
    def _forward(
        self, module: Any, stored: Stored, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with ExitStack() as afterwards:
            for path, sbp in stored.items():
                # The user may have replaced or converted it, even since the unit's call began.
                owner, name = _owner_of(module, path)
                if owner is None or name not in (parameters := registered_tensors(owner)[0]):
                    continue
                parameter = parameters[name]
                is_sharded = isinstance(parameter, GlobalTensor) and parameter.sbp == sbp
                whole = self._whole(parameter, afterwards) if is_sharded else None
                # `parameters()` and `state_dict()` do not look here, and attribute access does.
                _set_for_now(vars(owner), name, whole, afterwards)
            return forward(*args, **kwargs)

    def _whole(self, parameter: Any, afterwards: ExitStack) -> GlobalTensor:
        stand_in = self._in_use.get(id(parameter))
        if stand_in is None or not stand_in.is_current():
            stand_in = self._gather(parameter)
            stand_in.mirror.is_current = stand_in.is_current
            _set_for_now(self._in_use, id(parameter), stand_in, afterwards)
            afterwards.callback(self._put_away, stand_in)
        return stand_in.whole

    @seen_by_modes
    def _gather(self, parameter: GlobalTensor) -> _StandIn:
        layout = parameter._state.spec.layout.along([self._axis], broadcast)
        convert = partial(mirrored, kept=self._kept.get(id(parameter)))
        with without_torch_function(), torch.enable_grad():  # as forward itself may turn it on
            whole = relayout(parameter, layout, SHARD, convert=convert)
        mirror = whole._state.mirror
        assert isinstance(mirror, Gathered)
        vars(whole)[STANDS_FOR] = parameter
        return _StandIn(parameter, whole, whole._state, mirror)

    @seen_by_modes
    def _put_away(self, stand_in: _StandIn) -> None:
        parameter, whole, state, mirror = stand_in
        mirror.is_current = None
        if whole._state is not state:  # forward has assigned to its `data`
            parameter.data = to_global(whole.detach(), parameter.placement, parameter.sbp)
        elif not self._releases:
            self._kept[id(parameter)] = state
        elif not in_backward():  # what backward computes again, it is about to use
            mirror.release()


def _owner_of(module: Any, path: str) -> tuple[Any, str]:
    *parts, name = path.split(".")
    for part in parts:
        module = getattr(module, part, None)
    return module, name


def _set_for_now(table: dict[Any, Any], key: Any, value: Any, afterwards: ExitStack) -> None:
    """None stands for no entry."""

    def put(value: Any) -> None:
        table.pop(key, None)
        if value is not None:
            table[key] = value

    afterwards.callback(put, table.get(key))
    put(value)
