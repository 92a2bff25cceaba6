"""Gives a CPU build of torch two devices of type "cuda", whose memory is the host's.

Import it before torch, as ``pytest -p pretend_cuda`` does. A CUDA build is left as it is.

Real are the values, torch's ``is_cuda`` branches, the errors for mixed devices, the current device
of each thread, lazy seeding, and a generator for each device. Missing are streams, cuDNN's layers,
CUDA's rounding and NCCL itself. So a pass here is not a run on a GPU.
"""

from pretend_cuda import native

if native.is_needed():
    native.load()

    from pretend_cuda import attention, device, kernels, nccl

    for part in (device, kernels, attention, nccl):
        part.install()
