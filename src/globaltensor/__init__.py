"""Global tensors on PyTorch: one logical tensor, laid out over many ranks."""

import sys as _sys
from importlib import import_module as _import_module
from typing import Any as _Any

from globaltensor import comm, env, inspecting, nn, reference, sbp, utils
from globaltensor._docstrings import add_docstr
from globaltensor._forwarding import TorchModules as _TorchModules
from globaltensor._forwarding import forwarded as _forwarded
from globaltensor._nn.checkpoints import full_state_dict, load, load_state_dict, save
from globaltensor._nn.containers import to_global, to_local
from globaltensor._nn.pretrained import load_safetensors
from globaltensor._nn.sharding import shard
from globaltensor._tensor.accumulation import no_sync
from globaltensor._tensor.dtensor import from_dtensor, to_dtensor
from globaltensor._tensor.factories import (
    arange,
    empty,
    eye,
    full,
    linspace,
    ones,
    rand,
    randint,
    randn,
    randperm,
    tensor,
    zeros,
)
from globaltensor._tensor.functions import global_to_global, local_to_global, matmul
from globaltensor._tensor.local_map import local_map
from globaltensor._tensor.mode import global_mode
from globaltensor._tensor.tensor import Tensor
from globaltensor._tools.checking import check
from globaltensor._tools.costing.hardware import Hardware
from globaltensor._tools.dry import dry_run
from globaltensor._tools.pictures import show
from globaltensor._tools.planning import on_placement, plan
from globaltensor._tools.recording import record, strict
from globaltensor._tools.recording.comparison import compare
from globaltensor._tools.signatures import signatures
from globaltensor._tools.user_rules import register_rule
from globaltensor._values.device import Device as device
from globaltensor._values.placement import Placement as placement
from globaltensor._world.copy import copy
from globaltensor._world.errors import OutOfStepError
from globaltensor._world.simulated import simulate

new_empty, new_zeros, new_ones = Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones
new_full, new_tensor = Tensor.new_full, Tensor.new_tensor

__all__ = [
    "Hardware",
    "OutOfStepError",
    "Tensor",
    "add_docstr",
    "arange",
    "check",
    "comm",
    "compare",
    "copy",
    "device",
    "dry_run",
    "empty",
    "env",
    "eye",
    "from_dtensor",
    "full",
    "full_state_dict",
    "global_mode",
    "global_to_global",
    "inspecting",
    "linspace",
    "load",
    "load_safetensors",
    "load_state_dict",
    "local_map",
    "local_to_global",
    "matmul",
    "new_empty",
    "new_full",
    "new_ones",
    "new_tensor",
    "new_zeros",
    "nn",
    "no_sync",
    "on_placement",
    "ones",
    "placement",
    "plan",
    "rand",
    "randint",
    "randn",
    "randperm",
    "record",
    "reference",
    "register_rule",
    "save",
    "sbp",
    "shard",
    "show",
    "signatures",
    "simulate",
    "strict",
    "tensor",
    "to_dtensor",
    "to_global",
    "to_local",
    "utils",
    "zeros",
]

_import_module("globaltensor.docstr")  # last, as it refers to the names above
_sys.meta_path.insert(0, _TorchModules())


def __getattr__(name: str) -> _Any:
    if name == "distributed":  # ours, not torch's
        return _import_module("globaltensor.distributed")
    value = globals()[name] = _forwarded(name)
    return value


def load_ipython_extension(shell: _Any) -> None:
    """IPython calls this for ``%load_ext globaltensor``."""
    _import_module("globaltensor._live.notebook").Notebook(shell).load()


def unload_ipython_extension(shell: _Any) -> None:
    shell.meta.pop("globaltensor").unload()
