"""The tensors that exist before a run. Runs get twins of them, so they stay as they were."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from globaltensor._nn.trees import held_tensors, leaves
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tools.plain import layout_of
from globaltensor._torch_private import mark_as_parameter, registered_tensors


@dataclass
class Source:
    name: str
    tensor: torch.Tensor
    # The name within its module, by which it is found in a reference.
    member: str = ""
    is_input: bool = False
    is_named: bool = True
    _twin: torch.Tensor | None = None

    @property
    def description(self) -> str:
        """What all ranks must agree on."""
        layout = layout_of(self.tensor)
        return f"{self.name} ({layout or 'local'}{', needs grad' * self.tensor.requires_grad})"

    @property
    def twin(self) -> torch.Tensor:
        if not self.is_named and not self.tensor.is_leaf:
            return self.tensor  # it may be the run's own, and a twin would cut its gradient off
        if self._twin is None:
            self._twin = self.tensor.detach().clone().requires_grad_(self.tensor.requires_grad)
            if isinstance(self.tensor, torch.nn.Parameter):
                mark_as_parameter(self._twin)
        return self._twin


class Sources:
    """The inputs, what the modules hold, and what a function refers to by name."""

    def __init__(self, function: Any, inputs: Sequence[Any]) -> None:
        self._by_id: dict[int, Source] = {}
        self._modules: list[torch.nn.Module] = []
        for name, value in leaves(list(inputs), "inputs"):
            self._collect(name, value, is_input=True)
        for name, value in _variables(function):
            for path, leaf in leaves(value, name):
                self._collect(path, leaf, is_input=False)

    def __iter__(self) -> Iterator[Source]:
        return iter(list(self._by_id.values()))

    def find(self, tensor: torch.Tensor) -> Source | None:
        return self._by_id.get(id(tensor))

    def add(self, source: Source) -> Source:
        if source.tensor.is_meta:
            raise ValueError(
                f'check compares values, but {source.name} is on "meta" and has none. '
                'Check a smaller model on a "cpu" placement.'
            )
        return self._by_id.setdefault(id(source.tensor), source)

    def like(self, other: Source) -> Source | None:
        """Return the one source that has the name of another run's source, if there is one."""
        named = [source for source in self if source.name == other.name]
        members = [source for source in self if other.member and source.member == other.member]
        return (named or members)[0] if len(named or members) == 1 else None

    @contextmanager
    def swapped(self, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Put stand-ins into the modules, and afterwards undo whatever was assigned to them."""
        parts = [part for module in self._modules for part in module.modules()]
        saved = [(x, dict(x)) for part in parts for x in (vars(part), *registered_tensors(part))]
        try:
            for slots, old in saved:
                # Simulated ranks may share a module of local tensors, so those stay in place.
                slots.update({k: stand_in(v) for k, v in old.items() if type(v) is GlobalTensor})
            yield
        finally:
            for slots, old in saved:
                slots.clear()
                slots.update(old)

    def _collect(self, name: str, value: Any, is_input: bool) -> None:
        if isinstance(value, torch.Tensor):
            if is_input or not value.is_meta:
                self.add(Source(name, value, is_input=is_input))
        elif isinstance(value, torch.nn.Module) and all(value is not x for x in self._modules):
            self._modules.append(value)
            for member, tensor in held_tensors(value):
                self.add(Source(f"{name}.{member}".lstrip("."), tensor, member))


def _variables(function: Any) -> list[tuple[str, Any]]:
    if isinstance(function, torch.nn.Module):
        return [("", function)]
    if isinstance(function, partial):
        return [*_variables(function.func), ("args", function.args), *function.keywords.items()]
    if inspect.ismethod(function):
        return _variables(function.__self__) + _variables(function.__func__)
    if inspect.isfunction(function):
        with suppress(ValueError):  # a variable that has no value yet
            found = inspect.getclosurevars(function)
            return [*found.nonlocals.items(), *sorted(found.globals.items())]
    return []
