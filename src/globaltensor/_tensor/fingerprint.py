"""Numbers that are equal on two ranks if they computed the same thing.

Python's own hash is the same in every process only for numbers and tuples of them.
"""

import zlib

import torch


def of_text(text: str) -> int:
    return zlib.crc32(text.encode())


def of_number(number: complex) -> int:
    return of_text(repr(number))  # Python hashes -1.0 and -2.0 alike, and a NaN by its address


def of_data(tensor: torch.Tensor) -> int:
    if tensor.is_meta or tensor.numel() == 0:
        return 0
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
