"""``__torch_function__``: what happens to a user's call before torch turns it into operators."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from globaltensor._state.state import Borrowed, Cause
from globaltensor._state.wrapper import Wrapper, common_placement, wrap
from globaltensor._tensor.adoption import as_global, check_agreed
from globaltensor._tensor.attention import attention
from globaltensor._tensor.backward import BACKWARD_FUNCTIONS, backward, register_hook
from globaltensor._tensor.bags import embedding_bag
from globaltensor._tensor.contractions import einsum, tensordot
from globaltensor._tensor.conversions import (
    keep_layout_of_gradient,
    needs_grad,
    refuse_dtensor,
    relayout,
)
from globaltensor._tensor.experts import with_split_experts
from globaltensor._tensor.mode_state import innermost
from globaltensor._tensor.multihead import multi_head_attention
from globaltensor._tensor.products import linear, matmul
from globaltensor._tensor.reshaping import RESHAPING
from globaltensor._tensor.view_chains import LONGEST_CHAIN, shortened
from globaltensor._torch_private import (
    SHALLOW_COPY_TEST,
    base_getter,
    flatten_weights_for_cudnn,
    grouped_mm,
    in_transform,
    is_transformed,
    never_compiled,
    pack_padded_sequence,
    without_cudnn,
    without_subclass_functions,
)
from globaltensor._values.arguments import operands, substitute
from globaltensor._values.device import piece_device
from globaltensor._values.hollow import PLAIN, class_like
from globaltensor._values.layout import replicated
from globaltensor._values.placement import Placement
from globaltensor._world.current import current_world

_SEQUENCES = list, tuple
# How the names of functions begin whose lists may hold the tensors of several stages.
_ITEM_BY_ITEM = "_foreach_", "_amp_foreach_", "_fused_ada", "_fused_sgd"
_ATTRIBUTES = "shape dtype ndim layout requires_grad is_leaf grad grad_fn is_sparse is_meta"
# These read no data. One rank may ask them alone, so they must not make autograd replay a view.
_QUERIES = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split()]
    + [getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")]
)


@never_compiled
def call_on_global(
    cls: type[Wrapper], func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
) -> Any:
    """Serve a call in which a tensor is global."""
    if len(types) > 1 and not _are_ours(types, cls._local_class):
        return NotImplemented
    kwargs = kwargs or {}
    if func in BACKWARD_FUNCTIONS:
        return _backward(cls, func, types, args, kwargs)
    with without_subclass_functions():
        if func in _QUERIES and type(answer := func(*args, **kwargs)) is not torch.Tensor:
            return answer
        if not _ready_on(cls, (*args, *kwargs.values()) if kwargs else args, None):
            args, kwargs = _prepared(cls, func, args, kwargs)
        route = _ROUTES.get(func)
        if route is None or in_transform() or (result := route(*args, **kwargs)) is NotImplemented:
            result = func(*args, **kwargs) if kwargs else func(*args)
        if type(result) is cls and result._state.depth < LONGEST_CHAIN:
            return result
        return _finished(cls, result, operands(args, kwargs))


def _ready_on(cls: type[Wrapper], values: Iterable[Any], placement: Any) -> Any:
    """Return the placement of the tensors so far, or False if one is local or elsewhere."""
    for value in values:
        if type(value) is cls:
            if value.requires_grad:
                keep_layout_of_gradient(value)
            own = value._state.spec.layout.placement
            placement = own if placement is None or own is placement or own == placement else False
        elif isinstance(value, _SEQUENCES):
            placement = _ready_on(cls, value, placement)
        elif isinstance(value, torch.Tensor):
            placement = False
    return placement


@never_compiled
def call_on_local(
    cls: type[Wrapper], func: Any, types: Sequence[type], args: Any, kwargs: Any
) -> Any:
    """Serve a call in which no tensor is global. It is torch's, but returns our local class."""
    local_class = cls._local_class
    # Torch asks a user's subclass first, though a global tensor may be among the operands.
    if not _are_ours(types, local_class) or any(issubclass(kind, Wrapper) for kind in types):
        return NotImplemented
    if func in BACKWARD_FUNCTIONS:
        return _backward(cls, func, types, args, kwargs)
    with without_subclass_functions():
        result = func(*args, **kwargs)
        return result if func == base_getter else adopt(local_class, result, operands(args, kwargs))


