"""``torch.nn.parallel``, with a ``DistributedDataParallel`` that needs no set-up."""

from typing import Any as _Any

import torch.nn.parallel as _in_torch

from globaltensor._nn.data_parallel import DistributedDataParallel as DistributedDataParallel
from globaltensor.nn.parallel import distributed as distributed


def __getattr__(name: str) -> _Any:
    return getattr(_in_torch, name)
