"""The audience of a test. It judges as examples end, to know how long to wait, and when to stop."""

import sys
import time

import pytest

from globaltensor._gate.judging import Judge
from globaltensor._gate.pytest_private import terminal_lent
from globaltensor._gate.reporting import reports
from globaltensor._gate.running import Observation, Recorder
from globaltensor._gate.settings import Settings
from globaltensor._live.audience import Outcome
from globaltensor._live.keyboard import read_line, unless_ctrl_c
from globaltensor._live.pool import Overdue
from globaltensor._live.ranks import RanksLost
from globaltensor._world.errors import per_rank

# The other ranks may be waiting for the one that has raised, so they get only a moment.
_GRACE_AFTER_EXCEPTION_S = 1.0


class Referee(Recorder):
    def __init__(self, judge: Judge, settings: Settings, config: pytest.Config) -> None:
        super().__init__()
        self._judge, self._settings, self._config = judge, settings, config
        self._next = [0] * judge.world_size
        self._last_heard: float | None = None
        self._streams = sys.stdin, sys.stdout, sys.stderr
        self._may_stop = settings.debugs
        self.is_broken = self.has_quit = False

    def ended(self, outcome: Outcome, position: int) -> bool:
        super().ended(outcome, position)
        seen, self._next[outcome.rank] = self.observations[-1], position + 1
        self._last_heard = time.monotonic()
        self.is_broken |= self._judge.is_broken(seen)
        if not self._may_stop or self.has_quit or self._judge.is_right(seen):
            return False
        self._may_stop = self._settings.reports_all
        with terminal_lent(self._config, self._streams):
            print(f"\n{reports(self._judge, [seen])[position]}", flush=True)
        return True

    def ask(self, rank: int, text: str, is_debugger: bool) -> str | None:
        if not is_debugger or self.has_quit:
            return ""
        said, newline, prompt = text.rpartition("\n")
        with terminal_lent(self._config, self._streams):
            print(said, end=newline, flush=True)
            return unless_ctrl_c(read_line, prompt)

    def leave_debugger(self, rank: int, text: str, quits: bool) -> None:
        self.has_quit |= quits
        self._last_heard = time.monotonic()
        with terminal_lent(self._config, self._streams):
            print(text, end="", flush=True)

    def deadline(self) -> float:
        self._last_heard = self._last_heard or time.monotonic()
        is_ending = self.is_broken or self.has_quit
        return self._last_heard + (
            _GRACE_AFTER_EXCEPTION_S if is_ending else self._settings.timeout
        )

    def blame(self, loss: RanksLost) -> None:
        """Enter the loss of the ranks at the examples that they were running."""
        examples, problem = self._judge.transcript.examples, str(loss)
        running = {rank: at for rank, at in enumerate(self._next) if at < len(examples)}
        if isinstance(loss, Overdue):
            if self.is_broken:
                return
            places = {rank: f"at line {examples[at].line}" for rank, at in running.items()}
            problem = per_rank(
                f"no rank has finished an example for {self._settings.timeout:g} seconds.",
                dict.fromkeys(range(len(self._next)), "has finished") | places,
                "If the example is only slow, raise --doctest-timeout.",
            )
        self.is_broken = True
        for rank in (running or range(len(self._next))) if loss.rank is None else [loss.rank]:
            position = running.get(rank, len(examples) - 1)
            self.observations.append(Observation(rank, position, cut_short=problem))
