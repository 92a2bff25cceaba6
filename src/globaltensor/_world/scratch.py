"""Memory for data that is only passing through."""

import numpy as np
import torch


def scratch(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return an uninitialised contiguous tensor with the shape and dtype of ``like``."""
    if device.type != "cpu" or like.nbytes < 1 << 16:
        return like.new_empty(like.shape, device=device)
    # glibc seldom reuses a freed block for torch's aligned requests, so slices would pile up.
    memory = torch.from_numpy(np.empty(like.nbytes, np.uint8))
    return memory.view(like.dtype).view(like.shape)
