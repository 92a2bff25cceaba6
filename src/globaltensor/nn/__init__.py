"""``Module``, and torch's layers with its methods."""

import sys as _sys
from typing import Any as _Any

import torch as _torch

from globaltensor._forwarding import torch_name as _torch_name
from globaltensor._nn.layers import layer as _layer
from globaltensor._nn.modules import Module

__all__ = ["Module"]

for _name in ("functional", "init"):  # for `import globaltensor.nn.functional as F`
    _sys.modules[f"{__name__}.{_name}"] = getattr(_torch.nn, _name)


def __getattr__(name: str) -> _Any:
    value = _torch_name(_torch.nn, name, __name__)
    is_layer = isinstance(value, type) and issubclass(value, _torch.nn.Module)
    return _layer(value) if is_layer else value
