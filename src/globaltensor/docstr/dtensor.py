"""The specification of the conversions to and from DTensor."""

from globaltensor import add_docstr, from_dtensor, to_dtensor

add_docstr(
    to_dtensor,
    """Return a global tensor as a ``DTensor`` of the same value and layout.

    The placement becomes the mesh. S, B and P become ``Shard``, ``Replicate`` and ``Partial``. The
    conversion is differentiable.

    Args:
        input: The global tensor.
        device_mesh: The ``DeviceMesh`` of the result, with one axis for each SBP. The tensor moves
            there if it is on other ranks. By default a mesh is made, once for each placement, and
            with it the default process group if there is none.

    Raises:
        TypeError: If ``input`` is not a global tensor, or ``device_mesh`` is not a mesh.
        ValueError: If ``device_mesh`` has another number of axes, or ranks that do not ascend along
            each of them.

    Note:
        Every rank must make this call (:clause:`1.3`). The result shares memory with ``input``, and
        nothing is sent, except in three cases. ``device_mesh`` may have other ranks than the
        placement. DTensor cuts an uneven split as ``torch.chunk`` does, so the pieces may have to
        be cut anew. And it needs ascending ranks, so a tensor on ``[1, 0]`` first moves to
        ``[0, 1]``.

    Note:
        A write to the result is like :doc:`one to a piece </concepts/views>` (:clause:`6.3`). If
        the result requires a gradient, autograd refuses it.

    Example:
        >>> # ranks: 3
        >>> import globaltensor as flow
        >>> x = flow.arange(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> d = flow.to_dtensor(x)
        >>> d.placements, d.full_tensor()
        ((Shard(dim=0),), tensor([0, 1, 2, 3]))
        >>> x.to_local().tolist(), d.to_local().tolist()
        [rank 0] ([0, 1], [0, 1])
        [rank 1] ([2], [2, 3])
        [rank 2] ([3], [])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    from_dtensor,
    """Return a ``DTensor`` as a global tensor of the same value and layout.

    This undoes :func:`to_dtensor`, and is differentiable too. Along an axis whose placement has no
    SBP, such as ``Partial("max")`` or a strided shard, DTensor first replicates the tensor.

    Args:
        input: The DTensor. Its mesh must be the same on every rank, so one such as ``mesh["tp"]``,
            which is another row of a grid on each, will not do.

    Raises:
        TypeError: If ``input`` is not a DTensor.
        ValueError: If the ranks disagree on its mesh, placements, shape or dtype, or its pieces are
            not those of ``torch.chunk``, or the ranks of its mesh do not ascend along each axis.

    Note:
        Every rank of the world must make this call, as they compare those things (:clause:`1.3`).
        The result shares memory with ``input``, unless an uneven split is cut anew or an axis is
        replicated. That the copies under ``Replicate`` are equal is trusted, as in :clause:`6.3`.

    Example:
        >>> import torch
        >>> from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        >>> import globaltensor as flow
        >>> mesh = init_device_mesh("cpu", (2,))
        >>> d = distribute_tensor(torch.tensor([1.0, 2.0]), mesh, [Shard(0)]).requires_grad_()
        >>> x = flow.from_dtensor(d)
        >>> x.placement, x.sbp
        (placement(type="cpu", ranks=[0, 1]), (sbp.split(dim=0),))
        >>> (x @ x).backward()
        >>> d.grad.full_tensor()
        tensor([2., 4.])

    .. versionadded:: 0.2.0
    """,
)