def backward_in_mode(
    mode: TorchFunctionMode, cls: type[Wrapper], func: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    """Torch turns a mode off inside a call, but backward runs hooks and checkpointed layers."""
    with mode:
        if any(issubclass(kind, cls._local_class) for kind in types):
            return _backward(cls, func, types, args, kwargs)
        return redispatch_function(func, types, args, kwargs)


def _backward(cls: type[Wrapper], func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
    return adopt(cls._local_class, backward(cls, func, types, args, kwargs), operands(args, kwargs))


def _are_ours(types: Sequence[type], local_class: type) -> bool:
    return all(kind is torch.Tensor or issubclass(kind, local_class) for kind in types)


def adopt(local_class: type[torch.Tensor], result: Any, given: Sequence[torch.Tensor]) -> Any:
    """Make the plain tensors in ``result`` ours, but for those that the user passed in."""

    def change_class(tensor: torch.Tensor) -> torch.Tensor:
        # `as_subclass` would add a node to the graph, and a leaf would be one no longer.
        if type(tensor) in PLAIN and not is_transformed(tensor):
            tensor.__class__ = class_like(tensor, local_class)
        return tensor

    return _map_new(result, given, change_class)


def _finished(cls: type[Wrapper], result: Any, given: Sequence[Any]) -> Any:
    """Torch makes a few results without an operator. They become global as well."""
    if (placement := _first_placement(given)) is None:  # the global tensor was in a slice, say
        return adopt(cls._local_class, result, given)

    def finish(tensor: Any) -> Any:
        if type(tensor) in PLAIN and not is_transformed(tensor):
            return as_global(cls, tensor, placement)
        return shortened(tensor) if type(tensor) is cls else tensor

    return _map_new(result, given, finish)


def _first_placement(tensors: Sequence[Any]) -> Placement | None:
    return next((x._state.spec.layout.placement for x in tensors if isinstance(x, Wrapper)), None)


def _map_new(result: Any, given: Sequence[Any], change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(result, torch.Tensor):
        return result if any(result is x for x in given) else change(result)
    if isinstance(result, list | tuple) and any(isinstance(x, torch.Tensor) for x in result):
        items = [_map_new(x, given, change) for x in result]
        return getattr(result, "_make", type(result))(items)
    return result


def _prepared(
    cls: type[Wrapper], func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Refuse or admit local operands, and move operands whose gradient must find its way back."""
    name, tensors = getattr(func, "__name__", str(func)), operands(args, kwargs)
    if (placement := _first_placement(tensors)) is None:
        return args, kwargs
    spans_placements = name in ("copy_", "__setitem__", SHALLOW_COPY_TEST)
    if not spans_placements and not name.startswith(_ITEM_BY_ITEM):
        placement = common_placement(name, tensors)

    def prepare(tensor: Any) -> Any:
        if isinstance(tensor, Wrapper):
            if tensor._state.spec.layout.placement == placement:
                return tensor
            if not needs_grad(tensor) and not (name == "__setitem__" and _picks_items(args[1])):
                return tensor
            return relayout(tensor, replicated(placement), Cause(name, is_operator=True))
        if is_transformed(tensor):  # it may stand for a global one, which dispatch will see
            return tensor
        if tensor.is_meta and getattr(func, "namespace", None) == "prims":
            return tensor  # forward mode works out the shape of a product with a zero tangent
        is_number = not isinstance(tensor, cls._local_class) and tensor.ndim == 0
        refuse_dtensor(tensor)
        fingerprint = 0
        if not is_number and innermost.mode.layout is None:
            # A plain tensor may be copied, as from a state dict. One of ours could be a piece.
            is_copied = name == "copy_" and tensor is not args[0]
            if not is_copied or isinstance(tensor, cls._local_class):
                _refuse_local(name, tensor, is_copied)
            fingerprint = check_agreed(tensor, placement, "the plain source of copy_")
        if needs_grad(tensor):
            raise RuntimeError(
                f"{name} got a global tensor and a local one that requires a gradient. "
                "Convert the local one, or its module, with to_global(x, placement, sbp)."
            )
        if is_number:
            return tensor
        return wrap(cls, Borrowed(tensor, placement, current_world(), fingerprint))

    return substitute(args, kwargs, [prepare(tensor) for tensor in tensors])


def _picks_items(index: Any) -> bool:
    """Torch writes through any other index with ``copy_``, which reads from any placement."""
    parts = index if isinstance(index, tuple) else [index]
    return not all(x is None or x is ... or type(x) in (int, slice) for x in parts)


def _refuse_local(name: str, tensor: torch.Tensor, is_copied: bool) -> NoReturn:
    message = (
        f"{name} got a global tensor and a local one of shape {tuple(tensor.shape)}. "
        "Convert the local one with to_global(x, placement, sbp), or run this code inside "
        "`with global_mode(placement):`, which reads local tensors as broadcast."
    )
    if is_copied:
        message += " For a checkpoint, use load(path, global_src_rank=0) or torch.load(path)."
    raise RuntimeError(message)


def _tensor_split(input: Any, indices: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Torch reads a tensor of indices straight from memory."""
    if not isinstance(indices, Wrapper):
        return NotImplemented
    return torch.tensor_split(input, indices.tolist(), *args, **kwargs)


def _by_cells(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """cuDNN's recurrent layers have no rule, and would gather under a lock that all ranks need."""
    with without_cudnn():
        return layer(*args, **kwargs)


def _refuse_packing(*args: Any, **kwargs: Any) -> Any:
    raise RuntimeError("A global tensor cannot be a packed sequence. Use the padded tensor.")


def _check_device(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a GPU, torch's own error would come first, and offer no way out."""
    target = kwargs.get("device", args[0] if args else None)
    if isinstance(target, str | torch.device):
        piece_device(torch.device(target).type, current_world())
    return NotImplemented


# Functions that torch would turn into operators in a way that does not suit global tensors. Each
# route returns NotImplemented if torch's way serves after all.
_ROUTES: dict[Any, Callable[..., Any]] = {
    **RESHAPING,
    torch.matmul: matmul,
    torch.linalg.matmul: matmul,
    torch.Tensor.matmul: matmul,
    torch.Tensor.__matmul__: matmul,
    torch.einsum: einsum,
    torch.tensordot: tensordot,
    torch.nn.functional.embedding_bag: embedding_bag,
    torch.nn.functional.linear: linear,
    torch.nn.functional.multi_head_attention_forward: multi_head_attention,
    torch.nn.functional.scaled_dot_product_attention: attention,
    **{f: partial(_by_cells, f) for f in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)},
    flatten_weights_for_cudnn: lambda *args, **kwargs: None,
    grouped_mm: with_split_experts,
    pack_padded_sequence: _refuse_packing,
    torch.tensor_split: _tensor_split,
    torch.Tensor.tensor_split: _tensor_split,
    torch.Tensor.register_hook: register_hook,
    torch.Tensor.data.__set__: lambda tensor, value: setattr(tensor, "data", value),  # type: ignore[attr-defined]
    torch.Tensor.to: _check_device,
    torch.Tensor.cuda: lambda tensor, *args, **kwargs: _check_device(tensor, "cuda"),
}
