"""The specification of ``shard`` and ``no_sync``."""

from globaltensor import add_docstr, no_sync, shard

add_docstr(
    shard,
    """Store a global module's parameters split, and gather them only for use, as ZeRO does.

    Each parameter that is broadcast along ``axis`` becomes split along it, in place. Its gradient
    and its optimizer state follow it. Names, ties and ``requires_grad`` stay, and so do the SBPs
    along other axes. The model's code needs no change. Split the batch along the same axis.

    Args:
        module: A global module, which may be on ``"meta"``.
        axis: The axis of the placement to shard along.
        units: A pattern for the names of submodules, as in ``fnmatch``, or a list of patterns. The
            weights of each outermost submodule that a pattern matches are gathered together, when
            it is called. All others form one unit, which is gathered when ``module`` is called. A
            weight that units share belongs to the unit around them.
        stage: Under 3, a unit's gathered weights are freed after its forward, and gathered again
            for its backward. Under 2, they are kept until the optimizer changes them. 1 is the
            same as 2, which splits the gradients as well at no extra cost.

    Returns:
        ``module``.

    Raises:
        TypeError: If ``units`` is not made of strings.
        ValueError: If a parameter is local, none is broadcast along ``axis``, a pattern matches
            nothing, or there is no such axis or stage. The module is then left as it was.

    Note:
        Take a step on *p* ranks that calls each unit once. For the weights and their gradients, it
        sends at most 3 (*p* - 1) times the bytes of the weights under stage 3. Under the others it
        sends 2 (*p* - 1) times, as data parallelism does. Each gather and each sum is bounded by
        :clause:`5.5`, and further calls or micro-batches need more of them.

    Note:
        While a submodule runs, ``self.weight`` is the gathered weight, which has no ``grad`` of its
        own. ``parameters()`` and ``state_dict()`` always give the split ones. If forward gives one
        of those other data, or freezes it, its layer gathers it anew, and any other use of the
        older weight raises ``RuntimeError``.

    Note:
        Code that uses a weight outside the call of its unit gets the right value, but may send
        more. Buffers and 0-dim parameters stay whole.

    Example:
        >>> import globaltensor as flow
        >>> from globaltensor.sbp import broadcast, split
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> layers = [flow.nn.Linear(4, 4, bias=False) for _ in range(2)]
        >>> model = flow.shard(flow.nn.Sequential(*layers).to_global(both, broadcast), units="*")
        >>> model[0].weight.to_local().shape
        torch.Size([2, 4])
        >>> with flow.record(model) as graph:
        ...     model(flow.ones(6, 4, placement=both, sbp=split(0))).square().sum().backward()
        >>> for each in graph.transfers:
        ...     print(each.phase, each.kind, "in layer", each.module)
        forward all-gather in layer 0
        forward all-gather in layer 1
        backward all-gather in layer 1
        backward reduce-scatter in layer 1
        backward reduce-scatter in layer 0

        The input needs no gradient, so backward had no use for the first weight.

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    no_sync,
    """Inside this block, backward leaves a gradient that arrives as a partial sum as one.

    Such gradients add up on each rank without any exchange. The next ``backward`` outside the block
    on the same placement sums them, so several micro-batches cost one all-reduce. Only ``backward``
    need be inside the block.

    Note:
        Until then such a ``grad`` is P, and has the right value for whatever reads it. An
        optimizer's ``step`` sums it first (:clause:`7.3`). ``grad.to_local()`` is only the rank's
        own term.

    Note:
        A term has the shape of the whole gradient (:clause:`3.4`), also for a parameter that
        :func:`shard` has split. To save that memory, accumulate without this block, at one
        reduce-scatter for each micro-batch.

    Example:
        >>> import globaltensor as flow
        >>> from globaltensor.sbp import broadcast, split
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> weight = flow.ones(2, placement=both, sbp=broadcast, requires_grad=True)
        >>> batch = flow.tensor([[1.0, 2.0], [3.0, 4.0]], placement=both, sbp=split(0))
        >>> with flow.record() as graph:
        ...     with flow.no_sync():
        ...         (batch * weight).sum().backward()
        ...     print(*weight.grad.sbp)
        ...     (batch * weight).sum().backward()
        sbp.partial_sum
        >>> weight.grad.sbp, weight.grad.tolist(), len(graph.transfers)
        ((sbp.broadcast,), [8.0, 12.0], 1)

    .. versionadded:: 0.2.0
    """,
)
