"""``load_safetensors``: each rank fills its own pieces of a module from a file."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from globaltensor._naming import public
from globaltensor._nn.failures import on_each_rank
from globaltensor._nn.initial_buffers import initial_value
from globaltensor._nn.modules import convert_tensors
from globaltensor._nn.safetensors_files import Stored, contents
from globaltensor._nn.trees import named_tensors
from globaltensor._state import fingerprints
from globaltensor._state.state import State, from_whole
from globaltensor._state.wrapper import state_of, wrap
from globaltensor._tensor.assembly import check_copies
from globaltensor._tensor.tensor import GlobalTensor
from globaltensor._torch_private import without_torch_function
from globaltensor._values.device import piece_device
from globaltensor._values.layout import Layout
from globaltensor._world.buffers import have_same_bits
from globaltensor._world.current import current_world
from globaltensor._world.errors import per_rank

_MOST_NAMES = 50


class LoadedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@public("globaltensor.load_safetensors")
def load_safetensors(
    module: torch.nn.Module,
    path: str | os.PathLike[str],
    *,
    strict: bool = True,
    rename: Callable[[str], str | None] | None = None,
    device: str = "cpu",
) -> tuple[list[str], list[str]]:
    """Fill a global module from a safetensors checkpoint, of which each rank reads its pieces."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"load_safetensors needs a torch.nn.Module, not {type(module).__name__}.")
    if device not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu" or "cuda", not {device!r}.')
    loading = _Loading(module, device)
    with without_torch_function(), torch.no_grad():
        outlines = on_each_rank(
            "load_safetensors",
            lambda: loading.prepare(_renamed(contents(Path(path)), rename), strict),
        )
        if len(set(outlines)) > 1:
            rule = "load_safetensors needs the same module and checkpoint on every rank."
            texts = {rank: f"checksum {value:08x}" for rank, value in enumerate(outlines)}
            raise ValueError(per_rank(rule, texts, "Pass arguments that do not vary by rank."))
        for tensor, stored in loading.sources:
            loading.fill(tensor, stored)
        convert_tensors(module, lambda owner, _, x: loading.made.get(id(x), x))
    return loading.keys


class _Loading:
    """One rank's part. Until it fills a tensor, nothing has changed."""

    def __init__(self, module: torch.nn.Module, device: str) -> None:
        self._module, self._device, self._world = module, device, current_world()
        self.sources: list[tuple[GlobalTensor, Stored]] = []
        self.keys = LoadedKeys([], [])
        # By the id of a tensor on "meta", the one that takes its place.
        self.made: dict[int, torch.Tensor] = {}

    def prepare(self, stored: dict[str, Stored], strict: bool) -> int:
        """Match the names, and return a checksum of what will be read."""
        named = _by_tensor(self._module)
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
                self.sources.append((tensor, found[0]))
        missing += self._rebuild_buffers({id(tensor) for tensor, _ in named})
        known = {name for _, names in named for name in names}
        self.keys = LoadedKeys(missing, [name for name in stored if name not in known])
        if faults or (strict and any(self.keys)):
            raise ValueError(_misfit(faults, self.keys if strict else LoadedKeys([], [])))
        read = [(x.name, x.shape, str(self._layout(tensor))) for tensor, x in self.sources]
        return fingerprints.of_text(repr((read, self.keys)))

    def fill(self, tensor: GlobalTensor, stored: Stored) -> None:
        layout, pieces = self._layout(tensor), []

        def read() -> int:
            pieces.append(self._piece(tensor, stored))
            return fingerprints.of_data(pieces[0])

        checksums = on_each_rank("load_safetensors", read, f"of {stored.name}")
        check_copies(
            layout,
            stored.shape,
            {rank: checksums[rank] for rank in layout.ranks},
            f"load_safetensors has stopped at {stored.name}, for which the ranks' files differ.",
            "Give every rank the same checkpoint, and load it again.",
        )
        spec, fingerprint = tensor._state.spec.on(layout), fingerprints.combine(*checksums)
        value = wrap(GlobalTensor, State(pieces.pop(), spec, self._world, fingerprint))
        if tensor.is_meta:
            self.made[id(tensor)] = value
        else:
            tensor.copy_(value)

    def _layout(self, tensor: GlobalTensor) -> Layout:
        layout = state_of(tensor).spec.layout
        return layout.with_type(self._device) if tensor.is_meta else layout

    def _piece(self, tensor: GlobalTensor, stored: Stored) -> torch.Tensor:
        layout, rank = self._layout(tensor), self._world.rank
        device = piece_device(layout.placement.type, self._world)
        piece = torch.empty(
            layout.piece_shape(stored.shape, rank), dtype=tensor.dtype, device=device
        )
        box = layout.box_kept(stored.shape, rank)
        return piece.zero_() if box is None else stored.read(box, piece)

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
            whole = initial_value(self._module, name)
            if whole is None or not isinstance(buffer, GlobalTensor):
                lost.append(name)
                continue
            state = from_whole(whole, self._layout(buffer), self._world, fingerprints.of_text(name))
            self.made[id(buffer)] = wrap(GlobalTensor, state)
        return lost


def _renamed(stored: dict[str, Stored], rename: Any) -> dict[str, Stored]:
    renamed: dict[str, Stored] = {}
    for name, tensor in stored.items():
        new = rename(name) if rename else name
        if new is not None and renamed.setdefault(new, tensor) is not tensor:
            raise ValueError(f"rename gives {renamed[new].name} and {name} one name, {new}.")
    return renamed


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


def _misfit(faults: list[str], keys: LoadedKeys) -> str:
    lines = ["The checkpoint does not fit the module, which has not been changed.", *faults]
    for kind, names in zip(("missing", "not in the module"), keys, strict=True):
        if names:
            more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            lines.append(f"{kind}: {', '.join(names[:_MOST_NAMES])}{more}")
    way_out = "If only the names differ, pass rename. To load what both have, pass strict=False."
    return "\n  ".join(lines) + (f"\n{way_out}" if any(keys) else "")
