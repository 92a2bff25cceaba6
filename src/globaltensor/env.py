"""The calling rank's place in the world."""

from globaltensor._values.placement import Placement as _Placement
from globaltensor._world.current import current_world as _current_world
from globaltensor._world.current import world_outside_imports as _own_world

__all__ = ["all_device_placement", "get_local_rank", "get_rank", "get_world_size"]


def get_rank() -> int:
    """Return the number of the calling rank, from 0 to ``get_world_size() - 1``."""
    return _own_world().rank


def get_world_size() -> int:
    """Return how many ranks run this program."""
    return _current_world().size


def get_local_rank() -> int:
    """Return the number of the calling rank among those on its machine."""
    return _own_world().local_rank


def all_device_placement(type: str) -> _Placement:
    """Return the placement with every rank of the world on one axis."""
    return _Placement.all(type)
