"""Operators that are about memory, strides or devices rather than about values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from globaltensor._tensor.conversions import converted
from globaltensor._tensor.events import Cause, Step, observers, report
from globaltensor._tensor.operands import states_of
from globaltensor._tensor.state import State
from globaltensor._tensor.tensor import GlobalTensor, rebind, state_of, wrap, wrap_view
from globaltensor._torch_private import Operator, schema, set_lazy_bits
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout, replicated
from globaltensor._values.spec import spec_of


def on_device(op: Operator, tensor: Any, device: torch.device | None) -> Any:
    """Return the first operand of ``op``, on a placement of the type of its ``device`` argument."""
    state = state_of(tensor)
    if device is None or device.type == state.spec.layout.placement.type:
        return tensor
    layout = state.spec.layout.with_type(device.type)
    if schema(op).name == "_to_copy":
        return wrap(converted(state, layout, Cause("to")))
    return wrap(_uninitialised(state.spec.meta(), layout, state))


def change_metadata(op: Operator, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operator such as ``t_``: take the view, and let the tensor stand for it."""
    declared = schema(op)
    view = getattr(torch.ops.aten, declared.name.removesuffix("_"), None)
    if view is None or declared.name == "set_" or not isinstance(tensor, GlobalTensor):
        raise RuntimeError(
            f"{declared.name} works on a tensor's storage, which a global tensor does not have. "
            "Use copy_ to write values, or x.data = y to replace them."
        )
    rebind(tensor, view(tensor, *args, **kwargs)._state)
    return tensor


def _resize(op: Operator, tensor: Any, size: Any, **options: Any) -> Any:
    shape = tuple(size.shape if isinstance(size, torch.Tensor) else size)
    if not isinstance(tensor, GlobalTensor):
        return tensor.resize_(shape, **options)
    state = state_of(tensor)
    like = torch.empty(shape, dtype=tensor.dtype, device="meta", **options)
    if tensor.numel() == 0:
        rebind(tensor, _uninitialised(like, state.spec.layout.inherited_by(like.ndim), state))
    elif shape != tensor.shape:
        tensor.as_strided_(shape, like.stride())
    return tensor


def _uninitialised(like: torch.Tensor, layout: Layout, parent: State) -> State:
    shape = layout.piece_shape(tuple(like.shape), parent.world.rank)
    device = piece_device(layout.placement.type, parent.world)
    piece = torch.empty(shape, dtype=like.dtype, device=device)
    return State(piece, spec_of(like, layout), parent.world, parent.fingerprint())


def _copy(op: Operator, target: Any, source: torch.Tensor, non_blocking: bool = False) -> Any:
    """The source comes straight to the target's layout, from any placement."""
    if not isinstance(target, GlobalTensor):
        return NotImplemented
    state, cause = state_of(target), Cause("copy_", is_operator=True)
    state.check_writable()
    if state.spec.may_overlap:
        raise RuntimeError("copy_ cannot write into a tensor whose elements share memory.")
    source = source if source.dtype == target.dtype else source.to(target.dtype)
    source = source if source.shape == target.shape else source.expand(target.shape)
    layout = state.spec.layout
    (given,) = states_of([source], layout.placement)
    # Autograd either detaches a leaf's gradient or copies it into `new_empty_strided`, depending
    # on who else refers to it, which may differ by rank. Both must give one layout and fingerprint.
    is_replaced = state.root() is state and layout == given.spec.layout
    write = state.origin ^ given.fingerprint()
    write = write if is_replaced else hash((write, state.fingerprint(), given.origin))
    # A slice of the source might overlap the target in a way that the whole does not.
    read = given.copy_as if given.root() is state.root() else given.read_as
    piece = read(layout, cause)
    state.read().copy_(piece)
    state.record_write(write)
    if observers:
        report(state.world, Step(cause, [state, given], [layout, layout], [state]))
    return target


def _detach(op: Operator, tensor: Any) -> Any:
    state = state_of(tensor)
    alias = state.alias(state.spec)
    if observers:
        report(state.world, Step(Cause("detach", True), [state], [state.spec.layout], [alias]))
    return wrap_view(alias, tensor)


def _new_empty_strided(op: Operator, tensor: Any, size: Any, stride: Any, **options: Any) -> Any:
    state = state_of(tensor)
    like, layout = op(state.spec.meta(), size, stride, **options), state.spec.layout
    layout = layout if like.shape == tensor.shape else layout.inherited_by(like.ndim)
    return wrap(_uninitialised(like, layout, state))


def _as_strided(
    op: Operator, tensor: Any, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Any:
    """Strides index the memory of a single process, so rebuild that memory in a mirror."""
    state, cause = state_of(tensor), Cause("as_strided", is_operator=True)
    root, layout = state.root(), replicated(state.spec.layout.placement)
    memory, like = root.spec.meta(), op(state.spec.meta(), size, stride, offset)
    stop = spec_of(like, layout).meta().untyped_storage().nbytes()
    is_inside = like.numel() == 0 or stop <= memory.untyped_storage().nbytes()
    if not is_inside or root.spec.dtype != like.dtype or root.spec.may_overlap or root.spec.offset:
        raise RuntimeError(
            "On a global tensor, as_strided and resize_ must stay within the elements of the "
            "base tensor, and keep its dtype. Make a new tensor instead."
        )
    mirror = root.mirror(layout, cause)
    if state.world.rank in layout.ranks:
        with torch.inference_mode(False):  # like every mirror
            laid_out = mirror.piece.new_empty_strided(root.spec.shape, root.spec.stride)
        mirror.piece = laid_out.copy_(mirror.piece)
        piece = mirror.piece.as_strided(size, stride, like.storage_offset())
        set_lazy_bits(piece, state.spec.conj, state.spec.neg)
    else:
        piece = mirror.piece.new_empty(layout.piece_shape(tuple(size), state.world.rank))
    origin = hash((state.fingerprint(), *size, *stride, like.storage_offset()))
    view = State(piece, spec_of(like, layout), state.world, origin, view_of=mirror)
    if observers:
        report(state.world, Step(cause, [state], [layout], [view], not root.spec.layout.is_whole))
    return wrap_view(view, tensor)


def _is_set_to(op: Operator, *pair: Any) -> bool:
    if not all(isinstance(x, GlobalTensor) for x in pair):
        return False
    first, second = ((x._state.root(), x.shape, x.stride(), x.storage_offset()) for x in pair)
    return first == second


MEMORY_OPERATORS: dict[str, Callable[..., Any]] = {
    "as_strided.default": _as_strided,
    "copy_.default": _copy,
    "detach.default": _detach,
    "new_empty_strided.default": _new_empty_strided,
    "is_pinned.default": lambda op, tensor, *_: tensor._state.piece.is_pinned(),
    "is_same_size.default": lambda op, first, second: first.shape == second.shape,
    "is_set_to.default": _is_set_to,
    "resize_.default": _resize,
    "resize_as_.default": _resize,
}
