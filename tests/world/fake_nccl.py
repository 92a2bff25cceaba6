"""A stand-in for NCCL on gloo, with which CPU tensors take the way of those on GPUs.

It has NCCL's awkward sides: no tags, sends that only a batch can overlap, a ``wait`` that does not
wait, no news of a peer's death, few dtypes, a ``shutdown`` that needs every rank, and an ``abort``
that crashes after it.
"""

import contextlib
import os
import threading
from collections import Counter
from types import SimpleNamespace

import torch
import torch.distributed as dist

from globaltensor._world import carriers, processes

calls = Counter()


def install(gpu_of_rank=str):
    dist.ProcessGroupNCCL = FakeNccl
    processes._gpu_name = lambda device: f"GPU {gpu_of_rank(int(os.environ['RANK']))}"


class _Kernel:
    def __init__(self, name, start):
        calls[name] += 1
        self._done = threading.Event()
        self.thread = threading.Thread(target=self._run, args=[start], daemon=True)
        self.thread.start()

    def _run(self, start):
        with contextlib.suppress(RuntimeError), torch.inference_mode():
            for work in start():
                work.wait()
            self._done.set()

    def is_completed(self):
        return self._done.is_set()

    def wait(self):
        pass


class FakeNccl:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._arguments, self._kernels = (store, rank, size, options._timeout), []

    def eager_connect_single_device(self, device):
        calls["connect"] += 1
        self._gloo = dist.ProcessGroupGloo(*self._arguments)

    @staticmethod
    def for_gloo(tensors):
        return tensors

    def _launch(self, name, start):
        self._kernels.append(_Kernel(name, start))
        return self._kernels[-1]

    def _collective(self, name, *tensors):
        tensors = self.for_gloo(tensors)
        return self._launch(name, lambda: [getattr(self._gloo, name)(*tensors)])

    def allreduce(self, tensors):
        assert tensors[0].dtype not in (torch.int16, torch.bool)
        return self._collective("allreduce", tensors)

    def reduce_scatter(self, *tensors):
        return self._collective("reduce_scatter", *tensors)

    def allgather(self, *tensors):
        return self._collective("allgather", *tensors)

    def alltoall(self, *tensors):
        return self._collective("alltoall", *tensors)

    def _start_coalescing(self):
        self._batch = []

    def send(self, tensors, peer, tag):
        self._batch.append((self._gloo.send, self.for_gloo(tensors), peer))

    def recv(self, tensors, peer, tag):
        self._batch.append((self._gloo.recv, self.for_gloo(tensors), peer))

    def _end_coalescing(self):
        batch = self.__dict__.pop("_batch")
        assert batch
        return self._launch("batch", lambda: [start(x, peer, 0) for start, x, peer in batch])

    def shutdown(self):
        self._launch("shutdown", lambda: [self._gloo.barrier()]).thread.join()
        self.abort = os.abort

    def abort(self):
        calls["abort"] += 1
        carriers.disconnect(self._gloo)
        for kernel in self._kernels:
            kernel.thread.join()
