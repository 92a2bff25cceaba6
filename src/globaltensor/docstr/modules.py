"""The specification of modules, containers and ``global_mode``."""

from globaltensor import add_docstr, global_mode, nn, to_global, to_local, utils

add_docstr(
    nn,
    """``Module``, and torch's layers with its methods.

    Each layer of ``torch.nn`` is here under the same name, as a subclass of torch's layer and of
    :class:`Module`. It can be pickled, and its parameters are :class:`~globaltensor.Tensor`
    objects. Other names, such as ``Parameter``, ``functional`` and ``init``, are torch's own,
    apart from :mod:`~globaltensor.nn.parallel`.

    Example:
        >>> import torch
        >>> from globaltensor import nn
        >>> layer = nn.Linear(2, 3)
        >>> isinstance(layer, torch.nn.Linear), isinstance(layer, nn.Module), layer.weight.is_local
        (True, True, True)
        >>> nn.Parameter is torch.nn.Parameter
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    nn.Module,
    """A ``torch.nn.Module`` that can make its parameters and buffers global.

    Subclass it as you would torch's. For a module that does not, use
    :func:`globaltensor.to_global` and :func:`globaltensor.to_local`.

    Example:
        >>> import globaltensor as flow
        >>> class Scale(flow.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.factor = flow.nn.Parameter(flow.tensor(2.0))
        ...
        ...     def forward(self, x):
        ...         return self.factor * x
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> model = Scale().to_global(both, flow.sbp.broadcast)
        >>> batch = flow.tensor([1.0, 2.0, 3.0], placement=both, sbp=flow.sbp.split(0))
        >>> model(batch).sum().backward()
        >>> model.factor.grad.to_local()
        tensor(6.)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    nn.Module.to_global,
    """Make every parameter and buffer global, in place, and return the module.

    Each is converted as by :meth:`globaltensor.Tensor.to_global`, together with its gradient. Tied
    parameters stay tied, and ``requires_grad`` is kept. If a conversion fails, the module is left
    as it was.

    Args:
        placement: The ranks that will hold the module. Required for a local module.
        sbp: The SBP of every tensor. Required for a local module. For a global module it may be a
            dict from patterns to SBPs. A pattern must match a whole name, as in ``fnmatch``, and
            the last one that matches wins. Tensors that none matches keep their SBP.

    Returns:
        This module.

    Raises:
        TypeError: As for :meth:`globaltensor.Tensor.to_global`.
        ValueError: Likewise; also if a dict is given for a local module, or a pattern matches
            nothing, or the conversion would untie two parameters that require a gradient.
        OutOfStepError: If the ranks' modules do not have the same tensors.

    Note:
        The module changes in place, but its local parameters are **replaced** with global ones, so
        create the optimizer, or any list of them, afterwards. An older optimizer raises in ``step``
        (:clause:`9.3`). From global to global, a parameter stays the same object, unless it moves
        to or from ``"meta"`` (:clause:`9.4`). Gradient hooks carry over to a replacement.

    Note:
        Modules that share a parameter may be converted by separate calls, with the same placement
        and SBP (:clause:`9.2`). Two parameters that share only their ``data`` stay tied when they
        become global. A later change of layout would untie them, so it raises if they require a
        gradient.

    Note:
        A local module under ``split`` is **concatenated**, so its parameters grow (:clause:`9.1`).
        To shard a module, convert it to ``broadcast`` first. That also gives every rank the first
        rank's initial values (:clause:`4.3`).

    Note:
        Every rank must make this call, and it may communicate for each tensor and each gradient
        (:clause:`1.3`).

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> conv = flow.nn.Conv2d(3, 4, kernel_size=1)
        >>> conv.to_global(both, flow.sbp.broadcast) is conv
        True
        >>> conv.weight.is_global, conv.bias.is_global
        (True, True)

        From B, a split shards the weight. From local, it joins the ranks' weights:

        >>> _ = conv.to_global(sbp={"weight": flow.sbp.split(0)})
        >>> len(conv.weight), len(conv.weight.to_local()), conv.bias.sbp
        (4, 2, (sbp.broadcast,))
        >>> grown = flow.nn.Conv2d(3, 4, kernel_size=1).to_global(both, flow.sbp.split(0))
        >>> len(grown.weight), len(grown.weight.to_local())
        (8, 4)

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    nn.Module.to_local,
    """Replace every parameter and buffer with the calling rank's piece of it.

    The module changes in place. Gradients are converted too, and ties are kept.

    Returns:
        This module.

    Raises:
        RuntimeError: If a parameter or buffer is local.

    Note:
        This does not communicate, so a split parameter shrinks (:clause:`9.6`). For the whole model
        on every rank, convert it to ``broadcast`` first. The parameters are new objects, which
        share memory with the old ones: create the optimizer afterwards (:clause:`9.3`).

    Example:
        >>> import globaltensor as flow
        >>> layer = flow.nn.Linear(2, 3).to_global(flow.placement.all("cpu"), flow.sbp.broadcast)
        >>> layer.to_global(sbp=flow.sbp.split(0)).to_local().weight.shape
        [rank 0] torch.Size([2, 2])
        [rank 1] torch.Size([1, 2])
        >>> layer.weight.is_local
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    nn.Module.to_consistent,
    """Raise an error that points to ``to_global``, which replaced this method.

    Raises:
        RuntimeError: Always.

    Example:
        >>> import globaltensor as flow
        >>> flow.nn.ReLU().to_consistent(flow.placement.all("cpu"), flow.sbp.broadcast)
        Traceback (most recent call last):
        RuntimeError: to_consistent has been removed. Use to_global with the same arguments.

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    to_global,
    """Make a tensor, a module, or every tensor in a nested container global.

    A tensor is converted as by :meth:`Tensor.to_global`, and a module, in place, as by
    :meth:`nn.Module.to_global`. Both may be plain torch objects. Dicts, lists, tuples and
    dataclasses are rebuilt, and their other contents kept. A tensor that occurs twice is converted
    once.

    Args:
        input: What to convert. For local tensors, a rank outside ``placement`` may pass ``None``,
            and gets the structure that the first rank passed.
        placement: The ranks that will hold the result.
        sbp: The SBP of every tensor. For a global module it may be a dict of patterns. For tensors
            and containers it may be a function, called as ``sbp(input, tensor)``.
        grad_sbp: As for :meth:`Tensor.to_global`.
        check_meta: As for :meth:`Tensor.to_global`.
        copy: As for :meth:`Tensor.to_global`.

    Returns:
        The global tensor, the same module, or a new container.

    Raises:
        TypeError: As for :meth:`Tensor.to_global`, or if ``input`` is of another type.
        ValueError: As for :meth:`Tensor.to_global` and :meth:`nn.Module.to_global`.
        OutOfStepError: If the ranks' containers do not hold their tensors under the same keys, in
            the same order.

    Example:
        >>> import torch
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> mine = {"ids": torch.tensor([flow.env.get_rank()]), "split": "train"}
        >>> batch = flow.to_global(mine, both, flow.sbp.split(0))
        >>> batch["ids"].tolist(), batch["split"]
        ([0, 1], 'train')

        A torch model, with its two layers split in opposite ways:

        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 2))
        >>> model = flow.to_global(model, both, flow.sbp.broadcast)
        >>> splits = {"0.*": flow.sbp.split(0), "1.weight": flow.sbp.split(1)}
        >>> for name, parameter in flow.to_global(model, sbp=splits).named_parameters():
        ...     print(name, *parameter.sbp)
        0.weight sbp.split(dim=0)
        0.bias sbp.split(dim=0)
        1.weight sbp.split(dim=1)
        1.bias sbp.broadcast

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    to_local,
    """Return the calling rank's pieces of a tensor, a module or a nested container.

    A global tensor is converted as by :meth:`Tensor.to_local`, and a module, in place, as by
    :meth:`nn.Module.to_local`. Dicts, lists, tuples and dataclasses are rebuilt. Anything else is
    kept, local tensors included.

    Args:
        input: What to convert.
        copy: Whether the pieces are copies. Otherwise they share memory with the global tensors.

    Returns:
        The piece, the same module, or a new container.

    Raises:
        RuntimeError: If a module has a local parameter or buffer.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.arange(3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
        >>> flow.to_local({"x": [x], "step": 5})
        [rank 0] {'x': [tensor([0, 1])], 'step': 5}
        [rank 1] {'x': [tensor([2])], 'step': 5}

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    utils,
    """``global_view``, ``data``, and the other modules of ``torch.utils``.

    Example:
        >>> import torch
        >>> import globaltensor as flow
        >>> flow.utils.hooks is torch.utils.hooks
        True

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    global_mode,
    """Inside this block, new tensors are global and broadcast on ``placement``.

    It lets a model that knows nothing of global tensors run on them. Factories such as
    ``torch.arange`` and ``torch.zeros`` return global tensors, and a local tensor that meets a
    global one is read as broadcast. Backward works after the block has ended. The buffers that
    torch makes to send or to save something stay local.

    Args:
        placement: Where new tensors are made. A factory's ``device`` argument changes its type.

    Raises:
        TypeError: If ``placement`` is not a placement.
        ValueError: If it has a rank that does not exist.
        RuntimeError: If, inside the block, a global result is written into a local tensor, or a
            local operand of a global tensor requires a gradient.

    Warning:
        Local tensors are read as broadcast **on trust**. If they differ between ranks, results may
        be wrong without an error (:clause:`1.7`). :func:`check` verifies that they do not.

    Example:
        >>> import torch
        >>> import globaltensor as flow
        >>> def add_positions(x):
        ...     return x + torch.arange(len(x))
        >>> both = flow.placement("cpu", ranks=[0, 1])
        >>> x = flow.tensor([10, 20, 30], placement=both, sbp=flow.sbp.split(0))
        >>> add_positions(x)
        Traceback (most recent call last):
        RuntimeError: add got a global tensor and a local one of shape (3,). ...
        >>> with flow.global_mode(both):
        ...     y = add_positions(x)
        >>> y.to_local()
        [rank 0] tensor([10, 21])
        [rank 1] tensor([32])

    .. versionadded:: 0.1.0
    """,
)
