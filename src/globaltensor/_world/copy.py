"""Copying a local tensor between devices."""

from contextlib import nullcontext

import torch

from globaltensor._naming import public
from globaltensor._world.current import in_dry_run
from globaltensor._world.devices import DRY_GPU, device_type


@public("globaltensor.copy")
def copy(
    src: torch.Tensor,
    device: torch.device | str,
    *,
    blocking: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Copy a local tensor to ``device``."""
    for tensor in (src,) if out is None else (src, out):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"copy works on tensors, not on {type(tensor).__name__}.")
        if getattr(tensor, "is_global", False):
            raise TypeError("copy works on local tensors. For a global one, use x.to(device).")
    if not isinstance(device, str | torch.device):
        raise TypeError(f'copy needs a device, such as "cpu", not {device!r}.')
    if in_dry_run():  # there is no GPU to choose, or to wait for
        is_gpu = device_type(torch.device(device)) == "cuda"
        return src.to(DRY_GPU if is_gpu else device) if out is None else out.copy_(src)
    target = _resolve(torch.device(device))
    if src.is_meta and target.type != "meta":
        raise RuntimeError(f'A tensor on "meta" has no data to copy to {target}.')
    if out is None:
        if src.device == target:
            return src
        out = torch.empty_like(src, device=target)
    elif (out.shape, out.dtype, out.device) != (src.shape, src.dtype, target):
        raise ValueError(
            f"out must have the shape and dtype of src and be on the named device, so "
            f"{_describe(src, target)}, but it is {_describe(out, out.device)}."
        )
    if src.numel() == 0 or _same_buffer(src, out):
        return out
    gpu = src.device if src.is_cuda else target
    with torch.cuda.device(gpu) if gpu.type == "cuda" else nullcontext():
        # The host may read a CPU result at any time, so a copy to the CPU always blocks.
        out.copy_(src, non_blocking=not blocking and target.type == "cuda")
        if blocking and gpu.type == "cuda":
            torch.cuda.current_stream().synchronize()
    return out


def _resolve(device: torch.device) -> torch.device:
    """Return the device as a tensor on it would report it."""
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise RuntimeError('"cuda" needs a GPU, and torch finds none here. Use "cpu" instead.')
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _same_buffer(first: torch.Tensor, second: torch.Tensor) -> bool:
    def identity(x: torch.Tensor) -> tuple[object, ...]:
        return x.device, x.data_ptr(), x.stride(), x.is_conj(), x.is_neg()

    return identity(first) == identity(second)


def _describe(tensor: torch.Tensor, device: torch.device) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} on {device}"
