"""The specification of ``globaltensor.reference``."""

from globaltensor import reference
from globaltensor._docstrings import add_docstr

add_docstr(
    reference.partition,
    """Cut ``x`` along ``dim`` into balanced pieces.

    Of ``n`` items, each piece gets ``n // parts``, and the first ``n % parts`` pieces get one
    more. With fewer items than parts, the last pieces are empty. This takes B to S.

    Args:
        x: The whole array.
        dim: The dimension to cut.
        parts: The number of pieces.

    Returns:
        The pieces in order, each in new memory.

    Raises:
        IndexError: If ``x`` has no dimension ``dim``.
        ValueError: If ``parts`` is not positive.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> reference.partition(np.arange(5), dim=0, parts=3)
        [array([0, 1]), array([2, 3]), array([4])]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.partition_backward,
    """Add the gradients of the pieces, joined, to the gradient of the whole.

    Args:
        output_grads: The gradient of each piece that :func:`partition` returned.
        input_grad: The gradient of the whole so far. It is changed in place.
        dim: The dimension that was cut.

    Raises:
        ValueError: If ``output_grads`` do not have the shapes of the pieces of ``input_grad``.
        TypeError: If the dtypes differ.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> grad = np.array([10.0, 10.0, 10.0])
        >>> reference.partition_backward([np.array([1.0, 2.0]), np.array([3.0])], grad, dim=0)
        >>> grad
        array([11., 12., 13.])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.combine,
    """Join balanced pieces along ``dim``.

    This undoes :func:`partition`, and takes S to B.

    Args:
        xs: The pieces in order.
        dim: The dimension along which they are joined.

    Returns:
        The whole array, in new memory.

    Raises:
        ValueError: If the pieces have no dimension ``dim``, differ in another dimension, or do not
            have the sizes that :func:`partition` would give them.
        TypeError: If the dtypes differ.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> reference.combine([np.array([1, 2]), np.array([3])], dim=0)
        array([1, 2, 3])
        >>> reference.combine([np.array([1]), np.array([2, 3])], dim=0)
        Traceback (most recent call last):
        ValueError: The pieces must have the balanced sizes [2, 1], not [1, 2].

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.combine_backward,
    """Add to the gradient of each piece its part of the gradient of the whole.

    Args:
        output_grad: The gradient of the array that :func:`combine` returned.
        input_grads: The gradient of each piece so far. They are changed in place.
        dim: The dimension along which the pieces were joined.

    Raises:
        ValueError: If ``input_grads`` do not have the shapes of the pieces of ``output_grad``.
        TypeError: If the dtypes differ.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> grads = [np.array([10.0, 10.0]), np.array([20.0])]
        >>> reference.combine_backward(np.array([1.0, 2.0, 3.0]), grads, dim=0)
        >>> grads
        [array([11., 12.]), array([23.])]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.replicate,
    """Return copies of ``x``.

    These are the pieces under B.

    Args:
        x: The array to copy.
        copies: The number of copies.

    Returns:
        The copies, each in new memory.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> reference.replicate(np.array([1, 2]), copies=2)
        [array([1, 2]), array([1, 2])]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.replicate_backward,
    """Add the gradients of all copies to the gradient of the original.

    This is why data-parallel training sums the gradients of a weight over the ranks.

    Args:
        output_grads: The gradient of each copy that :func:`replicate` returned.
        input_grad: The gradient of the original so far. It is changed in place.

    Raises:
        ValueError: If the shapes differ.
        TypeError: If the dtypes differ.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> grad = np.array([100.0, 100.0])
        >>> reference.replicate_backward([np.array([1.0, 2.0]), np.array([10.0, 20.0])], grad)
        >>> grad
        array([111., 122.])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.reduce,
    """Return the sum of the terms ``xs``.

    This takes P to B. The terms are added in order and in their own dtype, so integers wrap
    around and booleans combine with "or".

    Args:
        xs: One or more terms.

    Returns:
        The sum, in new memory.

    Raises:
        ValueError: If the shapes differ. Terms are not broadcast.
        TypeError: If the dtypes differ.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> reference.reduce([np.array([1, 2]), np.array([10, 20])])
        array([11, 22])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.reduce_backward,
    """Add the gradient of the sum to the gradient of every term.

    Args:
        output_grad: The gradient of the sum that :func:`reduce` returned.
        input_grads: The gradient of each term so far. They are changed in place.

    Raises:
        ValueError: If the shapes differ.
        TypeError: If the dtypes differ.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> grads = [np.array([10.0, 10.0]), np.array([20.0, 20.0])]
        >>> reference.reduce_backward(np.array([1.0, 2.0]), grads)
        >>> grads
        [array([11., 12.]), array([21., 22.])]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.cast,
    """Convert ``x`` to another dtype.

    A conversion to integers rounds toward zero.

    Args:
        x: The array to convert.
        dtype: The dtype of the result.

    Returns:
        The converted array, in new memory even if the dtype is the same.

    Raises:
        TypeError: If ``dtype`` is not a NumPy dtype.

    Note:
        A cast can be done piece by piece under S and B, but not under P: the terms must be summed
        first.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> terms = [np.array([1.5, -2.75]), np.array([0.5, -0.5])]
        >>> reference.cast(reference.reduce(terms), np.int64)
        array([ 2, -3])
        >>> reference.reduce([reference.cast(term, np.int64) for term in terms])
        array([ 1, -2])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.cast_backward,
    """Add the gradient of the result, converted back, to the gradient of the input.

    A real input takes the real part of a complex gradient.

    Args:
        output_grad: The gradient of the array that :func:`cast` returned.
        input_grad: The gradient of the input so far, in the input's dtype. It is changed in place.

    Raises:
        ValueError: If the shapes differ.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> grad = np.array([10.0, 10.0], dtype=np.float32)
        >>> reference.cast_backward(np.array([1.5, -2.5], dtype=np.float64), grad)
        >>> grad
        array([11.5,  7.5], dtype=float32)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.reverse,
    """Reverse the order of ``x`` along ``dim``.

    Args:
        x: The array to reverse.
        dim: The dimension whose order changes.

    Returns:
        The reversed array, in new memory.

    Raises:
        IndexError: If ``x`` has no dimension ``dim``.

    Note:
        This can be done piece by piece under every SBP but a split of ``dim`` itself, where items
        must change ranks.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> x = np.arange(5)
        >>> reference.partition(x, dim=0, parts=2)
        [array([0, 1, 2]), array([3, 4])]
        >>> reference.partition(reference.reverse(x, dim=0), dim=0, parts=2)
        [array([4, 3, 2]), array([1, 0])]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.reverse_backward,
    """Add the gradient of the result, reversed, to the gradient of the input.

    Args:
        output_grad: The gradient of the array that :func:`reverse` returned.
        input_grad: The gradient of the input so far. It is changed in place.
        dim: The dimension that was reversed.

    Raises:
        IndexError: If the gradients have no dimension ``dim``.
        ValueError: If the shapes differ.
        TypeError: If the dtypes differ.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> grad = np.array([10.0, 10.0, 10.0])
        >>> reference.reverse_backward(np.array([1.0, 2.0, 3.0]), grad, dim=0)
        >>> grad
        array([13., 12., 11.])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.pieces,
    """Return the piece of ``x`` that each rank holds under a layout.

    The axes of the grid apply in order, each to the pieces that the previous one made. S is
    :func:`partition` and B is :func:`replicate`. Under P, the first rank along the axis gets the
    data and the others get zeros.

    Args:
        x: The whole value.
        ranks: The grid of ranks, as a list, a nested list or an array.
        sbp: For each axis of the grid, ``"S0"``, ``"S1"`` and so on, ``"B"`` or ``"P"``.

    Returns:
        The piece of each rank of the grid, in the grid's order and in new memory.

    Raises:
        ValueError: If ``ranks`` is not a grid of distinct integers, or ``sbp`` does not have one
            valid entry for each of its axes.
        IndexError: If ``sbp`` splits a dimension that ``x`` lacks.

    Note:
        Under P, many other terms have the same sum, and a global tensor may hold any of them.
        Compare such pieces through :func:`value`.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> x = np.array([1, 2, 3])
        >>> reference.pieces(x, ranks=[1, 0], sbp=["S0"])
        {1: array([1, 2]), 0: array([3])}
        >>> reference.pieces(x, ranks=[[0, 1], [2, 3]], sbp=["S0", "P"])
        {0: array([1, 2]), 1: array([0, 0]), 2: array([3]), 3: array([0])}

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.value,
    """Return the whole value that the ranks' pieces stand for under a layout.

    This undoes :func:`pieces`. S is :func:`combine` and P is :func:`reduce`. B keeps the data of
    the first rank along the axis and ignores the others'.

    Args:
        xs: The piece of each rank. Ranks outside the grid are ignored.
        ranks: The grid of ranks, as for :func:`pieces`.
        sbp: One entry for each axis of the grid, as for :func:`pieces`.

    Returns:
        The whole value, in new memory.

    Raises:
        ValueError: If the layout is not valid, or the pieces cannot be joined or summed.
        TypeError: If pieces that are joined or summed differ in dtype.
        KeyError: If a rank of the grid has no piece.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> held = {0: np.array([1, 2]), 1: np.array([10, 20])}
        >>> reference.value(held, ranks=[0, 1], sbp=["S0"])
        array([ 1,  2, 10, 20])
        >>> reference.value(held, ranks=[0, 1], sbp=["P"])
        array([11, 22])
        >>> reference.value(held, ranks=[1, 0], sbp=["B"])
        array([10, 20])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.pieces_backward,
    """Add what the gradients of the ranks' pieces stand for to the gradient of the whole.

    This is the backward of :func:`pieces`, and so of ``Tensor.to_local``. The gradients are joined
    under S and summed under B. Under P, the first rank's is taken.

    Args:
        output_grads: The gradient of each rank's piece.
        input_grad: The gradient of the whole value so far. It is changed in place.
        ranks: The grid of ranks that :func:`pieces` was given.
        sbp: The entries that :func:`pieces` was given.

    Raises:
        ValueError: If the layout is not valid, or the shapes do not fit it.
        TypeError: If the dtypes differ.
        KeyError: If a rank of the grid has no gradient.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> grad = np.array([100.0, 100.0])
        >>> arriving = {0: np.array([1.0, 2.0]), 1: np.array([10.0, 20.0])}
        >>> reference.pieces_backward(arriving, grad, ranks=[0, 1], sbp=["B"])
        >>> grad
        array([111., 122.])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    reference.value_backward,
    """Add to the gradient of each rank's piece its share of the gradient of the whole.

    This is the backward of :func:`value`, and so of ``Tensor.to_global`` on a local tensor. Under
    S each rank gets its part, and under P the whole. Under B the first rank gets the whole and
    the others nothing, as their data was ignored.

    Args:
        output_grad: The gradient of the whole value.
        input_grads: The gradient of each rank's piece so far. They are changed in place.
        ranks: The grid of ranks that :func:`value` was given.
        sbp: The entries that :func:`value` was given.

    Raises:
        ValueError: If the layout is not valid, or the shapes do not fit it.
        TypeError: If the dtypes differ.
        KeyError: If a rank of the grid has no gradient.

    Note:
        Under B, a global tensor may divide the gradient among the ranks in another way, with the
        same sum: a gradient that is already P stays where it is.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> grads = {0: np.array([10.0, 10.0]), 1: np.array([20.0, 20.0])}
        >>> reference.value_backward(np.array([1.0, 2.0]), grads, ranks=[0, 1], sbp=["B"])
        >>> grads
        {0: array([11., 12.]), 1: array([20., 20.])}

    .. versionadded:: 0.1.0
    """,
)
