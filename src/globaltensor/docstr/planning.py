"""The specification of ``on_placement`` and ``plan``."""

from globaltensor._docstrings import add_docstr
from globaltensor._tools.planning import on_placement, plan

add_docstr(
    on_placement,
    """Tell :func:`plan` that ``x`` is computed on ``placement``.

    So is everything that ``x`` is computed from, back to the previous mark. Consumers of the
    *result* may be elsewhere, and the plan makes one copy for each other placement that needs it.

    Args:
        x: The value to mark.
        placement: Where it is computed.
        fixed: Whether the consumers must be on ``placement`` too.

    Returns:
        The value of ``x``. Outside a plan, a local tensor is returned as it is, and a global one
        is moved to ``placement``.

    Raises:
        TypeError: If ``x`` is not a tensor, or ``placement`` is not a placement.

    Example:
        >>> import globaltensor as flow
        >>> first, second = flow.placement("cpu", [0]), flow.placement("cpu", [1])
        >>> x = flow.ones(2)
        >>> flow.on_placement(x, first) is x
        True
        >>> class Double(flow.nn.Module):
        ...     def forward(self, x, fixed):
        ...         return 2 * flow.on_placement(x, first, fixed=fixed)
        >>> flow.plan(Double(), (x, False), default=second)(x, False).placement == second
        True
        >>> flow.plan(Double(), (x, True), default=second)(x, True).placement == first
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    plan,
    """Place a module's parameters and operators from the marks in its ``forward``.

    The module is run once, on whole copies of its tensors and of ``example_inputs``. An operator
    shares one placement with its operands and results, so each :func:`on_placement` spreads
    forwards and backwards until it meets a point where a copy is allowed: the result of another
    mark, or ``to_global(placement=...)``, which pins its destination. The rest gets ``default``.

    Args:
        module: The module to place. It may be local or global, or a plan. It is not changed.
        example_inputs: The positional arguments of one call, or a single tensor.
        default: The placement of whatever no mark reaches.
        inputs: The placement of all inputs, or a list with one, or None, for each argument.
        result: The placement of all results, or a list with one, or None, for each item of a
            returned tuple. A result that is not pinned stays where it is computed.

    Returns:
        A placed copy of the module. Calling it gives the results and gradients of the plain
        module, as global tensors.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If two marks conflict, a placement has a rank that does not exist, a list of
            placements has the wrong length, ``forward`` calls ``to_local``, or it takes different
            paths on different ranks.

    Warns:
        RuntimeWarning: On every rank, if a mark does not give the stage that it asks for. Either
            what follows the mark shares a value with an earlier stage, and so is placed there and
            not on ``default``, or the mark's own placement gets no work. The printed plan ends
            with the same text. A mark that only pins an input, a weight or a result is no stage.

    Note:
        Every rank must make this call, and each call of the plan. A local parameter or input
        becomes B, with the value that the first rank of its placement has. A global one keeps its
        SBP if the new placement has as many axes.

    Example:
        >>> import globaltensor as flow
        >>> first, second = flow.placement("cpu", [0]), flow.placement("cpu", [1])
        >>> class Net(flow.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.fc1, self.fc2 = flow.nn.Linear(4, 8), flow.nn.Linear(8, 2)
        ...     def forward(self, x):
        ...         hidden = flow.on_placement(self.fc1(x).relu(), first)
        ...         return self.fc2(hidden)
        >>> plan = flow.plan(Net(), flow.ones(3, 4), default=second)
        >>> plan
        placements:
          fc1.weight  cpu [0]
          fc1.bias    cpu [0]
          fc2.weight  cpu [1]
          fc2.bias    cpu [1]
        copies: 96 bytes
          relu: cpu [0] -> cpu [1], 96 bytes, at ...
        >>> plan(flow.ones(5, 4)).sum().backward()
        >>> plan.fc2.bias.grad.to_local()
        [rank 0] tensor([])
        [rank 1] tensor([5., 5.])

    .. versionadded:: 0.1.0
    """,
)
