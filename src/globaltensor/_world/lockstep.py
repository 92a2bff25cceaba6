"""Keeps processes in step: the members of an exchange go on together, or all get one error.

Members send each other *headers* with a digest of what the exchange is for, and go on when all
digests match. Only a rank that has to wait asks others what they are doing. When its wait can never
end, it sends the whole world its *verdict*. Each rank passes that on and raises it, which ends an
*epoch*: what was under way is dropped, and the ranks start afresh.
"""

import contextlib
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from hashlib import blake2b
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from globaltensor._world.background import in_background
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
from globaltensor._world.inquiry import Inquiry, Report
from globaltensor._world.interface import Intent, timeout_seconds
from globaltensor._world.mail import Disconnected, Mail
from globaltensor._world.rendezvous import Connection

# In each round of headers, what a rank has heard covers this many times as many members. So up to
# this many all hear from each other in one round, and 1,024 need five rounds of three headers.
RADIX = 4
LEAVE_WITHIN_S = 5.0

_LOOK_UP_EVERY_S = 0.05
# A thread that carries the answer may be queued behind a busy rank until the scheduler's next
# tick. Each time that a waiting rank falls asleep, its core looks for such a thread to run.
_SHORT_NAP_S, _NAP_SHORTLY_FOR_S = 0.00005, 0.003
_INQUIRE_AFTER_S = 0.2
# How long a verdict waits for the reports of other ranks, to say what they were doing.
_HEAR_OTHERS_S = 2.0
_DIED = "has died, or the connection to it was lost"


class _Header(NamedTuple):
    epoch: int
    digest: bytes
    notes: dict[int, Any]
    enclosure: Any


class _Question:
    """Asks a rank where it is waiting. Sending one also shows whether it is still connected."""


class _Answer(NamedTuple):
    epoch: int
    report: Report | None


class _Verdict(NamedTuple):
    epoch: int
    text: str


class _Farewell(NamedTuple):
    """Says how the sender ends. An empty one confirms that the receiver's own has arrived."""

    how: str


class Met(NamedTuple):
    """What the members have brought, by rank. Notes that are None are left out."""

    notes: dict[int, Any]
    enclosures: dict[int, Any]


