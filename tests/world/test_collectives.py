"""Conversions by the backend's own collectives: gloo's, NCCL's, and those of a stand-in for it.

Each program takes the type of its placements. NCCL itself skips without a GPU.
"""

import itertools
import os
from collections import Counter
from functools import partial

import fake_nccl
import numpy as np
import pytest
import torch
from backends import by_collectives, common_error, processes, results, wait_until
from test_devices import SBPS, convert_every_pair, needs_gpu

import globaltensor as flow
from globaltensor import OutOfStepError, reference
from globaltensor._boxing import executor
from globaltensor._world import processes as process_world
from globaltensor._world.carriers import Carrier

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split


def by_gloo(program, size=2):
    return by_collectives(partial(program, "cpu"), size)


def with_fake_nccl(program, gpu_of_rank=str):
    fake_nccl.install(gpu_of_rank)
    return program("cpu")


def by_fake_nccl(program, size=2):
    return processes(partial(with_fake_nccl, program), size)


def with_nccl(program):
    # NCCL lets ranks share a GPU if it takes them for different machines.
    host = os.environ["NCCL_HOSTID"] = f"rank {os.environ['RANK']}"
    process_world._gpu_name = lambda device: host if device.type == "cuda" else None
    return program("cuda")


def by_nccl(program, size=2):
    return processes(partial(with_nccl, program), size, NCCL_IB_DISABLE="1")


WAYS = [by_gloo, by_fake_nccl, pytest.param(by_nccl, marks=needs_gpu)]
each_way = pytest.mark.parametrize("run", WAYS)


def convert_on_a_grid(type):
    """Every pair of layouts, in slices. Return how often each collective was used."""
    rank, rng, grid = flow.env.get_rank(), np.random.default_rng(0), [[3, 1], [0, 2]]
    used, collective, executor._SLICE_BYTES = Counter(), Carrier.collective, 200
    Carrier.collective = lambda *args: (used.update([args[1]]), collective(*args))
    placement, layouts = flow.placement(type, grid), list(itertools.product(SBPS, repeat=2))
    for old in layouts:
        zeros = reference.pieces(np.zeros((4, 8)), grid, old)
        given = {at: rng.integers(-99, 99, piece.shape) for at, piece in zeros.items()}
        whole = reference.value(given, grid, old)
        x = flow.tensor(given[rank]).to_global(placement, [SBPS[name] for name in old])
        for new in layouts:
            y = x.to_global(sbp=[SBPS[name] for name in new])
            if "P" not in new:
                np.testing.assert_array_equal(
                    y.to_local().numpy(), reference.pieces(whole, grid, new)[rank]
                )
            elif old[0] == "P":
                np.testing.assert_array_equal(y.numpy(), whole)
    return set(used)


def sum_every_dtype(type):
    rank = flow.env.get_rank()
    for dtype in torch.bool, torch.int16, torch.uint8, torch.bfloat16, torch.complex64, torch.int64:
        terms = (torch.arange(12).view(2, 2, 3) % 5).to(dtype)
        terms = (terms * 1j).conj() if dtype.is_complex else terms
        x = flow.tensor(terms[rank]).to_global(flow.placement.all(type), P)
        expected = terms[0] + terms[1]
        for got, wanted in (
            (x.to_global(sbp=B), expected),
            (x.to_global(sbp=S(0)), expected[rank : rank + 1]),
            (x.to_global(sbp=S(0)).t().conj().to_global(sbp=B), expected.t().conj()),
            (x[1, 2].to_global(sbp=B), expected[1, 2]),
            # Each piece has one element, and a stride of 3.
            (x.to_global(sbp=S(0))[:, 1].to_global(sbp=B), expected[:, 1]),
        ):
            assert bytes_of(got.to_local()) == bytes_of(wanted)


def bytes_of(tensor):
    return torch.stack([tensor.resolve_conj()] * 2).flatten().view(torch.uint8).tolist()


