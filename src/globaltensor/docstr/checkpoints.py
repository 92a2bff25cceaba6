"""The specification of checkpoints, and of the copy between devices."""

from globaltensor._docstrings import add_docstr
from globaltensor._nn.checkpoints import full_state_dict, load, load_state_dict, save
from globaltensor._nn.pretrained import load_safetensors
from globaltensor._world.copy import copy

add_docstr(
    save,
    """Write tensors, or containers of them, to a file.

    With ``global_dst_rank``, every rank must make the call. The named rank receives the whole
    value of each global tensor, even if it holds none of the data, and writes the file. Local
    tensors and other values are those of that rank. No rank returns before the file is complete.

    Without it, the calling rank writes its own local data, and nothing is communicated.

    Args:
        obj: A tensor, or nested dicts, lists and tuples of tensors, numbers and text, such as a
            ``state_dict()``. :doc:`/guides/checkpoints` lists the types.
        path: The file to write, in a folder that exists. Only the writing rank looks at it.
        global_dst_rank: The rank that writes.

    Raises:
        TypeError: If ``obj`` holds a type that a checkpoint cannot, or holds a global tensor and
            there is no ``global_dst_rank``.
        ValueError: If ``global_dst_rank`` is not a rank of the world, or differs between ranks.
            Also if the ranks' copies of a broadcast tensor differ, or if containers are nested
            more than 200 deep or contain themselves.
        OSError: If the file cannot be written, as on a full disk. With ``global_dst_rank``, every
            rank raises it.
        RuntimeError: If a tensor is on ``meta``, and so has no data.

    Note:
        The file holds values only: no layout, device or gradient. A save that fails or is killed
        leaves an earlier file at ``path`` whole.

    Example:
        >>> import os, tempfile, torch
        >>> import globaltensor as flow
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = os.path.join(folder.name, "x.pt")
        >>> x = flow.arange(4, placement=flow.placement("cpu", [0, 1]), sbp=flow.sbp.split(0))
        >>> flow.save({"x": x, "epoch": 3}, path, global_dst_rank=0)
        >>> if flow.env.get_rank() == 0:
        ...     print(torch.load(path, weights_only=True))
        [rank 0] {'x': tensor([0, 1, 2, 3]), 'epoch': 3}
        >>> flow.save({"x": x}, path)
        Traceback (most recent call last):
        TypeError: obj['x'] is a global tensor. To save its whole value, pass global_dst_rank=0 ...
        >>> folder.cleanup()

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    load,
    """Read what :func:`save` wrote.

    With ``global_src_rank``, every rank must make the call, and only the named rank reads. Every
    rank gets the same containers and values. Each tensor is global, broadcast on
    ``placement("cpu", [global_src_rank])``, and its data stays there until ``to_global`` or
    ``load_state_dict`` moves it.

    Without it, the calling rank reads the file itself and gets local CPU tensors.

    Args:
        path: A file from :func:`save`, or one from ``torch.save`` with the same kinds of content.
            Only the reading rank looks at it.
        global_src_rank: The rank that reads.
        map_location: Where the tensors go after that. A device moves local tensors, and changes the
            type of a global one's placement. A placement makes every tensor broadcast on it, and
            every rank must pass the same.

    Returns:
        The saved object. Its tensors require no gradient.

    Raises:
        TypeError: If ``map_location`` is neither a device nor a placement.
        OSError: If the file is missing or cannot be opened. With ``global_src_rank``, every rank
            raises it.
        ValueError: If the file is damaged, holds other objects, or has containers that are nested
            more than 500 deep or contain themselves, likewise on every rank. Also if
            ``global_src_rank`` is not a rank of the world, or differs between ranks.

    Note:
        Loading never runs code from the file.

    Example:
        >>> import os, tempfile
        >>> import globaltensor as flow
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = os.path.join(folder.name, "x.pt")
        >>> flow.save(flow.arange(4), path, global_dst_rank=1)
        >>> x = flow.load(path, global_src_rank=1)
        >>> x.placement
        placement(type="cpu", ranks=[1])
        >>> x.to_global(flow.placement("cpu", [0, 1]), flow.sbp.split(0)).to_local()
        [rank 0] tensor([0, 1])
        [rank 1] tensor([2, 3])
        >>> flow.load(path, 1, map_location=flow.placement("cpu", [0, 1])).to_local()
        tensor([0, 1, 2, 3])
        >>> folder.cleanup()
        >>> flow.load(path, global_src_rank=1)
        Traceback (most recent call last):
        FileNotFoundError: [Errno 2] load failed on rank 1: No such file or directory: ...

    .. versionadded:: 0.1.0
    .. versionchanged:: 0.2.0
        Added ``map_location``.
    """,
)

add_docstr(
    load_state_dict,
    """Load an optimizer's state, and give each tensor in it the layout of its parameter.

    The optimizer's own method would leave the tensors where :func:`load` put them. Every rank
    must make this call.

    A tensor of its parameter's shape takes that parameter's placement and SBP. One of another
    shape is broadcast on that placement. Counters such as ``step``, tensors in ``param_groups``
    and the state of local parameters become plain tensors on every rank.

    Args:
        optimizer: The optimizer to change. Its parameters must have their layouts already.
        state_dict: What ``state_dict()`` returned for an optimizer of the same parameters, under
            any layouts. It is neither changed nor shared with the optimizer.

    Raises:
        TypeError: If ``optimizer`` is not one. Modules and schedulers use their own method.
        ValueError: If ``state_dict`` is not an optimizer's, has other parameter groups, or has a
            local tensor as the state of a global parameter.

    Example:
        >>> import globaltensor as flow
        >>> both = flow.placement("cpu", [0, 1])
        >>> old = flow.nn.Parameter(flow.ones(4, placement=both, sbp=flow.sbp.broadcast))
        >>> before = flow.optim.SGD([old], lr=0.1, momentum=0.9)
        >>> (3 * old).sum().backward()
        >>> before.step()
        >>> new = flow.nn.Parameter(old.detach().to_global(sbp=flow.sbp.split(0)))
        >>> after = flow.optim.SGD([new], lr=0.1, momentum=0.9)
        >>> flow.load_state_dict(after, before.state_dict())
        >>> after.state[new]["momentum_buffer"].to_local()
        tensor([3., 3.])

    .. versionadded:: 0.1.0
    """,
)

add_docstr(
    load_safetensors,
    """Fill a global module from a safetensors checkpoint, of which each rank reads its pieces.

    Every parameter and buffer keeps its ranks, its SBP and its dtype. Tied ones stay tied, and the
    checkpoint needs only one of their names. This needs the extra ``safetensors``.

    Args:
        module: A global module, which may be on a ``"meta"`` placement.
        path: A ``.safetensors`` file, an index of such files, or a folder that holds either, as
            ``save_pretrained`` writes it. Every rank must be able to read it.
        strict: Whether a name that only the module or only the checkpoint has is an error.
        rename: A function from a name in the checkpoint to that in the module, or to ``None`` for
            a tensor to leave out. By default the names must be the same.
        device: The type of placement, ``"cpu"`` or ``"cuda"``, for what is on ``"meta"``.

    Returns:
        The names that the checkpoint lacks and those that the module lacks, as ``missing_keys`` and
        ``unexpected_keys``. The missing tensors are as they were, also if that is on ``"meta"``.

    Raises:
        ValueError: If names or shapes do not fit, tied tensors differ in the checkpoint, a file is
            damaged, or a tensor of the module is local. The module is then unchanged. Also if
            ranks read different values for the same piece, which leaves the module partly filled.
        OSError: If a rank cannot read a file.
        ImportError: If ``safetensors`` is not installed.

    Note:
        Every rank must make this call, and all raise the same error. Only checksums are sent.

    Note:
        Parameters on ``"meta"`` are **replaced**, so create the optimizer afterwards
        (:clause:`9.3`). A buffer that is not persistent is in no checkpoint. On ``"meta"`` it
        counts as missing, unless a model of ``transformers`` around it can compute it, as it can
        the frequencies of a rotary embedding.

    Example:
        >>> import os, tempfile, torch
        >>> from safetensors.torch import save_file
        >>> import globaltensor as flow
        >>> folder = tempfile.TemporaryDirectory()
        >>> path = os.path.join(folder.name, "model.safetensors")
        >>> save_file({"weight": torch.tensor([[1.0, 2.0], [3.0, 4.0]])}, path)
        >>> layer = flow.nn.Linear(2, 2, device="meta")
        >>> _ = layer.to_global(flow.placement.all("meta"), flow.sbp.broadcast)
        >>> _ = layer.to_global(sbp=flow.sbp.split(0))
        >>> flow.load_safetensors(layer, path)
        Traceback (most recent call last):
        ValueError: load_safetensors failed on ranks 0, 1: The checkpoint does not fit the module...
          missing: bias
        ...
        >>> flow.load_safetensors(layer, path, strict=False).missing_keys
        ['bias']
        >>> layer.weight.detach().to_local()
        [rank 0] tensor([[1., 2.]])
        [rank 1] tensor([[3., 4.]])
        >>> folder.cleanup()

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    full_state_dict,
    """Return a module's state dict with plain, whole tensors on one rank, and ``{}`` on others.

    It is what ``save_pretrained(folder, state_dict=...)``, ``torch.save`` and a plain module's
    ``load_state_dict`` take. Tied parameters are one tensor under several names.

    Args:
        module: The module.
        rank: The rank that gets the tensors. Global ones and DTensors arrive there as copies on the
            CPU. Local ones are its own, detached.

    Raises:
        TypeError: If ``module`` is not a module.
        ValueError: If ``rank`` is not a rank of the world or differs between ranks, or if the
            ranks' copies of a broadcast tensor differ.
        RuntimeError: If a global tensor is on ``"meta"``.

    Note:
        Every rank must make this call. Tensors are gathered one at a time, straight to ``rank``,
        which alone needs memory for the whole model.

    Example:
        >>> import globaltensor as flow
        >>> layer = flow.nn.Linear(2, 4).to_global(flow.placement.all("cpu"), flow.sbp.broadcast)
        >>> state = flow.full_state_dict(layer.to_global(sbp=flow.sbp.split(0)))
        >>> {name: tuple(tensor.shape) for name, tensor in state.items()}
        [rank 0] {'weight': (4, 2), 'bias': (4,)}
        [rank 1] {}

    .. versionadded:: 0.2.0
    """,
)

