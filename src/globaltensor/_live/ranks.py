"""Ranks that take tasks, and those of them that are simulated."""

import contextlib
import pdb
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch.distributed as dist

from globaltensor._live.audience import Audience
from globaltensor._live.interpreter import Interpreter
from globaltensor._live.streams import Link
from globaltensor._world.baton import Simulation, calling_rank
from globaltensor._world.patching import Patches
from globaltensor._world.simulated import new_simulation, room_for_ranks
from globaltensor._world.torch_distributed.patches import run_as_rank

Result = TypeVar("Result")
Task = Callable[[Interpreter], Result]

AFRESH = "The ranks have been stopped. They will start afresh, without their variables."


class RanksLost(RuntimeError):
    """The ranks did not start, or have been stopped. ``rank`` is the one that has died, if any."""

    def __init__(self, problem: str, rank: int | None = None) -> None:
        super().__init__(problem)
        self.rank = rank

    def in_full(self) -> str:
        return str(self) if self.rank is None else f"Rank {self.rank}: {self}"


class Ranks(ABC):
    """They start when they are needed, with the default group of ``torch.distributed`` ready.

    A task ends when it has ended on every rank. Until then, waiting for a rank that has finished
    is an ``OutOfStepError``.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    @abstractmethod
    def run(self, task: Task[Result], audience: Audience) -> list[Result]:
        """Call ``task`` with each rank's interpreter, which stays for the next one.

        Ctrl-C goes to every rank, and is raised here once all have ended. If they do not heed it,
        another one stops them.
        """

    @abstractmethod
    def run_afresh(self, task: Task[Result], audience: Audience) -> list[Result]:
        """Call ``task`` with new interpreters, on which no earlier task has left a trace."""

    @property
    @abstractmethod
    def are_up(self) -> bool:
        """Whether the next :meth:`run` finds the variables of the last."""

    @abstractmethod
    def close(self) -> None:
        """Stop the ranks."""


class SimulatedRanks(Ranks):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._session: _Session | None = None

    def run(self, task: Task[Result], audience: Audience) -> list[Result]:
        with _as_lost(), room_for_ranks():
            if self._session is None or not self.are_up:
                self.close()
                self._session = _Session(new_simulation(self.size, lasts=True), audience)
                self._session.run(Interpreter.become_main, audience)
            return self._session.run(task, audience)

    def run_afresh(self, task: Task[Result], audience: Audience) -> list[Result]:
        with _as_lost(), room_for_ranks():
            session = _Session(new_simulation(self.size, lasts=False), audience)
            return session.run(lambda each: run_as_rank(lambda: task(each)), audience)

    @property
    def are_up(self) -> bool:
        return self._session is not None and not self._session.simulation.is_closed

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None

    def speaker(self) -> int | None:
        """During :meth:`run`, return the rank on whose behalf the calling code runs."""
        return self._session.simulation.running_rank() if self._session else None


class _Session:
    def __init__(self, simulation: Simulation, audience: Audience) -> None:
        self.simulation = simulation
        self._link = Link(audience, simulation.running_rank, simulation.on_callers_thread)
        self._interpreters: dict[int, Interpreter] = {}

    def run(self, task: Task[Result], audience: Audience) -> list[Result]:
        self._link.audience = audience
        with Patches() as patches:
            patches.replace(pdb, "set_trace", self._link.set_trace)
            return self.simulation.run(lambda: task(self._own_interpreter()))

    def close(self) -> None:
        self.simulation.close()
        for each in self._interpreters.values():
            each.close()

    def _own_interpreter(self) -> Interpreter:
        if (rank := calling_rank().rank) not in self._interpreters:
            dist.init_process_group("gloo")
            self._interpreters[rank] = Interpreter(rank, self._link)
        return self._interpreters[rank]


@contextlib.contextmanager
def _as_lost() -> Iterator[None]:
    """Tasks catch what statements raise, so whatever comes out has ended the simulation."""
    try:
        yield
    except SystemExit as ending:
        raise RanksLost(f"A rank has ended (exit status {ending.code}).") from None
    except RuntimeError as error:
        raise RanksLost(str(error)) from error
