"""How a process learns its rank, and finds the other processes of its job."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple, TypeAlias

import torch

from globaltensor._torch_private import set_timeout
from globaltensor._world.interface import timeout_seconds

# torch does not export the types of its stores and backends.
dist: Any = torch.distributed
Store: TypeAlias = Any
Group: TypeAlias = Any

# gloo closes a connection for good when a wait expires, so the process world keeps time itself.
_FOREVER = timedelta(days=3650)
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Simulated ranks have this MASTER_PORT. A process that one of them starts has no job to join.
NO_PORT = "0"
_LOOK_FOR_RANKS_EVERY_S = 0.005
_MARK = "GLOBALTENSOR_SEAT_TAKEN"


class Seat(NamedTuple):
    """A process's place in a job."""

    rank: int
    size: int
    local_rank: int
    open_store: Callable[[], Store]


class Connection(NamedTuple):
    """A store and a group of all ranks, which the user's code does not share."""

    store: Store
    group: Group


def find_seat() -> Seat | None:
    """Return the place that a process group or a launcher gives this process, if any."""
    if dist.is_available() and (group := dist.group.WORLD) is not None:
        rank, size = group.rank(), group.size()
        open_store = _store_beside(group)
    elif os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("MASTER_PORT") != NO_PORT:
        rank, size, host, port = _read_variables()
        open_store = partial(_open_tcp_store, host, port, rank)
    else:
        return None
    return Seat(rank, size, int(os.environ.get("LOCAL_RANK", rank)), open_store)


def mark_of_rank(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that tells a child that the others describe its parent, and not it."""
    return {_MARK: " ".join([str(os.getpid()), *(variables.get(x, "") for x in _VARIABLES)])}


def find_parents_seat() -> tuple[int, int, int] | None:
    """In a worker process of a rank, return the rank, the world size and the local rank."""
    process = multiprocessing.current_process()
    # A spawned child imports the script before it learns of its parent.
    if not (multiprocessing.parent_process() or hasattr(process, "_inheriting")):
        return None
    pid, *taken = os.environ.get(_MARK, "").split(" ")
    rank, size, *_ = variables = [os.environ.get(name, "") for name in _VARIABLES]
    is_taken = pid != str(os.getpid()) and taken == variables
    if not (is_taken or torch.utils.data.get_worker_info()):
        return None
    has_own_group = dist.is_available() and dist.is_initialized()
    if has_own_group or not (rank.isdecimal() and size.isdecimal() and int(size) > 1):
        return None
    return int(rank), int(size), int(os.environ.get("LOCAL_RANK", rank))


def connect(seat: Seat) -> Connection:
    """Wait for every rank."""
    store = dist.PrefixStore("globaltensor", seat.open_store())
    attempt = _agree_on_attempt(store, seat)
    return Connection(store := dist.PrefixStore(attempt, store), _gloo(store, seat.rank, seat.size))


def gloo_group(store: Store, name: str, members: tuple[int, ...], rank: int) -> Group:
    """Wait for the other members, and for no rank besides."""
    return _gloo(_store_of(store, f"gloo/{name}", members), members.index(rank), len(members))


def nccl_group(
    store: Store, name: str, members: tuple[int, ...], rank: int, gpu: torch.device
) -> Group:
    """The same for NCCL."""
    options = dist.ProcessGroupNCCL.Options()
    set_timeout(options, _FOREVER)  # or torch would end the process after ten minutes
    store = _store_of(store, f"nccl/{name}", members)
    group = dist.ProcessGroupNCCL(store, members.index(rank), len(members), options)
    # Connecting takes every member, and the first batch may have no work for some.
    group.eager_connect_single_device(gpu)
    return group


def _gloo(store: Store, rank: int, size: int) -> Group:
    if sys.platform == "linux":
        # gloo's threads inherit this thread's policy. Under the usual one they preempt a rank that
        # holds gloo's lock, and spin until the scheduler's next tick.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return dist.ProcessGroupGloo(store, rank, size, _FOREVER)


def _store_of(store: Store, name: str, members: tuple[int, ...]) -> Store:
    # A store serves one call at a time, and a member that never comes must not block later groups.
    return dist.PrefixStore(f"{name}/{blake2b(repr(members).encode()).hexdigest()}", store.clone())


def _agree_on_attempt(store: Store, seat: Seat) -> str:
    """Return a name that no earlier start of the job has used, as a store outlives a restart.

    Each rank draws a new ticket. Rank 0 answers every ticket with its own, until all have joined.
    """
    ticket = store.add("tickets", 1)
    if seat.rank:
        attempt: str = store.get(f"answer/{ticket}").decode()
        store.add(f"joined/{attempt}", 1)
        return attempt
    answered = 0
    while store.add(f"joined/{ticket}", 0) < seat.size - 1:
        drawn = store.add("tickets", 0)
        for other in range(answered + 1, drawn + 1):
            store.set(f"answer/{other}", str(ticket))
        answered = drawn
        time.sleep(_LOOK_FOR_RANKS_EVERY_S)
    return str(ticket)


def _store_beside(group: Group) -> Callable[[], Store]:
    """Return the way to the store that a rank would also find before the group was made."""
    store = group.get_group_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    with contextlib.suppress(ValueError):
        rank, size, host, port = _read_variables()
        is_that_store = isinstance(store, dist.TCPStore) and store.port == port
        if (rank, size) == (group.rank(), group.size()) and port and not is_that_store:
            return partial(_open_tcp_store, host, port, rank)
    return store.clone  # type: ignore[no-any-return]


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
