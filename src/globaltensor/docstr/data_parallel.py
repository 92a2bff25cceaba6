"""The specification of ``nn.parallel`` and ``utils.data``."""

from globaltensor import add_docstr, nn, utils

add_docstr(
    nn.parallel,
    """``torch.nn.parallel``, with a ``DistributedDataParallel`` that needs no set-up.

    Example:
        >>> import torch
        >>> import globaltensor as flow
        >>> flow.nn.parallel.replicate is torch.nn.parallel.replicate
        True

    .. versionadded:: 0.2.0
        Before, this name was torch's own.
    """,
)

add_docstr(
    nn.parallel.DistributedDataParallel,
    """Torch's ``DistributedDataParallel``, which starts its process group by itself.

    It averages the gradients of a *local* module over the ranks. If ``torch.distributed`` has no
    default group yet, every rank starts one here, so call your own ``init_process_group`` before
    this or not at all. The module's attributes can be read from the wrapper too.

    Args:
        module: The local module.
        *args: Those of torch's class.
        broadcast_parameters: OneFlow's name for ``init_sync``.
        bucket_size: OneFlow's count of parameters in a bucket. It has no effect, as torch fills
            buckets by ``bucket_cap_mb``.
        **options: Those of torch's class.

    Raises:
        ValueError: If the module is global, and so needs no wrapper.

    Example:
        >>> import globaltensor as flow
        >>> model = flow.nn.parallel.DistributedDataParallel(flow.nn.Linear(1, 1))
        >>> model(flow.tensor([10.0 * flow.env.get_rank()])).backward()
        >>> model.weight.grad
        tensor([[5.]])

    .. versionadded:: 0.2.0
        Before, this name was torch's own.
    """,
)

add_docstr(
    utils.data,
    """``torch.utils.data``, with a ``DistributedSampler`` that needs no set-up.

    Example:
        >>> import torch
        >>> import globaltensor as flow
        >>> flow.utils.data.DataLoader is torch.utils.data.DataLoader
        True

    .. versionadded:: 0.2.0
        Before, this name was torch's own.
    """,
)

add_docstr(
    utils.data.DistributedSampler,
    """Torch's ``DistributedSampler``, which knows the rank without a process group.

    It is in ``utils.data.distributed`` too, and does not communicate.

    Args:
        dataset: What to deal out.
        num_replicas: Among how many ranks. By default, the world size.
        rank: Whose share this is. By default, the calling rank's.
        *args: Those of torch's class.
        **options: Likewise.

    Example:
        >>> import globaltensor as flow
        >>> list(flow.utils.data.DistributedSampler(range(6), shuffle=False))
        [rank 0] [0, 2, 4]
        [rank 1] [1, 3, 5]

    .. versionadded:: 0.2.0
        Before, this name was torch's own.
    """,
)
