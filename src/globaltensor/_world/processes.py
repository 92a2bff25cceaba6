"""Ranks as processes, with torch.distributed to carry the bytes: gloo, and NCCL between GPUs."""

import multiprocessing.util
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import Any

import torch

from globaltensor._world.buffers import allocate
from globaltensor._world.errors import FINISHED
from globaltensor._world.interface import Intent, Note, Receive, Send, World, timeout_seconds
from globaltensor._world.link import FRAME_BYTES
from globaltensor._world.lockstep import Lockstep, Parcels
from globaltensor._world.rendezvous import Group, Seat, connect_gpus

# Up to this size, data rides in the exchange's header and so costs no second round trip.
_MOST_INLINE_BYTES = FRAME_BYTES * 3 // 4


class ProcessWorld(World):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat.rank, seat.size, seat.local_rank)
        timeout_seconds()  # a bad setting fails now, not at the first slow rank
        self._everyone = tuple(range(seat.size))
        self._pid = os.getpid()
        self._lockstep = Lockstep(seat)
        _at_exit(lambda: self._lockstep.leave(_how_this_process_ends()))

    def share(self, intent: Intent, note: Note) -> tuple[Note, ...]:
        with self._meet(intent, self._everyone, dict.fromkeys(self._everyone, note)) as notes:
            return tuple(notes.get(rank, note) for rank in self._everyone)

    def transfer(
        self,
        intent: Intent,
        members: tuple[int, ...],
        sends: Iterable[Send],
        receives: Iterable[Receive],
    ) -> None:
        outgoing: dict[int, list[torch.Tensor]] = defaultdict(list)
        incoming: dict[int, list[torch.Tensor]] = defaultdict(list)
        for send in sends:
            for rank in send.receivers:
                outgoing[rank].append(send.data)
        for receive in receives:
            incoming[receive.sender].append(receive.buffer)
        gpus = {rank: _gpu_of(tensors[0]) for rank, tensors in (outgoing | incoming).items()}
        inline = {r: _pack(outgoing.pop(r)) for r in list(outgoing) if _fits_inline(outgoing[r])}
        payloads = {rank: (gpu, inline.get(rank)) for rank, gpu in gpus.items()}
        with self._meet(intent, members, payloads) as theirs:
            by_nccl = set()
            for rank, own_gpu in gpus.items():
                gpu, packed = theirs[rank]
                if packed is not None:
                    _unpack(packed, incoming.pop(rank))
                if gpu and own_gpu and gpu != own_gpu:  # NCCL refuses ranks that share a GPU
                    by_nccl.add(rank)
            if outgoing or incoming:
                self._move(outgoing, incoming, by_nccl)

    def _meet(
        self, intent: Intent, members: tuple[int, ...], payloads: Mapping[int, Any]
    ) -> AbstractContextManager[dict[int, Any]]:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"Only the process of rank {self.rank} can communicate for it, but a forked child, "
                f"such as a DataLoader worker, began {intent}. Give the child local tensors."
            )
        return self._lockstep.meet(intent, members, payloads)

    def _move(self, outgoing: Parcels, incoming: Parcels, by_nccl: set[int]) -> None:
        """Move tensors of any strides and device, through stand-ins if the backend needs them."""
        stand_ins: dict[tuple[int, bool], torch.Tensor] = {}

        def for_backend(tensor: torch.Tensor, rank: int, is_sent: bool) -> torch.Tensor:
            device = tensor.device if rank in by_nccl else torch.device("cpu")
            if tensor.device == device and _is_plain(tensor):
                return tensor
            if (key := (id(tensor), rank in by_nccl)) not in stand_ins:
                stand_in = stand_ins[key] = allocate(tensor.shape, tensor.dtype, device)
                if is_sent:
                    stand_in.copy_(tensor)
            return stand_ins[key]

        sends = {r: [for_backend(data, r, True) for data in outgoing[r]] for r in outgoing}
        receives = {r: [for_backend(buffer, r, False) for buffer in incoming[r]] for r in incoming}
        for rank in sorted(by_nccl):
            self._swap_by_nccl(rank, sends.pop(rank, []), receives.pop(rank, []))
        self._lockstep.move(sends, receives)
        for rank, buffers in incoming.items():
            for buffer in buffers:
                if (stand_in := stand_ins.get((id(buffer), rank in by_nccl))) is not None:
                    buffer.copy_(stand_in)

    def _swap_by_nccl(
        self, peer: int, sends: Sequence[torch.Tensor], receives: Sequence[torch.Tensor]
    ) -> None:
        # A pair's transfers queue on one stream, so one side must receive while the other sends.
        steps = [(self._nccl.send, sends), (self._nccl.recv, receives)]
        for start, tensors in steps if self.rank < peer else reversed(steps):
            for tensor in tensors:
                start([tensor.view(-1).view(torch.uint8)], peer, 0).wait()

    @cached_property
    def _nccl(self) -> Group:
        group = connect_gpus(self._lockstep.store(), self.rank, self.size)
        _at_exit(group.shutdown)
        return group


def _at_exit(job: Callable[[], None]) -> None:
    # Unlike atexit, this runs in a multiprocessing worker, and not in a child that a rank forks.
    multiprocessing.util.Finalize(None, job, exitpriority=0)


def _how_this_process_ends() -> str:
    error = sys.exception() or getattr(sys, "last_value", None)
    if error is None or isinstance(error, SystemExit):
        return FINISHED
    return f"has exited: it raised {traceback.format_exception_only(error)[0].splitlines()[0]}"


def _is_plain(tensor: torch.Tensor) -> bool:
    """Return whether the bytes in memory are the tensor's elements, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _gpu_of(tensor: torch.Tensor) -> str:
    return _gpu_name(tensor.device) if tensor.is_cuda else ""


@cache
def _gpu_name(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _fits_inline(tensors: Sequence[torch.Tensor]) -> bool:
    return tensors[0].is_cpu and sum(tensor.nbytes for tensor in tensors) <= _MOST_INLINE_BYTES


def _pack(tensors: Sequence[torch.Tensor]) -> list[bytearray]:
    packed = [bytearray(tensor.nbytes) for tensor in tensors]
    for memory, tensor in zip(packed, tensors, strict=True):
        if memory:
            _view_like(memory, tensor).copy_(tensor)
    return packed


def _unpack(packed: Sequence[bytearray], buffers: Sequence[torch.Tensor]) -> None:
    for memory, buffer in zip(packed, buffers, strict=True):
        if memory:
            buffer.copy_(_view_like(memory, buffer))


def _view_like(memory: bytearray, tensor: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
