"""``torch.utils.data.distributed``, with a ``DistributedSampler`` that needs no set-up."""

from typing import Any as _Any

import torch.utils.data.distributed as _in_torch

from globaltensor._nn.data_parallel import DistributedSampler as DistributedSampler


def __getattr__(name: str) -> _Any:
    return getattr(_in_torch, name)
