"""A process has one level of forward AD. It is open while any simulated rank is inside."""

from collections.abc import Callable

from torch.autograd import forward_ad

from globaltensor._torch_private import dual_level, join_dual_level
from globaltensor._world.baton import Rank, rank_of_thread
from globaltensor._world.patching import Patches


class _Level:
    def __init__(self) -> None:
        self.inside: set[Rank] = set()
        # Their tensors keep their tangents until the level closes.
        self.have_left: set[Rank] = set()


def apply(patches: Patches) -> None:
    patches.wrap(forward_ad, "enter_dual_level", _enter)
    patches.wrap(forward_ad, "exit_dual_level", _exit)


def _enter(enter: Callable[[], int]) -> int:
    if (rank := rank_of_thread()) is None or dual_level() >= 0:
        return enter()
    level = rank.simulation.shared(_Level)
    if rank in level.have_left:
        rank.give_way()
    if rank in level.have_left:
        raise RuntimeError(
            f"Rank {rank.rank} enters a new level of forward AD while another is still in the last "
            "one, but simulated ranks share one level. Use --backend processes."
        )
    join_dual_level(0) if level.inside else enter()
    level.inside.add(rank)
    return 0


def _exit(leave: Callable[..., None], *, level: int | None = None) -> None:
    rank = rank_of_thread()
    if rank is None or rank not in (shared := rank.simulation.shared(_Level)).inside:
        return leave(level=level)
    shared.inside.remove(rank)
    if not shared.inside:
        shared.have_left.clear()
        return leave(level=level)
    join_dual_level(-1)
    shared.have_left.add(rank)
    return rank.give_way()  # the others can usually leave too, which drops the tangents
