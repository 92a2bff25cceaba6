"""Converting the parameters and buffers of a module, in place."""

import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NoReturn, Self

import torch

from globaltensor._naming import public
from globaltensor._nn.successors import SUCCESSORS, caught_up, note_successor, successor_of
from globaltensor._nn.trees import named_tensors
from globaltensor._state.ledger import ledger_of
from globaltensor._tensor.conversions import settle_gradient
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tensor.tensor import to_global as tensor_to_global
from globaltensor._torch_private import gradient_hooks, mark_as_parameter, registered_tensors
from globaltensor._values.errors import LayoutError
from globaltensor._values.layout import SbpArgument
from globaltensor._values.placement import Placement
from globaltensor._world.current import current_world

ModuleSbp = SbpArgument | Mapping[str, SbpArgument]
# Given a parameter or buffer, a label for errors, and that tensor or its gradient.
Conversion = Callable[[torch.Tensor, str, torch.Tensor], torch.Tensor]


@public("globaltensor.nn.Module")
class Module(torch.nn.Module):
    """A ``torch.nn.Module`` that can make its parameters and buffers global."""

    def to_global(self, placement: Placement | None = None, sbp: ModuleSbp | None = None) -> Self:
        """Make every parameter and buffer global, in place, and return the module."""
        module_to_global(self, placement, sbp)
        return self

    def to_local(self) -> Self:
        """Replace every parameter and buffer with the calling rank's piece of it."""
        module_to_local(self)
        return self

    def to_consistent(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise an error that points to ``to_global``, which replaced this method."""
        raise RuntimeError("to_consistent has been removed. Use to_global with the same arguments.")


def module_to_global(module: torch.nn.Module, placement: Any, sbp: Any, **options: Any) -> None:
    named = _sbp_by_tensor(module, sbp) if isinstance(sbp, Mapping) else None

    def convert(owner: torch.Tensor, label: str, tensor: torch.Tensor) -> torch.Tensor:
        own = sbp if named is None else named.get(id(owner))
        return tensor_to_global(tensor, placement, own, label=label, **options)

    convert_tensors(module, convert)


def module_to_local(module: torch.nn.Module, copy: bool = False) -> None:
    def convert(owner: torch.Tensor, label: str, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, GlobalTensor):
            raise RuntimeError(f"to_local needs a global module, but {label} is local already.")
        return tensor.to_local(copy=copy)

    convert_tensors(module, convert)


def _sbp_by_tensor(module: torch.nn.Module, patterns: Mapping[str, Any]) -> dict[int, Any]:
    """Return, by a tensor's ``id``, the SBP of the last pattern that matches one of its names."""
    tensors = dict(named_tensors(module))
    if local := [name for name, tensor in tensors.items() if not isinstance(tensor, GlobalTensor)]:
        raise LayoutError(
            f"A dict of SBPs needs a global module, but {local[0]} is local. "
            "Call to_global with sbp.broadcast first, and then with the dict."
        )
    names, chosen = sorted(tensors), {}
    for pattern, sbp in patterns.items():
        if not isinstance(pattern, str) or not (matching := _matching(names, pattern)):
            some = ", ".join(list(tensors)[:8]) + (", ..." if len(tensors) > 8 else "")
            raise ValueError(
                f"The pattern {pattern!r} matches no parameter or buffer. A pattern must match a "
                f"whole name, with * for any text. The names are: {some}"
            )
        chosen.update({id(tensors[name]): sbp for name in matching})
    return chosen


def _matching(names: list[str], pattern: str) -> list[str]:
    """In the sorted ``names``, only those that begin as the pattern does need to be tried."""
    prefix = re.split(r"[*?[]", pattern)[0]
    start, stop = bisect_left(names, prefix), bisect_left(names, prefix + chr(sys.maxunicode))
    return [name for name in names[start:stop] if fnmatchcase(name, pattern)]


def convert_tensors(module: torch.nn.Module, convert: Conversion) -> None:
    """Change the module only once every conversion has succeeded."""
    tensors: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in named_tensors(module):
        tensors.setdefault(id(tensor), (name, tensor))
    results = {}
    with torch.no_grad():
        for key, (label, tensor) in tensors.items():
            try:
                value = convert(tensor, label, tensor)
                _check_ties(tensor, value)
            except (TypeError, ValueError) as error:
                error.add_note(f"The tensor is {label}. The module has not been changed.")
                raise
            grad = tensor.grad if tensor.is_leaf else None
            results[key] = (
                value,
                None if grad is None else convert(tensor, f"{label}.grad", grad),
            )
    replacements = {key: _updated(old, *results[key]) for key, (_, old) in tensors.items()}
    for part in module.modules():
        for slots in registered_tensors(part):
            for name, old in slots.items():
                if (new := replacements.get(id(old), old)) is not old:
                    slots[name] = new
                    note_successor(old, new, part, tensors[id(old)][0])


def _check_ties(old: torch.Tensor, value: torch.Tensor) -> None:
    """Refuse to untie a weight that is trained."""
    if not old.requires_grad:
        return
    if (successor := successor_of(old)) is not None and not _are_alike(successor, value):
        raise ValueError(
            "This parameter is shared with a module that to_global or to_local has converted in "
            "another way, and they would come untied. Convert both alike. To untie them, first "
            "give this module its own: layer.weight = nn.Parameter(layer.weight.detach().clone())."
        )
    moves = value is not old and isinstance(value, GlobalTensor)
    if moves and isinstance(old, GlobalTensor) and ledger_of(current_world()).is_tied(old._state):
        raise ValueError(
            "This parameter shares its memory with another, and to_global would untie them. Tie "
            "them as one parameter, as in head.weight = embedding.weight, or clone one's data."
        )


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    kinds = {
        (x.shape, x.dtype, x._state.spec.layout if isinstance(x, GlobalTensor) else None)
        for x in (first, second)
    }
    return len(kinds) == 1


def _updated(old: torch.Tensor, value: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
    if (successor := successor_of(old)) is not None and _are_alike(successor, value):
        return caught_up(successor, old)
    if value is old:
        return old
    stays_global = isinstance(old, GlobalTensor) and isinstance(value, GlobalTensor)
    if stays_global and old.is_meta == value.is_meta:
        new, old.grad, old.data = old, None, value
    else:
        new = value.detach().requires_grad_(old.requires_grad)
        vars(new).update(vars(old))
        vars(new).pop(SUCCESSORS, None)
        if isinstance(old, GlobalTensor):
            ledger_of(current_world()).retire_parameter(old._state)
        if isinstance(old, torch.nn.Parameter):
            mark_as_parameter(new)
        if new.requires_grad:
            _inherit_hooks(new, old)
    new.grad = grad
    return new


def _inherit_hooks(new: torch.Tensor, old: torch.Tensor) -> None:
    """Run the user's hooks of one leaf for another, as long as they are not removed."""
    before, after = gradient_hooks(old)

    def on_gradient(grad: torch.Tensor) -> torch.Tensor:
        for hook in list(before.values()):
            grad = grad if (changed := hook(grad)) is None else changed
        return grad

    def on_accumulation(leaf: torch.Tensor) -> None:
        for hook in list(after.values()):
            if hook is not settle_gradient:
                hook(leaf)

    if before:
        new.register_hook(on_gradient)
    if set(after.values()) - {settle_gradient}:
        new.register_post_accumulate_grad_hook(on_accumulation)
