"""What ``plan`` returns."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch

from globaltensor._nn.trees import leaves, map_tensors
from globaltensor._tensor.mode import global_mode
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._tools.plain import CallId, in_plain_run
from globaltensor._tools.planning.graph import Copy, in_words
from globaltensor._tools.planning.running import PlannedRun
from globaltensor._torch_private import share_members
from globaltensor._values.placement import Placement, in_short


class Solution(NamedTuple):
    default: Placement
    placements: dict[str, Placement]
    copies: tuple[Copy, ...]
    # These two are by the path of a tensor, such as "inputs[0]". The second has only pinned ones.
    inputs: dict[str, Placement]
    results: dict[str, Placement]
    places: dict[CallId, Placement]
    warnings: tuple[str, ...]


class Plan(torch.nn.Module):
    """A placed copy of a module. It has the same children, tensors and attributes."""

    _module: torch.nn.Module

    def __init__(self, placed: torch.nn.Module, original: torch.nn.Module, solution: Solution):
        super().__init__()
        share_members(self, placed)
        vars(self).update(_module=placed, training=placed.training)
        self._solution = solution
        pairs = zip(original.modules(), placed.modules(), strict=True)
        self._modes = [(weakref.ref(theirs), ours, theirs.training) for theirs, ours in pairs]

    def __getattr__(self, name: str) -> Any:
        own = vars(vars(self).get("_module", self))
        return own[name] if name in own else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # The module's forward reads its own attributes, not the plan's.
        if name not in vars(self) and name in vars(vars(self).get("_module", self)):
            setattr(self._module, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def placements(self) -> Mapping[str, Placement]:
        """The placement of each parameter and buffer, by name."""
        return dict(self._solution.placements)

    @property
    def copies(self) -> tuple[Copy, ...]:
        """The values that go from one placement to another in forward, in order."""
        return self._solution.copies

    def train(self, mode: bool = True) -> Self:
        self._follow_original()
        self.training = self._module.train(mode).training
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._follow_original()
        if in_plain_run():
            with global_mode(self._solution.default):
                return self._module(*args, **kwargs)
        solution, own = self._solution, [*self.named_parameters(), *self.named_buffers()]
        run = PlannedRun(solution.places, {id(tensor): name for name, tensor in own})
        from_local: list[tuple[str, Any, int]] = []

        def enter(tensor: torch.Tensor, path: str) -> torch.Tensor:
            placed: Any = run.move(tensor, solution.inputs.get(path, solution.default))
            if not isinstance(tensor, GlobalTensor):
                from_local.append((path, placed._state, placed._state.writes))
            return placed  # type: ignore[no-any-return]

        def leave(tensor: torch.Tensor, path: str) -> torch.Tensor:
            return run.move(tensor, solution.results[path]) if path in solution.results else tensor

        args, kwargs = map_tensors(enter, args, "inputs"), map_tensors(enter, kwargs, "keywords")
        with global_mode(solution.default):
            result = run.run(self._module, *args, **kwargs)
        run.finish(leaf for _, leaf in leaves(result, ""))
        for path, state, writes in from_local:
            if state.writes != writes:
                raise RuntimeError(
                    f"The module changes {path} in place, but a plan works on a copy of a local "
                    f"input. Pass a global tensor on {in_short(state.spec.layout.placement)}."
                )
        return map_tensors(leave, result, "result") if solution.results else result

    def __repr__(self) -> str:
        placements, copies = self._solution.placements, self.copies
        width = max(map(len, placements), default=0)
        total = sum(copy.bytes for copy in copies)
        return "\n".join(
            [
                "placements:",
                *(f"  {name:<{width}}  {in_words(at)}" for name, at in placements.items()),
                f"copies: {total:,} bytes" if copies else "copies: none",
                *(f"  {copy}" for copy in copies),
                *(f"warning: {text}" for text in self._solution.warnings),
            ]
        )

    def _follow_original(self) -> None:
        """Else ``module.eval()`` would leave dropout on in the plan, and nothing would say so."""
        for at, (original, ours, was_training) in enumerate(self._modes):
            if (theirs := original()) is not None and theirs.training != was_training:
                ours.training = theirs.training
                self._modes[at] = original, ours, theirs.training
        self.training = self._module.training


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return the placed module that a plan runs, or else ``module`` itself."""
    if not isinstance(module, Plan):
        return module
    module._follow_original()
    return module._module
