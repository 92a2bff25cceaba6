"""Buffers that no checkpoint has, from the method by which ``transformers`` initialises a layer."""

from copy import deepcopy
from typing import Any

import torch

from globaltensor._nn.trees import held_tensors


def initial_value(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    """Ask the nearest model around the buffer, as ``from_pretrained`` does."""
    *path, attribute = name.split(".")
    owners: list[Any] = [module.get_submodule(".".join(path[:at])) for at in range(len(path) + 1)]
    model = next((x for x in reversed(owners) if hasattr(x, "_init_weights")), None)
    if model is None:
        return None
    owner, buffer = owners[-1], getattr(owners[-1], attribute)

    def initialised(before: int) -> Any:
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
