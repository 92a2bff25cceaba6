"""The stand-in for NCCL, between processes that each have a pretend GPU."""

import torch
import torch.distributed as dist
from fake_nccl import FakeNccl
from torch.utils._pytree import tree_map_only

from pretend_cuda.device import on_host


class _Nccl(FakeNccl):
    @staticmethod
    def for_gloo(tensors):
        def checked(tensor):
            assert tensor.is_cuda, "NCCL takes only tensors on a GPU"
            return on_host(tensor)

        return tree_map_only(torch.Tensor, checked, tensors)


def install():
    dist.ProcessGroupNCCL = _Nccl
