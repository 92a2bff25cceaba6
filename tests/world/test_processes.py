"""Moving data between real processes, and joining a job."""

import itertools
import multiprocessing
import os
import resource
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from backends import common_error, in_job, on_both, processes, results, wait_until

import globaltensor as flow
from globaltensor import reference
from globaltensor._boxing import executor
from globaltensor._launch.processes import loopback_job
from globaltensor._world import lockstep
from globaltensor._world.current import current_world
from globaltensor._world.interface import Intent
from globaltensor._world.mail import LETTER_FRAME_BYTES

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split
SBPS = {"S0": S(0), "S1": S(1), "B": B, "P": P}


def total():
    return flow.tensor(flow.env.get_rank() + 1).to_global(flow.placement.all("cpu"), P).item()


def convert_every_pair(shape):
    rank, rng = flow.env.get_rank(), np.random.default_rng(0)
    grids = [
        ([0, 1, 2, 3], [0, 1, 2, 3]),
        ([3, 1, 0], [2, 1]),
        ([[0, 1], [2, 3]], [[1, 3], [0, 2]]),
    ]
    for (source, target), old, new in itertools.product(grids, SBPS, SBPS):
        old, new = [old, "P"][: np.ndim(source)], [new, "B"][: np.ndim(target)]
        zeros = reference.pieces(np.zeros(shape), source, old)
        given = {at: rng.integers(-99, 99, x.shape) for at, x in zeros.items()}
        whole = reference.value(given, source, old)
        x = flow.tensor(given.get(rank, 0))
        x = x.to_global(flow.placement("cpu", source), [SBPS[name] for name in old])
        y = x.to_global(flow.placement("cpu", target), [SBPS[name] for name in new])
        np.testing.assert_array_equal(y.numpy(), whole)
        if "P" not in new and rank in np.ravel(target):
            np.testing.assert_array_equal(y.to_local(), reference.pieces(whole, target, new)[rank])


@pytest.mark.parametrize("shape", [(3, 5), (501, 403)], ids=["in headers", "apart"])
def test_conversions_match_the_reference(shape):
    results(processes(partial(convert_every_pair, shape), 4))


@pytest.mark.parametrize("shape", [(3, 5), (2, 41), (9, 2), (131, 67)])
def test_conversions_in_slices_match_the_reference(shape, monkeypatch):
    monkeypatch.setattr(executor, "_SLICE_BYTES", int(np.prod(shape)))
    flow.simulate(partial(convert_every_pair, shape), 4)


def sum_inexact_terms():
    terms = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    x = flow.tensor(terms[flow.env.get_rank()]).to_global(flow.placement.all("cpu"), P)
    expected = terms[0] + terms[1] + terms[2]
    return [x.to_global(sbp=sbp).tolist() == expected.tolist() for sbp in (B, S(0))]


@on_both
def test_terms_are_added_in_the_order_of_the_placement(run):
    assert run(sum_inexact_terms, 3) == [[True, True]] * 3


def gather_awkward_tensors():
    for rows, dtype in itertools.product([4, 40_000], [torch.bool, torch.half, torch.complex64]):
        whole = (torch.arange(rows * 6).reshape(rows, 6) % 7).to(dtype)
        whole = whole * (1 + 2j) if dtype.is_complex else whole
        x = flow.tensor(whole, placement=flow.placement.all("cpu"), sbp=S(0))
        for view in (torch.t, torch.conj, lambda x: x[:, ::2], lambda x: x[:, :1].expand(-1, 9)):
            assert torch.equal(view(x).to_global(sbp=B).to_local(), view(whole))


def test_strides_and_lazy_conjugation_survive_the_journey():
    results(processes(gather_awkward_tensors))


def share_notes_of_many_sizes():
    for size in [*range(LETTER_FRAME_BYTES - 200, LETTER_FRAME_BYTES), 20 * LETTER_FRAME_BYTES]:
        notes = current_world().share(Intent("share"), bytes([flow.env.get_rank() + 1]) * size)
        assert notes == (b"\1" * size, b"\2" * size)


def test_notes_around_the_size_of_a_frame_arrive_whole():
    results(processes(share_notes_of_many_sizes))


def extra_memory_in_target_pieces(source, target):
    def peak_bytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    everyone, side = flow.placement.all("cpu"), 4096
    executor._SLICE_BYTES //= 4  # as the tensor has 64 MB, not 256
    flow.ones(512, 512, placement=everyone, sbp=SBPS[source]).to_global(sbp=SBPS[target])
    rows = side if source == "P" else side // flow.env.get_world_size()
    x = flow.ones(rows, side).to_global(everyone, SBPS[source])
    before = peak_bytes()
    piece = x.to_global(sbp=SBPS[target]).to_local()
    return (peak_bytes() - before) / piece.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
