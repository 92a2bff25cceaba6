"""``__torch_dispatch__``: decides which treatment each operator gets."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import repeat
from typing import Any

import torch

from globaltensor._tensor import fingerprint
from globaltensor._tensor.decompositions import DECOMPOSITIONS
from globaltensor._tensor.memory import MEMORY_OPERATORS, change_metadata, on_device
from globaltensor._tensor.operands import substitute
from globaltensor._tensor.piecewise import runner
from globaltensor._tensor.random import does_draw, may_draw
from globaltensor._tensor.whole import run_whole
from globaltensor._torch_private import (
    Operator,
    applying_lazy_bits,
    is_composite,
    run_composite,
    schema,
    without_torch_function,
)

Handler = Callable[[Sequence[Any], dict[str, Any]], Any]


def dispatch(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with without_torch_function():
        if "device" in kwargs:
            name = schema(op).name
            if not (name == "_to_copy" or name.startswith("new_") or name.endswith("_like")):
                return run_whole(op, args, kwargs, _digest(op, args, kwargs))
            args = (on_device(op, args[0], kwargs.pop("device")), *args[1:])
        return _handler(op)(args, kwargs)


@cache
def _handler(op: Operator) -> Handler:
    special = _special_treatment(op)
    by_rule = runner(op)
    if special is None:
        return by_rule
    if op is torch.ops.aten.detach.default:  # autograd calls it often, and it reads no values
        return lambda args, kwargs: special(op, *args)

    def handle(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with applying_lazy_bits():
            result = special(op, *args, **kwargs)
        return by_rule(args, kwargs) if result is NotImplemented else result

    return handle


def _special_treatment(op: Operator) -> Callable[..., Any] | None:
    """Return a function of the operator and its arguments. It may decline with NotImplemented."""
    declared = schema(op)
    for table in (MEMORY_OPERATORS, DECOMPOSITIONS):
        if op.namespace == "aten" and (found := table.get(f"{declared.name}.{declared.overload}")):
            return found
    if is_composite(op):  # these arrive whole when autograd is off
        return lambda op, *args, **kwargs: run_composite(op, args, kwargs)
    if torch.Tag.inplace_view in op.tags:
        return change_metadata
    if declared.name.startswith("_foreach_"):
        return _one_by_one
    return _draw if may_draw(op) else None


def _one_by_one(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """The items of a foreach operator's lists each have a layout of their own."""
    count = next(len(arg) for arg in args if isinstance(arg, list))
    if count == 1:
        return NotImplemented
    if any(isinstance(arg, list) and len(arg) != count for arg in args):
        raise RuntimeError(f"The lists given to {schema(op).name} must have the same length.")

    def item(arg: Any, at: int) -> Any:
        has_items = isinstance(arg, list) or (isinstance(arg, torch.Tensor) and arg.numel() > 1)
        return arg[at : at + 1] if has_items else arg

    results = [
        op(*(item(arg, at) for arg in args), **{key: item(arg, at) for key, arg in kwargs.items()})
        for at in range(count)
    ]
    return None if results[0] is None else [result[0] for result in results]


def _draw(op: Operator, *args: Any, **kwargs: Any) -> Any:
    if not does_draw(op, args, kwargs):
        return NotImplemented
    return run_whole(op, args, kwargs, _digest(op, args, kwargs), draws=True)


def _digest(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """Return a fingerprint of the arguments that are not tensors, and are alike on all ranks."""
    shared = {**kwargs, "generator": None, "device": None}
    return fingerprint.of_text(f"{op} {substitute(args, shared, repeat(None))}")
