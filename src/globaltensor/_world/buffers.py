"""Memory for data that arrives or passes through."""

import math
from collections.abc import Sequence

import numpy as np
import torch

_LARGE_BYTES = 1 << 18
_ALIGNMENT = 64  # torch's own, as a kernel may round differently under another


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an uninitialised contiguous tensor."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # glibc seldom reuses a freed block for torch's aligned requests. Blocks then pile up, and
    # faulting in each new one takes longer than the transfer. NumPy's are reused at once.
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    storage = torch.from_numpy(memory[start : start + size]).untyped_storage()
    # Unlike a view, this has no base. Empty strides stand for contiguous ones.
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, ())
