"""``save``, ``load`` and ``load_state_dict``: what the ranks do together around a file."""

import os
import pickle
from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch

from globaltensor._naming import public
from globaltensor._nn import checkpoint_file
from globaltensor._nn.failures import on_one_rank
from globaltensor._nn.trees import map_tensors
from globaltensor._ops.conversions import converted
from globaltensor._state import fingerprints
from globaltensor._state.state import Cause, State
from globaltensor._state.wrapper import state_of
from globaltensor._tensor.assembly import check_copies
from globaltensor._tensor.conversions import is_dtensor
from globaltensor._tensor.dtensor import from_dtensor
from globaltensor._tensor.tensor import GlobalTensor, Tensor, to_global
from globaltensor._torch_private import without_torch_function
from globaltensor._values.hollow import class_like
from globaltensor._values.layout import Layout, replicated
from globaltensor._values.placement import Placement
from globaltensor._world.copy import copy
from globaltensor._world.current import current_world
from globaltensor._world.errors import per_rank
from globaltensor._world.interface import Intent

# The state that torch's optimizers keep as one number, whatever the parameter's shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")


@public("globaltensor.save")
def save(obj: Any, path: str | os.PathLike[str], global_dst_rank: int | None = None) -> None:
    """Write tensors, or containers of them, to a file."""
    if global_dst_rank is None:
        return checkpoint_file.write(obj, path)
    layout = _layout_on_named_rank("save", "global_dst_rank", global_dst_rank)
    whole = _gathered("save", obj, "obj", layout)
    on_one_rank("save", layout.ranks[0], lambda: checkpoint_file.write(whole, path))
    return None


