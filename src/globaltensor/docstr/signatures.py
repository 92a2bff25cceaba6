"""The specification of ``signatures``."""

from globaltensor._docstrings import add_docstr
from globaltensor._tools.signatures import signatures

add_docstr(
    signatures,
    """Print the layouts under which an operator needs no communication.

    The first line is an example call, in which ``<4x6>`` stands for a tensor of that shape. Each
    further line is a *signature*: one SBP for each tensor argument, and after the arrow one for
    each result. It holds on every axis of a placement by itself. Operands that fit no signature
    are converted until they do.

    A function such as ``conv2d`` is shown by the operator that does its work, here
    ``convolution``. One that has several, as ``cross_entropy`` does, gets a table for each.

    .. versionadded:: 0.1.0

    Args:
        op: A torch function, a tensor method, an ATen operator, or the name of one.

    Raises:
        TypeError: If ``op`` is neither a function nor a name.
        ValueError: If torch has no operator of that name.

    Note:
        This call does not communicate.

    Example:
        >>> import globaltensor as flow
        >>> flow.signatures(flow.mm)
        mm(self=<4x6>, mat2=<6x5>)
          S0, B -> S0
          S1, S0 -> P
          B, S1 -> S1
          P, B -> P
          B, P -> P
          B, B -> B

        ``relu`` is not linear, so a partial sum must be added up first:

        >>> flow.signatures("relu")
        relu(self=<4x6>)
          S0 -> S0
          S1 -> S1
          B -> B

        An operator without a rule still gives the right answer:

        >>> flow.signatures("linalg_qr")
        linalg_qr has no rule: its inputs are gathered to B, and its results are B.
    """,
)
