"""``shard``: parameters are stored split, and hooks gather them while their module runs."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch

from globaltensor._naming import public
from globaltensor._nn.modules import convert_tensors
from globaltensor._ops.conversions import mirrored
from globaltensor._state.gathered import SHARD, Gathered
from globaltensor._state.state import State
from globaltensor._tensor.conversions import deferral, relayout
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._tensor.tensor import GlobalTensor, to_global
from globaltensor._torch_private import in_backward, never_compiled, without_torch_function
from globaltensor._values.placement import grid_shape, in_short
from globaltensor._values.sbp import Sbp, broadcast, split, split_dim

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


@public("globaltensor.shard")
def shard(
    module: AnyModule, *, axis: int = 0, units: str | Sequence[str] | None = None, stage: int = 3
) -> AnyModule:
    """Store a global module's parameters split, and gather them only for use, as ZeRO does."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"shard needs a torch.nn.Module, not {type(module).__name__}.")
    if type(stage) is not int or stage not in (1, 2, 3):
        raise ValueError(f"stage must be 1, 2 or 3, not {stage!r}.")
    homes, names, stored = _units_matching(module, units), defaultdict(list), {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if (sbp := _stored_sbp(name, parameter, axis)) is not None:
            stored[id(parameter)] = sbp
            names[id(parameter)].append(name)
    if not stored:
        raise ValueError(
            f"shard splits the parameters that are broadcast along axis {axis}, but this module "
            "has none. Convert it with to_global(placement, sbp.broadcast), and shard it once."
        )

    def convert(owner: torch.Tensor, label: str, tensor: torch.Tensor) -> torch.Tensor:
        return to_global(tensor, None, stored[id(owner)]) if id(owner) in stored else tensor

    needs: dict[str, dict[str, tuple[Sbp, ...]]] = defaultdict(dict)
    for key, tied in names.items():
        for path, name in _users(tied, homes):
            needs[path][name] = stored[key]
    convert_tensors(module, convert)
    gatherer = _Gatherer(axis, stage)
    for path, sbps in needs.items():
        part, hooks = module.get_submodule(path), _Hooks(gatherer, sbps)
        part.register_forward_pre_hook(hooks.before, prepend=True)
        part.register_forward_hook(hooks.after, always_call=True)
    return module


def _units_matching(module: torch.nn.Module, units: Any) -> set[str]:
    """Return for each pattern the outermost submodules that match it."""
    patterns = [] if units is None else [units] if isinstance(units, str) else units
    if not isinstance(patterns, list | tuple | set) or not all(type(x) is str for x in patterns):
        raise TypeError(f'units must be patterns of names, such as "layers.*", not {units!r}.')
    paths, found = [path for path, _ in module.named_modules(remove_duplicate=False)][1:], set()
    for pattern in patterns:
        if not (matching := {path for path in paths if fnmatchcase(path, pattern)}):
            raise ValueError(
                f"The pattern {pattern!r} matches no submodule. A pattern must match a whole name, "
                f"with * for any text. The names are: {', '.join(paths[:8])}"
                + ", ..."
                * (len(paths) > 8)
            )
        found |= {path for path in matching if matching.isdisjoint(_ancestors(path))}
    return found


def _ancestors(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def _users(names: list[str], units: set[str]) -> Iterator[tuple[str, str]]:
    """Yield each module that gathers a parameter when it is called, with its own name for it.

    The first is the innermost unit around all of the names. Those inside it find the work done,
    unless they are called by themselves, as when a checkpoint runs one again.
    """
    around = units.intersection(*map(_ancestors, names))
    home = max(around, key=len, default="")
    for name in names:
        for path in _ancestors(name):
            if len(path) >= len(home):
                yield path, name[len(path) :].removeprefix(".")


def _stored_sbp(name: str, parameter: Any, axis: Any) -> tuple[Sbp, ...] | None:
    """Return None for a parameter that stays as it is."""
    if not getattr(parameter, "is_global", False):
        raise ValueError(
            f"shard needs a global module, but {name} is local. "
            "Convert the module first, with to_global(placement, sbp.broadcast)."
        )
    sbp, grid = parameter.sbp, grid_shape(parameter.placement)
    if type(axis) is not int or not 0 <= axis < len(grid):
        raise ValueError(
            f"axis must be from 0 to {len(grid) - 1}, as {name} is on "
            f"{in_short(parameter.placement)}, but it is {axis!r}."
        )
    if sbp[axis] != broadcast or not parameter.ndim:
        return None

    def drawbacks(dim: int) -> tuple[bool, float]:
        """A dimension that a later axis cuts would have to be cut anew in every gather."""
        cuts = [size for at, size in enumerate(grid) if at == axis or split_dim(sbp[at]) == dim]
        length = parameter.shape[dim]
        largest = -(-length // torch.Size(cuts).numel()) * torch.Size(cuts).numel()
        return split(dim) in sbp[axis:], largest / max(length, 1)

    return (*sbp[:axis], split(min(range(parameter.ndim), key=drawbacks)), *sbp[axis + 1 :])


class _Call(NamedTuple):
    """A module's call that is under way, and what was gathered for it."""

    module: torch.nn.Module
    frame: FrameType
    places: list[tuple[torch.nn.Module, str]]
    # By the id of a parameter: itself, what stands for it, and the state that this began with.
    weights: dict[int, tuple[GlobalTensor, GlobalTensor, State]]


class _Gatherer:
    """Puts gathered weights among a module's attributes, where they hide its parameters."""

    def __init__(self, axis: int, stage: int) -> None:
        self._axis, self._stage = axis, stage
        self._calls: list[_Call] = []
        # Below stage 3, what micro-batches share, by the id of the parameter.
        self._kept: dict[int, State] = {}

    def __reduce__(self) -> Any:
        return _Gatherer, (self._axis, self._stage)

    def enter(self, module: torch.nn.Module, sbps: dict[str, Any], frame: FrameType) -> None:
        while self._calls and not _is_running(self._calls[-1].frame):  # Ctrl-C skips the hooks
            self.leave(self._calls[-1].module)
        self._calls.append(call := _Call(module, frame, [], {}))
        for path, sbp in sbps.items():
            owner, name = _owner(module, path)
            parameter = (
                None if name in getattr(owner, "__dict__", ()) else getattr(owner, name, None)
            )
            # The user may have replaced or converted it since.
            if isinstance(parameter, GlobalTensor) and parameter._state.spec.layout.sbp == sbp:
                if id(parameter) not in call.weights:
                    whole = self._gather(parameter)
                    call.weights[id(parameter)] = parameter, whole, whole._state
                vars(owner)[name] = call.weights[id(parameter)][1]
                call.places.append((owner, name))

    def leave(self, module: torch.nn.Module) -> None:
        if not self._calls or self._calls[-1].module is not module:  # an earlier hook raised
            return
        call = self._calls.pop()
        for owner, name in call.places:
            vars(owner).pop(name, None)
        for key, (parameter, whole, state) in call.weights.items():
            if whole._state is not state:  # forward has assigned to its `data`
                parameter.data = to_global(whole.detach(), parameter.placement, parameter.sbp)
            elif self._stage < 3 and deferral.is_on:
                self._kept[key] = state
            # What backward computes again, it is about to use.
            elif self._stage == 3 and isinstance(state.mirror, Gathered) and not in_backward():
                state.mirror.release()

    @seen_by_modes
    def _gather(self, parameter: GlobalTensor) -> GlobalTensor:
        layout = parameter._state.spec.layout.along([self._axis], broadcast)
        kept = self._kept.pop(id(parameter), None)
        with without_torch_function():
            return relayout(parameter, layout, SHARD, convert=partial(mirrored, kept=kept))


class _Hooks(NamedTuple):
    gatherer: _Gatherer
    # By a parameter's name in the module, the SBPs under which it is stored.
    sbps: dict[str, tuple[Sbp, ...]]

    @never_compiled
    def before(self, module: torch.nn.Module, args: Any) -> None:
        self.gatherer.enter(module, self.sbps, sys._getframe(1))

    @never_compiled
    def after(self, module: torch.nn.Module, args: Any, result: Any) -> None:
        self.gatherer.leave(module)


def _owner(module: Any, path: str) -> tuple[Any, str]:
    *parts, name = path.split(".")
    for part in parts:
        module = getattr(module, part, None)
    return module, name


def _is_running(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is wanted
