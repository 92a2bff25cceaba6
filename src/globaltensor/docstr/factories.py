"""The specification of the factories. What they share is in ``docs/reference/factories.rst``."""

from globaltensor import (
    add_docstr,
    arange,
    empty,
    eye,
    full,
    linspace,
    new_empty,
    new_full,
    new_ones,
    new_tensor,
    new_zeros,
    ones,
    rand,
    randint,
    randn,
    randperm,
    tensor,
    zeros,
)

add_docstr(
    tensor,
    """Return a tensor with a copy of ``data``, which is the whole value.

    Args:
        data: A number, nested lists, an array or a tensor. For a global result it must be the same
            on every rank. To join data that differs, use :meth:`Tensor.to_global`.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.tensor``.

    Raises:
        ValueError: If ``data`` differs between ranks, or the :ref:`layout is wrong <factory-args>`.

    Note:
        For a global result, every rank of the world sends a checksum of ``data`` to the others
        (:clause:`10.2`). If ``data`` is itself global, it is first gathered on every rank.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> flow.tensor([[1, 2], [3, 4]], placement=both, sbp=flow.sbp.split(0)).to_local()
        [rank 0] tensor([[1, 2]])
        [rank 1] tensor([[3, 4]])
        >>> flow.tensor([flow.env.get_rank()], placement=both, sbp=flow.sbp.broadcast)
        Traceback (most recent call last):
        ValueError: tensor takes the whole value, so data must be the same on every rank.
          rank 0: torch.int64 of shape (1,), checksum ...
          rank 1: torch.int64 of shape (1,), checksum ...
        To join different local tensors, use tensor(data).to_global(placement, sbp).

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    empty,
    """Return a tensor whose values are not initialised.

    Under ``broadcast``, the ranks' copies may differ until the tensor is written.

    Args:
        *size: The shape of the whole tensor, as integers or as one sequence.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.empty``.

    Raises:
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.empty(3, 4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.to_local().shape
        [rank 0] torch.Size([2, 4])
        [rank 1] torch.Size([1, 4])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    zeros,
    """Return a tensor of zeros.

    Args:
        *size: The shape of the whole tensor, as integers or as one sequence.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.zeros``.

    Raises:
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        >>> import globaltensor as flow
        >>> flow.zeros(3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0)).to_local()
        [rank 0] tensor([0., 0.])
        [rank 1] tensor([0.])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    ones,
    """Return a tensor of ones.

    Args:
        *size: The shape of the whole tensor, as integers or as one sequence.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.ones``.

    Raises:
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        >>> import globaltensor as flow
        >>> flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.partial_sum).to_local()
        [rank 0] tensor([1., 1.])
        [rank 1] tensor([0., 0.])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    full,
    """Return a tensor in which every element is ``fill_value``.

    Args:
        size: The shape of the whole tensor.
        fill_value: The value, whose type gives the default dtype.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.full``.

    Raises:
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.full((3,), 7, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.to_local()
        [rank 0] tensor([7, 7])
        [rank 1] tensor([7])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    arange,
    """Return the numbers from ``start`` up to ``end``, which is left out, ``step`` apart.

    Args:
        start: The first number. If it is given alone, it is the end, and the first number is 0.
        end: Where to stop.
        step: The difference between neighbours.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.arange``.

    Raises:
        RuntimeError: If ``step`` is zero or leads away from ``end``.
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Note:
        Up to 32,768 numbers are exactly torch's: a rank makes them all, and keeps its piece. Of a
        longer sequence it computes only its piece. Floating-point numbers may then differ from
        torch's by about the last digit of the largest one (:clause:`1.2`).

    Example:
        >>> import globaltensor as flow
        >>> x = flow.arange(10, 50, 10, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.to_local()
        [rank 0] tensor([10, 20])
        [rank 1] tensor([30, 40])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    linspace,
    """Return ``steps`` evenly spaced numbers from ``start`` to ``end``.

    Args:
        start: The first number.
        end: The last number.
        steps: How many numbers there are.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.linspace``.

    Raises:
        RuntimeError: If ``steps`` is negative.
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Note:
        A long sequence is rounded as for :func:`arange` (:clause:`1.2`).

    Example:
        >>> import globaltensor as flow
        >>> x = flow.linspace(0, 1, 5, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.to_local().tolist()
        [rank 0] [0.0, 0.25, 0.5]
        [rank 1] [0.75, 1.0]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    eye,
    """Return a matrix with ones on the diagonal and zeros elsewhere.

    Args:
        n: The number of rows.
        m: The number of columns. By default, ``n``.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.eye``.

    Raises:
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        >>> import globaltensor as flow
        >>> flow.eye(2, 3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0)).to_local()
        [rank 0] tensor([[1., 0., 0.]])
        [rank 1] tensor([[0., 1., 0.]])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    rand,
    """Return random numbers that are uniform on [0, 1).

    Args:
        *size: The shape of the whole tensor, as integers or as one sequence.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.rand``, such as ``generator``.

    Raises:
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        A global tensor has the numbers that one process draws from the same seed:

        >>> import globaltensor as flow
        >>> _ = flow.manual_seed(7)
        >>> alone = flow.rand(5)
        >>> _ = flow.manual_seed(7)
        >>> x = flow.rand(5, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> x.tolist() == alone.tolist()
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    randn,
    """Return random numbers from the standard normal distribution.

    Args:
        *size: The shape of the whole tensor, as integers or as one sequence.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.randn``, such as ``generator``.

    Raises:
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        The copies of a broadcast tensor agree, even if the ranks have different seeds:

        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> _ = flow.manual_seed(flow.env.get_rank())
        >>> x = flow.randn(1, 3, placement=both, sbp=flow.sbp.broadcast)
        >>> first, second = x.to_local().to_global(both, flow.sbp.split(0)).tolist()
        >>> first == second
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    randint,
    """Return random integers: ``randint(high, size)`` or ``randint(low, high, size)``.

    Args:
        *args: The lowest value (0 if left out), one more than the highest, and the shape of the
            whole tensor.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.randint``, such as ``generator``.

    Raises:
        RuntimeError: If ``high`` is not above ``low``.
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        >>> import globaltensor as flow
        >>> everyone = flow.placement.all("cpu")
        >>> dice = flow.randint(1, 7, (600,), placement=everyone, sbp=flow.sbp.split(0))
        >>> dice.unique().tolist()
        [1, 2, 3, 4, 5, 6]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    randperm,
    """Return the integers below ``n`` in random order.

    Args:
        n: How many integers there are.
        placement: The ranks that hold the result, if it is global.
        sbp: Its layout on them.
        **options: Those of ``torch.randperm``, such as ``generator``.

    Raises:
        ValueError: If the :ref:`layout is wrong <factory-args>`.

    Example:
        Under a split, each integer goes to exactly one rank:

        >>> import globaltensor as flow
        >>> order = flow.randperm(6, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> len(order.to_local()), sorted(order.tolist())
        (3, [0, 1, 2, 3, 4, 5])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    new_empty,
    """Return an uninitialised tensor with the dtype of ``x``.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.ones(2, dtype=flow.int8, placement=both, sbp=flow.sbp.split(0))
        >>> y = x.new_empty(4, 3)
        >>> y.dtype, y.to_local().shape
        (torch.int8, torch.Size([2, 3]))

    .. versionadded:: 0.2.0
        Before, only torch's method had this name.
    """,
)

add_docstr(
    new_zeros,
    """Return a tensor of zeros with the dtype of ``x``.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> flow.tensor([7]).new_zeros(3, placement=both, sbp=flow.sbp.split(0)).to_local()
        [rank 0] tensor([0, 0])
        [rank 1] tensor([0])

    .. versionadded:: 0.2.0
        Before, only torch's method had this name.
    """,
)

add_docstr(
    new_ones,
    """Return a tensor of ones with the dtype of ``x``.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.arange(4, placement=both, sbp=flow.sbp.split(0))
        >>> flow.new_ones(x, sbp=flow.sbp.broadcast).to_local()
        tensor([1, 1, 1, 1])

    .. versionadded:: 0.2.0
        Before, only torch's method had this name.
    """,
)

add_docstr(
    new_full,
    """Return a tensor of one value with the dtype of ``x``.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> flow.ones(1).new_full((4,), 7, placement=both, sbp=flow.sbp.split(0)).to_local()
        tensor([7., 7.])

    .. versionadded:: 0.2.0
        Before, only torch's method had this name.
    """,
)

add_docstr(
    new_tensor,
    """Return a copy of some data with the dtype of ``x``.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.ones(4, placement=both, sbp=flow.sbp.split(0))
        >>> x.new_tensor([5, 6]).to_local()
        [rank 0] tensor([5.])
        [rank 1] tensor([6.])

    .. versionadded:: 0.2.0
        Before, only torch's method had this name.
    """,
)
