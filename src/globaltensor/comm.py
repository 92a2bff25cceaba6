"""Collectives and sends of local tensors, with no set-up."""

from collections.abc import Sequence as _Sequence

import torch as _torch

from globaltensor._tensor import by_hand as _by_hand
from globaltensor._tensor.by_hand import Argument as _Argument
from globaltensor._tensor.tensor import Tensor as _Tensor

__all__ = [
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "scatter",
    "send",
]


def all_reduce(tensor: _torch.Tensor) -> None:
    """Replace every rank's ``tensor`` with the sum of them all."""
    own = _Argument("tensor", tensor)
    _by_hand.collective("all_reduce", "all-reduce", own, own)


def reduce(tensor: _torch.Tensor, dst: int) -> None:
    """Replace the ``tensor`` of rank ``dst`` with the sum of every rank's."""
    own = _Argument("tensor", tensor)
    _by_hand.collective("reduce", "reduce", own, own, _Argument("dst", dst))


def broadcast(tensor: _torch.Tensor, src: int) -> None:
    """Replace every rank's ``tensor`` with that of rank ``src``."""
    own = _Argument("tensor", tensor)
    _by_hand.collective("broadcast", "broadcast", own, own, _Argument("src", src))


def all_gather(tensor_list: _Sequence[_torch.Tensor], tensor: _torch.Tensor) -> None:
    """Give every rank the ``tensor`` of each, in a list."""
    output = _Argument("tensor_list", tensor_list, "list")
    _by_hand.collective("all_gather", "all-gather", _Argument("tensor", tensor), output)


def all_gather_into_tensor(output_tensor: _torch.Tensor, input_tensor: _torch.Tensor) -> None:
    """Give every rank the ``input_tensor`` of each, joined into one tensor."""
    given = _Argument("input_tensor", input_tensor)
    output = _Argument("output_tensor", output_tensor, "joined")
    _by_hand.collective("all_gather_into_tensor", "all-gather", given, output)


def gather(
    tensor: _torch.Tensor, gather_list: _Sequence[_torch.Tensor] | None = None, dst: int = 0
) -> None:
    """Give rank ``dst`` the ``tensor`` of each rank, in a list."""
    given, output = _Argument("tensor", tensor), _Argument("gather_list", gather_list, "list")
    _by_hand.collective("gather", "gather", given, output, _Argument("dst", dst))


def scatter(
    tensor: _torch.Tensor, scatter_list: _Sequence[_torch.Tensor] | None = None, src: int = 0
) -> None:
    """Give each rank its own tensor from the list of rank ``src``."""
    given, output = _Argument("scatter_list", scatter_list, "list"), _Argument("tensor", tensor)
    _by_hand.collective("scatter", "scatter", given, output, _Argument("src", src))


def reduce_scatter(output: _torch.Tensor, input_list: _Sequence[_torch.Tensor]) -> None:
    """Give rank ``i`` the sum of every rank's ``input_list[i]``."""
    given = _Argument("input_list", input_list, "list")
    _by_hand.collective("reduce_scatter", "reduce-scatter", given, _Argument("output", output))


def reduce_scatter_tensor(output_tensor: _torch.Tensor, input_tensor: _torch.Tensor) -> None:
    """Give each rank its own rows of the sum of every rank's ``input_tensor``."""
    given = _Argument("input_tensor", input_tensor, "joined")
    output = _Argument("output_tensor", output_tensor)
    _by_hand.collective("reduce_scatter_tensor", "reduce-scatter", given, output)


def all_to_all(
    output_tensor_list: _Sequence[_torch.Tensor], input_tensor_list: _Sequence[_torch.Tensor]
) -> None:
    """Send each rank its own tensor from a list, and receive one from each."""
    given = _Argument("input_tensor_list", input_tensor_list, "list")
    output = _Argument("output_tensor_list", output_tensor_list, "list")
    _by_hand.collective("all_to_all", "all-to-all", given, output)


def barrier() -> None:
    """Wait until every rank has made this call."""
    _by_hand.barrier()


def send(input: _torch.Tensor, dst: int, send_meta: bool = True) -> None:
    """Send a tensor to rank ``dst``, and wait until that rank has called :func:`recv`."""
    _by_hand.send(input, dst)


def recv(
    src: int,
    shape: _Sequence[int] | None = None,
    dtype: _torch.dtype | None = None,
    device: _torch.device | str | None = None,
    *,
    out: _torch.Tensor | None = None,
) -> _torch.Tensor:
    """Return the tensor that rank ``src`` passes to :func:`send`."""
    received = _by_hand.recv(src, shape, dtype, device, out)
    return received.as_subclass(_Tensor) if out is None else out
