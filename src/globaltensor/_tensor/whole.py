"""Runs an operator on whole tensors, on every rank of the world.

This serves when shapes alone cannot tell the result, and for operators that draw random numbers.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from globaltensor._tensor.events import Cause, Step, observers, report
from globaltensor._tensor.operands import (
    common_placement,
    operands,
    states_of,
    substitute,
    written_operands,
)
from globaltensor._tensor.random import drawing_alike, reads_only_shape
from globaltensor._tensor.state import State, from_whole
from globaltensor._tensor.tensor import GlobalTensor, rebind, wrap
from globaltensor._torch_private import Operator, applying_lazy_bits, schema
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout, everywhere, replicated
from globaltensor._world.copy import copy
from globaltensor._world.interface import Intent


def run_whole(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any], digest: int, draws: bool = False
) -> Any:
    name = schema(op).name
    cause = Cause("item") if name == "_local_scalar_dense" else Cause(name, is_operator=True)
    tensors, written = operands(args, kwargs), written_operands(op, args, kwargs)
    placement = common_placement(name, [tensors[at] for at in written] + tensors)
    states = states_of(tensors, placement)
    world = states[0].world
    device = piece_device(placement.type, world)
    origin = hash((digest, *(state.fingerprint() for state in states)))
    targets = [at for at in written if isinstance(tensors[at], GlobalTensor)]
    for at in targets:
        states[at].check_writable()
    fills = draws and reads_only_shape(op)
    wholes = [
        _gathered(state, cause, device, skip_values=fills and at == 0)
        if isinstance(tensor, GlobalTensor)
        else tensor
        for at, (tensor, state) in enumerate(zip(tensors, states, strict=True))
    ]
    args, kwargs = substitute(args, kwargs, wholes)
    intent = Intent(name, "(random numbers)", origin)
    generator = drawing_alike(intent, device, kwargs.get("generator")) if draws else nullcontext(0)
    with generator as seed, applying_lazy_bits():
        result = op(*args, **kwargs)
    origin = hash((origin, seed))

    for at in targets:
        _write(tensors[at], wholes[at], origin)
    returned = {id(wholes[at]): tensors[at] for at in written}
    outputs = [states[at] for at in targets]

    def wrapped(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(wrapped, value))
        if not isinstance(value, torch.Tensor) or id(value) in returned:
            return returned.get(id(value), value)
        if schema(op).is_view:
            raise RuntimeError(f"{op} cannot make a view of a global tensor.")
        like = states[0].spec
        keeps_split = draws and value.shape == like.shape and like.layout.placement == placement
        layout = like.layout.inherited_by(value.ndim) if keeps_split else replicated(placement)
        outputs.append(from_whole(value, layout, world, hash((origin, len(outputs)))))
        return wrap(outputs[-1])

    result = wrapped(result)
    if observers:
        layouts: list[Layout] = [everywhere(placement.type, world.size)] * len(states)
        layouts[0] = states[0].spec.layout if fills else layouts[0]
        report(world, Step(cause, states, layouts, outputs, cause.is_operator and not fills))
    return result


def _gathered(state: State, cause: Cause, device: torch.device, skip_values: bool) -> torch.Tensor:
    """The strides are those of a single process, as the order of random draws follows them."""
    spec = state.spec
    if skip_values:
        return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)
    whole = copy(state.gather(cause), device)
    if whole.stride() == spec.stride or spec.may_overlap:
        return whole
    return whole.new_empty_strided(spec.shape, spec.stride).copy_(whole)


def _write(target: Any, whole: torch.Tensor, origin: int) -> None:
    state: State = target._state
    layout = state.spec.layout
    if whole.shape == state.spec.shape:
        state.read().copy_(from_whole(whole, layout, state.world, origin).piece)
        state.record_write(origin)
    else:  # an `out` argument that the operator resized
        rebind(target, from_whole(whole, layout.inherited_by(whole.ndim), state.world, origin))
