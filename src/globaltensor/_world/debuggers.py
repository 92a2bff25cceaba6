"""A debugger stops one rank, so what is typed into it must not wait for the others."""

import sys
from types import FrameType

# Where a program stands still: in pdb and all that build on bdb, and in PyCharm and VS Code.
_STOPS = {"Pdb.interaction", "Bdb.trace_dispatch", "PyDB.do_wait_suspend"}


def is_in_debugger() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_qualname not in _STOPS:
        frame = frame.f_back
    return frame is not None


def refuse_in_debugger(rank: int, action: object) -> None:
    if is_in_debugger():
        raise RuntimeError(
            f"Rank {rank} is stopped in a debugger, so the other ranks cannot join it in {action}. "
            "Look at this rank's piece with x.to_local(), or step over a line that communicates."
        )