@pytest.mark.parametrize(("source", "target"), [("S0", "S1"), ("P", "S0"), ("P", "S1")])
def test_conversion_needs_at_most_twice_its_result(source, target):
    peaks = results(processes(partial(extra_memory_in_target_pieces, source, target), 4))
    assert all(0.5 < peak <= 2 for peak in peaks), peaks


def use_a_group_of_ones_own(first_ours, init_method=None):
    sums = [total()] if first_ours else []
    if init_method:
        rank, size = int(os.environ.pop("RANK")), int(os.environ.pop("WORLD_SIZE"))
        dist.init_process_group("gloo", init_method, rank=rank, world_size=size)
    else:
        dist.init_process_group("gloo")
    own = torch.tensor(10 * (dist.get_rank() + 1))
    pending = dist.all_reduce(own, async_op=True)
    sums.append(total())
    pending.wait()
    dist.destroy_process_group()
    return {*sums, total()}, own.item()


@pytest.mark.parametrize("first_ours", [False, True])
def test_user_can_also_use_a_process_group(first_ours):
    assert processes(partial(use_a_group_of_ones_own, first_ours)) == [({3}, 30)] * 2


def test_process_group_alone_gives_the_world(tmp_path):
    program = partial(use_a_group_of_ones_own, False, (tmp_path / "store").as_uri())
    assert processes(program, 3) == [({6}, 60)] * 3


def ask_for_the_size_on_one_rank_first(init_method):
    rank = int(os.environ["RANK"])
    assert rank or flow.env.get_world_size() == 2
    dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
    return total()


@pytest.mark.parametrize("by_file", [False, True])
def test_ranks_meet_whether_they_ask_before_or_after_making_a_group(by_file, tmp_path):
    init_method = (tmp_path / "store").as_uri() if by_file else None
    assert processes(partial(ask_for_the_size_on_one_rank_first, init_method)) == [3, 3]


def begin_to_join_and_die():
    current_world()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    wait_until(lambda: store.add("globaltensor/tickets", 0) == 4)
    os._exit(1)


def test_job_starts_again_on_a_store_that_has_the_keys_of_earlier_starts():
    with loopback_job(3) as environments:
        assert in_job(total, environments) == [6] * 3
        assert in_job(begin_to_join_and_die, environments[1:2])[0].args == (1,)
        # Each of torchrun's agents counts only the restarts that its own ranks caused.
        environments[1]["TORCHELASTIC_RESTART_COUNT"] = "1"
        assert in_job(total, environments) == [6] * 3


def communicate_in_a_child():
    def child():
        with pytest.raises(RuntimeError, match="forked child"):
            total()

    total()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return process.exitcode, total()


def test_forked_child_cannot_communicate_and_does_no_harm():
    assert processes(communicate_in_a_child) == [(0, 3)] * 2


def profile_exchanges(all_threads):
    x = flow.ones(2, LETTER_FRAME_BYTES, placement=flow.placement.all("cpu"), sbp=S(0))
    config = torch.profiler._ExperimentalConfig(profile_all_threads=all_threads)
    names = set()
    for _ in range(3):
        with torch.profiler.profile(experimental_config=config) as profile:
            assert (total(), x.numpy().sum()) == (3, x.numel())
            torch.ones(1).cos()
        names |= {event.key for event in profile.key_averages()}
    return names


@pytest.mark.parametrize("all_threads", [False, True])
def test_profiler_sees_operators_but_no_transfer_that_could_outlast_it(all_threads):
    for names in results(processes(partial(profile_exchanges, all_threads))):
        assert "aten::cos" in names
        assert not [name for name in names if name.startswith("gloo")]


def only_rank_0_joins(flag):
    if os.environ["RANK"] != "0":
        return wait_until(flag.exists)
    lockstep.LEAVE_WITHIN_S = 0
    try:
        return total()
    finally:
        flag.touch()


def test_rank_that_never_joins_is_an_error_after_the_timeout(tmp_path):
    error, _ = processes(partial(only_rank_0_joins, tmp_path / "flag"), GLOBALTENSOR_TIMEOUT="0.5")
    assert "Every rank must start" in common_error([error], flow.OutOfStepError)


@pytest.mark.parametrize("variables", [{"RANK": "2"}, {"MASTER_PORT": ""}, {"WORLD_SIZE": "two"}])
def test_bad_environment_is_refused(variables):
    text = common_error(processes(total, **variables)[:1], ValueError)
    assert all(f"{name}={value}" in text for name, value in variables.items())
