"""The specification of ``Tensor``."""

from globaltensor import Tensor, add_docstr, global_to_global, local_to_global

add_docstr(
    Tensor,
    """A ``torch.Tensor`` that is either local to one rank or global over a placement.

    A *local* tensor is an ordinary tensor of the rank that made it. A *global* tensor is one
    logical tensor with a :attr:`placement` and an :attr:`sbp`. Its ``shape`` is that of the
    whole, and each rank stores only its own *piece*. Make either kind with a factory such as
    :func:`~globaltensor.tensor`, and go from one to the other with :meth:`to_global` and
    :meth:`to_local`.

    Torch's functions, methods, layers, optimizers and autograd work on both kinds. On global
    tensors they give the value that a single process would, whatever the layout.

    Calling the class :ref:`makes a tensor <other-factories>` from sizes or from data.

    Raises:
        RuntimeError: If an operator gets both global and local tensors, or global tensors on
            different placements. See :doc:`/concepts/operators` for the exceptions.
        RuntimeError: If a global tensor is pickled, asked for its storage, or used by another
            simulated rank than the one that made it.

    Note:
        Every rank must make the same calls on a global tensor, in the same order, as any operator
        may communicate (:clause:`1.3`). That includes ranks outside the placement, which compute
        shapes only (:clause:`2.4`).

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.tensor([1, 2, 3], placement=both, sbp=flow.sbp.split(0))
        >>> x.shape
        torch.Size([3])
        >>> (x * 10).to_local()
        [rank 0] tensor([10, 20])
        [rank 1] tensor([30])
        >>> x.sum().item()
        6

    .. versionadded:: 0.1.0
    .. versionchanged:: 0.2.0
        Calling the class takes ``placement`` and ``sbp``.
    """,
)

