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


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike ``torch.equal``, this takes every dtype, and NaN."""
    flat = (x.new_empty(x.shape).copy_(x).view(-1).view(torch.uint8) for x in (first, second))
    return torch.equal(*flat)


class StandIns:
    """Gives a backend contiguous tensors on its own device, for tensors of any kind."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sources: dict[int, torch.Tensor] = {}
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []

    def source(self, data: torch.Tensor) -> torch.Tensor:
        if self._serves(data):
            return data
        if id(data) not in self._sources:  # it may have many receivers
            self._sources[id(data)] = allocate(data.shape, data.dtype, self.device).copy_(data)
        return self._sources[id(data)]

    def buffer(self, target: torch.Tensor) -> torch.Tensor:
        if self._serves(target):
            return target
        self._buffers.append((target, allocate(target.shape, target.dtype, self.device)))
        return self._buffers[-1][1]

    def fill_buffers(self) -> None:
        for target, stand_in in self._buffers:
            target.copy_(stand_in)

    def _serves(self, tensor: torch.Tensor) -> bool:
        is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        return is_plain and tensor.device == self.device


def pack(tensors: Sequence[torch.Tensor]) -> list[bytearray]:
    packed = [bytearray(tensor.nbytes) for tensor in tensors]
    for memory, tensor in zip(packed, tensors, strict=True):
        _view_like(memory, tensor).copy_(tensor)
    return packed


def unpack(packed: Sequence[bytearray], buffers: Sequence[torch.Tensor]) -> None:
    for memory, buffer in zip(packed, buffers, strict=True):
        buffer.copy_(_view_like(memory, buffer))


def _view_like(memory: bytearray, tensor: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
