"""``torch.nn.parallel``, with a ``DistributedDataParallel`` that needs no set-up."""

import torch.nn.parallel as _in_torch

from globaltensor._forwarding import all_names_of as _all_names_of
from globaltensor._nn.data_parallel import DistributedDataParallel as DistributedDataParallel
from globaltensor.nn.parallel import distributed as distributed

__getattr__, __dir__ = _all_names_of(_in_torch)