add_docstr(
    Tensor.to_global,
    """Lay this tensor out on ``placement`` as ``sbp`` describes.

    On a local tensor this is :meth:`local_to_global`: ``sbp`` says how the ranks' tensors make up
    one value. On a global tensor it is :meth:`global_to_global`: the value stays and the pieces
    change. Both are differentiable.

    Args:
        placement: The ranks that will hold the result. Required for a local tensor. A global one
            keeps its own by default.
        sbp: One entry for each axis of ``placement``; a single entry needs no list. Required for
            a local tensor. A global one keeps its own by default.
        grad_sbp: The SBP in which the gradient reaches this tensor in backward. It changes no
            value, and is ignored for a local tensor.
        check_meta: Whether the ranks first compare their arguments, and the shapes and dtypes of
            local tensors. By default they do for a local tensor, and not for a global one.
        copy: Whether the result always has memory of its own.

    Returns:
        A global tensor.

    Raises:
        TypeError: If ``placement`` is not a placement, or ``sbp`` is not made of SBPs.
        ValueError: If the placement has a rank that does not exist, the number of SBPs is not its
            number of axes, a split dimension is out of range, or local tensors do not fit ``sbp``.
        OutOfStepError: If a rank that must take part is making another call.

    Note:
        From local tensors, the three SBPs mean this:

        - ``split(dim)`` concatenates them along ``dim``, in the order of the placement. Their
          other sizes must match. Along ``dim`` they may differ by one, the larger ones first,
          and the global size is their sum (:clause:`4.1`, :clause:`4.2`).
        - ``broadcast`` keeps the data of the placement's first rank and **discards the data of
          the others**. The shapes must be equal, and are the global shape (:clause:`4.3`,
          :clause:`4.4`).
        - ``partial_sum`` makes the value their element-wise sum, without adding yet. The shapes
          must be equal, and are the global shape (:clause:`4.4`, :clause:`4.5`).

    Note:
        Every rank must make this call, and it may communicate (:clause:`1.3`). From a local tensor,
        a rank's piece usually shares that tensor's memory, but not on a rank that receives a
        broadcast (:clause:`4.10`). From a global tensor, the result has new memory, or is the same
        object if the layout stays and neither ``copy`` nor ``grad_sbp`` is given (:clause:`5.2`,
        :clause:`5.3`).

    Example:
        Local to S0 joins the ranks' tensors:

        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> mine = flow.tensor([1, 2]) + 10 * flow.env.get_rank()
        >>> mine
        [rank 0] tensor([1, 2])
        [rank 1] tensor([11, 12])
        >>> joined = mine.to_global(both, flow.sbp.split(0))
        >>> joined.tolist()
        [1, 2, 11, 12]

        Local to B keeps the first rank's:

        >>> first = mine.to_global(both, flow.sbp.broadcast)
        >>> first.to_local()
        tensor([1, 2])

        B to S0 keeps the value, and leaves each rank with a part of it:

        >>> halves = first.to_global(sbp=flow.sbp.split(0))
        >>> halves.to_local()
        [rank 0] tensor([1])
        [rank 1] tensor([2])
        >>> halves.tolist()
        [1, 2]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.local_to_global,
    """Make a global tensor whose pieces are the ranks' local tensors.

    See :meth:`to_global` for what each SBP makes of them. On a placement with several axes,
    ``broadcast`` keeps the first rank's data within each group along its axis. The tensor of a
    rank outside the placement is ignored, whatever its shape and dtype.

    Args:
        placement: The ranks whose tensors count, and that will hold the result. Required.
        sbp: One entry for each axis of ``placement``. Required.
        check_meta: Whether the ranks compare placement, SBP, shape and dtype. If not, each rank
            assumes that the others' pieces have the shape of its own. They compare regardless if
            a rank is outside the placement, as it must learn the shape, and under ``broadcast``.
        copy: Whether the piece is a copy of this tensor.

    Returns:
        A global tensor.

    Raises:
        RuntimeError: If this tensor is global already.
        TypeError: If an argument has the wrong type, or the tensor is sparse, nested, quantized or
            a DTensor.
        ValueError: If the layout is missing, invalid or different between ranks, the dtypes
            differ, or the shapes do not fit ``sbp``. Every rank raises the same error.

    Note:
        The comparison involves every rank of the world. Data is sent only under ``broadcast``
        (:clause:`4.9`).

    Note:
        The piece shares memory with this tensor, unless ``copy`` is set or the device differs. A
        rank that receives a broadcast gets new memory, and its own tensor is left as it was
        (:clause:`4.3`). An expanded or conjugated view may be copied too, and so may memory that
        another global tensor has already (:clause:`4.10`). :doc:`/concepts/views` says when.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> rank = flow.env.get_rank()
        >>> mine = flow.tensor([1, 2]) * (rank + 1)
        >>> total = mine.local_to_global(both, flow.sbp.partial_sum)
        >>> total.tolist()
        [3, 6]
        >>> mine[0] = 50
        >>> total.tolist()
        [100, 6]

        Pieces of one and three items are not balanced:

        >>> flow.ones(1 + 2 * rank).local_to_global(both, flow.sbp.split(0))
        Traceback (most recent call last):
        ValueError: to_global to S0 on cpu [0, 1] needs balanced pieces, the larger ones first; ...
          rank 0: shape (1,)
          rank 1: shape (3,)
        Give the ranks [2, 2] of its 4 items, as torch.tensor_split does.

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.global_to_global,
    """Return the same value under another placement or SBP.

    Any two layouts work: the placements may overlap or not, and may have different numbers of axes.
    Into ``partial_sum``, data stays where it is and zeros fill the rest; of a broadcast value, one
    rank keeps its copy. If the placement stays, that is the first rank.

    Args:
        placement: The ranks that will hold the result. By default, this tensor's.
        sbp: One entry for each axis of the placement. By default, this tensor's.
        grad_sbp: The SBP, on this tensor's placement, in which the gradient reaches this tensor.
            By default the gradient keeps the SBP that it arrives with, or takes this tensor's if
            the number of axes changed.
        check_meta: Whether all ranks first compare their arguments.
        copy: Whether to return a new tensor even if the layout stays.

    Returns:
        A global tensor in new memory. If the layout stays, and neither ``grad_sbp`` nor ``copy``
        is given, this tensor itself.

    Raises:
        RuntimeError: If this tensor is local.
        TypeError: If an argument has the wrong type.
        ValueError: If the layout is invalid for this tensor, or ``check_meta`` finds a difference.
        OutOfStepError: If a rank that must take part is making another call.

    Note:
        Data moves only among the ranks of the two placements (:clause:`5.8`). Between splits and
        broadcasts, a rank is sent only what it lacks (:clause:`5.7`). On one placement with one
        axis, B to S, B to P and S to P send nothing; on a grid they may, if another axis splits the
        same dimension. :clause:`5.5` and :clause:`5.6` bound the bytes of each conversion. A view
        may first have to be brought up to date with its base (:clause:`1.9`).

    Note:
        ``grad_sbp`` decides where backward communicates, and never changes a value. It shows in a
        hook on this tensor (:clause:`7.5`). Outside :func:`~globaltensor.no_sync`, backward still
        gives the ``grad`` of a leaf the leaf's own layout (:clause:`7.2`).

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> rows = flow.tensor([[1, 2], [3, 4]], placement=both, sbp=flow.sbp.split(0))
        >>> rows.global_to_global(sbp=flow.sbp.split(1)).to_local().tolist()
        [rank 0] [[1], [3]]
        [rank 1] [[2], [4]]
        >>> rows.global_to_global(sbp=flow.sbp.partial_sum).to_local().tolist()
        [rank 0] [[1, 2], [0, 0]]
        [rank 1] [[0, 0], [3, 4]]
        >>> rows.global_to_global(flow.placement("cpu", ranks=[1])).to_local().tolist()
        [rank 0] []
        [rank 1] [[1, 2], [3, 4]]
        >>> rows.global_to_global() is rows
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.to_local,
    """Return the calling rank's piece of this global tensor.

    Under ``split`` that is a slice, under ``broadcast`` the whole value, and under
    ``partial_sum`` one term of the sum. A rank outside the placement gets an empty tensor.

    Args:
        copy: Whether to return a copy of the piece.

    Returns:
        A local tensor.

    Raises:
        RuntimeError: If this tensor is local.

    Note:
        The result shares memory with this tensor, both ways, unless ``copy`` is set
        (:clause:`6.2`). A write to it reaches no other rank (:clause:`6.3`). The call does not
        communicate, except to refresh a :doc:`view that needed boxing </concepts/views>`
        (:clause:`6.4`).

    Note:
        In backward, the ranks' gradients are joined under ``split`` and **summed** under
        ``broadcast``. Under ``partial_sum``, the first rank's is taken (:clause:`7.6`).

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.tensor([1, 2, 3], placement=both, sbp=flow.sbp.split(0))
        >>> x.to_local()
        [rank 0] tensor([1, 2])
        [rank 1] tensor([3])
        >>> x.to_local()[0] = 0
        >>> x.tolist()
        [0, 2, 0]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.to_consistent,
    """Raise an error that points to ``to_global``, which replaced this method.

    Raises:
        RuntimeError: Always.

    Example:
        >>> import globaltensor as flow
        >>> flow.ones(2).to_consistent(flow.placement.all("cpu"), flow.sbp.broadcast)
        Traceback (most recent call last):
        RuntimeError: to_consistent has been removed. Use to_global, with the same arguments.

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.is_global,
    """Whether this is a global tensor.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(2)
        >>> x.is_global, x.to_global(flow.placement.all("cpu"), flow.sbp.broadcast).is_global
        (False, True)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.is_local,
    """Whether this is a local tensor.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)
        >>> x.is_local, x.to_local().is_local
        (False, True)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.is_eager,
    """Always true, as there is no graph mode.

    Example:
        >>> import globaltensor as flow
        >>> flow.ones(2).is_eager
        True

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Tensor.is_lazy,
    """Always false, as there is no graph mode.

    Example:
        >>> import globaltensor as flow
        >>> flow.ones(2).is_lazy
        False

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Tensor.global_id,
    """Return a number that stands for this global tensor on every rank.

    It stays the same for as long as the tensor lives, and other tensors have other numbers.

    Raises:
        RuntimeError: If this tensor is local.

    Note:
        This does not communicate. The number is given at the first call, and depends on how the
        value was computed, and on how many tensors that were computed alike have one already. So
        the ranks agree on it if they all make the same calls of this method (:clause:`1.3`).

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.global_id() == x.add_(1).global_id(), x.global_id() == x.clone().global_id()
        (True, False)

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Tensor.check_meta_consistency,
    """Raise unless this global tensor has the same dtype, shape and layout on every rank.

    Raises:
        RuntimeError: If this tensor is local.
        ValueError: If the ranks disagree, as they can after ``check_meta=False``.

    Note:
        Every rank of the world must make this call (:clause:`1.3`). No data is sent.

    Example:
        >>> import globaltensor as flow
        >>> mine = flow.ones(2 - flow.env.get_rank())
        >>> x = mine.to_global(flow.placement.all("cpu"), flow.sbp.split(0), check_meta=False)
        >>> x.check_meta_consistency()
        Traceback (most recent call last):
        ValueError: A global tensor must have the same dtype, shape and layout on every rank.
          rank 0: float32[4], S0 on cpu [0, 1]
          rank 1: float32[2], S0 on cpu [0, 1]
        ...

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    local_to_global,
    """Call :meth:`Tensor.local_to_global`, also for a plain tensor.

    Example:
        >>> import torch
        >>> import globaltensor as flow
        >>> flow.local_to_global(torch.ones(2), flow.placement.all("cpu"), flow.sbp.split(0)).shape
        torch.Size([4])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    global_to_global,
    """Call :meth:`Tensor.global_to_global`.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.arange(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> flow.global_to_global(x, sbp=flow.sbp.broadcast).to_local()
        tensor([0, 1])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Tensor.placement,
    """The ranks that hold this global tensor.

    Raises:
        RuntimeError: If this tensor is local.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(2, placement=flow.placement("cpu", ranks=[1]), sbp=flow.sbp.broadcast)
        >>> x.placement
        placement(type="cpu", ranks=[1])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.sbp,
    """How this global tensor is laid out along each axis of its placement.

    It is a tuple even if the placement has one axis.

    Raises:
        RuntimeError: If this tensor is local.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(2, 3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.sbp, x.T.sbp
        ((sbp.split(dim=0),), (sbp.split(dim=1),))

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.device,
    """The device of this local tensor, or of the calling rank's piece of a global one.

    Example:
        >>> import globaltensor as flow
        >>> flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0)).device
        device(type='cpu')

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.numpy,
    """Return the whole value as a NumPy array.

    Args:
        force: Has no effect: a tensor that requires a gradient, or is on another device, is
            always accepted.

    Returns:
        For a global tensor, a copy. For a local one on the CPU, an array that shares its memory.

    Raises:
        TypeError: If NumPy has no such dtype, as for ``bfloat16``.
        OutOfStepError: If the value must be gathered and a rank is making another call.

    Note:
        On a global tensor this gathers the value on every rank of the world, unless each has it
        already. So all must call it, also those outside the placement (:clause:`6.5`).

    Note:
        The array is detached from autograd. So that no gradient is lost unnoticed (:clause:`1.1`),
        ``x * array`` and ``numpy.exp(x)`` raise if ``x`` requires one. A function that only reads
        ``x`` as an array, such as ``numpy.asarray`` or ``numpy.dot``, does not raise.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.arange(3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.numpy()
        array([0, 1, 2])
        >>> x.to_local().numpy()
        [rank 0] array([0, 1])
        [rank 1] array([2])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.tolist,
    """Return the whole value as nested lists of Python numbers.

    Raises:
        OutOfStepError: If the value must be gathered and a rank is making another call.

    Note:
        On a global tensor this may communicate, as :meth:`numpy` does (:clause:`6.5`).

    Example:
        >>> import globaltensor as flow
        >>> flow.eye(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(1)).tolist()
        [[1.0, 0.0], [0.0, 1.0]]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.item,
    """Return the value of a tensor with one element as a Python number.

    Raises:
        RuntimeError: If the tensor does not have exactly one element.
        OutOfStepError: If the value must be gathered and a rank is making another call.

    Note:
        On a global tensor this may communicate, as :meth:`numpy` does (:clause:`6.5`). So may
        ``float(x)``, ``if x:`` and formatting a 0-dim tensor.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.arange(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.sum().to_local()
        [rank 0] tensor(1)
        [rank 1] tensor(5)
        >>> x.sum().item()
        6

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Tensor.__repr__,
    """Return the whole value as text, with the layout if there is one.

    Raises:
        OutOfStepError: If the value must be gathered and a rank is making another call.

    Note:
        Printing a global tensor may communicate, as :meth:`numpy` does, so
        ``if rank == 0: print(x)`` is a mistake (:clause:`6.5`). Make the text on every rank and
        print it on one. In :ref:`a debugger <debugging>` nothing is sent, and the text has only
        this rank's piece.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.arange(3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> text = str(x)
        >>> if flow.env.get_rank() == 0:
        ...     print(text)
        [rank 0] tensor([0, 1, 2], placement=placement(type="cpu", ranks=[0, 1]),
        [rank 0]        sbp=(sbp.split(dim=0),), dtype=torch.int64)

    .. versionadded:: 0.1.0
    """,
)
