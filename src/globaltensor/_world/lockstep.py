"""Keeps processes in step: the members of an exchange go on together, or all get one error.

Each member sends every other a header that says what the exchange is for, and goes on when it has
a matching one from each. A rank that has to wait reports that to the whole world. When the reports
form a cycle, or a needed rank is gone, the first rank to notice sends everyone its verdict. Each
rank passes that on and raises it, which ends an *epoch*: what was under way is dropped, and
the ranks start afresh.
"""

import contextlib
import graphlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, cast

import torch

from globaltensor._world.errors import (
    IF_ONLY_SLOW,
    OutOfStepError,
    Waiting,
    describe,
    name_ranks,
    out_of_step,
    per_rank,
    user_line,
)
from globaltensor._world.interface import Intent, timeout_seconds
from globaltensor._world.link import Gone, Inbox, Link, Moved, close
from globaltensor._world.rendezvous import Seat, Store, connect

Parcels = Mapping[int, Sequence[torch.Tensor]]

_LOOK_UP_EVERY_S = 0.05
# A thread that carries the answer may be queued behind a busy rank until the scheduler's next
# tick. Each time that a waiting rank falls asleep, its core looks for such a thread to run.
_SHORT_NAP_S, _NAP_SHORTLY_FOR_S = 0.00005, 0.003
_REPORT_AFTER_S = 0.2
# How long a verdict waits for the reports of other ranks, to say what they were doing.
_HEAR_OTHERS_S = 2.0
_LEAVE_WITHIN_S = 5.0


class _Exchange(NamedTuple):
    intent: Intent
    members: tuple[int, ...]


class _Report(NamedTuple):
    """Where a rank is waiting, and how many exchanges it has completed with each rank."""

    exchange: _Exchange
    line: str
    completed: Mapping[int, int]


class _Verdict(NamedTuple):
    text: str


class _Header(NamedTuple):
    exchange: _Exchange
    payload: Any


@dataclass
class _Peer:
    """What this rank has heard from another."""

    headers: deque[_Header] = field(default_factory=deque)
    report: _Report | None = None
    completed: int = 0
    moving: bool = False
    epoch: int = 0
    gone: str = ""


