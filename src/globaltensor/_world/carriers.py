"""Moving tensors within one group of gloo or of NCCL. These calls block, so threads make them."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, MutableSequence, Sequence
from datetime import timedelta
from typing import Any

import torch

from globaltensor._torch_private import hidden_from_profiler, in_one_batch
from globaltensor._world.background import in_background, join
from globaltensor._world.interface import Collective
from globaltensor._world.rendezvous import Connection, Group, gloo_group, nccl_group

# Tensors, each with the rank that it goes to or comes from.
Parcels = Sequence[tuple[int, torch.Tensor]]

_SPARE_TAG, LETTER_TAG, NOTICE_TAG, _FIRST_TENSOR_TAG = range(4)
_LOOK_AT_GPU_EVERY_S = 0.00005
# Both backends add these as torch does.
SUMMABLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.uint8, torch.int8, torch.int32, torch.int64),
}


class Carrier:
    """A group of gloo. All tensors are contiguous, and on the device that the backend serves."""

    def __init__(self, group: Group, members: Sequence[int], tag: int = _FIRST_TENSOR_TAG) -> None:
        self._group, self._place_of, self._tag = group, members.index, tag

    def batch(self, sends: Parcels, receives: Parcels) -> None:
        works: deque[Any] = deque()
        try:
            works += self._start(sends, receives)
            while works:
                self._wait(works.popleft())
        except RuntimeError:
            see_through(works)  # one peer has failed, but the others' connections are still needed
            raise

    def collective(
        self, kind: Collective, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        if kind == "all-reduce":
            outputs[0].copy_(inputs[0])
            self._wait(self._group.allreduce(_as_numbers(outputs)))
        elif kind == "reduce-scatter":
            self._reduce_scatter(_as_numbers(inputs), _as_numbers(outputs))
        elif kind == "all-gather":
            self._wait(self._group.allgather([_as_bytes(outputs)], _as_bytes(inputs)))
        else:
            self._wait(self._group.alltoall(_as_bytes(outputs), _as_bytes(inputs)))

    def finish(self) -> None:
        """Wait until the data of the calls that have returned has left this process."""

    def abort(self) -> None:
        """End the calls that are under way, without the help of the other ranks."""
        disconnect(self._group)

    def _start(self, sends: Parcels, receives: Parcels) -> Iterator[Any]:
        for peer, buffer in receives:
            yield self._group.recv(_as_bytes([buffer]), self._place_of(peer), self._tag)
        for peer, data in sends:
            yield self._group.send(_as_bytes([data]), self._place_of(peer), self._tag)

    def _reduce_scatter(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        # gloo's own is an all-reduce of everything, which sends twice as much.
        terms = [*outputs, *map(torch.empty_like, inputs[1:])]
        self.collective("all-to-all", inputs, terms)
        for term in terms[1:]:
            terms[0].add_(term)

    def _wait(self, work: Any) -> None:
        work.wait()


class GpuCarrier(Carrier):
    """A group of NCCL."""

    def __init__(self, group: Group, members: Sequence[int]) -> None:
        super().__init__(group, members)
        self._aborted = threading.Event()
        self._is_shutting_down = False

    def batch(self, sends: Parcels, receives: Parcels) -> None:
        # Started one by one, two ranks' sends would each wait for a receive that is queued behind.
        if sends or receives:
            self._wait(in_one_batch(self._group, lambda: list(self._start(sends, receives))))

    def finish(self) -> None:
        self._is_shutting_down = True
        self._group.shutdown()

    def abort(self) -> None:
        self._aborted.set()
        if not self._is_shutting_down:  # which frees what an abort would use
            self._group.abort()

    def _reduce_scatter(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        self._wait(self._group.reduce_scatter(outputs, [inputs]))

    def _wait(self, work: Any) -> None:
        # NCCL's wait only orders streams. The rank would then hang later, where nothing watches.
        while not work.is_completed():
            if self._aborted.wait(_LOOK_AT_GPU_EVERY_S):
                return
        work.wait()


class Carriers:
    """A rank's groups in one epoch. One that has failed may still hold sends, so none is reused."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._made: dict[tuple[tuple[int, ...], torch.device | None], Carrier] = {}
        self._is_aborted = False

    def of_world(self, connection: Connection) -> Carrier:
        # This group goes on, so a tag keeps what an abandoned exchange left from ever matching.
        everyone = range(connection.group.size())
        return Carrier(connection.group, everyone, _FIRST_TENSOR_TAG + self._epoch)

    def of(
        self, connection: Connection, members: tuple[int, ...], gpu: torch.device | None
    ) -> Carrier:
        """Return the members' own group. The first call waits for all of them."""
        if (members, gpu) not in self._made:
            place = connection.store, str(self._epoch), members, connection.group.rank()
            group = nccl_group(*place, gpu) if gpu else gloo_group(*place)
            self._made[members, gpu] = (GpuCarrier if gpu else Carrier)(group, members)
            if self._is_aborted:
                self._made[members, gpu].abort()
        return self._made[members, gpu]

    def finish(self, patience: float) -> None:
        join([in_background(each.finish, "leaving") for each in self._made.values()], patience)

    def abort(self) -> None:
        self._is_aborted = True
        for carrier in list(self._made.values()):
            in_background(carrier.abort, "aborting a group")


def see_through(works: MutableSequence[Any]) -> threading.Thread:
    """Keep each handle until its transfer has ended.

    gloo stops a transfer whose handle is dropped, and half a message blocks its connection.
    """

    def wait_for_all() -> None:
        while works:
            with contextlib.suppress(RuntimeError):
                works.pop().wait()

    return in_background(wait_for_all, "finishing transfers")


def disconnect(group: Group) -> None:
    """Close the connections of a gloo group, as it does when a wait expires."""
    for peer in range(group.size()):
        with hidden_from_profiler(), contextlib.suppress(RuntimeError):
            if peer != group.rank():
                never = group.recv([torch.empty(1, device="cpu")], peer, _SPARE_TAG)
                never.wait(timedelta(milliseconds=1))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor of one element is contiguous whatever its stride, and view() would keep that.
    return tensor.as_strided([tensor.numel()], [1])


def _as_bytes(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [_flat(tensor).view(torch.uint8) for tensor in tensors]


def _as_numbers(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [_flat(tensor).view(tensor.dtype.to_real()) for tensor in tensors]
