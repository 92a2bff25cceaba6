"""The specification of ``register_rule`` and ``local_map``."""

from globaltensor._docstrings import add_docstr
from globaltensor._tensor.local_map import local_map
from globaltensor._tools.user_rules import register_rule

add_docstr(
    register_rule,
    """Tell under which layouts an operator works piece by piece, and check that on an example.

    From then on the operator uses the rule, and no longer gathers its inputs. That holds for
    shapes and layouts that it has met before, too. :doc:`/guides/rules` explains the notation.

    Args:
        op: A torch function that is one operator, such as ``torch.cummin``; an operator of
            ``torch.ops``; or one made with ``torch.library``, which needs a ``register_fake``.
        equation: Names the dimensions of the tensor arguments and of the results, as in
            ``"mk,kn->mn"``. A letter may be split, ``_`` must stay whole, and ``...`` is any
            number of dimensions that may be split.
        linear: The arguments that may be partial sums, as in ``"self"``.
        example: The arguments of one call, with local tensors. A dict at the end holds keyword
            arguments. Each dimension that may be split needs at least two items.

    Raises:
        ValueError: If the equation is malformed or does not fit the example, or if one of its
            signatures gives a wrong result. The message names that signature. Also if the
            operator is random or made of other operators. No rule is registered then.
        TypeError: If ``op`` is no operator, or ``example`` is no tuple with a local tensor.

    Note:
        Each signature is tried on two, three and five pieces, with the example's values, and with
        random ones of its size and of another. That finds mistakes, but is no proof. A later call
        with other constants, such as another ``dim``, or with other numbers of dimensions, is tried
        first too. If the rule is wrong for it, that call uses an earlier rule of the operator, or
        falls back to whole tensors.

    Note:
        This call does not communicate, and may be repeated. A rule belongs to the process, so
        every rank must register it at the same point of the program. Simulated ranks share one
        process: with ranks outside the placement, register before the operator is first used.

    Example:
        ``renorm`` treats each row alone, if ``dim`` is 0:

        >>> import torch
        >>> import globaltensor as flow
        >>> example = torch.randn(4, 6), 1, 0, 1.0
        >>> flow.register_rule(torch.renorm, "r_->r_", example=example)
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.tensor([[1.0, 3.0], [2.0, 2.0]], placement=both, sbp=flow.sbp.split(0))
        >>> torch.renorm(x, 1, 0, 1.0).to_local()
        [rank 0] tensor([[0.2500, 0.7500]])
        [rank 1] tensor([[0.5000, 0.5000]])

        It needs the whole of a row, so a rule that lets the columns be split is refused:

        >>> flow.register_rule(torch.renorm, "rc->rc", example=example)
        Traceback (most recent call last):
        ValueError: The rule 'rc->rc' is wrong for aten.renorm.default: under the signature S1 -> S1 ...

    .. versionadded:: 0.2.0
    """,  # noqa: E501
)

add_docstr(
    local_map,
    """Return a function of global tensors that runs ``fn`` on each rank's pieces.

    The function converts its arguments to ``in_sbp``, calls ``fn`` with the pieces as local
    tensors, and declares what ``fn`` returns to be pieces under ``out_sbp``. Gradients flow through
    all three steps. It is for code that has no rule, such as a kernel of your own.

    Args:
        fn: Returns a tensor, or a tuple of tensors. It must not write to its arguments.
        in_sbp: One entry for each positional argument: an SBP, or on a grid a list with one for
            each axis. The entry None passes an argument on as it is, and so are keyword arguments.
        out_sbp: The entry of the result. If ``fn`` returns a tuple, one entry for each result.

    Returns:
        A function whose results are new global tensors, on the placement of its arguments.

    Raises:
        TypeError: From the function, if its arguments do not match ``in_sbp``.
        ValueError: From the function, on every rank, if the pieces of a result do not fit
            ``out_sbp``: a split must be balanced, and broadcast copies must be equal.
        RuntimeError: From the function, on the other ranks, if ``fn`` raises on some.

    Note:
        Every rank must call the function, but ``fn`` runs only on those of the placement. In
        forward, only the conversion of the arguments sends tensor data; backward may convert
        gradients. That the pieces make up the value that you mean is trusted; :func:`check`
        compares it with ``fn`` on whole tensors.

    Note:
        ``fn`` is local code. It draws random numbers from its rank's own generator, so ranks with
        one seed draw the same ones for different pieces. A local tensor that it uses, and that is
        not an argument, gets only that rank's part of the gradient.

    Example:
        Each rank multiplies its part of the inner dimension, so the results are a partial sum:

        >>> import globaltensor as flow
        >>> from globaltensor.sbp import broadcast, partial_sum, split
        >>> dot = flow.local_map(lambda a, b: (a * b).sum(), [split(0), split(0)], partial_sum)
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.tensor([1.0, 2.0, 3.0], placement=both, sbp=split(0), requires_grad=True)
        >>> y = flow.tensor([10.0, 20.0, 30.0], placement=both, sbp=broadcast)
        >>> total = dot(x, y)
        >>> total.to_local().item()
        [rank 0] 50.0
        [rank 1] 90.0
        >>> total.backward()
        >>> total.item(), x.grad.tolist()
        (140.0, [10.0, 20.0, 30.0])

    .. versionadded:: 0.2.0
    """,
)
