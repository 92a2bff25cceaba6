"""The tensors among an operator's arguments."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from globaltensor._rules.rule import bind
from globaltensor._tensor.state import Borrowed, State
from globaltensor._tensor.tensor import GlobalTensor, state_of
from globaltensor._torch_private import Operator, schema
from globaltensor._values.placement import Placement
from globaltensor._world.current import current_world


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_in((*args, *kwargs.values()) if kwargs else args)


def substitute(
    args: Sequence[Any], kwargs: dict[str, Any], tensors: Iterable[Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the arguments with others in place of those that :func:`operands` finds."""
    others = iter(tensors)
    args = _replaced(args, others)
    return args, kwargs and dict(zip(kwargs, _replaced(kwargs.values(), others), strict=True))


def _replaced(values: Iterable[Any], others: Iterator[Any]) -> list[Any]:
    return [
        next(others)
        if isinstance(value, torch.Tensor)
        else type(value)(_replaced(value, others))
        if type(value) in (list, tuple)
        else value
        for value in values
    ]


def written_operands(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    arguments = zip(schema(op).arguments, bind(op, args, kwargs).values(), strict=True)
    flags = [declared.is_written for declared, value in arguments for _ in tensors_in([value])]
    return [at for at, is_written in enumerate(flags) if is_written]


def common_placement(name: str, tensors: Sequence[torch.Tensor]) -> Placement:
    """Return where an operator runs. Only a 0-dim operand may come from elsewhere."""
    specs = [x._state.spec for x in tensors if isinstance(x, GlobalTensor)]
    placements = dict.fromkeys(spec.layout.placement for spec in specs if spec.shape)
    if len(placements) > 1:
        first, second, *_ = placements
        raise RuntimeError(
            f"{name} needs its operands on one placement, but got {first} and {second}. "
            "Move one of them with x.to_global(placement=other.placement)."
        )
    return next(iter(placements), specs[0].layout.placement)


def states_of(tensors: Sequence[torch.Tensor], placement: Placement) -> list[State]:
    """Torch makes plain tensors of its own, for scalars and indices. They count as broadcast."""
    return [
        state_of(x) if isinstance(x, GlobalTensor) else Borrowed(x, placement, current_world())
        for x in tensors
    ]
