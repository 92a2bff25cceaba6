"""Ranks as processes that stay up from one task to the next."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import IO, Any

from globaltensor._launch.processes import Process, refuse_windows, start_ranks
from globaltensor._live import worker
from globaltensor._live.audience import Audience
from globaltensor._live.ranks import Ranks, RanksLost, Result, SimulatedRanks, Task
from globaltensor._world.interface import STOP_TOGETHER_WITHIN_S

MOST_PROCESSES = 32
_START_WITHIN_S = 300.0
_EXIT_WITHIN_S = 5.0
_COMMAND = (sys.executable, "-P", "-m", "globaltensor._live")


def ranks_of(size: int, backend: str) -> Ranks:
    return SimulatedRanks(size) if backend == "simulated" else Pool(size)


class TooManyProcesses(ValueError):
    pass


class Overdue(RanksLost):
    """The audience's deadline has passed."""


class Pool(Ranks):
    def __init__(self, size: int) -> None:
        refuse_windows("The backend processes")
        if size > MOST_PROCESSES:
            raise TooManyProcesses(
                f"Statements run on at most {MOST_PROCESSES} processes, not {size}. "
                "For more ranks, use the backend simulated."
            )
        super().__init__(size)
        self._resources = contextlib.ExitStack()
        self._workers: list[_Worker] = []
        self._has_variables = False

    def run(self, task: Task[Result], audience: Audience) -> list[Result]:
        self._start(audience)
        self._has_variables = True
        with _passing_on_ctrl_c([each.process for each in self._workers]):
            answers = self._exchange(worker.pack_job(task, False), audience, audience.deadline)
        return [answer.result for answer in answers]

    def run_afresh(self, task: Task[Result], audience: Audience) -> list[Result]:
        job = worker.pack_job(task, True)
        if not self.are_up:
            self._kill()
        self._start(audience)
        answers = self._exchange(job, audience, audience.deadline)
        if not all(answer.has_first_group for answer in answers):
            self._kill()
        return [answer.result for answer in answers]

    @property
    def are_up(self) -> bool:
        return bool(self._workers) and all(each.process.poll() is None for each in self._workers)

    def close(self) -> None:
        try:
            if self._has_variables:  # they may hold files with unwritten data
                for each in self._workers:
                    each.jobs.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    for each in self._workers:
                        each.process.wait(_EXIT_WITHIN_S)
        finally:
            self._kill()

    def _kill(self) -> None:
        self._workers, self._has_variables = [], False
        self._resources.close()

    def _start(self, audience: Audience) -> None:
        if not self._workers:
            ranks = start_ranks(_COMMAND, self.size, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            for rank, process in enumerate(self._resources.enter_context(ranks)):
                self._workers.append(_Worker(rank, process))
                self._resources.callback(self._workers[-1].disconnect)
            deadline = time.monotonic() + _START_WITHIN_S
            try:
                self._exchange(None, audience, lambda: deadline)
            except RanksLost as loss:
                raise RanksLost(f"The processes did not start: {loss}") from None

    def _exchange(
        self, job: bytes | None, audience: Audience, deadline: Callable[[], float | None]
    ) -> list[worker.Done]:
        """Send the job, and serve the workers' calls until all are done."""
        answers: dict[int, worker.Done] = {}
        in_debugger: list[_Worker] = []
        try:
            for each in self._workers if job else ():
                each.send(job)
            while busy := in_debugger or [x for x in self._workers if x.rank not in answers]:
                each = _next_to_speak(busy, None if in_debugger else deadline())
                if isinstance(message := each.receive(), worker.Done):
                    answers[each.rank] = message
                    continue
                reply = getattr(audience, message.method)(*message.arguments)
                if message.method != "write":
                    in_debugger = [each] if message.keeps_floor else []
                    each.reply(reply)
        except BaseException:
            self._kill()
            raise
        return [answers[rank] for rank in range(self.size)]


@contextlib.contextmanager
def _passing_on_ctrl_c(processes: list[Process]) -> Iterator[None]:
    """Ask the ranks to stop together, then make them stop, and only then give up on them."""
    sent: list[int] = []

    def send(number: int) -> None:
        sent.append(number)
        for process in processes:
            process.send_signal(number)

    timer = threading.Timer(STOP_TOGETHER_WITHIN_S, send, [worker.STOP_NOW])

    def on_ctrl_c(*_: object) -> None:
        if worker.STOP_NOW in sent:
            raise KeyboardInterrupt
        send(worker.STOP_NOW if sent else worker.STOP_TOGETHER)
        if len(sent) == 1:
            timer.start()

    before = signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        timer.cancel()
    if sent:
        raise KeyboardInterrupt


class _Worker:
    """Our end of one process."""

    def __init__(self, rank: int, process: Process) -> None:
        self.rank, self.process = rank, process
        self.jobs, self.answers = _connection(process.stdin), _connection(process.stdout)
        self.last_heard = 0.0

    def send(self, job: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` will say how it has ended
            self.jobs.send_bytes(job)

    def reply(self, value: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.jobs.send(value)

    def receive(self) -> worker.Call | worker.Done:
        self.last_heard = time.monotonic()
        try:
            message: worker.Call | worker.Done = self.answers.recv()
        except (EOFError, OSError):
            code = self.process.wait()
            reason = f"exit status {code}" if code >= 0 else signal.strsignal(-code)
            raise RanksLost(f"the process ended ({reason}).", self.rank) from None
        return message

    def disconnect(self) -> None:
        self.jobs.close()
        self.answers.close()


def _next_to_speak(workers: list[_Worker], deadline: float | None) -> _Worker:
    patience = None if deadline is None else deadline - time.monotonic()
    # A rank that prints for ever is overdue too.
    is_in_time = patience is None or patience > 0
    ready = wait([each.answers for each in workers], patience) if is_in_time else []
    if not ready:
        raise Overdue("they have not answered in time.")
    return min((each for each in workers if each.answers in ready), key=lambda x: x.last_heard)


def _connection(pipe: IO[bytes] | None) -> Connection:
    assert pipe is not None
    with pipe:
        return Connection(os.dup(pipe.fileno()), pipe.readable(), pipe.writable())
