"""Keeps processes in step: the members of an exchange go on together, or all get one error.

Members send each other *headers* with a digest of what the exchange is for, and go on when all
digests match. Only a rank that has to wait asks others what they are doing. When its wait can never
end, it sends the whole world its *verdict*. Each rank passes that on and raises it, which ends an
*epoch*: what was under way is dropped, and the ranks start afresh.

In an *announcement* rank 0 swaps headers with every rank, but takes theirs only later.
"""

import contextlib
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from functools import lru_cache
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
from globaltensor._world.interface import MOST_AHEAD, Intent, timeout_seconds
from globaltensor._world.mail import Disconnected, Mail
from globaltensor._world.rendezvous import Connection

# In each round of headers, what a rank has heard covers this many times as many members. So up to
# this many all hear from each other in one round, and 1,024 need 22 headers in four rounds.
RADIX = 8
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
    has_ctrl_c: bool = False
    # Where rank 0 made this announcement. Asked later, it would be somewhere else.
    announced: Waiting | None = None


class _Question:
    """Asks a rank where it is waiting. Sending one also shows whether it is still connected."""


class _Answer(NamedTuple):
    epoch: int
    report: Report | None


class _Verdict(NamedTuple):
    epoch: int
    text: str


class _Farewell(NamedTuple):
    how: str


class _FarewellHeard:
    pass


class Met(NamedTuple):
    """What the members have brought, by rank. Notes that are None are left out."""

    notes: dict[int, Any]
    enclosures: dict[int, Any]


