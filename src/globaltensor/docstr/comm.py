"""The specification of ``comm``."""

from globaltensor import add_docstr, comm

add_docstr(
    comm,
    """Collectives and sends of local tensors, with no set-up.

    A *collective* is a call that every rank of the world makes, with tensors of the same shape and
    dtype. It returns when this rank's result is in place. These calls work on simulated ranks and
    on processes, :func:`~globaltensor.record` lists them, and autograd does not see them. For
    groups, other reductions and calls that do not wait, use
    :doc:`torch.distributed </guides/torch_distributed>`.

    Raises:
        OutOfStepError: If ranks make different calls, or differ in shape, dtype, type of device or
            root.
        TypeError: If an argument is not a dense tensor, a list of them or a rank, as it should be.
        ValueError: If a rank does not exist, or one rank's tensors do not fit each other.
        RuntimeError: If a tensor is global. Use ``to_global`` on it instead.

    Note:
        When one rank passes a bad argument, every rank of the call raises the same error, and no
        tensor is changed. The exception is a :func:`send` or :func:`recv` that names no valid peer:
        it has nobody to tell, so only its own rank raises that error.

    Example:
        >>> import globaltensor as flow
        >>> flow.comm.all_reduce(flow.ones(2 + flow.env.get_rank()))
        Traceback (most recent call last):
        globaltensor.OutOfStepError: The ranks are out of step.
          rank 0: comm.all_reduce of float32[2] on cpu, at ...
          rank 1: comm.all_reduce of float32[3] on cpu, at ...
        Every rank must make the same communicating calls, in the same order.

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.all_reduce,
    """Replace every rank's ``tensor`` with the sum of them all.

    This is what the conversion from P to B does with the pieces.

    Args:
        tensor: This rank's term, and the place for the sum.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.tensor([1, 2]) + 10 * flow.env.get_rank()
        >>> flow.comm.all_reduce(x)
        >>> x
        tensor([12, 14])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.reduce,
    """Replace the ``tensor`` of rank ``dst`` with the sum of every rank's.

    Args:
        tensor: This rank's term. It changes only on rank ``dst``.
        dst: The rank that gets the sum.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.tensor([1, 2]) + 10 * flow.env.get_rank()
        >>> flow.comm.reduce(x, dst=1)
        >>> x
        [rank 0] tensor([1, 2])
        [rank 1] tensor([12, 14])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.broadcast,
    """Replace every rank's ``tensor`` with that of rank ``src``.

    Args:
        tensor: The data on rank ``src``, and the place for it on the others.
        src: The rank that has the data.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.tensor([1, 2]) + 10 * flow.env.get_rank()
        >>> flow.comm.broadcast(x, src=1)
        >>> x
        tensor([11, 12])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.all_gather,
    """Give every rank the ``tensor`` of each, in a list.

    Args:
        tensor_list: One tensor for each rank, like ``tensor``. Each is overwritten.
        tensor: What this rank gives.

    Example:
        >>> import globaltensor as flow
        >>> everyones = [flow.zeros(2), flow.zeros(2)]
        >>> flow.comm.all_gather(everyones, flow.tensor([1.0, 2.0]) + 10 * flow.env.get_rank())
        >>> everyones
        [tensor([1., 2.]), tensor([11., 12.])]

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.all_gather_into_tensor,
    """Give every rank the ``input_tensor`` of each, joined into one tensor.

    This is what the conversion from S0 to B does with the pieces.

    Args:
        output_tensor: The place for the result. Its shape is that of the inputs when they are
            concatenated along dimension 0, or when they are stacked.
        input_tensor: What this rank gives.

    Example:
        >>> import globaltensor as flow
        >>> mine, joined = flow.tensor([1.0, 2.0]) + 10 * flow.env.get_rank(), flow.zeros(4)
        >>> flow.comm.all_gather_into_tensor(joined, mine)
        >>> joined
        tensor([ 1.,  2., 11., 12.])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.gather,
    """Give rank ``dst`` the ``tensor`` of each rank, in a list.

    Args:
        tensor: What this rank gives.
        gather_list: On rank ``dst``, one tensor for each rank, like ``tensor``. Each is
            overwritten. The other ranks ignore it.
        dst: The rank that gets the tensors.

    Example:
        >>> import globaltensor as flow
        >>> rank = flow.env.get_rank()
        >>> everyones = [flow.zeros(2), flow.zeros(2)] if rank == 0 else None
        >>> flow.comm.gather(flow.tensor([1.0, 2.0]) + 10 * rank, everyones, dst=0)
        >>> print(everyones)
        [rank 0] [tensor([1., 2.]), tensor([11., 12.])]
        [rank 1] None

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.scatter,
    """Give each rank its own tensor from the list of rank ``src``.

    Args:
        tensor: The place for what this rank gets.
        scatter_list: On rank ``src``, one tensor for each rank, like ``tensor``. The other ranks
            ignore it.
        src: The rank that has the list.

    Example:
        >>> import globaltensor as flow
        >>> parts = [flow.ones(2), -flow.ones(2)] if flow.env.get_rank() == 0 else None
        >>> mine = flow.zeros(2)
        >>> flow.comm.scatter(mine, parts, src=0)
        >>> mine
        [rank 0] tensor([1., 1.])
        [rank 1] tensor([-1., -1.])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.reduce_scatter,
    """Give rank ``i`` the sum of every rank's ``input_list[i]``.

    Args:
        output: The place for this rank's sum.
        input_list: This rank's term for each rank, like ``output``.

    Example:
        >>> import globaltensor as flow
        >>> mine, total = flow.tensor([1.0, 2.0]) + 10 * flow.env.get_rank(), flow.zeros(2)
        >>> flow.comm.reduce_scatter(total, [mine, -mine])
        >>> total
        [rank 0] tensor([12., 14.])
        [rank 1] tensor([-12., -14.])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.reduce_scatter_tensor,
    """Give each rank its own rows of the sum of every rank's ``input_tensor``.

    This is what the conversion from P to S0 does with the pieces.

    Args:
        output_tensor: The place for this rank's rows.
        input_tensor: This rank's term. Its shape is that of the outputs when they are concatenated
            along dimension 0, or when they are stacked.

    Example:
        >>> import globaltensor as flow
        >>> mine, rows = flow.tensor([1.0, 2.0]) + 10 * flow.env.get_rank(), flow.zeros(1)
        >>> flow.comm.reduce_scatter_tensor(rows, mine)
        >>> rows
        [rank 0] tensor([12.])
        [rank 1] tensor([14.])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.all_to_all,
    """Send each rank its own tensor from a list, and receive one from each.

    This is what the conversion from S0 to S1 does with the pieces.

    Args:
        output_tensor_list: Entry ``i`` is overwritten with what rank ``i`` has for this rank.
        input_tensor_list: Entry ``i`` is for rank ``i``. All tensors of both lists are alike.

    Example:
        >>> import globaltensor as flow
        >>> row = flow.tensor([1.0, 2.0]) + 10 * flow.env.get_rank()
        >>> column = flow.zeros(2)
        >>> flow.comm.all_to_all(list(column), list(row))
        >>> column
        [rank 0] tensor([ 1., 11.])
        [rank 1] tensor([ 2., 12.])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.barrier,
    """Wait until every rank has made this call.

    Example:
        >>> # ranks: 1
        >>> import globaltensor as flow
        >>> def program():
        ...     print("before")
        ...     flow.comm.barrier()
        ...     print("after")
        >>> _ = flow.simulate(program, world_size=2)
        [rank 0] before
        [rank 1] before
        [rank 0] after
        [rank 1] after

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.send,
    """Send a tensor to rank ``dst``, and wait until that rank has called :func:`recv`.

    Only these two ranks take part. Two ranks that both send first would wait for each other, so
    they get an :class:`~globaltensor.OutOfStepError`.

    Args:
        input: The tensor. Its shape, dtype and type of device travel with it.
        dst: Another rank.
        send_meta: Has no effect, and is here for programs that were written for OneFlow.

    Example:
        >>> import globaltensor as flow
        >>> if flow.env.get_rank() == 0:
        ...     flow.comm.send(flow.tensor([[3, 4, 5]]), dst=1)
        ... else:
        ...     print(flow.comm.recv(src=0))
        [rank 1] tensor([[3, 4, 5]])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    comm.recv,
    """Return the tensor that rank ``src`` passes to :func:`send`.

    Args:
        src: Another rank.
        shape: If given, the shape that the tensor must have.
        dtype: If given, the dtype that it must have.
        device: Where to put it. By default, on this rank's device of the sender's type.
        out: A tensor of that shape and dtype, which is overwritten and returned.

    Raises:
        OutOfStepError: On both ranks, if what is sent is not what is expected.

    Example:
        To swap tensors, one rank sends first and the other receives first:

        >>> import globaltensor as flow
        >>> rank = flow.env.get_rank()
        >>> mine = flow.arange(rank + 1)
        >>> if rank == 0:
        ...     flow.comm.send(mine, 1)
        ...     theirs = flow.comm.recv(1)
        ... else:
        ...     theirs = flow.comm.recv(0)
        ...     flow.comm.send(mine, 0)
        >>> theirs
        [rank 0] tensor([0, 1])
        [rank 1] tensor([0])

    .. versionadded:: 0.2.0
    """,
)