@each_way
def test_conversions_on_a_grid_match_the_reference(run):
    kinds = {"all-reduce", "reduce-scatter", "all-gather", "all-to-all"}
    assert results(run(convert_on_a_grid, 4)) == [kinds] * 4


def convert_between_placements(type):
    convert_every_pair(type, type)


@each_way
def test_conversions_between_placements_match_the_reference(run):
    results(run(convert_between_placements, 3))


@each_way
def test_any_dtype_and_strides_make_the_journey(run):
    results(run(sum_every_dtype))


def count_calls_of_nccl(type):
    grid, pair = flow.placement(type, [[0, 1], [2, 3]]), flow.placement(type, [3, 0])
    for old, new in (P, B), (P, S(1)), (S(0), B), (S(0), S(1)), (P, B):
        y = flow.ones(4, 6, placement=grid, sbp=[B, old]).to_global(sbp=[B, new])
    y.to_global(sbp=[S(0), S(1)]).to_global(pair, S(1))
    return dict(fake_nccl.calls)


def test_each_change_along_an_axis_is_one_collective_on_a_group_that_is_kept():
    once = dict.fromkeys(["reduce_scatter", "allgather", "alltoall", "batch"], 1)
    assert by_fake_nccl(count_calls_of_nccl, 4) == [once | {"allreduce": 2, "connect": 2}] * 4


def test_ranks_that_share_a_gpu_go_through_host_memory():
    on_one_gpu = partial(with_fake_nccl, count_calls_of_nccl, gpu_of_rank=type)
    assert processes(on_one_gpu, 4) == [{}] * 4


def halves(type="cpu"):
    x = flow.arange(4.0, placement=flow.placement.all(type), sbp=S(0))
    assert x.tolist() == [0, 1, 2, 3]
    return x


def rank_1_dies_in_a_collective(type):
    x = halves(type)
    if flow.env.get_rank():
        Carrier.collective = lambda *_: os._exit(1)
    return x.tolist()


@each_way
def test_death_of_a_peer_is_seen(run):
    error, _ = run(rank_1_dies_in_a_collective)
    assert "rank 1: has died" in common_error([error], OutOfStepError)


def rank_1_stalls_in_a_collective(flag, type):
    x, collective = halves(type), Carrier.collective
    if flow.env.get_rank():
        Carrier.collective = lambda *_: wait_until(flag.exists)
    else:
        os.environ["GLOBALTENSOR_TIMEOUT"] = "0.2"
    with pytest.raises(OutOfStepError, match=r"0\.2 seconds for rank 1"):
        (x * 7).tolist()
    os.environ["GLOBALTENSOR_TIMEOUT"], Carrier.collective = "60", collective
    values = x.tolist()
    flag.touch()
    return values


@each_way
def test_timeout_holds_and_what_was_abandoned_never_arrives(run, tmp_path):
    assert run(partial(rank_1_stalls_in_a_collective, tmp_path / "flag")) == [[0, 1, 2, 3]] * 2


def rank_1_leaves_early(type):
    x = halves(type)
    os.environ["GLOBALTENSOR_TIMEOUT"] = "2"
    return flow.env.get_rank() or x.tolist()


@each_way
def test_rank_tells_its_peers_before_it_enters_the_shutdown(run):
    error, _ = run(rank_1_leaves_early)
    assert "out of step" in common_error([error], OutOfStepError)
    assert "rank 1: has finished its program" in str(error)


def choose_another_way_on_rank_1():
    os.environ["GLOBALTENSOR_DIRECT_RANKS"] = "0" if os.environ["RANK"] == "1" else "2"
    return halves()


def test_ranks_must_choose_the_same_way():
    assert "by all-gather" in common_error(processes(choose_another_way_on_rank_1), OutOfStepError)


def test_way_must_be_a_number_of_ranks():
    errors = processes(halves, GLOBALTENSOR_DIRECT_RANKS="all")
    assert "GLOBALTENSOR_DIRECT_RANKS" in common_error(errors, ValueError)
