"""``__torch_function__``: what happens to a user's call before torch turns it into operators."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import redispatch_function

from globaltensor._tensor.conversions import as_global, keep_layout_of_gradient, relayout
from globaltensor._tensor.events import Cause
from globaltensor._tensor.operands import common_placement, operands, substitute, tensors_in
from globaltensor._tensor.products import PRODUCTS
from globaltensor._tensor.shortcuts import BINARY, QUERIES, binary
from globaltensor._tensor.state import Borrowed
from globaltensor._tensor.tensor import GlobalTensor, Tensor, wrap
from globaltensor._torch_private import (
    base_getter,
    pack_padded_sequence,
    without_subclass_functions,
)
from globaltensor._values.device import piece_device
from globaltensor._values.layout import replicated
from globaltensor._values.placement import Placement
from globaltensor._world.current import current_world

_OURS = frozenset((torch.Tensor, Tensor, GlobalTensor))
BACKWARD_FUNCTIONS = {torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class _Trust(threading.local):
    """Whether local operands are read as broadcast, as they are inside ``global_mode``."""

    is_given = False


trust = _Trust()


def call(func: Any, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func in BINARY and len(args) == 2 and not kwargs:
        if (result := binary(func, args[0], args[1])) is not None:
            return result
    elif func in QUERIES:
        with without_subclass_functions():
            if type(result := func(*args, **kwargs)) is not torch.Tensor:
                return result
    if not _OURS.issuperset(types) and not all(issubclass(kind, Tensor) for kind in types):
        return NotImplemented
    if func in BACKWARD_FUNCTIONS:
        return _backward(func, types, args, kwargs)
    with without_subclass_functions():
        tensors = operands(args, kwargs)
        for first in tensors:
            if type(first) is GlobalTensor:
                break
        else:
            result = func(*args, **kwargs)
            return result if func == base_getter else adopt(result, tensors)
        placement = first._state.spec.layout.placement
        if not _are_ready(tensors, placement):
            args, kwargs = substitute(args, kwargs, _prepared(func, tensors, placement))
        route = _ROUTES.get(func)
        if route is None or (result := route(*args, **kwargs)) is NotImplemented:
            result = func(*args, **kwargs)
        if type(result) is GlobalTensor:
            return result
        return _map_new(result, tensors, lambda plain: as_global(plain, placement))


def adopt(result: Any, given: Sequence[torch.Tensor]) -> Any:
    """Make the plain tensors in ``result`` ours, but for those that the user passed in."""

    def change_class(plain: torch.Tensor) -> torch.Tensor:
        # `as_subclass` would add a node to the graph, and a leaf would be one no longer.
        plain.__class__ = Tensor
        return plain

    return _map_new(result, given, change_class)


def _map_new(result: Any, given: Sequence[Any], change: Callable[[torch.Tensor], Any]) -> Any:
    if type(result) is torch.Tensor:
        return result if any(result is x for x in given) else change(result)
    if isinstance(result, list | tuple) and any(type(x) is torch.Tensor for x in result):
        items = [_map_new(x, given, change) for x in result]
        return getattr(result, "_make", type(result))(items)
    return result


def _are_ready(tensors: Sequence[Any], placement: Placement) -> bool:
    """Return whether all are global and on ``placement``."""
    ready = True
    for tensor in tensors:
        if type(tensor) is not GlobalTensor:
            ready = False
            continue
        if tensor.requires_grad:
            keep_layout_of_gradient(tensor)
        own = tensor._state.spec.layout.placement
        ready = ready and (own is placement or own == placement)
    return ready


def _prepared(func: Any, tensors: Sequence[Any], placement: Placement) -> list[Any]:
    """Refuse or admit local operands, and move operands whose gradient must find its way back."""
    name = getattr(func, "__name__", str(func))
    copies = name in ("copy_", "__setitem__")
    if (
        not copies
        and not name.startswith("_foreach_")
        and name != "_has_compatible_shallow_copy_type"
    ):
        placement = common_placement(name, tensors)

    def prepare(tensor: Any) -> Any:
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        if isinstance(tensor, GlobalTensor):
            if tensor.placement == placement or not needs_grad:
                return tensor
            return relayout(tensor, replicated(placement), Cause(name, is_operator=True))
        is_number = not isinstance(tensor, Tensor) and tensor.ndim == 0
        if not is_number and not trust.is_given:
            raise RuntimeError(
                f"{name} got a global tensor and a local one of shape {tuple(tensor.shape)}. "
                "Convert the local one with to_global(x, placement, sbp), or run this code inside "
                "`with global_mode(placement):`, which reads local tensors as broadcast."
            )
        if needs_grad:
            raise RuntimeError(
                f"{name} got a global tensor and a local one that requires a gradient. "
                "Convert the local one, or its module, with to_global(x, placement, sbp)."
            )
        return tensor if is_number else wrap(Borrowed(tensor, placement, current_world()))

    return [prepare(tensor) for tensor in tensors]


def _backward(func: Any, types: Sequence[type], args: Any, kwargs: dict[str, Any]) -> Any:
    """Leave this hook on, as backward runs the user's code: hooks and checkpointed layers."""
    outputs = tensors_in([args[0]])
    seeds = [kwargs.get(name) for name in ("gradient", "grad_tensors", "grad_outputs")]
    for output, seed in zip(
        outputs, _listed(next((x for x in seeds if x is not None), ())), strict=False
    ):
        if seed is not None and isinstance(seed, GlobalTensor) != isinstance(output, GlobalTensor):
            raise RuntimeError(
                "The gradient of a global tensor must be global, and that of a local one local. "
                "Convert it with to_global or to_local."
            )
    with without_subclass_functions():
        for output in outputs:
            if isinstance(output, GlobalTensor) and output.requires_grad:
                keep_layout_of_gradient(output)
    # On a GPU, torch would run backward on a thread of its own, and not as this rank.
    with torch.autograd.set_multithreading_enabled(False):
        result = redispatch_function(func, types, args, kwargs)
    if func is not torch.autograd.grad:
        return result
    with without_subclass_functions():
        return tuple(
            as_global(grad, x.placement)
            if isinstance(x, GlobalTensor) and grad is not None
            else adopt(grad, tensors_in(seeds))
            for x, grad in zip(args[1], result, strict=True)
        )


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _tensor_split(input: Any, indices: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Torch reads a tensor of indices straight from memory."""
    if not isinstance(indices, GlobalTensor):
        return NotImplemented
    return torch.tensor_split(input, indices.tolist(), *args, **kwargs)


def _refuse_packing(*args: Any, **kwargs: Any) -> Any:
    raise RuntimeError("A global tensor cannot be a packed sequence. Use the padded tensor.")


def _check_device(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a GPU, torch's own error would come first, and offer no way out."""
    target = kwargs.get("device", args[0] if args else None)
    if isinstance(target, str | torch.device):
        piece_device(torch.device(target).type, current_world())
    return NotImplemented


_ROUTES = {
    **PRODUCTS,
    pack_padded_sequence: _refuse_packing,
    torch.tensor_split: _tensor_split,
    torch.Tensor.tensor_split: _tensor_split,
    torch.Tensor.to: _check_device,
    torch.Tensor.cuda: lambda tensor, *args, **kwargs: _check_device(tensor, "cuda"),
}
