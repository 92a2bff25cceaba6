"""``torch.nn.parallel.distributed``, with a ``DistributedDataParallel`` that needs no set-up."""

import torch.nn.parallel.distributed as _in_torch

from globaltensor._forwarding import all_names_of as _all_names_of
from globaltensor._nn.data_parallel import DistributedDataParallel as DistributedDataParallel

__getattr__, __dir__ = _all_names_of(_in_torch)
