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

    Args:
        x: The tensor.
        name: Text for the title.
        values: Whether to show each rank's values, floats to four digits. By default they are
            shown for up to 64 elements on up to 8 ranks.

    Returns:
        The picture. A prompt shows it as text and a notebook as SVG; in a script, print it.

    Raises:
        TypeError: If ``x`` is not a global tensor, or ``name`` is not a string.
        ValueError: If ``values`` is true and there are none: on a ``"meta"`` placement, or for a
            tensor that :func:`simulate` has returned.

    Note:
        To show values, every rank must make this call. With ``values=False`` it sends nothing.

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
    """,
)

add_docstr(
    Picture.to_svg,
    """Return the picture as an SVG document, which also serves inside HTML.

    Inside HTML it takes the colour of the text around it, and so suits light and dark themes. The
    terms of a partial sum have dashed outlines.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(2, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.broadcast)
        >>> flow.show(x, name="a < b").to_svg()
        '<svg ...><title>a &lt; b: shape (2,), ranks [0, 1], sbp broadcast</title>...</svg>'
    """,
)
