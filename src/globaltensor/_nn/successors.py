"""A module's conversion replaces its parameters. Others may still hold the old ones."""

import weakref
from collections import OrderedDict
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from globaltensor._torch_private import never_compiled
from globaltensor._world.current import current_world
from globaltensor._world.interface import World

# The attribute of a replaced tensor.
SUCCESSORS = "_globaltensor_successors"


class _Successor(NamedTuple):
    tensor: torch.Tensor
    module: "weakref.ref[torch.nn.Module]"
    label: str
    # What the old tensor had at that time.
    stale_grad: torch.Tensor | None
    requires_grad: bool


class _ByRank(dict[World, _Successor]):
    def __reduce__(self) -> Any:
        return OrderedDict, ()  # a copy of the tensor has not been replaced


def note_successor(
    old: torch.Tensor, new: torch.Tensor, module: torch.nn.Module, label: str
) -> None:
    _watch_optimizers()
    grad = old.grad if old.is_leaf else None
    vars(old)[SUCCESSORS] = known = _ByRank(vars(old).get(SUCCESSORS, {}))
    known[current_world()] = _Successor(new, weakref.ref(module), label, grad, old.requires_grad)


def successor_of(old: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that has taken this one's place in a module that is still alive."""
    steps = _steps_from(old)
    return steps[-1].tensor if steps and steps[-1].module() is not None else None


def caught_up(successor: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Freeze or unfreeze the successor, if that was since done to the old tensor."""
    if old.requires_grad != _steps_from(old)[0].requires_grad:
        successor.requires_grad_(old.requires_grad)
    return successor


def _steps_from(old: torch.Tensor) -> list[_Successor]:
    steps = []
    while (known := vars(old).get(SUCCESSORS)) and (step := known.get(current_world())):
        steps.append(step)
        old = step.tensor
    return steps


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_replaced)


@never_compiled
def _refuse_replaced(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            steps = _steps_from(parameter)
            is_trained = bool(steps) and steps[-1].tensor.requires_grad
            if is_trained and (parameter.grad is None or parameter.grad is steps[0].stale_grad):
                raise RuntimeError(
                    f"This optimizer would not train {steps[0].label}: it holds the parameter that "
                    "to_global or to_local has since replaced. Create the optimizer after "
                    "converting the module."
                )
