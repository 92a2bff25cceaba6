"""``Module``, and torch's layers with its methods."""

from typing import Any as _Any

import torch as _torch

from globaltensor._forwarding import torch_name as _torch_name
from globaltensor._nn.layers import layer as _layer
from globaltensor._nn.modules import Module
from globaltensor.nn import parallel

__all__ = ["Module", "parallel"]


def __getattr__(name: str) -> _Any:
    value = _torch_name(_torch.nn, name, __name__)
    is_layer = isinstance(value, type) and issubclass(value, _torch.nn.Module)
    return _layer(value) if is_layer else value
