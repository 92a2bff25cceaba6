"""The specification of ``show``."""

from globaltensor._docstrings import add_docstr
from globaltensor._tools.pictures import show
from globaltensor.inspecting import Picture

add_docstr(
    show,
    """Return a picture of which rank holds which piece of a global tensor.

    Each box is one region of the tensor, and lists the ranks that hold it. ``+`` joins the terms
    of a sum not yet taken, and ``=`` joins copies. Copies whose values are shown and differ are
    joined by ``!=``, which means that the tensor is not what its SBP says.

    With ``to`` or ``placement``, the picture is of a conversion. It has the pieces before and
    after, and an arrow for each message that :meth:`Tensor.to_global` would send. ``x`` does not
    change, and :func:`record` and :func:`strict` do not see that conversion.

    Args:
        x: The tensor.
        to: The SBP to convert to, or on a grid one for each axis. By default, that of ``x``.
        placement: The placement to convert to. By default, that of ``x``.
        name: Text for the title.
        values: Whether to show each rank's values, floats to four digits. By default they are
            shown for up to 64 elements on up to 8 ranks.

    Returns:
        The picture. A prompt shows it as text and a notebook as SVG; in a script, print it.

    Raises:
        TypeError: If ``x`` is not a global tensor, or ``to``, ``placement`` or ``name`` has the
            wrong type.
        ValueError: If ``values`` is true and there are none: on a ``"meta"`` placement, or for a
            tensor that :func:`simulate` has returned.
        ValueError: If the layout does not fit the tensor, or a conversion has more than 16
            ranks in its two placements.
        RuntimeError: If the conversion is from ``"meta"`` to a device with data.

    Note:
        To show values, every rank must make this call. With ``values=False`` it sends nothing.

    Note:
        The arrows are the messages of simulated ranks, and of up to 8 processes on the CPU. GPUs
        and larger groups :doc:`hand a collective to their backend </guides/running>`, which may
        route the data in another way. If ``x`` is a partial sum that remembers its total, the
        picture still starts from the terms, and says so.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> flow.show(flow.arange(5, placement=both, sbp=flow.sbp.split(0)))
        shape (5,), ranks [0, 1], sbp split(0)
          items 0:3   items 3:5
        +-----------+-----------+
        |  rank 0   |  rank 1   |
        |   0 1 2   |    3 4    |
        +-----------+-----------+
        >>> mine = flow.tensor([1, 2]) * (flow.env.get_rank() + 1)
        >>> flow.show(mine.to_global(both, flow.sbp.partial_sum), name="total")
        total: shape (2,), ranks [0, 1], sbp partial_sum
             items 0:2
        +-----------------+
        | rank 0 + rank 1 |
        |   1 2      2 4  |
        +-----------------+

        From rows to columns, each rank keeps one number and sends the other:

        >>> rows = flow.tensor([[1.0, 2.0], [3.0, 4.0]], placement=both, sbp=flow.sbp.split(0))
        >>> flow.show(rows, to=flow.sbp.split(1))
        shape (2, 2), ranks [0, 1], sbp split(0)
                   cols 0:2
                 +----------+
        rows 0:1 |  rank 0  |
                 |    1 2   |
                 +----------+
        rows 1:2 |  rank 1  |
                 |    3 4   |
                 +----------+
        all-to-all: 8 bytes in 2 messages
          rank 0 -> rank 1: [0:1, 1:2], 4 bytes
          rank 1 -> rank 0: [1:2, 0:1], 4 bytes
        shape (2, 2), ranks [0, 1], sbp split(1)
                   cols 0:1   cols 1:2
                 +----------+----------+
        rows 0:2 |  rank 0  |  rank 1  |
                 |     1    |     2    |
                 |     3    |     4    |
                 +----------+----------+

    .. versionadded:: 0.1.0

    .. versionchanged:: 0.2.0
        Added ``to`` and ``placement``.
    """,
)

add_docstr(
    Picture,
    """Who holds what of one global tensor, as text and as SVG.

    ``str(picture)`` is the text. A picture is plain data that does not follow later writes to the
    tensor, and :func:`~globaltensor.simulate` can return it to a notebook.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(100, 8, placement=flow.placement("cpu", [1]), sbp=flow.sbp.broadcast)
        >>> print(flow.show(x))
        shape (100, 8), ranks [1], sbp broadcast
                     cols 0:8
                   +----------+
        rows 0:100 |  rank 1  |
                   +----------+
        outside the placement: rank 0

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Picture.to_svg,
    """Return the picture as an SVG document, which also serves inside HTML.

    Inside HTML it takes the colour of the text around it, and so suits light and dark themes. The
    terms of a partial sum have dashed outlines, and pieces are roughly to scale. In a conversion,
    the bytes that a rank sends stand above its arrows. On a narrow page the picture shrinks to fit.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(2, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.broadcast)
        >>> flow.show(x, name="a < b").to_svg()
        '<svg ...><title ...>a &lt; b: shape (2,), ranks [0, 1], sbp broadcast</title>...</svg>'

    .. versionadded:: 0.1.0
    """,
)
