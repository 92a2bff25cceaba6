"""``simulate``: a world of ranks inside this process."""

import operator
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from globaltensor._naming import public
from globaltensor._world import current
from globaltensor._world.baton import Simulation
from globaltensor._world.torch_distributed import patches

Result = TypeVar("Result")

MOST_RANKS = 1024
_outermost = threading.Lock()


@public("globaltensor.simulate")
def simulate(fn: Callable[[], Result], world_size: int = 2) -> list[Result]:
    """Call ``fn()`` once on each of ``world_size`` simulated ranks."""
    if not callable(fn):
        raise TypeError(f"simulate needs a function to call on each rank, not {fn!r}.")
    if isinstance(world_size, bool) or not hasattr(world_size, "__index__"):
        raise TypeError(f"world_size must be an integer, not {world_size!r}.")
    if not 1 <= world_size <= MOST_RANKS:
        raise ValueError(f"A simulation has 1 to {MOST_RANKS} ranks, not {world_size}.")
    with ExitStack() as stack:
        if current.this_thread.world is None:
            if not _outermost.acquire(blocking=False):
                raise RuntimeError(
                    "Another thread is already inside simulate. Ranks borrow the process's output "
                    "and random generators, so run one simulation after the other."
                )
            stack.callback(_outermost.release)
            stack.enter_context(patches.applied())
        program = partial(patches.run_as_rank, fn)
        return Simulation(program, operator.index(world_size), patches.OWN_VARIABLES).run()
