"""``torch.utils.data.distributed``, with a ``DistributedSampler`` that needs no set-up."""

import torch.utils.data.distributed as _in_torch

from globaltensor._forwarding import all_names_of as _all_names_of
from globaltensor._nn.data_parallel import DistributedSampler as DistributedSampler

__getattr__, __dir__ = _all_names_of(_in_torch)
