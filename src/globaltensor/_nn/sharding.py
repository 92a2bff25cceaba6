"""``shard``: along which dimension each parameter is stored split, and who gathers it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from globaltensor._naming import public
from globaltensor._nn.gathering import Gatherer, Stored
from globaltensor._nn.modules import convert_tensors
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._tensor.tensor import GlobalTensor, to_global
from globaltensor._values.placement import grid_shape, in_short
from globaltensor._values.sbp import Sbp, broadcast, split

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


@public("globaltensor.shard")
@seen_by_modes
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

    needs: dict[str, Stored] = defaultdict(dict)
    for key, tied in names.items():
        for path, name in _users(tied, homes):
            needs[path][name] = stored[key]
    convert_tensors(module, convert)
    gatherer = Gatherer(axis, releases=stage == 3)
    for path, sbps in needs.items():
        gatherer.serve(module.get_submodule(path), sbps)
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
    if not isinstance(parameter, GlobalTensor):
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
        """Whether a later axis would have to cut it anew in every gather, and how uneven it is."""
        cutters = (at for at, own in enumerate(sbp) if at == axis or own == split(dim))
        pieces, length = math.prod(grid[at] for at in cutters), max(parameter.shape[dim], 1)
        return split(dim) in sbp[axis:], -length % pieces / length

    return (*sbp[:axis], split(min(range(parameter.ndim), key=drawbacks)), *sbp[axis + 1 :])
