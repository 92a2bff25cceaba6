import torch
import torch.distributed as dist


def average(value):
    """Return the mean of every rank's ``value``.

    >>> mine = 10.0 * dist.get_rank()
    >>> mine
    [rank 0] 0.0
    [rank 1] 10.0
    >>> average(mine)
    5.0
    """
    total = torch.tensor(value)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()
