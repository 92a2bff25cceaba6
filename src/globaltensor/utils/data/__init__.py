"""``torch.utils.data``, with a ``DistributedSampler`` that needs no set-up."""

import torch.utils.data as _in_torch

from globaltensor._forwarding import all_names_of as _all_names_of
from globaltensor._nn.data_parallel import DistributedSampler as DistributedSampler
from globaltensor.utils.data import distributed as distributed

__getattr__, __dir__ = _all_names_of(_in_torch)