class Lockstep:
    """One process's part in every exchange. It connects to the others in the background."""

    def __init__(
        self,
        rank: int,
        size: int,
        connect: Callable[[], Connection],
        on_epoch: Callable[[int], None],
    ) -> None:
        """``on_epoch`` hears of each new epoch, and stops what is still being carried."""
        self._rank, self._size, self._on_epoch = rank, size, on_epoch
        self._inbox: SimpleQueue[tuple[int, object]] = SimpleQueue()
        self._epoch = 0
        # If any rank sets this, all raise KeyboardInterrupt after their next exchange among all.
        self.is_ctrl_c_due = False
        # By epoch and sender, as a rank that has heard a verdict sooner is already in the next.
        self._headers: dict[tuple[int, int], deque[_Header]] = defaultdict(deque)
        self._verdicts: dict[int, str] = {}
        self._sent: Counter[int] = Counter()
        self._taken: Counter[int] = Counter()
        # On rank 0, its announcements for which it has yet to take each rank's header.
        self._put_off: dict[int, deque[_Header]] = defaultdict(deque)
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
        with self._exchanging(intent):
            self._take_put_off(members)
            met, has_ctrl_c = self._agree(intent, members, note, enclosures)
            yield met
        if has_ctrl_c:
            self.is_ctrl_c_due = False
            raise KeyboardInterrupt

    def announce(self, intent: Intent, note: Any) -> Any:
        """Return rank 0's note, which must fit in one letter."""
        with self._exchanging(intent):
            digest = _digest(intent, b"announcement")
            if self._rank != 0:
                self._mail.listen_to(0)
                self._send(0, _Header(self._epoch, digest, {}, None))
                return self._take_headers([0], digest)[0].enclosure
            self._take_put_off(self._others(), allowed=MOST_AHEAD - 1)
            here = Waiting(intent, user_line(sys._getframe()))
            header = _Header(self._epoch, digest, {}, None, announced=here)
            for rank in self._others():
                self._mail.listen_to(rank)
                self._send(rank, header._replace(enclosure=note))
                self._put_off[rank].append(header)
            return note

    def settle(self) -> None:
        if any(self._put_off.values()):
            with self._exchanging(Intent("waiting for the others")):
                self._take_put_off(self._others())

    @contextlib.contextmanager
    def _exchanging(self, intent: Intent) -> Iterator[None]:
        """Whatever is raised in this block ends the epoch."""
        self.connection()
        if self._intent is not None:
            raise RuntimeError(
                f"A rank communicates from one thread at a time, but {intent} began "
                f"during {self._intent}."
            )
        self._intent = intent
        try:
            yield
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

        def obstacle() -> str | None:
            # A partner that has said farewell has done its part.
            if not self._disconnected.difference(self._farewells).isdisjoint(partners):
                return out_of_step(self._doing())
            problem = f"On rank {self._rank}, the backend failed during {self._intent}"
            return f"{problem}: {outcome.exception()}" if outcome.done() else None

        in_background(run, "carrying data")
        self._wait(awaited, obstacle, needs={})

    def leave(self, how: str) -> None:
        """Tell the others, and disconnect once they have heard: doing so sooner can lose data."""
        if not wait([self._connection], LEAVE_WITHIN_S).done or self._connection.exception():
            return
        self._mail.flush_letters(LEAVE_WITHIN_S)
        deadline, unaware = time.monotonic() + LEAVE_WITHIN_S, set(self._others())
        message: object = _Farewell(how)
        while time.monotonic() < deadline and (unaware := unaware - self._gone()):
            for rank in unaware:
                self._mail.send_notice(rank, message)
            message = _Question()
            with contextlib.suppress(Empty):
                while unaware:
                    rank, answer = self._inbox.get(timeout=_LOOK_UP_EVERY_S)
                    if isinstance(answer, _FarewellHeard | _Farewell | Disconnected):
                        unaware.discard(rank)
        self._mail.close()

    def _connect(self, connect: Callable[[], Connection]) -> None:
        try:
            connection = connect()
        except RuntimeError as error:
            message = f"Rank {self._rank} could not connect to every rank; one may have exited."
            self._connection.set_exception(OutOfStepError(f"{message}\n{error}"))
        else:
            self._mail = Mail(connection.group, self._receive)
            self._mail.listen_for_notices()
            self._connection.set_result(connection)

    def _agree(
        self, intent: Intent, members: tuple[int, ...], note: Any, enclosures: Mapping[int, Any]
    ) -> tuple[Met, bool]:
        has_ctrl_c = self.is_ctrl_c_due and len(members) == self._size
        rounds, of_members = _route(members, self._rank)
        digest = _digest(intent, of_members)
        met = Met({} if note is None else {self._rank: note}, {})
        with_long_headers = []
        for receivers, senders in rounds:
            for rank in senders:
                self._mail.listen_to(rank)
            for rank in receivers:
                header = _Header(self._epoch, digest, met.notes, enclosures.get(rank), has_ctrl_c)
                if self._send(rank, header):
                    with_long_headers.append(rank)
            for rank, header in self._take_headers(senders, digest).items():
                met.notes.update(header.notes)
                met.enclosures[rank] = header.enclosure
                has_ctrl_c |= header.has_ctrl_c
        if with_long_headers:
            self.carry(self._mail.flush_letters, with_long_headers)
        return met, has_ctrl_c

    def _send(self, rank: int, header: _Header) -> bool:
        self._sent[rank] += 1
        return self._mail.send_letter(rank, header)

    def _take_put_off(self, ranks: Iterable[int], allowed: int = 0) -> None:
        """Wait until none of these ranks is more announcements behind than allowed."""
        for rank in ranks:
            while len(self._put_off.get(rank, ())) > allowed:
                oldest = self._put_off[rank].popleft()
                self._take_headers([rank], oldest.digest, oldest.announced)

    def _take_headers(
        self, senders: list[int], digest: bytes, waiting: Waiting | None = None
    ) -> dict[int, _Header]:
        queues = {rank: self._headers[self._epoch, rank] for rank in senders}

        def awaited() -> list[int]:
            return [
                rank for rank, queue in queues.items() if not queue or queue[0].digest != digest
            ]

        def obstacle() -> str | None:
            is_hopeless = any(queues[rank] or rank in self._disconnected for rank in awaited())
            announced = queues[0][0].announced if 0 in awaited() and queues[0] else None
            doing = self._doing() | ({0: announced} if announced else {})
            return out_of_step(doing) if is_hopeless else None

        self._taken.update(senders)
        self._wait(awaited, obstacle, {rank: self._taken[rank] for rank in senders}, waiting)
        return {rank: queue.popleft() for rank, queue in queues.items()}

    def _wait(
        self,
        awaited: Callable[[], Collection[int]],
        obstacle: Callable[[], str | None],
        needs: dict[int, int],
        waiting: Waiting | None = None,
    ) -> None:
        """``obstacle`` gives the verdict if waiting cannot help. The rest is as in a report."""
        began = time.monotonic()
        while ranks := awaited():
            if self._epoch in self._verdicts:
                raise OutOfStepError(self._verdicts[self._epoch])
            if (waited := time.monotonic() - began) > _INQUIRE_AFTER_S and self._inbox.empty():
                self._inquiry = self._inquiry or Inquiry(self._rank, self._report(needs, waiting))
                self._judge(self._inquiry, ranks, waited, obstacle())
            nap = _SHORT_NAP_S if waited < _NAP_SHORTLY_FOR_S else _LOOK_UP_EVERY_S
            with contextlib.suppress(Empty):
                self._hear(*self._inbox.get(timeout=nap))
        self._inquiry = None

    def _judge(
        self, inquiry: Inquiry, awaited: Collection[int], waited: float, verdict: str | None
    ) -> None:
        """Ask what others are doing, and raise if the wait can never end or has lasted too long."""
        if not verdict and inquiry.is_deadlock():
            verdict = out_of_step(self._doing())
        if not verdict and waited > (timeout := timeout_seconds()):
            problem = f"Rank {self._rank} has waited {timeout:g} seconds for {name_ranks(awaited)}."
            verdict = per_rank(problem, describe(self._doing()), IF_ONLY_SLOW)
        if verdict:
            inquiry.stuck_since = inquiry.stuck_since or waited
            heard_all = len(inquiry.reports.keys() | self._gone()) == self._size
            # Data gets the whole time, as news that a partner has died can overtake it.
            if (heard_all and inquiry.own.needs) or waited - inquiry.stuck_since > _HEAR_OTHERS_S:
                raise OutOfStepError(verdict)
        for rank in inquiry.due(self._others() if verdict else awaited, waited):
            self._mail.send_notice(rank, _Question())

    def _report(self, needs: dict[int, int], waiting: Waiting | None) -> Report:
        assert self._intent is not None
        waiting = waiting or Waiting(self._intent, user_line(sys._getframe()))
        return Report(waiting, needs, dict(self._sent))

    def _receive(self, rank: int, message: object) -> None:
        """Background threads call this, so a rank also answers while it computes."""
        if isinstance(message, _Question):
            epoch, inquiry = self._epoch, self._inquiry
            self._mail.send_notice(rank, _Answer(epoch, inquiry.own if inquiry else None))
            return
        self._inbox.put((rank, message))
        if isinstance(message, _Farewell):
            self._farewells[rank] = message.how
            self._mail.send_notice(rank, _FarewellHeard())

    def _hear(self, rank: int, message: object) -> None:
        if isinstance(message, _Header) and message.epoch >= self._epoch:
            self._headers[message.epoch, rank].append(message)
        elif isinstance(message, _Verdict) and message.epoch >= self._epoch:
            self._verdicts.setdefault(message.epoch, message.text)
        elif isinstance(message, _Answer) and message.epoch == self._epoch and self._inquiry:
            self._inquiry.hear(rank, message.report)
        elif isinstance(message, Disconnected):
            self._disconnected.add(rank)

    def _others(self) -> list[int]:
        return [rank for rank in range(self._size) if rank != self._rank]

    def _gone(self) -> set[int]:
        return self._disconnected.union(self._farewells)

    def _doing(self) -> dict[int, Waiting | str]:
        doing: dict[int, Waiting | str] = dict.fromkeys(range(self._size), "is running")
        if self._inquiry:
            doing |= {rank: report.waiting for rank, report in self._inquiry.reports.items()}
        return doing | dict.fromkeys(self._disconnected, _DIED) | self._farewells.copy()

    def _end_epoch(self, verdict: str) -> None:
        for rank in self._others():
            self._mail.send_notice(rank, _Verdict(self._epoch, verdict))
        self._mail.give_up_letters()  # leaving must not wait for those that nobody takes
        self._inquiry = None
        self._verdicts.pop(self._epoch, None)
        for key in [key for key in self._headers if key[0] == self._epoch]:
            del self._headers[key]
        self._sent.clear()
        self._taken.clear()
        self._put_off.clear()
        self._epoch += 1
        self._on_epoch(self._epoch)


def _digest(intent: Intent, key: bytes) -> bytes:
    return blake2b(repr(intent).encode(), digest_size=16, key=key).digest()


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
