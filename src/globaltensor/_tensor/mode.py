"""A block in which code that knows nothing of global tensors can run on them."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from globaltensor._naming import public
from globaltensor._tensor.backward import BACKWARD_FUNCTIONS
from globaltensor._tensor.calls import backward_in_mode
from globaltensor._tensor.creation import made_whole
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._tensor.mode_state import DISABLED, Mode, innermost
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._torch_private import device_constructors
from globaltensor._values.arguments import operands
from globaltensor._values.layout import (
    Layout,
    SbpArgument,
    parse_layout,
    parse_placement,
    replicated,
)
from globaltensor._values.placement import Placement
from globaltensor._world.current import current_world

# The ranks are checked later, as the plain run of `check` enters a mode in a world of one.
_ANY_SIZE = sys.maxsize


@public("globaltensor.global_mode")
@contextmanager
def global_mode(placement: Placement) -> Iterator[None]:
    """Inside this block, new tensors are global and broadcast on ``placement``."""
    with _entered(Mode(replicated(parse_placement(placement, _ANY_SIZE)))):
        yield


@public("globaltensor.utils.global_view.global_mode")
@contextmanager
def oneflow_global_mode(
    enabled: bool, placement: Placement | None = None, sbp: SbpArgument | None = None
) -> Iterator[None]:
    """Inside this block, new tensors have the given layout, or are local again."""
    if isinstance(enabled, Placement):
        raise TypeError("This global_mode takes a flag first: global_mode(True, placement, sbp).")
    layout = parse_layout(placement, sbp, _ANY_SIZE) if enabled else None
    with _entered(Mode(layout, covers_local_templates=True) if enabled else DISABLED):
        yield


@contextmanager
def _entered(mode: Mode) -> Iterator[None]:
    factories = global_factories(mode.layout)
    outer, innermost.mode = innermost.mode, mode
    try:
        with factories:
            yield
    finally:
        innermost.mode = outer


@seen_by_modes
def global_factories(layout: Layout | None) -> AbstractContextManager[Any]:
    if layout is None:
        return nullcontext()
    return _GlobalFactories(parse_layout(layout.placement, layout.sbp, current_world().size))


class _GlobalFactories(TorchFunctionMode):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARD_FUNCTIONS:
            return backward_in_mode(self, GlobalTensor, func, types, args, kwargs)
        is_normal = func is torch.normal and not operands(args, kwargs)
        if not (func in device_constructors() or is_normal) or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        is_kept = args and isinstance(args[0], _KEPT_AS_THEY_ARE.get(func, ()))
        if is_kept or innermost.mode is DISABLED or _is_called_by_plumbing():
            return func(*args, **kwargs)
        args = [x.item() if isinstance(x, GlobalTensor) else x for x in args]
        layout = self._layout
        if (device := kwargs.get("device")) is not None:
            layout = layout.with_type(torch.device(device).type)
        return made_whole(GlobalTensor, func, args, kwargs, layout, is_default_sbp=True)


def _is_called_by_plumbing() -> bool:
    """Torch's code for sending and for files makes buffers, which are each rank's own."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith(_PLUMBING))


_PLUMBING = "torch.distributed.", "torch.serialization", "torch.storage", "torch._utils"
_KEPT_AS_THEY_ARE = {
    torch.tensor: GlobalTensor,
    torch.as_tensor: torch.Tensor,
    torch.asarray: torch.Tensor,
}
