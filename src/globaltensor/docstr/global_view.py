"""The specification of ``utils.global_view``."""

from globaltensor import add_docstr
from globaltensor.utils import global_view

add_docstr(
    global_view,
    """OneFlow's spelling of the conversions of containers, and of ``global_mode``.

    Its ``to_local`` is :func:`globaltensor.to_local`.

    Example:
        >>> import globaltensor as flow
        >>> flow.utils.global_view.to_local is flow.to_local
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    global_view.to_global,
    """Do as :func:`globaltensor.to_global` does, but return any other input as it is.

    Args:
        input: What to convert.
        placement: The ranks that will hold the result.
        sbp: The SBP of every tensor, or a function or a dict that chooses it.
        warn_on_non_tensor_leaf: Whether to warn of each value that is left as it is.
        **options: Those of :func:`globaltensor.to_global`.

    Example:
        >>> import globaltensor as flow
        >>> layout = flow.placement.all("cpu"), flow.sbp.split(0)
        >>> [flow.utils.global_view.to_global(x, *layout) for x in (7, "text")]
        [7, 'text']

    .. versionadded:: 0.1.0
    .. versionchanged:: 0.2.0
        Added ``warn_on_non_tensor_leaf``. It is no longer :func:`globaltensor.to_global` itself.
    """,
)

add_docstr(
    global_view.global_mode,
    """Inside this block, new tensors have the given layout, or are local again.

    It is :func:`globaltensor.global_mode` with an SBP of your choice, and trusts local operands in
    the same way. As in OneFlow, it also makes global what ``Tensor(2, 3)`` returns, and what this
    package's ``*_like`` and ``new_*`` return for a local tensor. The innermost block counts.

    Args:
        enabled: If false, the block is as if outside every ``global_mode``.
        placement: Where new tensors are made. Required if ``enabled``.
        sbp: Their SBP. Required if ``enabled``.

    Raises:
        TypeError: If ``placement`` is not a placement, or ``sbp`` is not made of SBPs.
        ValueError: If the placement has a rank that does not exist, or another number of axes.

    Note:
        Each rank makes a factory's whole result, and keeps its piece (:clause:`10.1`). Where the
        result lacks a dimension that ``sbp`` splits, as ``torch.tensor(0.0)`` does, it is
        broadcast.

    Example:
        >>> import globaltensor as flow
        >>> from globaltensor.utils.global_view import global_mode
        >>> with global_mode(True, flow.placement.all("cpu"), flow.sbp.split(0)):
        ...     x = flow.arange(4)
        ...     with global_mode(False):
        ...         y = flow.arange(4)
        >>> x.to_local(), y.is_local
        [rank 0] (tensor([0, 1]), True)
        [rank 1] (tensor([2, 3]), True)

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    global_view.current_global_mode,
    """The innermost ``global_mode`` around the code that makes this object.

    Example:
        >>> import globaltensor as flow
        >>> with flow.global_mode(flow.placement.all("cpu")):
        ...     inside = flow.utils.global_view.current_global_mode()
        >>> inside.is_enabled
        True

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    global_view.current_global_mode.is_enabled,
    """Whether new tensors are global.

    Example:
        >>> from globaltensor.utils.global_view import current_global_mode
        >>> current_global_mode().is_enabled
        False

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    global_view.current_global_mode.placement,
    """The placement of new tensors.

    Raises:
        RuntimeError: If no mode is enabled.

    Example:
        >>> import globaltensor as flow
        >>> with flow.global_mode(flow.placement("cpu", [1])):
        ...     flow.utils.global_view.current_global_mode().placement
        placement(type="cpu", ranks=[1])

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    global_view.current_global_mode.sbp,
    """The SBP of new tensors.

    Raises:
        RuntimeError: If no mode is enabled.

    Example:
        >>> import globaltensor as flow
        >>> with flow.global_mode(flow.placement.all("cpu")):
        ...     flow.utils.global_view.current_global_mode().sbp
        (sbp.broadcast,)

    .. versionadded:: 0.2.0
    """,
)
