"""The specification of ``check``."""

from globaltensor._docstrings import add_docstr
from globaltensor._tools.checking import check

add_docstr(
    check,
    """Compare a parallel program with a plain run on the whole values, gradients included.

    The *parallel run* is ``fn_or_module(*inputs)``. The *plain run* is the same call on the CPU, as
    rank 0 of a world of one, with the whole value in place of each global tensor and with
    ``to_global`` and ``to_local`` as the identity. Both start from the same random generators and
    get the same random upstream gradient. These must agree:

    * the tensors and numbers that are returned, also inside tuples, lists, dicts and dataclasses;
    * the gradient of each input, parameter and closed-over tensor that requires one;
    * each of those tensors, and each buffer, that a run changes in place;
    * the copies that ranks hold of all these under B;
    * the ranks' copies of each local tensor that :func:`global_mode` reads as B.

    Args:
        fn_or_module: The parallel program.
        *inputs: Its arguments. A local tensor among them must be the same on every rank.
        reference: A function or module for the plain run to call instead. A module keeps its own
            weights, and their gradients are compared by name.
        rtol: An element passes if ``abs(got - expected) <= atol + rtol * abs(expected)``. The
            default is 1e-9 for float64, 1e-4 for float32, 1e-2 for float16 and 5e-2 for bfloat16.
        atol: The default is ``rtol`` times the median size of the tensor's non-zero elements. For
            a gradient it is at least ``rtol`` times a tenth of the largest element of any gradient.
            The report says where a gradient passes only for that reason.

    Returns:
        A report, which is the same on every rank. It prints the worst error of each tensor.

    Raises:
        TypeError: If ``fn_or_module`` or ``reference`` cannot be called.
        ValueError: If a tolerance is negative, a tensor is on ``"meta"``, no tensor or number is
            returned, or the ranks do not use or return the same tensors.
        RuntimeError: If the plain run raises. An error of the parallel run is passed on as it is.

    Note:
        Every rank must make this call, and each needs the memory for a whole plain run. Inputs,
        parameters, buffers, their ``grad`` and the global random generators are left as they were.

    Example:
        >>> import globaltensor as flow
        >>> from globaltensor.sbp import broadcast, partial_sum, split
        >>> pair = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.tensor([[1.0, 2.0]], placement=pair, sbp=split(1))
        >>> w = flow.tensor([[3.0], [4.0]], placement=pair, sbp=split(0), requires_grad=True)
        >>> def product(x):
        ...     return (x.to_local() @ w.to_local()).to_global(pair, partial_sum)
        >>> flow.check(product, x)
        check passed
        tensor  worst error
        output            0  ok
        w.grad            0  ok

        Each rank has only a term of ``1 * 3 + 2 * 4``, so to declare it B is a mistake:

        >>> def mistaken(x):
        ...     return (x.to_local() @ w.to_local()).to_global(pair, broadcast)
        >>> report = flow.check(mistaken, x)
        >>> report.ok
        False
        >>> report.failures["output"]
        '3 at [0, 0], expected 11'
        >>> report.errors["output"]
        8.0

    .. versionadded:: 0.1.0
    """,
)
