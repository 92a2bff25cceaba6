"""How a process learns its rank, and finds the other processes of its job."""

import contextlib
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from globaltensor._world.interface import timeout_seconds

# torch does not export the types of its stores and backends.
dist: Any = torch.distributed
Store: TypeAlias = Any
Group: TypeAlias = Any

# gloo closes a connection for good when a wait expires, so the process world keeps time itself.
_FOREVER = timedelta(days=3650)
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Seat(NamedTuple):
    """A process's place in a job."""

    rank: int
    size: int
    local_rank: int
    open_store: Callable[[], Store]


def find_seat() -> Seat | None:
    """Return the place that a process group or a launcher gives this process, if any."""
    if dist.is_available() and (group := dist.group.WORLD) is not None:
        rank, size, open_store = group.rank(), group.size(), group.get_group_store().clone
    elif os.environ.get("WORLD_SIZE", "1") != "1":
        rank, size, host, port = _read_variables()
        open_store = partial(_open_tcp_store, host, port, rank)
    else:
        return None
    return Seat(rank, size, int(os.environ.get("LOCAL_RANK", rank)), open_store)


def connect(seat: Seat) -> tuple[Store, Group]:
    """Wait for every rank, and return a store and a group that the user's code does not share."""
    if sys.platform == "linux":
        # gloo's threads inherit this thread's policy. Under the usual one they preempt a rank that
        # holds gloo's lock, and spin until the scheduler's next tick.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"globaltensor/{attempt}", seat.open_store())
    return store, dist.ProcessGroupGloo(store, seat.rank, seat.size, _FOREVER)


def connect_gpus(store: Store, rank: int, size: int) -> Group:
    """Return an NCCL group, in which each pair of ranks connects when it first sends."""
    options = dist.ProcessGroupNCCL.Options()
    return dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)


def _read_variables() -> tuple[int, int, str, int]:
    rank, size, host, port = (os.environ.get(name, "") for name in _VARIABLES)
    if host and all(map(str.isdecimal, (rank, size, port))) and int(rank) < int(size):
        return int(rank), int(size), host, int(port)
    found = ", ".join(f"{name}={os.environ.get(name, '(not set)')}" for name in _VARIABLES)
    raise ValueError(
        "A process joins a job through four environment variables, with RANK below WORLD_SIZE, "
        f"but here {found}. Set them all, call torch.distributed.init_process_group first, "
        "or unset WORLD_SIZE to run alone."
    )


def _open_tcp_store(host: str, port: int, rank: int) -> Store:
    launcher_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return dist.TCPStore(
        host,
        port,
        is_master=rank == 0 and not launcher_hosts,
        timeout=timedelta(seconds=min(timeout_seconds(), _FOREVER.total_seconds())),
        wait_for_workers=False,
        multi_tenant=True,  # a later init_process_group shares the port
    )
