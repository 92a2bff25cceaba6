"""The specification of dry runs, and of the time and memory that a graph would take."""

from globaltensor._docstrings import add_docstr
from globaltensor._tools.costing.hardware import Hardware
from globaltensor._tools.dry import dry_run
from globaltensor._tools.recording.comparison import compare
from globaltensor.inspecting import Comparison, Cost, Graph, Timeline

add_docstr(
    dry_run,
    """Call ``fn()`` once and without data, as rank 0 of ``world_size`` ranks.

    Tensors have shapes, dtypes and devices but no memory, so ``fn`` may build a model of any size
    in the usual way. It may use ``"cpu"`` and ``"cuda"`` placements, and needs no GPU for either. A
    graph that it records has the operators and transfers of a real run, for every rank.

    Args:
        fn: A function of no arguments. It should make its own models and optimizers.
        world_size: The number of ranks, from 1 to 131,072.

    Returns:
        What ``fn`` returns.

    Raises:
        TypeError: If ``fn`` is not callable, or ``world_size`` is not an integer.
        ValueError: If ``world_size`` is out of range.
        RuntimeError: If ``fn`` needs a value that depends on data, as ``loss.item()`` does.

    Note:
        Programs steer by counters, positions and masks, so those have their true values.
        :ref:`The guide <what-a-dry-run-knows>` says which tensors do.

    Note:
        No other rank runs. Their local tensors are taken to have the shapes of rank 0's, and their
        calls of :mod:`~globaltensor.comm` and ``torch.distributed`` to match its own.

    Example:
        >>> import globaltensor as flow
        >>> def train():
        ...     everyone = flow.placement.all("cuda")
        ...     layer = flow.nn.Linear(100_000, 100_000, bias=False)  # 40 GB
        ...     layer.to_global(everyone, flow.sbp.broadcast)
        ...     x = flow.randn(4096, 100_000, placement=everyone, sbp=flow.sbp.split(0))
        ...     with flow.record() as graph:
        ...         layer(x).sum().backward()
        ...     return graph
        >>> (transfer,) = flow.dry_run(train, world_size=1024).transfers
        >>> transfer.kind, transfer.bytes == 2 * 1023 * 40 * 10**9
        ('all-reduce', True)
        >>> flow.dry_run(lambda: flow.randn(3).sum().item(), world_size=2)
        Traceback (most recent call last):
        RuntimeError: item needs values, but a dry run has no data. ...

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Hardware,
    """A cluster of like devices, in operations, bytes and seconds.

    Each figure is for one device, and a bandwidth is for one direction. A rank has one device, and
    ranks fill the nodes in order. It is immutable: ``dataclasses.replace`` makes a changed copy.

    Args:
        flops: Floating-point operations a second, in the dtype of the program's products.
        memory_bandwidth: Bytes a second between a device and its memory.
        memory: The bytes that a device holds.
        node_size: The devices in a node.
        node_bandwidth: Bytes a second that a device can send within its node.
        network_bandwidth: Bytes a second that it can send to other nodes.
        latency: The seconds that each message takes, however small it is.
        efficiency: The share that is reached of ``flops`` and of the three bandwidths.

    Raises:
        TypeError: If a figure is not a number, or ``node_size`` is not an integer.
        ValueError: If a figure is not positive and finite, or ``efficiency`` is above 1.
            ``latency`` may be 0.

    Example:
        >>> import dataclasses
        >>> import globaltensor as flow
        >>> cluster = flow.Hardware(
        ...     flops=100e12, memory_bandwidth=1e12, memory=24e9,
        ...     node_size=4, node_bandwidth=25e9, network_bandwidth=3e9,
        ... )
        >>> dataclasses.replace(cluster, efficiency=70)
        Traceback (most recent call last):
        ValueError: Hardware's efficiency must be a share, above 0 and at most 1, not 70.

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Hardware.a100,
    """Return NVIDIA's A100 SXM with 80 GB, eight to a node, for products in 16 bits.

    The peaks are from NVIDIA's A100 datasheet, without sparsity, as
    https://glennklockwood.com/garden/processors/A100 lists them. NVLink's 600 GB/s count both
    directions. Each GPU has a network port of 200 Gbit/s, as in a DGX A100. The latency is a round
    guess, and the efficiency is :ref:`fitted to published runs <accuracy>`.

    Example:
        >>> import globaltensor as flow
        >>> a100 = flow.Hardware.a100()
        >>> round(a100.flops / a100.memory_bandwidth)  # operations that take as long as a byte
        153

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Hardware.h100,
    """Return NVIDIA's H100 SXM with 80 GB, eight to a node, for products in 16 bits.

    The peaks are NVIDIA's, without sparsity, as https://glennklockwood.com/garden/processors/h100
    lists them. NVLink's 900 GB/s count both directions. Each GPU has a network port of 400 Gbit/s,
    as in a DGX H100. The latency is a round guess, and the efficiency is the A100's: no run on
    an H100 has checked it.

    Example:
        >>> import globaltensor as flow
        >>> h100 = flow.Hardware.h100()
        >>> h100.node_bandwidth / h100.network_bandwidth
        9.0

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Graph.cost,
    """Return the time and the memory that the recorded block would take on ``hardware``.

    The graph may be of a real run or of a :func:`~globaltensor.dry_run`. Operators on local tensors
    count too. :doc:`/concepts/costs` has the model, and what it leaves out.

    Raises:
        TypeError: If ``hardware`` is not a :class:`~globaltensor.Hardware`.
        ValueError: For a graph from :meth:`logical`, which has no layouts.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.ones(100, 200, placement=both, sbp=flow.sbp.split(1))
        >>> w = flow.ones(200, 50, placement=both, sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = (x @ w).to_global(sbp=flow.sbp.broadcast)
        >>> toy = flow.Hardware(
        ...     flops=1e6, memory_bandwidth=1e6, memory=1e6,
        ...     node_size=2, node_bandwidth=4e4, network_bandwidth=1e4,
        ... )
        >>> cost = graph.cost(toy)
        >>> cost.flops, cost.sent_bytes, cost.peak_bytes
        ([1000000, 1000000], [20000, 20000], [100000, 100000])
        >>> cost.seconds, cost.overlapped_seconds, cost.fits
        (1.5, 1.0, True)

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Cost,
    """The time and the memory that a recorded block would take on some hardware.

    It prints as three tables: the time of the busiest rank, the memory of the fullest, and both of
    those by module. Layers whose paths differ only in their first number share a row.

    Attributes:
        hardware: What it was worked out for.
        flops: For each rank, the floating-point operations of its products, convolutions and
            attention.
        sent_bytes: For each rank, the bytes that it sends.
        peak_bytes: For each rank, the most memory that its tensors take at one time.
        fits: Whether every peak is within the memory of a device.
        seconds: When the last rank is done, if no rank computes while it sends.
        overlapped_seconds: The least that this could come to, if sending overlapped fully.

    Example:
        >>> import globaltensor as flow
        >>> def train():
        ...     everyone = flow.placement.all("cuda")
        ...     model = flow.nn.Sequential(flow.nn.Linear(200_000, 100_000, bias=False))
        ...     model.to_global(everyone, flow.sbp.broadcast)
        ...     x = flow.randn(32_000, 200_000, placement=everyone, sbp=flow.sbp.split(0))
        ...     with flow.record() as graph:
        ...         model(x).sum().backward()
        ...     return graph
        >>> cluster = flow.Hardware(
        ...     flops=1e14, memory_bandwidth=1e12, memory=100e9,
        ...     node_size=8, node_bandwidth=100e9, network_bandwidth=10e9,
        ... )
        >>> flow.dry_run(train, world_size=16).cost(cluster)
        16.6 s on 16 ranks, or at least 15 s with full overlap.
        time of rank 0                      seconds  share
        all-reduce on axis 0, across nodes     15 s    90%
        arithmetic                            1.6 s    10%
        memory traffic                       800 us     0%
        <BLANKLINE>
        It does not fit on ranks 0-15, with up to 242 GB of 100 GB.
        peak of rank 0   bytes  share
        parameters       80 GB    33%
        gradients       160 GB    66%
        activations        8 B     0%
        other           1.6 GB     1%
        <BLANKLINE>
        module       computing  sending  at the peak
        0                1.6 s     15 s       240 GB
        (top level)     800 us                1.6 GB

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Cost.memory,
    """Return the bytes that a rank holds at its peak, by what they are for.

    =================== =====================================================================
    Key                 What it counts
    =================== =====================================================================
    ``parameters``      The rank's pieces of the parameters
    ``gradients``       Those of their gradients, also before they are summed
    ``optimizer_state`` What an optimizer keeps for them
    ``activations``     What forward has computed, or a checkpoint has computed again
    ``other``           Inputs, gathered or cast weights, gradients of activations, and so on
    =================== =====================================================================

    Raises:
        TypeError: If ``rank`` is not an integer.
        ValueError: If there is no such rank.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> layer = flow.nn.Linear(10, 10, bias=False).to_global(both, flow.sbp.broadcast)
        >>> x = flow.ones(5, 10, placement=both, sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = layer(x)
        >>> cost = graph.cost(flow.Hardware.h100())
        >>> cost.memory(rank=0)  # it has three of the five rows
        {'parameters': 400, 'gradients': 0, 'optimizer_state': 0, 'activations': 120, 'other': 120}
        >>> cost.peak_bytes
        [640, 560]

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Cost.timeline,
    """Return a picture of what each rank does when.

    Example:
        >>> import globaltensor as flow
        >>> first, second = flow.placement("cpu", [0]), flow.placement("cpu", [1])
        >>> batches = flow.ones(3, 1000, placement=first, sbp=flow.sbp.broadcast)
        >>> with flow.record() as graph:
        ...     results = [x.exp().to_global(second).exp() for x in batches]
        >>> toy = flow.Hardware(
        ...     flops=1e6, memory_bandwidth=8000, memory=1e6,
        ...     node_size=2, node_bandwidth=12_000, network_bandwidth=1000,
        ... )
        >>> graph.cost(toy).timeline()
        rank 0 |FFFFFFFFFFFFF~~~~FFFFFFFFFFFFF~~~~FFFFFFFFFFFFF~~~~.............|
        rank 1 |.............~~~~FFFFFFFFFFFFF~~~~FFFFFFFFFFFFF~~~~FFFFFFFFFFFFF|
               0                                                              5 s
        F forward  B backward  O optimizer  ~ transfer  . waiting

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Timeline,
    """A lane for each group of ranks that do the same at the same time.

    It prints as text, and a notebook draws it. Each column shows what the ranks do at that moment,
    so an activity that is shorter than a column may not appear.

    Example:
        >>> import globaltensor as flow
        >>> def program():
        ...     half = flow.placement("cpu", range(32))
        ...     with flow.record() as graph:
        ...         flow.ones(10**9, placement=half, sbp=flow.sbp.split(0)).exp()
        ...     return graph
        >>> flow.dry_run(program, world_size=64).cost(flow.Hardware.h100()).timeline()
        ranks 0-31  |FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF|
        ranks 32-63 |................................................................|
                    0                                                          94.5 us
        F forward  B backward  O optimizer  ~ transfer  . waiting

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Timeline.to_svg,
    """Return the picture as an SVG document, which also serves inside HTML.

    Example:
        >>> import globaltensor as flow
        >>> with flow.record() as graph:
        ...     y = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0)).exp()
        >>> graph.cost(flow.Hardware.h100()).timeline().to_svg()
        '<svg xmlns="http://www.w3.org/2000/svg" ...>ranks&#160;0,&#160;1</text>...</svg>'

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Timeline.to_chrome_trace,
    """Return every operator and transfer as JSON, which Perfetto opens.

    Write it to a file, and open that in Perfetto's viewer or in ``chrome://tracing``. Each lane is
    a thread, and each event has its module among its arguments.

    Example:
        >>> import json
        >>> import globaltensor as flow
        >>> x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> with flow.record() as graph:
        ...     y = x.exp().to_global(sbp=flow.sbp.broadcast)
        >>> text = graph.cost(flow.Hardware.h100()).timeline().to_chrome_trace()
        >>> [event["name"] for event in json.loads(text)["traceEvents"]]
        ['thread_name', 'exp', 'all-gather']

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    compare,
    """Cost several recorded plans on the same hardware, and put the fastest first.

    Args:
        graphs: A graph from :func:`record` for each plan, by the plan's name.
        hardware: What to cost them on.

    Raises:
        TypeError: If ``graphs`` is not a dict of graphs by names, or ``hardware`` is not a
            :class:`Hardware`.
        ValueError: If ``graphs`` is empty.

    Example:
        >>> import globaltensor as flow
        >>> from globaltensor.sbp import broadcast, split
        >>> def product(of_x, of_w):
        ...     everyone = flow.placement.all("cuda")
        ...     x = flow.randn(80_000, 80_000, placement=everyone, sbp=of_x)
        ...     w = flow.randn(80_000, 80_000, placement=everyone, sbp=of_w)
        ...     with flow.record() as graph:
        ...         (x @ w).relu()
        ...     return graph
        >>> graphs = {
        ...     "whole": flow.dry_run(lambda: product(broadcast, broadcast), 8),
        ...     "inner": flow.dry_run(lambda: product(split(1), split(0)), 8),
        ...     "rows": flow.dry_run(lambda: product(split(0), broadcast), 8),
        ... }
        >>> flow.compare(graphs, flow.Hardware.h100())
        plan   ranks    time  overlapped  a rank sends     peak  fits
        rows       8  166 ms      166 ms           0 B  35.2 GB  yes
        inner      8  309 ms      183 ms       44.8 GB  83.2 GB  yes
        whole      8  1.33 s      1.33 s           0 B   102 GB  no

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    Comparison,
    """The cost of each plan by its name, fastest first. It prints as a table.

    It is a mapping from names to :class:`Cost`. A plan that does not fit keeps its place.

    Example:
        >>> import globaltensor as flow
        >>> graphs = {}
        >>> for sbp in flow.sbp.broadcast, flow.sbp.split(0):
        ...     x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=sbp)
        ...     with flow.record() as graphs[str(sbp)]:
        ...         y = x.exp()
        >>> costs = flow.compare(graphs, flow.Hardware.h100())
        >>> {name: cost.peak_bytes for name, cost in costs.items()}
        {'sbp.split(dim=0)': [16, 16], 'sbp.broadcast': [32, 32]}

    .. versionadded:: 0.2.0
    """,
)
