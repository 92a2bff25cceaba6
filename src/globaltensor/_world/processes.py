"""Ranks as processes, with torch.distributed to carry the bytes: gloo, and NCCL between GPUs.

A few ranks on the CPU send to each other directly, which is faster than gloo's collectives and
fixes the order of a sum. Larger groups and GPUs use a group of the backend that is theirs alone.
"""

import multiprocessing.util
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch

from globaltensor._world import background
from globaltensor._world.buffers import StandIns, pack, unpack
from globaltensor._world.carriers import FIRST_TENSOR_TAG, SUMMABLE, Carrier, GpuCarrier
from globaltensor._world.errors import FINISHED
from globaltensor._world.interface import (
    Collective,
    Intent,
    Note,
    Receive,
    Send,
    World,
    timeout_seconds,
)
from globaltensor._world.lockstep import LEAVE_WITHIN_S, RADIX, Lockstep, Met
from globaltensor._world.mail import FRAME_BYTES
from globaltensor._world.rendezvous import Seat, connect, gloo_group, nccl_group

_DEFAULT_DIRECT_RANKS = 4
# Up to this size, data rides in the exchange's header and so costs no second round trip.
_MOST_ENCLOSED_BYTES = FRAME_BYTES * 3 // 4
_WAKE_WITHIN_S = 1.0
_HOST = torch.device("cpu")