class Lockstep:
    """One process's part in every exchange. It connects to the others in the background."""

    def __init__(self, seat: Seat) -> None:
        self._rank = seat.rank
        self._peers = {rank: _Peer() for rank in range(seat.size) if rank != seat.rank}
        self._links: dict[int, Link] = {}
        self._inbox: Inbox = SimpleQueue()
        self._epoch = 0
        self._exchange: _Exchange | None = None
        self._report: _Report | None = None
        self._stuck_since: float | None = None
        self._store: Future[Store] = Future()
        threading.Thread(target=self._connect, args=[seat], name="connect", daemon=True).start()

    def store(self) -> Store:
        """Wait until every rank has joined, and return the store that they share."""
        if not wait([self._store], min(timeout_seconds(), threading.TIMEOUT_MAX)).done:
            raise OutOfStepError(
                f"Rank {self._rank} has waited {timeout_seconds():g} seconds for the others to "
                f"join. Every rank must start, and use globaltensor.\n{IF_ONLY_SLOW}"
            )
        return self._store.result()

    @contextlib.contextmanager
    def meet(
        self, intent: Intent, members: tuple[int, ...], payloads: Mapping[int, Any]
    ) -> Iterator[dict[int, Any]]:
        """Give each other member its payload and, once all agree, yield theirs."""
        if not self._links:
            self.store()
        if self._exchange is not None:
            raise RuntimeError(
                f"A rank communicates from one thread at a time, but {intent} began "
                f"during {self._exchange.intent}."
            )
        exchange = self._exchange = _Exchange(intent, members)
        others = {rank: self._peers[rank] for rank in members if rank != self._rank}
        try:
            for rank in others:
                self._links[rank].send(_Header(exchange, payloads.get(rank)))
            self._wait(
                others, lambda peer: not peer.headers or peer.headers[0].exchange != exchange
            )
            yield {rank: peer.headers.popleft().payload for rank, peer in others.items()}
            for peer in others.values():
                peer.completed += 1
            if self._report:
                self._tell_all(None)
        except OutOfStepError as error:
            self._end_epoch(str(error))
            raise
        except BaseException as error:
            own = f"raised {type(error).__name__} during {intent}"
            self._end_epoch(out_of_step(self._doing() | {self._rank: own}))
            raise
        finally:
            self._exchange = self._report = self._stuck_since = None

    def move(self, sends: Parcels, receives: Parcels) -> None:
        """Inside :meth:`meet`, send and receive contiguous tensors in host memory."""
        ranks = sends.keys() | receives.keys()
        for rank in ranks:
            self._peers[rank].moving = True
            self._links[rank].move(sends.get(rank, []), receives.get(rank, []), self._epoch)
        self._wait(ranks, lambda peer: peer.moving)

    def leave(self, how: str) -> None:
        """Tell the others, and end our threads: one that wakes while Python exits aborts it."""
        wait([self._store], _LEAVE_WITHIN_S)
        self._tell_all(Gone(how))
        close(self._links.values(), _LEAVE_WITHIN_S)

    def _connect(self, seat: Seat) -> None:
        try:
            store, group = connect(seat)
        except RuntimeError as error:
            message = f"Rank {self._rank} could not connect to every rank; one may have exited."
            self._store.set_exception(OutOfStepError(f"{message}\n{error}"))
        else:
            self._links = {rank: Link(group, rank, self._inbox) for rank in self._peers}
            self._store.set_result(store)

    def _tell_all(self, message: object) -> None:
        for link in self._links.values():
            link.send(message)

    def _wait(self, ranks: Collection[int], is_awaited: Callable[[_Peer], bool]) -> None:
        began = time.monotonic()
        for rank in ranks:
            while is_awaited(self._peers[rank]):
                if (waited := time.monotonic() - began) > _REPORT_AFTER_S:
                    self._judge([r for r in ranks if is_awaited(self._peers[r])], waited)
                nap = _SHORT_NAP_S if waited < _NAP_SHORTLY_FOR_S else _LOOK_UP_EVERY_S
                with contextlib.suppress(Empty):
                    self._hear(*self._inbox.get(timeout=nap))

    def _hear(self, rank: int, message: object) -> None:
        peer = self._peers[rank]
        if isinstance(message, Gone):
            peer.gone = message.how
        elif isinstance(message, Moved):
            peer.moving &= message.epoch != self._epoch
        elif isinstance(message, _Verdict):
            peer.epoch += 1
            if peer.epoch > self._epoch:
                raise OutOfStepError(message.text)
        elif peer.epoch == self._epoch:
            if isinstance(message, _Header):
                peer.headers.append(message)
            else:
                peer.report = cast(_Report | None, message)

    def _judge(self, awaited: list[int], waited: float) -> None:
        """Report this rank's wait, and raise if it can never end or has lasted too long."""
        peers, now = self._peers, time.monotonic()
        if self._report is None:
            assert self._exchange is not None
            completed = {rank: peer.completed for rank, peer in peers.items()}
            self._report = _Report(self._exchange, user_line(sys._getframe()), completed)
            self._tell_all(self._report)
        if not self._inbox.empty():
            return
        reports = {rank: peer.report for rank, peer in peers.items() if peer.report}
        if any(peers[rank].gone for rank in awaited) or _is_deadlock(
            reports | {self._rank: self._report}
        ):
            self._stuck_since = self._stuck_since or now
            # News that a peer is gone can overtake news that its tensors have arrived.
            heard_all = all((p.report or p.gone) and not p.moving for p in peers.values())
            if heard_all or now - self._stuck_since > _HEAR_OTHERS_S:
                raise OutOfStepError(out_of_step(self._doing()))
        elif waited > (timeout := timeout_seconds()):
            problem = f"Rank {self._rank} has waited {timeout:g} seconds for {name_ranks(awaited)}."
            raise OutOfStepError(per_rank(problem, describe(self._doing()), IF_ONLY_SLOW))

    def _doing(self) -> dict[int, Waiting | str]:
        def doing(report: _Report | None) -> Waiting | str:
            return Waiting(report.exchange.intent, report.line) if report else "is running"

        others = {rank: peer.gone or doing(peer.report) for rank, peer in self._peers.items()}
        return others | {self._rank: doing(self._report)}

    def _end_epoch(self, verdict: str) -> None:
        self._tell_all(_Verdict(verdict))
        self._epoch += 1
        self._peers = {r: _Peer(epoch=old.epoch, gone=old.gone) for r, old in self._peers.items()}


def _is_deadlock(reports: Mapping[int, _Report]) -> bool:
    """Return whether some ranks wait for each other in a cycle. Old reports never form one."""

    def holds_up(other: int, rank: int) -> bool:
        own, theirs = reports[rank], reports.get(other)
        return (
            theirs is not None
            and theirs.exchange != own.exchange
            and theirs.completed[rank] == own.completed[other]
        )

    waits_for = {
        rank: [other for other in report.exchange.members if holds_up(other, rank)]
        for rank, report in reports.items()
    }
    try:
        graphlib.TopologicalSorter(waits_for).prepare()
    except graphlib.CycleError:
        return True
    return False
