"""The specification of the package itself, and of ``add_docstr``."""

import globaltensor
from globaltensor import add_docstr, matmul

add_docstr(
    globaltensor,
    """Global tensors on PyTorch: one logical tensor, laid out over many ranks.

    A public name that this package does not define is torch's, and means what it means there.

    - A **function**, such as ``relu``, ``from_numpy`` or ``zeros_like``, calls torch's and
      returns a :class:`Tensor` in place of a plain tensor. So do ``FloatTensor`` and its kin. A
      :ref:`factory <other-factories>` also takes ``placement`` and ``sbp``.
    - **Anything else**, such as ``float32``, ``no_grad``, ``optim`` or ``autograd``, is the very
      same object. The exception is ``distributed``, which holds only the launcher.

    Torch itself is never patched. Its functions accept global tensors too, so ``torch.relu``
    and ``globaltensor.relu`` differ only in the class of the result of plain inputs.

    Raises:
        AttributeError: If torch has no such name either. For OneFlow's ``_C`` and ``nn.Graph``, the
            error says that they are not provided.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> import globaltensor as flow
        >>> x = flow.from_numpy(np.array([1, -2])).to_global(
        ...     flow.placement.all("cpu"), flow.sbp.split(0)
        ... )
        >>> flow.relu(x).tolist(), torch.relu(x).tolist()
        ([1, 0, 1, 0], [1, 0, 1, 0])
        >>> flow.optim.SGD is torch.optim.SGD
        True

    .. versionadded:: 0.1.0
    .. versionchanged:: 0.2.0
        Torch's other factories take ``placement`` and ``sbp``.
    """,
)

add_docstr(
    matmul,
    """Return ``alpha`` times the matrix product, for which either factor may be transposed.

    With only the two factors, this is ``torch.matmul``.

    Args:
        input: The first factor.
        other: The second factor.
        transpose_a: Whether the last two dimensions of ``input`` first change places.
        transpose_b: The same for ``other``.
        alpha: The number by which the product is multiplied.
        out: A tensor to write the result into.

    Raises:
        RuntimeError: If the shapes do not fit, or a vector is to be transposed.
        ValueError: If the factors are integers and ``alpha`` is not a whole number.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.tensor([[1, 2], [3, 4]], placement=both, sbp=flow.sbp.split(1))
        >>> y = flow.matmul(x, x, transpose_b=True, alpha=10)
        >>> y.tolist(), y.sbp
        ([[50, 110], [110, 250]], (sbp.partial_sum,))

    .. versionadded:: 0.2.0
        Before, this name was torch's own.
    """,
)

add_docstr(
    globaltensor.reference,
    """The meaning of layouts in plain NumPy. The tests hold the torch implementation to it.

    Example:
        >>> import numpy as np
        >>> from globaltensor import reference
        >>> reference.pieces(np.arange(3), ranks=[0, 1], sbp=["S0"])
        {0: array([0, 1]), 1: array([2])}

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    add_docstr,
    """Make ``text`` the docstring of ``target``, and let the doctest gate find it here.

    This keeps a long specification out of the code. The gate reports a failed example at its line
    in the file that made this call. Editors do not see attached text, so leave a one-line summary
    in the definition.

    Args:
        target: A function, method, property, class, module or instance that is written in Python.
        text: The docstring. It replaces any other.

    Raises:
        TypeError: If ``text`` is not a string.
        AttributeError: If the docstring of ``target`` cannot be set, as for a built-in function.

    Example:
        >>> import globaltensor as flow
        >>> def double(x):
        ...     return 2 * x
        >>> flow.add_docstr(double, "Return twice x.")
        >>> double.__doc__
        'Return twice x.'

    .. versionadded:: 0.1.0
    """,
)