@public("globaltensor.full_state_dict")
def full_state_dict(module: torch.nn.Module, rank: int = 0) -> dict[str, Any]:
    """Return a module's state dict with plain, whole tensors on one rank, and ``{}`` on others."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"full_state_dict needs a torch.nn.Module, not {type(module).__name__}.")
    layout = _layout_on_named_rank("full_state_dict", "rank", rank)
    # Detached tensors would no longer show which are tied.
    whole = _gathered("full_state_dict", module.state_dict(keep_vars=True), "state", layout)
    return whole if current_world().rank == rank else {}


def _gathered(action: str, tree: Any, name: str, layout: Layout) -> Any:
    """Bring one global tensor after another to a rank. The result has only plain tensors."""

    def gather(leaf: Any, where: str) -> Any:
        leaf = from_dtensor(leaf.detach()) if is_dtensor(leaf) else leaf
        if not isinstance(leaf, GlobalTensor):
            return leaf.detach()
        _compare_copies(state_of(leaf), name + where)
        return converted(leaf, layout, Cause(action))._state.piece

    with without_torch_function():
        return _map_tensors(gather, tree)


def _compare_copies(state: State, name: str) -> None:
    """The file gets one copy of a broadcast tensor, which must not hide that the others differ."""
    layout = state.spec.layout
    if layout.has_copies:
        intent = Intent("save", f"of {name}", state.fingerprint())
        checksums = state.world.share(intent, fingerprints.of_data(state.read()))
        check_copies(
            layout,
            state.spec.shape,
            {rank: checksums[rank] for rank in layout.ranks},
            f"Nothing was saved, as the broadcast copies of the global tensor {name} differ.",
            "A rank has written to its own piece, through to_local() or the local tensor that it "
            "gave. To keep the first rank's copy, save x.to_local().to_global(x.placement, x.sbp).",
        )


@public("globaltensor.load")
def load(
    path: str | os.PathLike[str],
    global_src_rank: int | None = None,
    map_location: str | torch.device | Placement | None = None,
) -> Any:
    """Read what :func:`save` wrote."""
    move = _move_to(map_location)
    if global_src_rank is None:
        return _map_tensors(lambda x, where: move(_as_local(x), where), checkpoint_file.read(path))
    layout = _layout_on_named_rank("load", "global_src_rank", global_src_rank)
    content: list[Any] = []

    def read() -> bytes:
        content.append(checkpoint_file.read(path))
        with without_torch_function():  # or global_mode would make the outline global
            return pickle.dumps(_map_tensors(hollow, content[0]))

    def hollow(tensor: torch.Tensor, where: str) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise ValueError(
                f"obj{where} is sparse or quantized, so it cannot become global. "
                "Load this file without global_src_rank."
            )
        return torch.empty(0, device="meta")

    def make_global(tensor: torch.Tensor, where: str) -> torch.Tensor:
        return move(to_global(tensor.detach(), layout.placement, layout.sbp, label=where), where)

    outline = on_one_rank("load", layout.ranks[0], read)
    return _map_tensors(make_global, content[0] if content else pickle.loads(outline))


def _move_to(location: Any) -> Callable[[torch.Tensor, str], torch.Tensor]:
    if isinstance(location, Placement):
        sbp = replicated(location).sbp
        return lambda x, where: to_global(x, location, sbp, check_meta=True, label=where)
    if location is None:
        return lambda x, where: x
    if not isinstance(location, str | torch.device):
        raise TypeError(f"map_location must be a device or a placement, not {location!r}.")
    device = torch.device(location)
    return lambda x, where: x.to(device)


@public("globaltensor.load_state_dict")
def load_state_dict(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
    """Load an optimizer's state, and give each tensor in it the layout of its parameter."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"load_state_dict is for optimizers, not for {type(optimizer).__name__}. "
            "A module or a scheduler needs only its own load_state_dict method."
        )
    if not isinstance(state_dict, dict) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            'The state of an optimizer is a dict with "state" and "param_groups", '
            "as optimizer.state_dict() returns it."
        )
    groups = _map_tensors(_on_every_rank, state_dict["param_groups"])
    keys = [key for group in groups for key in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    owners = dict(zip(keys, parameters, strict=False))  # torch reports a difference in length
    state = {key: _laid_out(own, owners.get(key)) for key, own in state_dict["state"].items()}
    optimizer.load_state_dict({**state_dict, "state": state, "param_groups": groups})


def _laid_out(state: Any, parameter: torch.Tensor | None) -> Any:
    """Return one parameter's state as the optimizer would have made it."""

    def lay_out(tensor: torch.Tensor, where: str) -> torch.Tensor:
        if not isinstance(parameter, GlobalTensor):
            return _on_every_rank(tensor, where)
        if tensor.ndim == 0 and (parameter.ndim or where.strip("[']") in _COUNTERS):
            return _on_every_rank(tensor, where)
        if not isinstance(tensor, GlobalTensor):
            raise ValueError(
                f"The state of a global parameter must be global, but {where} is local, and "
                "could be a piece or the whole. Load it with load(path, global_src_rank=0)."
            )
        layout = state_of(parameter).spec.layout
        layout = layout if tensor.shape == parameter.shape else replicated(layout.placement)
        return to_global(tensor, layout.placement, layout.sbp, copy=True)

    return _map_tensors(lay_out, state)


def _on_every_rank(tensor: torch.Tensor, where: str) -> torch.Tensor:
    """Return a copy of the whole value as a plain tensor."""
    with without_torch_function():
        if isinstance(tensor, GlobalTensor):
            return copy(state_of(tensor).gather(Cause("load_state_dict")), "cpu")
        return tensor.detach().clone()


def _as_local(tensor: torch.Tensor) -> torch.Tensor:
    local = tensor.detach()
    local.__class__ = class_like(local, Tensor)  # as_subclass refuses sparse tensors
    return local


def _map_tensors(change: Callable[[torch.Tensor, str], Any], tree: Any) -> Any:
    return map_tensors(change, tree, keeps_ties=True)


def _layout_on_named_rank(action: str, argument: str, rank: Any) -> Layout:
    world = current_world()
    is_integer = isinstance(rank, Integral) and not isinstance(rank, bool)
    named = world.share(Intent(action), int(rank) if is_integer else repr(rank))
    if len(set(named)) > 1 or named[0] not in range(world.size):
        rule = f"{action} needs the same {argument} on every rank, from 0 to {world.size - 1}."
        values = {at: f"{argument}={value}" for at, value in enumerate(named)}
        raise ValueError(per_rank(rule, values, f"Pass {argument}=0, for example."))
    return replicated(Placement("cpu", [rank]))