class ProcessWorld(World):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat.rank, seat.size, seat.local_rank)
        timeout_seconds()  # a bad setting fails now, not at the first slow rank
        self._direct_ranks = _direct_ranks()
        self._everyone = tuple(range(seat.size))
        self._pid = os.getpid()
        # By members and GPU. A group that has failed may still hold sends, so none is reused.
        self._carriers: dict[tuple[tuple[int, ...], torch.device | None], Carrier] = {}
        self._lockstep = Lockstep(seat.rank, seat.size, partial(connect, seat), self._abandon)
        # Unlike atexit, this runs in a multiprocessing worker, and not in a rank's forked child.
        multiprocessing.util.Finalize(None, self._leave, exitpriority=0)

    def share(
        self, intent: Intent, note: Note, members: tuple[int, ...] | None = None
    ) -> tuple[Note, ...]:
        members = members or self._everyone
        with self._meet(intent, members, note, {}) as met:
            return tuple(map(met.notes.get, members))  # type: ignore[arg-type]

    def transfer(
        self,
        intent: Intent,
        members: tuple[int, ...],
        device: torch.device,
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
        gpu, enclosures = _gpu_name(device), {}
        for rank in list(outgoing) if not gpu and len(members) <= RADIX else ():
            if sum(data.nbytes for data in outgoing[rank]) <= _MOST_ENCLOSED_BYTES:
                enclosures[rank] = pack(outgoing.pop(rank))
        with self._meet(intent, members, gpu, enclosures) as met:
            for rank, packed in met.enclosures.items():
                if packed is not None:
                    unpack(packed, incoming.pop(rank))
            by_nccl = _have_own_gpus(met, members)
            if not (by_nccl or outgoing or incoming):
                return
            staged = StandIns(device if by_nccl else _HOST)
            number = {rank: at for at, rank in enumerate(members if by_nccl else ())}
            leaving = [(number.get(r, r), staged.source(x)) for r in outgoing for x in outgoing[r]]
            coming = [(number.get(r, r), staged.buffer(x)) for r in incoming for x in incoming[r]]
            carrier = self._own_carrier(members, device) if by_nccl else self._world_carrier()
            partners = members if by_nccl else outgoing.keys() | incoming.keys()
            self._carry(lambda: carrier().batch(leaving, coming), partners, staged)

    def offers(self, kind: Collective, members: tuple[int, ...], data: torch.Tensor) -> bool:
        if not _gpu_name(data.device) and len(members) <= self._direct_ranks:
            return False
        return kind in ("all-gather", "all-to-all") or data.dtype in SUMMABLE

    def collective(
        self,
        intent: Intent,
        members: tuple[int, ...],
        kind: Collective,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
    ) -> None:
        device, intent = outputs[0].device, intent._replace(detail=f"{intent.detail} by {kind}")
        with self._meet(intent, members, _gpu_name(device), {}) as met:
            by_nccl = _have_own_gpus(met, members)
            staged = StandIns(device if by_nccl else _HOST)
            sources, buffers = list(map(staged.source, inputs)), list(map(staged.buffer, outputs))
            carrier = self._own_carrier(members, device if by_nccl else None)
            self._carry(lambda: carrier().collective(kind, sources, buffers), members, staged)

    def _meet(
        self, intent: Intent, members: tuple[int, ...], note: Any, enclosures: Mapping[int, Any]
    ) -> AbstractContextManager[Met]:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"Only the process of rank {self.rank} can communicate for it, but a forked child, "
                f"such as a DataLoader worker, began {intent}. Give the child local tensors."
            )
        return self._lockstep.meet(intent, members, note, enclosures)

    def _carry(self, job: Callable[[], None], partners: Iterable[int], staged: StandIns) -> None:
        on_gpu = staged.device.type == "cuda"
        if on_gpu:
            torch.cuda.current_stream(staged.device).synchronize()  # the job's thread has another

        def run() -> None:
            # A buffer may come from a rank that is in inference mode.
            with torch.inference_mode(), torch.cuda.device(staged.device if on_gpu else -1):
                job()

        self._lockstep.carry(run, set(partners) - {self.rank})
        staged.fill_buffers()

    def _world_carrier(self) -> Callable[[], Carrier]:
        # A tag for each epoch keeps what an abandoned exchange left behind from ever matching.
        tag = FIRST_TENSOR_TAG + self._lockstep.epoch
        return partial(Carrier, self._lockstep.connection().group, tag)

    def _own_carrier(
        self, members: tuple[int, ...], gpu: torch.device | None
    ) -> Callable[[], Carrier]:
        """Return a function that gives the members' own group. All of them make the first call."""
        carriers, epoch = self._carriers, self._lockstep.epoch

        def carrier() -> Carrier:
            if (key := (members, gpu)) not in carriers:
                place = self._lockstep.connection().store, f"{epoch}", members, self.rank
                carriers[key] = (
                    GpuCarrier(nccl_group(*place, gpu)) if gpu else Carrier(gloo_group(*place))
                )
            return carriers[key]

        return carrier

    def _abandon(self) -> None:
        carriers, self._carriers = self._carriers, {}
        for carrier in list(carriers.values()):
            background.in_background(carrier.abort, "aborting a group")

    def _leave(self) -> None:
        # The others must hear first: they may be waiting, and NCCL's shutdown waits for them.
        self._lockstep.leave(_how_this_process_ends())
        finishing = [background.in_background(x.finish, "leaving") for x in self._carriers.values()]
        background.join(finishing, LEAVE_WITHIN_S)
        self._abandon()
        background.join_all(_WAKE_WITHIN_S)


def _direct_ranks() -> int:
    text = os.environ.get("GLOBALTENSOR_DIRECT_RANKS") or str(_DEFAULT_DIRECT_RANKS)
    if not text.isdecimal():
        raise ValueError(f"GLOBALTENSOR_DIRECT_RANKS must be a number of ranks, not {text!r}.")
    return int(text)


def _how_this_process_ends() -> str:
    error = sys.exception() or getattr(sys, "last_value", None)
    if error is None or isinstance(error, SystemExit):
        return FINISHED
    return f"has exited: it raised {traceback.format_exception_only(error)[0].splitlines()[0]}"


@cache
def _gpu_name(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _have_own_gpus(met: Met, members: tuple[int, ...]) -> bool:
    """NCCL refuses ranks that share a GPU, so those go through host memory."""
    return len(set(met.notes.values())) == len(members)
