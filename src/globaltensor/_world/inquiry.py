"""What a rank that has to wait finds out: whom it waits for, whom those wait for, and so on."""

import graphlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from globaltensor._world.errors import Waiting

_SOONEST_ASKED_AGAIN_S = 0.1


class Report(NamedTuple):
    """Where a rank is waiting."""

    waiting: Waiting
    # The number of the header that it needs from each rank, and how many it has sent to each.
    needs: Mapping[int, int]
    sent: Mapping[int, int]


class Inquiry:
    def __init__(self, rank: int, own: Report) -> None:
        self._rank = rank
        self.own = own
        self.reports = {rank: own}
        # Times count from the start of the wait.
        self.stuck_since = 0.0
        self._asked_at: dict[int, float] = {}

    def due(self, ranks: Collection[int], waited: float) -> list[int]:
        """Return whom to ask now, of these ranks and of all that any report names.

        The pauses grow with the wait, as the last rank to close a cycle has only just begun one.
        """
        pause = max(_SOONEST_ASKED_AGAIN_S, 0 if self.stuck_since else waited / 2)
        named = set(ranks).union(*(report.needs for report in self.reports.values()))
        named -= {self._rank}
        due = [rank for rank in named if waited - self._asked_at.get(rank, -pause) >= pause]
        self._asked_at |= dict.fromkeys(due, waited)
        return due

    def hear(self, rank: int, report: Report | None) -> None:
        if report is None:
            self.reports.pop(rank, None)
        else:
            self.reports[rank] = report

    def is_deadlock(self) -> bool:
        """Return whether some ranks wait for each other in a cycle.

        A rank's wait can only end after that of one which has yet to send the header. So reports
        of waits that have since ended never form a cycle.
        """
        waits_for = {
            rank: [
                other
                for other, number in report.needs.items()
                if other in self.reports and self.reports[other].sent.get(rank, 0) < number
            ]
            for rank, report in self.reports.items()
        }
        try:
            graphlib.TopologicalSorter(waits_for).prepare()
        except graphlib.CycleError:
            return True
        return False
