"""The calling rank's place in the world."""

from globaltensor._naming import either as _either
from globaltensor._values.placement import Placement as _Placement
from globaltensor._world.current import check_not_importing as _check_not_importing
from globaltensor._world.current import count_nodes as _count_nodes
from globaltensor._world.current import current_world as _current_world

__all__ = ["all_device_placement", "get_local_rank", "get_node_size", "get_rank", "get_world_size"]


def get_rank() -> int:
    """Return the number of the calling rank, from 0 to ``get_world_size() - 1``."""
    _check_not_importing()
    return _current_world().rank


def get_world_size() -> int:
    """Return how many ranks run this program."""
    return _current_world().size


def get_local_rank() -> int:
    """Return the number of the calling rank among those on its machine."""
    _check_not_importing()
    return _current_world().local_rank


def get_node_size() -> int:
    """Return on how many machines the ranks run."""
    return _count_nodes()


def all_device_placement(type: str | None = None, *, device_type: str | None = None) -> _Placement:
    """Return the placement with every rank of the world on one axis."""
    return _Placement.all(_either("type", type, "device_type", device_type))