class Lockstep:
    """One process's part in every exchange. It connects to the others in the background."""

    def __init__(
        self, rank: int, size: int, connect: Callable[[], Connection], abandon: Callable[[], None]
    ) -> None:
        """``abandon`` is called at the end of an epoch, to stop what is still being carried."""
        self._rank, self._size, self._abandon = rank, size, abandon
        self._inbox: SimpleQueue[tuple[int, object]] = SimpleQueue()
        self.epoch = 0
        # By epoch and sender, as a rank that has heard a verdict sooner is already in the next.
        self._headers: dict[tuple[int, int], deque[_Header]] = defaultdict(deque)
        self._verdicts: dict[int, str] = {}
        self._sent: Counter[int] = Counter()
        self._taken: Counter[int] = Counter()
        self._farewells: dict[int, str] = {}
        self._disconnected: set[int] = set()
        self._intent: Intent | None = None
        self._inquiry: Inquiry | None = None
        self._mail: Mail
        self._connection: Future[Connection] = Future()
        threading.Thread(target=self._connect, args=[connect], name="connect", daemon=True).start()

    def connection(self) -> Connection:
        """Wait until every rank has joined."""
        connecting = self._connection
        if not connecting.done():
            wait([connecting], min(timeout_seconds(), threading.TIMEOUT_MAX))
        if not connecting.done():
            raise OutOfStepError(
                f"Rank {self._rank} has waited {timeout_seconds():g} seconds for the others to "
                f"join. Every rank must start, and use globaltensor.\n{IF_ONLY_SLOW}"
            )
        return connecting.result()

    @contextlib.contextmanager
    def meet(
        self, intent: Intent, members: tuple[int, ...], note: Any, enclosures: Mapping[int, Any]
    ) -> Iterator[Met]:
        """Once all members agree, yield what they have brought.

        A note reaches every member. An enclosure is for one, in a group of at most ``RADIX``.
        """
        self.connection()
        if self._intent is not None:
            raise RuntimeError(
                f"A rank communicates from one thread at a time, but {intent} began "
                f"during {self._intent}."
            )
        self._intent = intent
        try:
            yield self._agree(intent, members, note, enclosures)
        except OutOfStepError as error:
            self._end_epoch(str(error))
            raise
        except BaseException as error:
            own = f"raised {type(error).__name__} during {intent}"
            self._end_epoch(out_of_step(self._doing() | {self._rank: own}))
            raise
        finally:
            self._intent = self._inquiry = None

    def carry(self, job: Callable[[], object], partners: Collection[int]) -> None:
        """Inside :meth:`meet`, run a job that moves data, and watch the partners meanwhile."""
        outcome: Future[object] = Future()

        def run() -> None:
            try:
                outcome.set_result(job())
            except Exception as error:
                outcome.set_exception(error)
            self._inbox.put((self._rank, None))

        def awaited() -> Collection[int]:
            return () if outcome.done() and not outcome.exception() else partners

        def has_lost_partner() -> bool:
            # A partner that has said farewell has done its part.
            return not self._disconnected.difference(self._farewells).isdisjoint(partners)

        in_background(run, "carrying data")
        try:
            self._wait(awaited, lambda: outcome.done() or has_lost_partner(), needs_headers=False)
        except OutOfStepError:
            if not outcome.done() or has_lost_partner() or self.epoch in self._verdicts:
                raise
            problem = f"On rank {self._rank}, the backend failed during {self._intent}"
            raise OutOfStepError(f"{problem}: {outcome.exception()}") from outcome.exception()

    def leave(self, how: str) -> None:
        """Tell the others, and disconnect once they have heard: doing so sooner can lose data."""
        if not wait([self._connection], LEAVE_WITHIN_S).done or self._connection.exception():
            return
        self._mail.flush_letters(LEAVE_WITHIN_S)
        deadline, message = time.monotonic() + LEAVE_WITHIN_S, _Farewell(how)
        unaware = set(self._others()).difference(self._farewells)
        while unaware and time.monotonic() < deadline:
            for rank in unaware:
                self._mail.send_notice(rank, message)
            with contextlib.suppress(Empty):
                while unaware:
                    rank, answer = self._inbox.get(timeout=_LOOK_UP_EVERY_S)
                    if isinstance(answer, _Farewell | Disconnected):
                        unaware.discard(rank)
            unaware -= self._disconnected
        self._mail.close()

    def _connect(self, connect: Callable[[], Connection]) -> None:
        try:
            connection = connect()
        except RuntimeError as error:
            message = f"Rank {self._rank} could not connect to every rank; one may have exited."
            self._connection.set_exception(OutOfStepError(f"{message}\n{error}"))
        else:
            self._mail = Mail(connection.group, self._receive)
            self._mail.listen_to(None)
            self._connection.set_result(connection)

    def _agree(
        self, intent: Intent, members: tuple[int, ...], note: Any, enclosures: Mapping[int, Any]
    ) -> Met:
        rounds, of_members = _route(members, self._rank)
        digest = blake2b(repr(intent).encode(), digest_size=16, key=of_members).digest()
        met = Met({} if note is None else {self._rank: note}, {})
        with_long_headers = []
        for receivers, senders in rounds:
            for rank in senders:
                self._mail.listen_to(rank)
            for rank in receivers:
                header = _Header(self.epoch, digest, met.notes, enclosures.get(rank))
                if self._mail.send_letter(rank, header):
                    with_long_headers.append(rank)
                self._sent[rank] += 1
            for rank, header in self._take_headers(senders, digest).items():
                met.notes.update(header.notes)
                met.enclosures[rank] = header.enclosure
        if with_long_headers:
            self.carry(partial(self._mail.flush_letters, threading.TIMEOUT_MAX), with_long_headers)
        return met

    def _take_headers(self, senders: list[int], digest: bytes) -> dict[int, _Header]:
        queues = {rank: self._headers[self.epoch, rank] for rank in senders}

        def awaited() -> list[int]:
            return [
                rank for rank, queue in queues.items() if not queue or queue[0].digest != digest
            ]

        def is_hopeless() -> bool:
            return any(queues[rank] or rank in self._disconnected for rank in awaited())

        self._wait(awaited, is_hopeless, needs_headers=True)
        self._taken.update(senders)
        return {rank: queue.popleft() for rank, queue in queues.items()}

    def _wait(
        self,
        awaited: Callable[[], Collection[int]],
        is_hopeless: Callable[[], bool],
        needs_headers: bool,
    ) -> None:
        began, stuck_since = time.monotonic(), None
        while ranks := awaited():
            if self.epoch in self._verdicts:
                raise OutOfStepError(self._verdicts[self.epoch])
            if (waited := time.monotonic() - began) > _INQUIRE_AFTER_S and self._inbox.empty():
                inquiry = self._inquiry or self._begin_inquiry(ranks if needs_headers else ())
                is_endless = is_hopeless() or inquiry.is_deadlock()
                if is_endless or waited > timeout_seconds():
                    stuck_since = stuck_since or waited
                    ranks_heard = inquiry.reports.keys() | self._disconnected
                    # News that a partner has died can overtake news that its data has arrived.
                    heard_all = len(ranks_heard) == self._size and needs_headers
                    if heard_all or waited - stuck_since > _HEAR_OTHERS_S:
                        raise OutOfStepError(self._verdict(() if is_endless else ranks))
                asked = self._others() if stuck_since else ranks
                for rank in inquiry.due(asked, waited, is_urgent=bool(stuck_since)):
                    self._mail.send_notice(rank, _Question())
            nap = _SHORT_NAP_S if waited < _NAP_SHORTLY_FOR_S else _LOOK_UP_EVERY_S
            with contextlib.suppress(Empty):
                self._hear(*self._inbox.get(timeout=nap))
        self._inquiry = None

    def _begin_inquiry(self, senders: Collection[int]) -> Inquiry:
        assert self._intent is not None
        waiting = Waiting(self._intent, user_line(sys._getframe()))
        needs = {rank: self._taken[rank] + 1 for rank in senders}
        self._inquiry = Inquiry(self._rank, Report(waiting, needs, dict(self._sent)))
        return self._inquiry

    def _receive(self, rank: int, message: object) -> None:
        """Background threads call this, so a rank also answers while it computes."""
        if isinstance(message, _Question):
            epoch, inquiry = self.epoch, self._inquiry
            self._mail.send_notice(rank, _Answer(epoch, inquiry.own if inquiry else None))
            return
        self._inbox.put((rank, message))
        if isinstance(message, _Farewell) and message.how:
            self._farewells[rank] = message.how
            self._mail.send_notice(rank, _Farewell(""))

    def _hear(self, rank: int, message: object) -> None:
        if isinstance(message, _Header) and message.epoch >= self.epoch:
            self._headers[message.epoch, rank].append(message)
        elif isinstance(message, _Verdict) and message.epoch >= self.epoch:
            self._verdicts.setdefault(message.epoch, message.text)
        elif isinstance(message, _Answer) and message.epoch == self.epoch and self._inquiry:
            self._inquiry.hear(rank, message.report)
        elif isinstance(message, Disconnected):
            self._disconnected.add(rank)

    def _others(self) -> list[int]:
        return [rank for rank in range(self._size) if rank != self._rank]

    def _doing(self) -> dict[int, Waiting | str]:
        doing: dict[int, Waiting | str] = dict.fromkeys(range(self._size), "is running")
        if self._inquiry:
            doing |= {rank: report.waiting for rank, report in self._inquiry.reports.items()}
        return doing | dict.fromkeys(self._disconnected, _DIED) | self._farewells.copy()

    def _verdict(self, slow_ranks: Collection[int]) -> str:
        if not slow_ranks:
            return out_of_step(self._doing())
        waited = f"has waited {timeout_seconds():g} seconds for {name_ranks(slow_ranks)}"
        return per_rank(f"Rank {self._rank} {waited}.", describe(self._doing()), IF_ONLY_SLOW)

    def _end_epoch(self, verdict: str) -> None:
        for rank in self._others():
            self._mail.send_notice(rank, _Verdict(self.epoch, verdict))
        self._mail.flush_letters(patience=0)  # leaving must not wait for those that nobody takes
        self._abandon()
        self._inquiry = None
        self._verdicts.pop(self.epoch, None)
        for key in [key for key in self._headers if key[0] == self.epoch]:
            del self._headers[key]
        self._sent.clear()
        self._taken.clear()
        self.epoch += 1


@lru_cache(maxsize=256)
def _route(members: tuple[int, ...], rank: int) -> tuple[list[tuple[list[int], list[int]]], bytes]:
    """Return to whom and from whom a rank's headers go in each round, and the members' digest."""
    at, size, reach, rounds = members.index(rank), len(members), 1, []
    while reach < size:
        steps = range(reach, min(RADIX * reach, size), reach)
        receivers = [members[(at + step) % size] for step in steps]
        rounds.append((receivers, [members[at - step] for step in steps]))
        reach *= RADIX
    return rounds, blake2b(repr(members).encode()).digest()
