"""Converting the parameters and buffers of a module, in place."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NoReturn, Self

import torch

from globaltensor._naming import public
from globaltensor._nn.trees import named_tensors
from globaltensor._tensor import conversions
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._torch_private import gradient_hooks, mark_as_parameter, registered_tensors
from globaltensor._values.layout import SbpArgument
from globaltensor._values.placement import Placement

ModuleSbp = SbpArgument | Mapping[str, SbpArgument]
# Given the names of a tensor, a label for errors, and the tensor or its gradient.
Conversion = Callable[[list[str], str, torch.Tensor], torch.Tensor]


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
    if isinstance(sbp, Mapping):
        _check_patterns(module, sbp)

    def convert(names: list[str], label: str, tensor: torch.Tensor) -> torch.Tensor:
        own = sbp
        if isinstance(sbp, Mapping):
            matching = (sbp[pattern] for pattern in reversed(list(sbp)) if _matches(names, pattern))
            own = next(matching, None)
        return conversions.to_global(tensor, placement, own, label=label, **options)

    _convert(module, convert)


def module_to_local(module: torch.nn.Module, copy: bool = False) -> None:
    def convert(names: list[str], label: str, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, GlobalTensor):
            raise RuntimeError(f"to_local needs a global module, but {label} is local already.")
        return tensor.to_local(copy=copy)

    _convert(module, convert)


def _matches(names: list[str], pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)


def _check_patterns(module: torch.nn.Module, patterns: Mapping[str, Any]) -> None:
    tensors = dict(named_tensors(module))
    if local := [name for name, tensor in tensors.items() if not isinstance(tensor, GlobalTensor)]:
        raise ValueError(
            f"A dict of SBPs needs a global module, but {local[0]} is local. "
            "Call to_global with sbp.broadcast first, and then with the dict."
        )
    for pattern in patterns:
        if not isinstance(pattern, str) or not _matches(list(tensors), pattern):
            some = ", ".join(list(tensors)[:8]) + (", ..." if len(tensors) > 8 else "")
            raise ValueError(
                f"The pattern {pattern!r} matches no parameter or buffer. A pattern must match a "
                f"whole name, with * for any text. The names are: {some}"
            )


def _convert(module: torch.nn.Module, convert: Conversion) -> None:
    """Change the module only once every conversion has succeeded."""
    names, tensors = defaultdict(list), {}
    for name, tensor in named_tensors(module):
        names[id(tensor)].append(name)
        tensors[id(tensor)] = tensor
    results = {}
    with torch.no_grad():
        for key, tensor in tensors.items():
            label = names[key][0]
            try:
                value = convert(names[key], label, tensor)
            except (TypeError, ValueError) as error:
                error.add_note(f"The tensor is {label}. The module has not been changed.")
                raise
            grad = tensor.grad if tensor.is_leaf else None
            results[key] = (
                value,
                None if grad is None else convert(names[key], f"{label}.grad", grad),
            )
    replacements = {key: _updated(tensors[key], *results[key]) for key in tensors}
    for part in module.modules():
        for slots in registered_tensors(part):
            slots.update({name: replacements.get(id(old), old) for name, old in slots.items()})


def _updated(old: torch.Tensor, value: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
    if value is old:
        return old
    stays_global = isinstance(old, GlobalTensor) and isinstance(value, GlobalTensor)
    if stays_global and old.is_meta == value.is_meta:
        new, old.grad, old.data = old, None, value
    else:
        new = value.detach().requires_grad_(old.requires_grad)
        vars(new).update(vars(old))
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
            if hook is not conversions.settle_gradient:
                hook(leaf)

    if before:
        new.register_hook(on_gradient)
    if set(after.values()) - {conversions.settle_gradient}:
        new.register_post_accumulate_grad_hook(on_accumulation)
