"""The specification of ``record``, ``strict`` and the recorded graph."""

from globaltensor import inspecting
from globaltensor._docstrings import add_docstr
from globaltensor._tools.recording import record, strict
from globaltensor.inspecting import Graph, Op, Transfer, Value

add_docstr(
    record,
    """Capture the operators and transfers of a block, forward and backward, as a graph.

    Recording changes no result, sends nothing and keeps no tensor alive. Each rank works out the
    whole graph from shapes and layouts, so one rank may record alone. Blocks may nest. For
    :meth:`~globaltensor.inspecting.Graph.cost`, it also notes the memory that is held, and the
    operators on local tensors.

    Args:
        module: The module whose ``named_modules()`` give layers their paths. By default it is the
            first module that the block calls. Any other outermost module is named after its
            class, as in ``"MSELoss"``, or ``"Linear#2"`` for the second of a class.

    Returns:
        A context manager that yields a :class:`~globaltensor.inspecting.Graph`. The graph grows
        until the block ends, and is plain data that :func:`simulate` can return.

    Raises:
        TypeError: If ``module`` is not a ``torch.nn.Module``.

    Note:
        Only tensor data counts as sent. The small notes with which ranks check that they agree do
        not. On a ``"meta"`` placement nothing is sent, and the graph says what would be.

    Note:
        It sees local operators through a dispatch mode. Under any such mode, torch computes a few
        functions of local tensors by another route, such as ``svdvals``, which may round otherwise.

    Note:
        The graph also lists the calls of :mod:`~globaltensor.comm` that this rank makes, and on
        simulated ranks those of :doc:`torch.distributed </guides/torch_distributed>`. Of these, a
        rank knows only its own.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.ones(4, 6, placement=both, sbp=flow.sbp.split(1))
        >>> w = flow.ones(6, 8, placement=both, sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = (x @ w).relu()
        >>> graph
        phase    step                 layouts      result  role   bytes
        forward  mm                   S1, S0 -> P  [4, 8]
        forward  all-reduce for relu  P -> B       [4, 8]  input    256
        forward  relu                 B -> B       [4, 8]
        sent 256 bytes: input 256

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    strict,
    """Inside this block, an operator that would move tensor data between ranks raises instead.

    ================================================================= =======
    Transfer                                                          Allowed
    ================================================================= =======
    For an operator, forward or backward, even of a single number     no
    A change of layout that sends nothing, such as B to S             yes
    ``to_global``, and its backward                                   yes
    ``item``, ``numpy``, ``tolist`` and printing                      yes
    Giving a leaf's ``grad`` the leaf's layout                        yes
    ================================================================= =======

    Raises:
        RuntimeError: From the operator, before the data moves, on each rank that is inside the
            block. It names the ``to_global`` that would ask for the transfer.

    Note:
        Some operators run as several, and then the error is about an inner one's operand. The
        mean in ``cross_entropy`` over a split batch adds up the number of targets, for example.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.partial_sum)
        >>> with flow.strict():
        ...     x.relu()
        Traceback (most recent call last):
        RuntimeError: strict forbids the all-reduce of 32 bytes that relu needs.
          operand: shape (4,)
          is: P on cpu [0, 1]
          must be: B on cpu [0, 1]
        To ask for it, convert the operand first, with to_global(sbp=sbp.broadcast).
        >>> with flow.strict():
        ...     x.to_global(sbp=flow.sbp.broadcast).relu().tolist()
        [1.0, 1.0, 1.0, 1.0]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    inspecting,
    """The types that ``record``, ``show`` and their kin return, for annotations and ``isinstance``.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = -x
        >>> isinstance(graph, flow.inspecting.Graph)
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Graph,
    """The operators and transfers of a recorded block, in the order in which they ran.

    It prints as a table. ``graph[path]`` is the part that belongs to one module and its
    submodules, forward and backward, and is a graph too. ``path in graph`` tells whether there is
    such a module.

    Raises:
        KeyError: From ``graph[path]``, if no module has that path.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> model = flow.nn.Sequential(flow.nn.Linear(4, 8), flow.nn.Linear(8, 2, bias=False))
        >>> model = model.to_global(both, flow.sbp.broadcast)
        >>> with flow.record() as graph:
        ...     y = model(flow.ones(6, 4, placement=both, sbp=flow.sbp.split(0)))
        >>> graph["1"]
        phase    module  step  layouts      result
        forward  1       t     B -> B       [8, 2]
        forward  1       mm    S0, B -> S0  [6, 2]
        sent nothing

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Graph.ops,
    """The operators that ran, forward and backward.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x.exp().sum()
        >>> graph.ops
        [exp(float32[4] S0) -> float32[4] S0, sum(float32[4] S0) -> float32[] P]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Graph.transfers,
    """The changes of layout that sent data, and the calls that sent local tensors.

    A change that sends nothing, such as B to S, is not listed.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x.cumsum(0).to_global(sbp=x.sbp)
        >>> graph.transfers
        [all-gather of input float32[4], S0 -> B, for cumsum: 16 bytes]

    .. versionadded:: 0.1.0
    .. versionchanged:: 0.2.0
        Lists the calls that sent local tensors.
    """,
)

add_docstr(
    Graph.inputs,
    """The tensors, other than weights, that enter the forward pass from outside this graph.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> layer = flow.nn.Linear(4, 8).to_global(both, flow.sbp.broadcast)
        >>> with flow.record() as graph:
        ...     y = layer(flow.ones(6, 4, placement=both, sbp=flow.sbp.split(0)))
        >>> graph.inputs
        (float32[6, 4] S0,)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Graph.weights,
    """The weights that enter the forward pass from outside this graph.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> layer = flow.nn.Linear(4, 8).to_global(both, flow.sbp.broadcast)
        >>> with flow.record() as graph:
        ...     y = layer(flow.ones(6, 4, placement=both, sbp=flow.sbp.split(0)))
        >>> graph.weights
        (weight float32[8, 4] B, bias float32[8] B)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Graph.bytes,
    """The bytes that were sent, summed over all transfers and all ranks.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x.numpy()  # each rank sends its two numbers
        >>> graph.bytes
        16

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Graph.bytes_by_role,
    """Return the bytes sent of inputs, of weights and of the gradients of each.

    =============== ===========================================================================
    Key             What moved
    =============== ===========================================================================
    ``weight``      A global ``nn.Parameter``, or a view, cast, clone or conversion of one
    ``input``       Any other tensor that is not a gradient, also one that backward had saved
    ``weight_grad`` The gradient of a weight
    ``input_grad``  Any other gradient
    ``local``       A local tensor, sent by hand. The key is there only if one was.
    =============== ===========================================================================

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> layer = flow.nn.Linear(4, 8, bias=False).to_global(both, flow.sbp.broadcast)
        >>> x = flow.ones(6, 4, placement=both, sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     layer(x).relu().sum().backward()
        >>> graph.bytes_by_role()
        {'input': 0, 'weight': 0, 'input_grad': 0, 'weight_grad': 256}

    .. versionadded:: 0.1.0
    .. versionchanged:: 0.2.0
        Added the key ``local``.
    """,
)

