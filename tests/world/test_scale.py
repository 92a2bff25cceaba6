"""What a conversion costs a rank is counted, and depends on its group and not on the world."""

import os
import queue
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from backends import processes, results

import globaltensor as flow
from globaltensor._boxing.cells import plan_for
from globaltensor._values import layout
from globaltensor._world import carriers, current, lockstep, rendezvous
from globaltensor._world import processes as process_world

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split
ROW = 8


class Counted:
    """Passes calls on to a gloo group, and counts them with the bytes that they are given."""

    def __init__(self, group, counts):
        self._group, self._counts = group, counts

    def __getattr__(self, name):
        def call(*args):
            if name == "recv" and args[2] == carriers.LETTER_TAG:
                self._counts[f"buffer from {args[1]} at {args[0][0].data_ptr()}"] = args[0][
                    0
                ].nbytes
            elif name == "send" and args[2] == carriers.LETTER_TAG:
                self._counts.update({"headers": 1, "header bytes": args[0][0].nbytes})
            elif name in ("allreduce", "allgather", "alltoall"):
                self._counts[f"{name} among {self._group.size()}"] += 1
            return getattr(self._group, name)(*args)

        return call


class Mirror:
    """A gloo group in which every other rank does just what rank 0 does, on a row of 8."""

    def __init__(self, store, rank, size, timeout=None):
        self.rank, self.size = lambda: rank, lambda: size
        self._letters = [queue.SimpleQueue() for _ in range(ROW)]

    def send(self, tensors, peer, tag):
        if tag == carriers.LETTER_TAG:
            self._letters[ROW - peer].put(tensors[0])
        return SimpleNamespace(wait=int)

    def recv(self, tensors, peer, tag):
        def wait(timeout=None):
            if timeout is None:
                frame = self._letters[peer].get()
                tensors[0][: len(frame)] = frame

        return SimpleNamespace(wait=wait)

    def __getattr__(self, collective):
        return lambda *args: SimpleNamespace(wait=int)


def costs_of_converting_along_a_row(make_group=torch.distributed.ProcessGroupGloo):
    counts, box = Counter(), layout._box
    os.environ["GLOBALTENSOR_DIRECT_RANKS"] = "0"
    rendezvous.dist.ProcessGroupGloo = lambda *args: Counted(make_group(*args), counts)
    layout._box = lambda *args: counts.update(["boxes worked out"]) or box(*args)
    size = flow.env.get_world_size()
    grid = flow.placement("cpu", np.arange(size).reshape(-1, ROW))
    for old, new in (P, B), (P, S(1)), (S(1), B), (S(1), S(2)):
        x = flow.ones(size // ROW, 16, 16, placement=grid, sbp=[S(0), old])
        piece = x.to_global(sbp=[S(0), new]).to_local()
        assert make_group is Mirror or piece.eq(1).all()
    buffers = sum(counts.pop(name) for name in list(counts) if name.startswith("buffer"))
    listeners = sum(thread.name == "listening" for thread in threading.enumerate())
    return {**counts, "buffer bytes": buffers, "threads": listeners}


def costs_for_rank_0_of(size):
    seat = rendezvous.Seat(0, size, 0, torch.distributed.HashStore)
    rendezvous._agree_on_attempt = lambda *_: "first"
    lockstep.LEAVE_WITHIN_S = process_world._WAKE_WITHIN_S = 0
    current.find_seat = lambda: seat
    return costs_of_converting_along_a_row(Mirror)


def test_costs_are_the_same_in_worlds_of_8_64_and_1024_and_on_16_real_processes():
    costs = [processes(partial(costs_for_rank_0_of, size), 1)[0] for size in (8, 64, 1024)]
    real = results(processes(costs_of_converting_along_a_row, 16))
    first, *others = *results(costs), real[0], real[ROW]
    assert first["headers"] == 4 * 7
    assert (first["allreduce among 8"], first["allgather among 8"]) == (1, 1)
    assert first["threads"] == 7 + 1
    assert others == [first] * len(others)


def convert_among_all():
    counts, make_group = Counter(), torch.distributed.ProcessGroupGloo
    rendezvous.dist.ProcessGroupGloo = lambda *args: Counted(make_group(*args), counts)
    terms = torch.arange(16 * 32 * 16).view(16, 32, 16)
    for sbp in S(0), S(1), B:
        x = flow.tensor(terms[flow.env.get_rank()]).to_global(flow.placement.all("cpu"), P)
        assert x.to_global(sbp=sbp).tolist() == terms.sum(0).tolist()
    return counts["allreduce among 16"], counts["allgather among 16"], counts["alltoall among 16"]


def test_a_large_group_uses_collectives_unasked():
    assert processes(convert_among_all, 16) == [(1, 2, 2)] * 16


def test_a_rank_among_1024_plans_only_its_own_moves():
    everyone = flow.placement("cpu", range(1024))
    layouts = (layout.Layout(everyone, (sbp,)) for sbp in (P, B))
    collect, spread = plan_for(*layouts, (2048, 2048), 5).rounds_of(5)
    assert [len(moves) for moves in (*collect, *spread)] == [1023, 1024, 1, 1023]
    assert all(move.sender == 5 for move in collect.outgoing + spread.outgoing)
