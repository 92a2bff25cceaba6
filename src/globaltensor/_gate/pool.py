"""Real processes that stay up from one transcript to the next."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import IO, Any

from globaltensor._gate import worker
from globaltensor._gate.parsing import Transcript
from globaltensor._gate.running import Outcome
from globaltensor._launch.processes import Process, start_ranks
from globaltensor._world.errors import per_rank

MOST_PROCESSES = 32
_START_TIMEOUT_S = 300.0
# The other ranks may be waiting for the one that failed, so they get only a moment.
_GRACE_AFTER_FAILURE_S = 1.0
_COMMAND = (sys.executable, "-P", "-c", f"from {worker.__name__} import serve; serve()")


class PoolError(RuntimeError):
    """The examples could not be handed to the processes."""


class Pool:
    """The ranks of one world. They start when needed, and again after anything went wrong."""

    def __init__(self, size: int, timeout: float) -> None:
        if size > MOST_PROCESSES:
            raise PoolError(
                f"The gate starts at most {MOST_PROCESSES} processes, not {size}. "
                'Begin the example with ">>> # backend: simulated".'
            )
        self._size = size
        self._timeout = timeout
        self._resources = contextlib.ExitStack()
        self._workers: list[_Worker] = []

    def run(
        self,
        transcript: Transcript,
        module: ModuleType | None,
        variables: Mapping[str, Any],
        is_failure: Callable[[Outcome], object],
    ) -> list[Outcome]:
        """Run ``transcript`` among the globals of ``module``, giving up soon after a failure."""
        try:
            job = worker.pack_job(transcript, module, variables)
        except Exception as error:
            raise PoolError(f"doctest_namespace cannot be sent to a process: {error}") from None
        reusable = False
        try:
            if not self._workers or any(each.has_ended() for each in self._workers):
                self._start()
            for each in self._workers:
                each.jobs.send_bytes(job)
            outcomes, reusable = self._gather(transcript, is_failure)
        finally:
            if not reusable:
                self.close()
        return outcomes

    def close(self) -> None:
        """Stop the processes."""
        self._workers = []
        self._resources.close()

    def _start(self) -> None:
        self.close()
        ranks = start_ranks(_COMMAND, self._size, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        for rank, process in enumerate(self._resources.enter_context(ranks)):
            self._workers.append(_Worker(rank, process))
            self._resources.callback(self._workers[-1].disconnect)
        started = 0
        for each, answer in self._answers(lambda: _START_TIMEOUT_S):
            if answer is None:
                raise PoolError(f"Rank {each.rank} did not start: {each.ending()}")
            started += 1
        if started < self._size:
            raise PoolError(f"The processes did not start within {_START_TIMEOUT_S:g} seconds.")

    def _gather(
        self, transcript: Transcript, is_failure: Callable[[Outcome], object]
    ) -> tuple[list[Outcome], bool]:
        """Return the outcomes, and whether every process is fit for another transcript."""
        outcomes: list[Outcome] = []
        positions = dict.fromkeys(range(self._size), 0)
        last, failed, fit = len(transcript.examples) - 1, False, 0

        def patience() -> float:
            return _GRACE_AFTER_FAILURE_S if failed else self._timeout

        for each, answer in self._answers(patience):
            if isinstance(answer, worker.Idle):
                fit += answer.reusable
                continue
            position = min(positions[each.rank], last)
            outcomes.append(answer or Outcome(each.rank, position, "", cut_short=each.ending()))
            positions[each.rank] += 1
            failed = failed or bool(is_failure(outcomes[-1]))
        if not failed:
            outcomes += self._timeouts(transcript, positions)
        return outcomes, fit == self._size and not failed

    def _timeouts(self, transcript: Transcript, positions: dict[int, int]) -> list[Outcome]:
        lines = {index: example.line for index, example in enumerate(transcript.examples)}
        message = per_rank(
            f"no rank has finished an example for {self._timeout:g} seconds.",
            {
                rank: f"at line {lines[position]}" if position in lines else "has finished"
                for rank, position in positions.items()
            },
            "If the example is only slow, raise --doctest-timeout.",
        )
        return [
            Outcome(rank, position, "", cut_short=message)
            for rank, position in positions.items()
            if position in lines
        ]

    def _answers(
        self, patience: Callable[[], float]
    ) -> Iterator[tuple["_Worker", Outcome | worker.Idle | None]]:
        """Yield what workers say until all are idle, dead (None) or silent for too long."""
        busy = list(self._workers)
        while busy and (ready := wait([each.answers for each in busy], patience())):
            for each in [each for each in busy if each.answers in ready]:
                answer = each.receive()
                if not isinstance(answer, Outcome):
                    busy.remove(each)
                yield each, answer


class _Worker:
    """Our end of one process."""

    def __init__(self, rank: int, process: Process) -> None:
        self.rank = rank
        self._process = process
        self.jobs, self.answers = _connection(process.stdin), _connection(process.stdout)

    def receive(self) -> Outcome | worker.Idle | None:
        try:
            answer: Outcome | worker.Idle = self.answers.recv()
        except (EOFError, OSError):
            return None
        return answer

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ending(self) -> str:
        code = self._process.wait()
        reason = f"exit status {code}" if code >= 0 else signal.strsignal(-code)
        return f"the process ended ({reason})."

    def disconnect(self) -> None:
        self.jobs.close()
        self.answers.close()


def _connection(pipe: IO[bytes] | None) -> Connection:
    assert pipe is not None
    return Connection(os.dup(pipe.fileno()), pipe.readable(), pipe.writable())