add_docstr(
    Graph.parameter_bytes,
    """Return the bytes of parameters that each rank of the world holds.

    The list is in rank order. It counts, once each, the global parameters of the modules that the
    graph names and any others that the block used, under the layout in which it last met them.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("meta", ranks=[0, 1])
        >>> layer = flow.nn.Linear(10, 3, bias=False).to_global(both, flow.sbp.broadcast)
        >>> layer = layer.to_global(sbp=flow.sbp.split(0))
        >>> with flow.record(layer) as graph:
        ...     pass
        >>> graph.parameter_bytes()
        [80, 40]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Graph.gradient_bytes,
    """Return the bytes of the parameters' gradients that each rank holds after backward.

    The list is in rank order. It counts the parameters whose ``grad`` the block wrote.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("meta", ranks=[0, 1])
        >>> layer = flow.nn.Linear(10, 3).to_global(both, flow.sbp.broadcast)
        >>> layer.weight.requires_grad = False
        >>> with flow.record() as graph:
        ...     layer(flow.ones(4, 10, placement=both, sbp=flow.sbp.split(0))).sum().backward()
        >>> graph.parameter_bytes(), graph.gradient_bytes()
        ([132, 132], [12, 12])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Graph.warnings,
    """Return a sentence or two on each thing that looks wasteful, most bytes first.

    =============== ===========================================================================
    Kind            What happened
    =============== ===========================================================================
    Fallback        An operator ran on whole tensors, and data had to move for it.
    Implicit weight An operator moved a weight, and no ``to_global`` asked for that.
    Repeat          A value went to a layout that it had been sent to before, with no write
                    in between. It counts forward or backward, implicit or explicit.
    =============== ===========================================================================

    Each begins with ``file:line``, and gives the operator, its module, the tensor, the bytes and a
    way out. Cases of one kind from one line make one warning, which describes the largest and
    gives their count and total. A transfer counts under the first kind that fits it.

    Note:
        A ``detach``, a conversion and a view that shows all of a tensor have the same value as the
        tensor. ``to_local`` counts as a write. What ``shard`` gathers, and what a checkpointed
        module sends again in backward, is no repeat: both trade traffic for memory on purpose.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x.cumsum(0) + x.cumprod(0)
        >>> (warning,) = graph.warnings()
        >>> print(warning)  # doctest: +NORMALIZE_WHITESPACE
        <...>:...: cumprod repeated the all-gather of input float32[4] (S0 -> B) that cumsum made at
        <...>:...: 16 bytes. Convert it once with to_global, and use that result in both places.
        >>> with flow.record() as graph:
        ...     whole = x.to_global(sbp=flow.sbp.broadcast)
        ...     y = whole.cumsum(0) + whole.cumprod(0)
        >>> graph.warnings()
        []

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Graph.logical,
    """Return the operators as they were called, without layouts and transfers.

    Its table numbers the tensors, and its values have None for ``placement`` and ``sbp``.

    Note:
        It is the same under every layout. The graph itself lists what ran, and some layouts run one
        operator as several: a mean over a split is ``sum`` and ``div`` there, and ``mean`` here.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> layer = flow.nn.Linear(4, 8).to_global(both, flow.sbp.broadcast)
        >>> x = flow.ones(6, 4, placement=both, sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = layer(x).to_global(sbp=flow.sbp.broadcast).relu()
        >>> graph.logical()
        phase    operator  inputs    weights            outputs
        forward  t                   weight[8, 4]       %0[4, 8]
        forward  addmm     %1[6, 4]  bias[8], %0[4, 8]  %2[6, 8]
        forward  relu      %2[6, 8]                     %3[6, 8]

    .. versionadded:: 0.1.0

    .. versionchanged:: 0.2.0
        It lists the operators that were called, and not those that ran.
    """,
)

add_docstr(
    Graph.to_dot,
    """Return the graph in Graphviz's DOT language.

    Operators are boxes, transfers are hexagons, and backward steps are dashed. An edge gives the
    layout in which its head used the tensor.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x.relu()
        >>> print(graph.to_dot(), end="")
        digraph {
          ...
          tensor0 -> step0 [label="float32[4] S0"]
        }

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Op,
    """One call of an operator on global tensors.

    Conversions, ``detach`` and work on local tensors are not listed.

    ============= ==============================================================================
    Attribute     Meaning
    ============= ==============================================================================
    ``name``      The operator as torch dispatches it, such as ``"addmm"`` for a linear layer.
    ``module``    The path of the innermost module that ran it; ``""`` for the outermost or none.
    ``phase``     ``"backward"`` while autograd runs, and else ``"forward"``.
    ``line``      ``"file:line"`` of the nearest caller outside torch and this package. In
                  backward, this and ``module`` are those of the forward operator.
    ``fallback``  Whether it ran on whole tensors because no rule serves it.
    ``outputs``   Its results, or the operands that it wrote.
    ============= ==============================================================================

    Example:
        >>> import globaltensor as flow
        >>> x = flow.eye(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = flow.trace(x * x)
        >>> [(op.name, op.signature, op.fallback) for op in graph.ops]
        [('mul', 'S0, S0 -> S0', False), ('trace', 'B -> B', True)]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Op.inputs,
    """The operands that are not weights.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> layer = flow.nn.Linear(4, 8).to_global(both, flow.sbp.broadcast)
        >>> with flow.record() as graph:
        ...     y = layer(flow.ones(6, 4, placement=both, sbp=flow.sbp.split(0)))
        >>> graph.ops[-1].inputs
        (float32[6, 4] S0,)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Op.weights,
    """The operands that are parameters, or views, casts, clones or conversions of them.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> layer = flow.nn.Linear(4, 8).to_global(both, flow.sbp.broadcast)
        >>> with flow.record() as graph:
        ...     y = layer(flow.ones(6, 4, placement=both, sbp=flow.sbp.split(0)))
        >>> graph.ops[-1].weights  # the layer has transposed its weight
        (bias float32[8] B, weight float32[4, 8] B)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Op.signature,
    """The SBPs that were chosen for the operands and the results, as text.

    It is empty in a logical graph.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x @ x
        >>> graph.ops[0].signature
        'S0, S0 -> P'

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Transfer,
    """One change of layout in which ranks send data, or one call that sends local tensors.

    =============================== ============================================================
    Attribute                       Meaning
    =============================== ============================================================
    ``kind``                        Within a placement, ``"all-gather"``, ``"all-reduce"``,
                                    ``"reduce-scatter"`` or ``"all-to-all"``, joined by
                                    ``" + "`` where axes differ. Between placements,
                                    ``"reduce"``, ``"gather"``, ``"scatter"``, ``"broadcast"``
                                    or else ``"send"``.
    ``source``, ``target``          The tensor under each layout, as a :class:`Value`. For an
                                    index or a slice, only the part that is sent.
    ``bytes``                       What all ranks send together. A conversion's is never 0.
    ``role``                        A key of :meth:`Graph.bytes_by_role`.
    ``cause``                       The operator or call that needed it, or ``".grad"`` where a
                                    leaf's gradient takes the leaf's layout.
    ``explicit``                    Whether the user asked for it: by ``to_global``, whose
                                    backward counts too, or by reading the value.
    ``module``, ``phase``, ``line`` As for an :class:`Op`.
    =============================== ============================================================

    For a call that sends local tensors, ``source`` and ``target`` are what this rank gives and
    gets, with the group as their placement and no SBP. A collective's ``bytes`` are those of its
    group. A send counts on its sender, and is a ``"recv"`` of 0 bytes on its receiver.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, 4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x.to_global(sbp=flow.sbp.split(1)).sort(1)
        >>> for transfer in graph.transfers:
        ...     print(transfer.explicit, transfer)
        True all-to-all of input float32[4, 4], S0 -> S1, for to_global: 32 bytes
        False all-gather of input float32[4, 4], S1 -> B, for sort: 64 bytes

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    Value,
    """A tensor as one step saw it, without its data.

    It has the tensor's ``shape`` and ``dtype``, and the ``placement`` and ``sbp`` under which the
    step used or made it. For a weight of a module, ``name`` is the parameter's path; else it is
    empty.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x.to_global(sbp=flow.sbp.broadcast)
        >>> (transfer,) = graph.transfers
        >>> transfer.source.shape, transfer.source.sbp, transfer.target.sbp
        ((4,), (sbp.split(dim=0),), (sbp.broadcast,))

    .. versionadded:: 0.1.0
    """,
)