add_docstr(
    copy,
    """Copy a local tensor to ``device``.

    It never communicates with another rank. To move a global tensor, use its ``to(device)``
    (:clause:`8.2`).

    Args:
        src: The tensor to copy, which must be dense.
        device: The destination. ``"cuda"`` without an index is the current GPU.
        blocking: Whether to wait until a copy to a GPU is done. A copy to the CPU always blocks,
            as the host may read the result at any time.
        out: The tensor to write into. It must have the shape and dtype of ``src``, and be on
            ``device``.

    Returns:
        ``out`` if it is given. Otherwise ``src`` itself if it is on ``device`` already, or else
        a new tensor.

    Raises:
        TypeError: If ``src`` or ``out`` is not a local tensor.
        ValueError: If ``out`` has another shape, dtype or device.
        RuntimeError: If ``device`` is ``"cuda"`` and there is no GPU, or if ``src`` is on
            ``"meta"`` and ``device`` is not.

    Note:
        Nothing is copied if ``src`` is empty, or if ``out`` is the same view of the same memory.
        The copy runs on the current stream of its GPU side, and of the source if both are GPUs.

    Example:
        >>> import globaltensor as flow
        >>> x = flow.tensor([1, 2, 3])
        >>> flow.copy(x, "cpu") is x
        True
        >>> flow.copy(x, "meta").is_meta
        True
        >>> flow.copy(x, "cpu", out=flow.zeros(3, dtype=flow.int64))
        tensor([1, 2, 3])
        >>> flow.copy(x, "cpu", out=flow.zeros(3))
        Traceback (most recent call last):
        ValueError: out must have the shape and dtype of src and be on the named device, ...

    .. versionadded:: 0.1.0
    """,
)
