"""The specification of ``env``, ``simulate`` and ``OutOfStepError``."""

from globaltensor import OutOfStepError, add_docstr, env, simulate

add_docstr(
    env,
    """The calling rank's place in the world.

    The *world* is all the ranks that run the program. A program that nothing launched has one
    rank. These functions do not communicate, and wait for no other rank.

    Example:
        >>> from globaltensor import env
        >>> print(f"I am {env.get_rank()} of {env.get_world_size()}")
        [rank 0] I am 0 of 2
        [rank 1] I am 1 of 2

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    env.get_rank,
    """Return the number of the calling rank, from 0 to ``get_world_size() - 1``.

    Raises:
        RuntimeError: On simulated ranks, if a module calls this while it is imported.

    Example:
        >>> import globaltensor as flow
        >>> flow.env.get_rank()
        [rank 0] 0
        [rank 1] 1

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    env.get_world_size,
    """Return how many ranks run this program.

    Example:
        >>> import globaltensor as flow
        >>> flow.env.get_world_size()
        2

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    env.get_local_rank,
    """Return the number of the calling rank among those on its machine.

    On processes it is ``LOCAL_RANK``. Without that variable, and on simulated ranks, it is the
    rank. It chooses the GPU on which a rank keeps its pieces.

    Example:
        >>> import globaltensor as flow
        >>> flow.env.get_local_rank()
        [rank 0] 0
        [rank 1] 1

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    env.get_node_size,
    """Return on how many machines the ranks run.

    On processes it is what the launcher says: ``GROUP_WORLD_SIZE``, or else the world size divided
    by ``LOCAL_WORLD_SIZE``. Without either variable, and on simulated ranks, it is 1.

    Example:
        >>> import globaltensor as flow
        >>> flow.env.get_node_size()
        1

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    env.all_device_placement,
    """Return the placement with every rank of the world on one axis.

    This is another name for :meth:`globaltensor.placement.all`.

    Args:
        type: The type of device.
        device_type: Another name for ``type``.

    Raises:
        ValueError: If the type is unknown.

    Example:
        >>> import globaltensor as flow
        >>> flow.env.all_device_placement("cpu")
        placement(type="cpu", ranks=[0, 1])

    .. versionadded:: 0.1.0
    .. versionchanged:: 0.2.0
        Added ``device_type``.
    """,
)

add_docstr(
    simulate,
    """Call ``fn()`` once on each of ``world_size`` simulated ranks.

    The ranks are threads that take turns, so a run is repeatable and a deadlock is reported at
    once. Each line that a rank prints starts with ``[rank N]``. A call inside a rank makes a world
    of its own. ``fn`` may use :doc:`torch.distributed </guides/torch_distributed>`, as it would
    under ``torchrun``.

    Args:
        fn: The program. It takes no arguments, and asks :mod:`~globaltensor.env` for its rank.
        world_size: The number of ranks, from 1 to 1,024.

    Returns:
        What ``fn`` returned on each rank, in the order of the ranks.

    Raises:
        TypeError: If ``fn`` cannot be called, or ``world_size`` is not an integer.
        ValueError: If ``world_size`` is out of range.
        RuntimeError: If another thread is inside ``simulate``.
        OutOfStepError: If ranks wait for each other in different calls.

    Note:
        An exception on one rank stops the others, and is raised here with its own traceback and a
        note that names the rank. A rank that exits with status 0 ends only itself, and its result
        is ``None``; if all call ``sys.exit``, so does this. Ctrl-C raises ``KeyboardInterrupt`` on
        every rank, and then here.

    Note:
        Each rank starts with a copy of the caller's random generators, environment and settings,
        and the caller keeps its own. Imported modules, and objects that ``fn`` closes over, are
        shared, so make tensors and models inside ``fn``. A global tensor that is returned cannot
        communicate. It can still give its piece, and printing it shows that piece. See
        :doc:`/concepts/ranks`.

    Example:
        >>> # ranks: 1
        >>> import globaltensor as flow
        >>> def program():
        ...     x = flow.arange(5, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        ...     print(x.to_local())
        ...     return x.sum().item()
        >>> flow.simulate(program, world_size=3)
        [rank 0] tensor([0, 1])
        [rank 1] tensor([2, 3])
        [rank 2] tensor([4])
        [10, 10, 10]

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    OutOfStepError,
    """Ranks that must communicate are not making the same call.

    Every exchange says which call it belongs to, between which layouts and on which tensor, so
    ranks that disagree get this error even when the sizes happen to match. The message says what
    each rank was doing, and on which line. It is also raised when a rank keeps the others waiting
    for longer than ``GLOBALTENSOR_TIMEOUT`` seconds.

    Example:
        >>> # ranks: 1
        >>> import globaltensor as flow
        >>> def program():
        ...     x = flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        ...     if flow.env.get_rank() == 0:
        ...         x.tolist()
        >>> flow.simulate(program)
        Traceback (most recent call last):
        globaltensor.OutOfStepError: The ranks are out of step.
          rank 0: tolist ...
          rank 1: has finished its program
        Every rank must make the same communicating calls, in the same order.
        Raised on rank 0 of 2.

    .. versionadded:: 0.1.0
    """,
)
