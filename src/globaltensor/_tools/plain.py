"""Running parallel code on whole, plain tensors. ``check`` and ``plan`` both rest on this."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from globaltensor._nn.sharding import shard
from globaltensor._state.state import Cause
from globaltensor._state.wrapper import state_of
from globaltensor._tensor.backward import BACKWARD_FUNCTIONS
from globaltensor._tensor.creation import made_global
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._tensor.local_map import run_on_pieces
from globaltensor._tensor.mode import global_factories
from globaltensor._tensor.tensor import GlobalTensor, Tensor, to_global, to_local
from globaltensor._torch_private import (
    device_constructors,
    mark_as_parameter,
    without_torch_function,
)
from globaltensor._values.arguments import operands, substitute
from globaltensor._values.hollow import class_like
from globaltensor._values.layout import Layout, SbpArgument, replicated
from globaltensor._values.placement import Placement
from globaltensor._values.sbp import Sbp

_LIBRARIES = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}")


class CallId(NamedTuple):
    """Names a call, so that another run of the same code can recognise it."""

    function: str
    line: str
    detail: Hashable
    repeat: int


class Interceptor(TorchFunctionMode):
    """Sees each call that the user's code makes to torch, or to our conversions."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: Counter[Hashable] = Counter()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def gradients_of(self, outputs: Any, inputs: Any, seeds: Any) -> Sequence[torch.Tensor | None]:
        """Run ``autograd.grad`` on exactly these tensors, and intercept the code that it runs."""
        options = {"grad_outputs": seeds, "allow_unused": True}
        with self:
            return redispatch_function(torch.autograd.grad, (), (outputs, inputs), options)  # type: ignore[no-any-return]

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor that calls get in place of this one."""
        return tensor

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def call_id(self, func: Any, detail: Hashable = None) -> CallId:
        key = getattr(func, "__name__", ""), _calling_line(), detail
        self._seen[key] += 1
        return CallId(*key, self._seen[key])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = operands(args, kwargs)
        others = [self.stand_in(tensor) for tensor in given]
        if any(other is not tensor for other, tensor in zip(others, given, strict=True)):
            args, kwargs = substitute(args, kwargs, others)
        if func in BACKWARD_FUNCTIONS:
            with self:  # backward runs the user's code too
                return redispatch_function(func, types, tuple(args), kwargs)
        return self.handle(func, args, kwargs)


class Whole(Tensor):
    """A plain tensor that answers questions about its layout as the global one would."""

    _layout: Layout | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return func(*args, **kwargs or {})

    @property
    def is_global(self) -> bool:
        return self._layout is not None

    @property
    def placement(self) -> Placement:
        return self._layout.placement if self._layout else super().placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        return self._layout.sbp if self._layout else super().sbp

    def global_id(self) -> int:
        return id(self) if self._layout else super().global_id()

    def check_meta_consistency(self) -> None:
        return None if self._layout else super().check_meta_consistency()

    def global_to_global(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.to_global(*args, **kwargs)

    def to_local(self, *, copy: bool = False) -> Tensor:
        return to_local(self, copy)  # type: ignore[arg-type]


@seen_by_modes
def in_plain_run() -> bool:
    return False


class PlainRun(Interceptor):
    """Conversions are the identity, and factories make whole tensors on one device."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = torch.device(device)
        # Inside global_mode, the layout that new tensors would have.
        self._mode_layout: Layout | None = None

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with without_torch_function():
            if func is in_plain_run:
                return True
            if func is shard:
                return arguments_of(func, args, kwargs)["module"]
            if func is Tensor._whole:
                return func(*args, **kwargs)
            if func is global_factories:
                return self._global_mode(*args)
            if func is to_global:
                given = arguments_of(func, args, kwargs)
                return self.to_global(*(given[x] for x in ("tensor", "placement", "sbp", "copy")))
            if func is to_local:
                return self.to_local(**arguments_of(func, args, kwargs))
            if func is made_global:
                return self.made_global(*args[1:6])
            if func is run_on_pieces:  # with one rank, the pieces are the whole tensors
                return self.call(args[0], args[3:], kwargs)
            args = [self._device if isinstance(arg, torch.device) else arg for arg in args]
            if kwargs.get("device") is not None or func in device_constructors():
                kwargs = {**kwargs, "device": self._device}
            return self.call(func, args, kwargs)

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def to_global(
        self, tensor: torch.Tensor, placement: Placement | None, sbp: SbpArgument | None, copy: bool
    ) -> torch.Tensor:
        old = layout_of(tensor)
        new = _changed(old, placement, sbp)
        shares_memory = not copy and old in (None, new)
        return as_whole(tensor.view_as(tensor) if shares_memory else tensor.clone(), new)

    def to_local(self, tensor: torch.Tensor, copy: bool) -> torch.Tensor:
        return as_whole(tensor.clone() if copy else tensor.view_as(tensor), None)

    def made_global(
        self, make: Any, args: Any, options: dict[str, Any], placement: Any, sbp: Any
    ) -> torch.Tensor:
        made = make(*args, **{**options, "device": self._device})
        return as_whole(made, _changed(None, placement, sbp))

    @contextmanager
    def _global_mode(self, layout: Layout | None) -> Iterator[None]:
        outer, self._mode_layout = self._mode_layout, layout
        try:
            yield
        finally:
            self._mode_layout = outer


def as_whole(tensor: torch.Tensor, layout: Layout | None) -> Whole:
    """Change the class of a new tensor in place, which keeps a leaf a leaf."""
    tensor.__class__ = class_like(tensor, Whole)
    assert isinstance(tensor, Whole)
    with without_torch_function():
        tensor._layout = layout and layout.without_splits_beyond(tensor.ndim)
    return tensor


def whole_copy(tensor: torch.Tensor, device: str, cause: Cause) -> Whole:
    """Return a new leaf with the whole value. For a global tensor, every rank must call this."""
    with without_torch_function():
        # The strides matter, as the order of random draws follows them.
        if isinstance(tensor, GlobalTensor):
            state = state_of(tensor)
            result = torch.empty_like(state.spec.meta(), device=device)
            if device != "meta":
                result.copy_(state.gather(cause))
        else:
            result = tensor.detach().to(device, copy=True)
        result = as_whole(result.requires_grad_(tensor.requires_grad), layout_of(tensor))
        if isinstance(tensor, torch.nn.Parameter):
            mark_as_parameter(result)
        return result


def layout_of(tensor: torch.Tensor) -> Layout | None:
    if isinstance(tensor, GlobalTensor):
        return tensor._state.spec.layout
    return tensor._layout if isinstance(tensor, Whole) else None


def moved(layout: Layout | None, placement: Placement) -> Layout:
    """Return the layout on another placement: the same SBPs if they fit, or else broadcast."""
    whole = replicated(placement)
    return Layout(placement, layout.sbp) if layout and len(layout.sbp) == len(whole.sbp) else whole


def arguments_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(func).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _changed(old: Layout | None, placement: Any, sbp: Any) -> Layout | None:
    placement = old.placement if placement is None and old else placement
    if not isinstance(placement, Placement):
        return None
    if sbp is None:
        return moved(old, placement)
    return Layout(placement, tuple(sbp) if isinstance(sbp, list | tuple) else (sbp,))


def _calling_line() -> str:
    """The search ends where the run began, since two runs begin on different lines."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Interceptor.run.__code__:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
