"""The specification of the package itself, and of ``add_docstr``."""

import globaltensor
from globaltensor import add_docstr

add_docstr(
    globaltensor,
    """Global tensors on PyTorch: one logical tensor, laid out over many ranks.

    A public name that this package does not define is torch's, and means what it means there.

    - A **function**, such as ``matmul``, ``from_numpy`` or ``zeros_like``, calls torch's and
      returns a :class:`Tensor` in place of a plain tensor.
    - **Anything else**, such as ``float32``, ``no_grad``, ``optim`` or ``autograd``, is the very
      same object. The exception is ``distributed``, which holds only the launcher.

    Torch itself is never patched. Its functions accept global tensors too, so ``torch.matmul``
    and ``globaltensor.matmul`` differ only in the class of the result of plain inputs.

    Raises:
        AttributeError: If torch has no such name either.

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
    """,
)
