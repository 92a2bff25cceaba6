"""The handle that a call of ``torch.distributed`` returns."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from globaltensor._world.rendezvous import dist
from globaltensor._world.torch_distributed.matching import Call


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, *calls: Call) -> None:
        super().__init__()
        self.calls = calls

    def __del__(self) -> None:
        for call in self.calls:
            call.is_dropped = call.kind in ("send", "recv")

    @classmethod
    def of_all(cls, works: Sequence["Work"]) -> "Work":
        return cls(*(call for work in works for call in work.calls))

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A deadlock is known at once, so there is no time to wait out."""
        for call in self.calls:
            call.wait()
        return True

    def is_completed(self) -> bool:
        if not all(call.is_over for call in self.calls):
            self.calls[0].rank.give_way()
        return all(call.is_over for call in self.calls)

    def is_success(self) -> bool:
        return not any(call.error for call in self.calls)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [tensor for call in self.calls for tensor in call.outputs]

    def get_future(self) -> torch.futures.Future[Any]:
        """Wait now, as a wait for a future would stop the thread and keep the baton."""
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future

    def source_rank(self) -> int | None:
        return self.calls[0].peer

    _source_rank = source_rank
