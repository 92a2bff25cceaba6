"""``load_safetensors``: each rank fills its own pieces of a module from a file."""

import os
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch

from globaltensor._naming import public
from globaltensor._nn.failures import on_each_rank
from globaltensor._nn.modules import convert_tensors
from globaltensor._nn.safetensors_files import Stored, contents
from globaltensor._nn.trees import held_tensors, named_tensors
from globaltensor._state import fingerprints
from globaltensor._state.state import State, from_whole
from globaltensor._state.wrapper import state_of, wrap
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._torch_private import without_torch_function
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout
from globaltensor._world.buffers import have_same_bits
from globaltensor._world.current import current_world
from globaltensor._world.errors import per_rank

_MOST_NAMES = 20


class LoadedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@public("globaltensor.load_safetensors")
def load_safetensors(
    module: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    device: str = "cpu",
) -> tuple[list[str], list[str]]:
    """Fill a global module from a safetensors checkpoint, of which each rank reads its pieces."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"load_safetensors needs a torch.nn.Module, not {type(module).__name__}.")
    if device not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "cuda", not {device!r}.')
    loading = _Loading(module, device)
    with without_torch_function(), torch.no_grad():
        outlines = on_each_rank("load_safetensors", lambda: loading.prepare(Path(path), strict))
        if len(set(outlines)) > 1:
            rule = "load_safetensors needs the same module and checkpoint on every rank."
            texts = {rank: f"checksum {value:08x}" for rank, value in enumerate(outlines)}
            raise ValueError(per_rank(rule, texts, "Pass arguments that do not vary by rank."))
        on_each_rank("load_safetensors", loading.read)
        convert_tensors(module, lambda owner, _, x: loading.made.get(id(x), x))
    return loading.keys


class _Loading:
    """One rank's part. Until it reads, nothing has changed."""

    def __init__(self, module: torch.nn.Module, device: str) -> None:
        self._module, self._device, self._world = module, device, current_world()
        self._sources: list[tuple[GlobalTensor, Stored]] = []
        self.keys = LoadedKeys([], [])
        # By the id of a tensor on "meta", the one that takes its place.
        self.made: dict[int, torch.Tensor] = {}

    def prepare(self, path: Path, strict: bool) -> int:
        """Match the names, and return a checksum of what will be read."""
        stored, named = contents(path), _by_tensor(self._module)
        missing, faults = [], []
        for tensor, names in named:
            found = [stored[name] for name in names if name in stored]
            if not found:
                missing.append(names[0])
            elif odd := next((x for x in found if x.shape != tensor.shape), None):
                faults.append(
                    f"{odd.name} has shape {odd.shape}, and in the module {(*tensor.shape,)}"
                )
            elif len(found) > 1 and not self._are_equal(tensor, found):
                faults.append(f"{' and '.join(x.name for x in found)} differ, but are tied")
            else:
                self._sources.append((tensor, found[0]))
        missing += self._rebuild_buffers({id(tensor) for tensor, _ in named})
        known = {name for _, names in named for name in names}
        self.keys = LoadedKeys(missing, [name for name in stored if name not in known])
        if faults or (strict and any(self.keys)):
            raise ValueError(_misfit(faults, self.keys if strict else LoadedKeys([], [])))
        read = [(x.name, x.shape, str(self._layout(tensor))) for tensor, x in self._sources]
        return fingerprints.of_text(repr((read, self.keys)))

    def read(self) -> None:
        for tensor, stored in self._sources:
            spec = tensor._state.spec.on(self._layout(tensor))
            fingerprint = fingerprints.of_text(stored.name)
            state = State(self._piece(tensor, stored), spec, self._world, fingerprint)
            if tensor.is_meta:
                self.made[id(tensor)] = wrap(GlobalTensor, state)
            else:
                tensor.copy_(wrap(GlobalTensor, state))

    def _layout(self, tensor: GlobalTensor) -> Layout:
        layout = state_of(tensor).spec.layout
        return layout.with_type(self._device) if tensor.is_meta else layout

    def _piece(self, tensor: GlobalTensor, stored: Stored) -> torch.Tensor:
        layout, rank = self._layout(tensor), self._world.rank
        device = piece_device(layout.placement.type, self._world)
        piece = torch.empty(
            layout.piece_shape(stored.shape, rank), dtype=tensor.dtype, device=device
        )
        box = layout.box(stored.shape, rank)
        is_read = box is not None and layout.holds_first_term(rank)
        return stored.read(box or (), piece) if is_read else piece.zero_()

    def _are_equal(self, tensor: GlobalTensor, found: list[Stored]) -> bool:
        first = self._piece(tensor, found[0])
        return self._world.is_dry or all(
            have_same_bits(first, self._piece(tensor, other)) for other in found[1:]
        )

    def _rebuild_buffers(self, saved: set[int]) -> list[str]:
        """No checkpoint has a buffer that is not persistent. Return those that stay on "meta"."""
        lost = []
        for name, buffer in self._module.named_buffers():
            if id(buffer) in saved or not buffer.is_meta:
                continue
            whole = _initial_value(self._module, name)
            if whole is None or not isinstance(buffer, GlobalTensor):
                lost.append(name)
                continue
            state = from_whole(whole, self._layout(buffer), self._world, fingerprints.of_text(name))
            self.made[id(buffer)] = wrap(GlobalTensor, state)
        return lost


def _by_tensor(module: torch.nn.Module) -> list[tuple[GlobalTensor, list[str]]]:
    """Return each tensor of the state dict with its names. A tied one has several."""
    own = {id(tensor): tensor for _, tensor in named_tensors(module)}
    names = defaultdict(list)
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, GlobalTensor) and id(value) in own:
            names[id(value)].append(name)
        elif isinstance(value, torch.Tensor):
            raise ValueError(
                f"load_safetensors fills global parameters and buffers, and {name} is not one. "
                "Convert the module first, with to_global(module, placement, sbp)."
            )
    return [(own[key], tied) for key, tied in names.items()]  # type: ignore[misc]


def _initial_value(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    """Ask the nearest model of ``transformers`` around a buffer, as ``from_pretrained`` does."""
    *path, attribute = name.split(".")
    owners: list[Any] = [module.get_submodule(".".join(path[:at])) for at in range(len(path) + 1)]
    model = next((x for x in reversed(owners) if hasattr(x, "_init_weights")), None)
    if model is None:
        return None

    def initialised(before: int) -> Any:
        buffer, owner = getattr(owners[-1], attribute), owners[-1]
        blanks = {
            id(x): torch.empty(x.shape, dtype=x.dtype, device="meta")
            for _, x in held_tensors(owner)
        }
        blanks[id(buffer)] = torch.full(buffer.shape, before, dtype=buffer.dtype, device="cpu")
        model._init_weights(stand_in := deepcopy(owner, blanks))
        return getattr(stand_in, attribute)

    # What depends on the value from before has not been set.
    first, second = initialised(0), initialised(1)
    return first if not first.is_meta and torch.equal(first, second) else None


def _misfit(faults: list[str], keys: LoadedKeys) -> str:
    def listed(names: list[str]) -> str:
        more = f", and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        return ", ".join(names[:_MOST_NAMES]) + more

    lines = ["The checkpoint does not fit the module, which has not been changed.", *faults]
    lines += [f"missing: {listed(keys.missing_keys)}"] * bool(keys.missing_keys)
    lines += [f"not in the module: {listed(keys.unexpected_keys)}"] * bool(keys.unexpected_keys)
    return "\n  ".join(lines) + "\nTo load only what both have, pass strict=False." * any(keys)
