"""The specification of ``sbp``, ``placement`` and ``device``."""

from globaltensor import add_docstr, device, placement, sbp

add_docstr(
    sbp,
    """The three ways to lay a tensor out along one axis of a placement.

    These pages write them as S0, S1, ..., B and P.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> for each in flow.sbp.split(0), flow.sbp.broadcast, flow.sbp.partial_sum:
        ...     print(each, flow.tensor([1, 2], placement=both, sbp=each).to_local())
        [rank 0] sbp.split(dim=0) tensor([1])
        [rank 0] sbp.broadcast tensor([1, 2])
        [rank 0] sbp.partial_sum tensor([1, 2])
        [rank 1] sbp.split(dim=0) tensor([2])
        [rank 1] sbp.broadcast tensor([1, 2])
        [rank 1] sbp.partial_sum tensor([0, 0])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    sbp.split,
    """Return the SBP that cuts a tensor along ``dim`` and gives each rank one piece.

    Of ``n`` items on ``k`` ranks, each rank gets ``n // k``, and the first ``n % k`` ranks get one
    more. With fewer items than ranks, the last pieces are empty.

    Args:
        dim: The dimension of the tensor, counted from the front.
        axis: Another name for ``dim``.

    Raises:
        TypeError: Unless exactly one integer is given.
        ValueError: If the dimension is negative.

    Example:
        >>> # ranks: 3
        >>> import globaltensor as flow
        >>> everyone = flow.placement.all("cpu")
        >>> flow.arange(7, placement=everyone, sbp=flow.sbp.split(0)).to_local()
        [rank 0] tensor([0, 1, 2])
        [rank 1] tensor([3, 4])
        [rank 2] tensor([5, 6])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    sbp.broadcast,
    """The SBP under which every rank holds the whole value.

    Example:
        >>> import globaltensor as flow
        >>> flow.arange(3, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast).to_local()
        tensor([0, 1, 2])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    sbp.partial_sum,
    """The SBP under which the value is the element-wise sum of the ranks' pieces.

    Every piece has the whole shape. A sum or a matrix product over a split dimension gives this
    SBP, and the ranks add their terms only when something needs the total.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.tensor([1, 2, 3], placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> dot = x @ x
        >>> dot.sbp
        (sbp.partial_sum,)
        >>> dot.to_local()
        [rank 0] tensor(5)
        [rank 1] tensor(9)
        >>> dot.item()
        14

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    sbp.sbp,
    """The type of ``split(dim)``, ``broadcast`` and ``partial_sum``.

    It is for ``isinstance`` and annotations; do not construct it. An SBP is immutable, compares by
    value, and can be hashed and pickled. Calling one returns it, so ``broadcast()`` is accepted.

    Example:
        >>> import globaltensor as flow
        >>> isinstance(flow.sbp.broadcast, flow.sbp.sbp)
        True
        >>> flow.sbp.split(1) == flow.sbp.split(axis=1), flow.sbp.split(1) == flow.sbp.split(0)
        (True, False)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    placement,
    """The ranks that hold a global tensor, arranged in a grid, and their type of device.

    A tensor has one SBP for each axis of the grid. A placement is immutable, and can be hashed and
    pickled. Two are equal if they have the same type and the same grid, so ``[0, 1]``, ``[1, 0]``
    and ``[[0, 1]]`` all differ. Making one does not communicate.

    Args:
        type: ``"cpu"``, ``"cuda"`` or ``"meta"``, without an index. A tensor on ``"meta"`` has a
            shape and no data.
        ranks: A list, tuple, range or array of ranks, nested for a grid with several axes. The
            order holds: the *first rank* is the first one written. OneFlow's older form, a dict
            from each node to local ranks on it, works too.
        hierarchy: The shape of the grid, if it is not that of ``ranks``.
        device_type: Another name for ``type``.
        device_ids: Another name for ``ranks``.

    Raises:
        TypeError: If the ranks are not a sequence of integers.
        ValueError: If the type is unknown, or the grid is empty or ragged, or has a negative or
            repeated rank, or does not fill ``hierarchy``, or if a dict names a device that the
            world lacks. In a list, such a rank is refused only when a tensor is placed on it.

    Example:
        >>> import globaltensor as flow
        >>> backwards = flow.placement("cpu", ranks=[1, 0])
        >>> flow.arange(3, placement=backwards, sbp=flow.sbp.split(0)).to_local()
        [rank 0] tensor([2])
        [rank 1] tensor([0, 1])
        >>> flow.placement("cpu", ranks=[0, 0])
        Traceback (most recent call last):
        ValueError: A placement cannot have duplicate ranks, but ranks=[0, 0] has rank 0 ...

    .. versionadded:: 0.1.0
    .. versionchanged:: 0.2.0
        Added ``hierarchy``, ``device_type``, ``device_ids`` and the dict of ranks.
    """,
)

add_docstr(
    placement.all,
    """Return the placement with every rank of the world on one axis.

    Args:
        type: The type of device.

    Raises:
        ValueError: If the type is unknown.

    Example:
        >>> import globaltensor as flow
        >>> flow.placement.all("cpu")
        placement(type="cpu", ranks=[0, 1])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    placement.type,
    """The type of device: ``"cpu"``, ``"cuda"`` or ``"meta"``.

    Example:
        >>> import globaltensor as flow
        >>> flow.placement("meta", ranks=[0]).type
        'meta'

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    placement.ranks,
    """The grid of ranks, as a new NumPy array.

    Example:
        >>> import globaltensor as flow
        >>> grid = flow.placement("cpu", ranks=[[0, 1, 2], [3, 4, 5]])
        >>> grid.ranks.shape
        (2, 3)
        >>> flow.placement("cpu", grid.ranks[1])
        placement(type="cpu", ranks=[3, 4, 5])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    placement.device_type,
    """OneFlow's older name for :attr:`type`.

    Example:
        >>> import globaltensor as flow
        >>> flow.placement(device_type="cpu", device_ids={0: [0, 1]}).device_type
        'cpu'

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    placement.hierarchy,
    """OneFlow's older name for ``ranks.shape``.

    Example:
        >>> import globaltensor as flow
        >>> grid = flow.placement("cpu", range(6), hierarchy=(2, 3))
        >>> grid.hierarchy, grid.ranks.tolist()
        (torch.Size([2, 3]), [[0, 1, 2], [3, 4, 5]])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    device,
    """One device of the calling rank, on which a local tensor or a piece is stored.

    Calling this class gives a plain ``torch.device``, and every ``torch.device`` is an instance.

    Args:
        type: The type of device, such as ``"cpu"``, or the type and index, such as ``"cuda:1"``.
        index: Which device of that type.

    Raises:
        RuntimeError: If torch knows no such type, or the index is negative or given twice.

    Example:
        >>> import globaltensor as flow
        >>> flow.device("cuda", 1)
        device(type='cuda', index=1)
        >>> x = flow.ones(2, device=flow.device("cpu"))
        >>> isinstance(x.device, flow.device)
        True

    .. versionadded:: 0.1.0
    """,
)
