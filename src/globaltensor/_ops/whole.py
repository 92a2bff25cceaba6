"""Binds a step that runs on whole tensors, on every rank of the world.

This serves when shapes alone cannot tell the result, and for operators that draw random numbers.
One that draws by a rule gathers nothing: each rank pads its pieces with zeros to the whole shapes.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch

from globaltensor._ops.deciding import Step
from globaltensor._ops.pieces import Arguments, Closure, Keywords
from globaltensor._ops.random import drawing_alike
from globaltensor._rules.rule import Pieces
from globaltensor._state import fingerprints
from globaltensor._state.state import State, from_whole
from globaltensor._state.wrapper import Wrapper, rebind, wrap
from globaltensor._torch_private import applying_lazy_bits, schema
from globaltensor._values import arguments
from globaltensor._values.box import as_index
from globaltensor._values.box import whole as whole_box
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout, replicated
from globaltensor._values.placement import members
from globaltensor._values.spec import Spec, spec_of
from globaltensor._world.copy import copy
from globaltensor._world.current import current_world
from globaltensor._world.devices import device_type
from globaltensor._world.interface import Intent

# In elements. CUDA's dropout deals out its numbers by how well the address of its input is aligned.
_ALIGNMENT = 64


def bind_to_wholes(cls: type[Wrapper], step: Step) -> Closure:
    targets = [at for at in step.written if at not in step.plain]
    kernel = _kernel(step)

    @applying_lazy_bits()
    def closure(states: list[Any], args: Arguments, kwargs: Keywords, fingerprint: int) -> Any:
        world, operands = current_world(), arguments.operands(args, kwargs)
        device = piece_device(step.placement.type, world)
        for at in targets:
            states[at].check_writable()
        wholes = [_whole(step, at, x) for at, x in enumerate(operands)]
        args, kwargs = arguments.substitute(args, kwargs, wholes)
        named = kwargs.get("device")
        if isinstance(named, torch.device) and device_type(named) == step.placement.type:
            kwargs["device"] = device  # each rank has its own
        intent = Intent(step.cause.name, "(random numbers)", fingerprint)
        drawing = drawing_alike(intent, members(step.placement), device, kwargs.get("generator"))
        with drawing if step.draws else nullcontext(0) as seed:
            result = kernel(*args, **kwargs)
        numbered = count(fingerprints.combine(fingerprint, seed))
        for at in targets:
            _write(operands[at], wholes[at], next(numbered))
        returned = {id(wholes[at]): operands[at] for at in step.written}
        predictions = iter(step.result if type(step.result) in (list, tuple) else [step.result])

        def wrapped(value: Any) -> Any:
            predicted = next(predictions, None)
            if not isinstance(value, torch.Tensor) or id(value) in returned:
                return returned.get(id(value), value)
            if schema(step.op).is_view:
                raise RuntimeError(f"{step.op} cannot make a view of a global tensor.")
            layout = predicted.layout if predicted else _layout_of(step, value)
            layout = layout.with_type(device_type(value.device))
            return wrap(cls, _kept(value, layout, next(numbered)))

        return arguments.map_results(wrapped, result)

    return closure


def _kernel(step: Step) -> Callable[..., Any]:
    if step.kernel is None:
        return step.op
    shapes = [x.shape for x in step.inputs]
    pieces = Pieces(shapes, list(map(whole_box, shapes)), [x.shape for x in step.outputs])
    return partial(step.kernel, pieces, step.op)


def _whole(step: Step, at: int, operand: Any) -> Any:
    """The strides are those of a single process, as the order of random draws follows them."""
    spec, layout = step.inputs[at], step.layouts[at]
    if at in step.plain:
        return operand
    device = piece_device(layout.placement.type, current_world())
    if step.result is not None:
        return _padded(operand._state.read_as(layout, step.cause), spec, layout, device)
    if at == 0 and not step.reads_values:
        return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)
    whole = copy(operand._state.gather(step.cause), device)
    if whole.stride() == spec.stride or spec.may_overlap:
        return whole
    return whole.new_empty_strided(spec.shape, spec.stride).copy_(whole)


def _padded(piece: torch.Tensor, spec: Spec, layout: Layout, device: torch.device) -> torch.Tensor:
    offset = spec.offset % _ALIGNMENT
    memory = torch.zeros(offset + spec.span, dtype=spec.dtype, device=device)
    whole = memory.as_strided(spec.shape, spec.stride, offset)
    if (box := layout.box(spec.shape, current_world().rank)) is not None:
        # An expanded tensor, such as a mask, stays small: its repeated items are written once.
        once = tuple(slice(None if stride else 1) for stride in spec.stride)
        whole[as_index(box)][once].copy_(piece[once])
    return whole


def _kept(result: torch.Tensor, layout: Layout, fingerprint: int) -> State:
    """Keep this rank's piece. Under P that is all of what it computed from its own term."""
    state = from_whole(result, layout.inherited_by(result.ndim), current_world(), fingerprint)
    state.spec = spec_of(state.spec.meta(), layout)
    return state


def _layout_of(step: Step, result: torch.Tensor) -> Layout:
    """Random numbers in the shape of the first operand keep its splits."""
    like = step.inputs[0]
    if step.draws and result.shape == like.shape and like.layout.placement == step.placement:
        return like.layout.inherited_by(result.ndim)
    return replicated(step.placement)


def _write(target: Wrapper, whole: torch.Tensor, fingerprint: int) -> None:
    state = target._state
    layout, world = state.spec.layout, state.world
    if whole.shape == state.spec.shape:
        state.read().copy_(from_whole(whole, layout, world, fingerprint).piece)
        state.note_write(fingerprint)
    else:  # an `out` argument that the operator resized
        rebind(target, from_whole(whole, layout.inherited_by(whole.ndim), world, fingerprint))
