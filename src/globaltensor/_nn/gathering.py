"""The ``forward`` of a sharded module, during which gathered weights hide its parameters."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch

from globaltensor._ops.conversions import mirrored
from globaltensor._state.gathered import SHARD, Gathered
from globaltensor._state.state import State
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


class Gatherer:
    def __init__(self, axis: int, releases: bool) -> None:
        self._axis, self._releases = axis, releases
        # Unless it releases them, the gathered weights, by the id of their parameter.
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
        wholes: dict[int, GlobalTensor] = {}
        with ExitStack() as afterwards:
            for owner, name, parameter in _not_yet_gathered(module, stored):
                if (whole := wholes.get(id(parameter))) is None:
                    whole = wholes[id(parameter)] = self._gather(parameter)
                    afterwards.callback(self._put_away, parameter, whole, whole._state)
                # `parameters()` and `state_dict()` do not look here, and attribute access does.
                vars(owner)[name] = whole
                afterwards.callback(vars(owner).pop, name, None)
            return forward(*args, **kwargs)

    @seen_by_modes
    def _gather(self, parameter: GlobalTensor) -> GlobalTensor:
        layout = parameter._state.spec.layout.along([self._axis], broadcast)
        convert = partial(mirrored, kept=self._kept.get(id(parameter)))
        with without_torch_function():
            return relayout(parameter, layout, SHARD, convert=convert)

    def _put_away(self, parameter: GlobalTensor, whole: GlobalTensor, state: State) -> None:
        if whole._state is not state:  # forward has assigned to its `data`
            parameter.data = to_global(whole.detach(), parameter.placement, parameter.sbp)
        elif not self._releases:
            self._kept[id(parameter)] = state
        # What backward computes again, it is about to use.
        elif isinstance(state.mirror, Gathered) and not in_backward():
            state.mirror.release()


def _not_yet_gathered(module: Any, stored: Stored) -> list[tuple[Any, str, GlobalTensor]]:
    """Leave out a parameter that the user has since replaced or converted."""
    found = []
    for path, sbp in stored.items():
        owner, (*parts, name) = module, path.split(".")
        for part in parts:
            owner = getattr(owner, part, None)
        parameter = registered_tensors(owner)[0].get(name) if owner is not None else None
        if isinstance(parameter, GlobalTensor) and name not in vars(owner) and parameter.sbp == sbp:
            found.append((owner, name, parameter))
    return found
