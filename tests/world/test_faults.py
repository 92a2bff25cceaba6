"""Ordinary mistakes end in a clear error on every rank involved, on both backends."""

import ctypes
import inspect
import os
import re
import signal
import subprocess
import threading
import time
from functools import partial
from itertools import product

import pytest
import torch
from backends import (
    by_collectives,
    common_error,
    on_both,
    processes,
    results,
    simulated,
    wait_until,
)

import globaltensor as flow
from globaltensor import OutOfStepError
from globaltensor._boxing import executor
from globaltensor._values.errors import LayoutError
from globaltensor._world import lockstep
from globaltensor._world.carriers import Carrier
from globaltensor._world.current import current_world
from globaltensor._world.interface import Intent

B, S = flow.sbp.broadcast, flow.sbp.split
X = torch.arange(48.0).reshape(12, 4)


def split(whole=X, ranks=None, sbp=None):
    placement = flow.placement("cpu", ranks) if ranks else flow.placement.all("cpu")
    return flow.tensor(whole, placement=placement, sbp=sbp or S(0))


def join(piece):
    return flow.tensor(piece).to_global(flow.placement.all("cpu"), S(0))


def is_last():
    return flow.env.get_rank() == flow.env.get_world_size() - 1


def lone_print_then_convert():
    x, y = split(), split(-X)
    if is_last():
        print(x)
    y.to_global(sbp=B)


def lone_gather_then_convert():
    x, y = split(), split(-X)
    if is_last():
        x.to_global(sbp=B)
    y.to_global(sbp=B)


def different_target_sbp():
    split().to_global(sbp=S(1) if is_last() else B)


def conversions_in_different_order():
    both = [split(), split(-X)]
    for x in reversed(both) if is_last() else both:
        x.to_global(sbp=B)


def different_numbers():
    (split() * (2.0 if is_last() else 3.0)).tolist()


def numbers_that_python_hashes_alike():
    (split() * (-2.0 if is_last() else -1.0)).to_global(sbp=B)


def different_dtypes():
    join(X.double() if is_last() else X)


def unbalanced_pieces():
    join(X if is_last() else X[:3])


def different_other_dims():
    join(X[:, :3] if is_last() else X)


def different_placements():
    split(ranks=[1] if is_last() else [0, 1])


def duplicate_rank():
    split(ranks=[0, 0])


def rank_beyond_world():
    split(ranks=[0, 9])


def too_many_sbps():
    split(sbp=[S(0), S(1)])


def split_dim_out_of_range():
    split(sbp=S(2))


# Each mistake, with its error and a pattern in which {last} is the rank that makes it.
MISTAKES = {
    lone_print_then_convert: (OutOfStepError, r"rank 0: to_global.*rank {last}: print.*str\(x\)"),
    lone_gather_then_convert: (OutOfStepError, "rank {last}: .*tensor #.*the tensors do not"),
    different_target_sbp: (OutOfStepError, "rank 0: .* to B .*rank {last}: .* to S1 "),
    conversions_in_different_order: (OutOfStepError, "the tensors do not"),
    different_numbers: (OutOfStepError, "the same numbers"),
    numbers_that_python_hashes_alike: (OutOfStepError, "the same numbers"),
    different_dtypes: (
        LayoutError,
        "rank 0: dtype torch.float32.*rank {last}: dtype torch.float64",
    ),
    unbalanced_pieces: (LayoutError, r"balanced.*rank {last}: shape \(12, 4\)"),
    different_other_dims: (LayoutError, r"rank {last}: shape \(12, 3\).*split\(1\)"),
    different_placements: (LayoutError, r"same valid placement.*rank {last}: S0 on cpu \[1\]"),
    duplicate_rank: (LayoutError, "duplicate"),
    rank_beyond_world: (LayoutError, "has rank 9 and the world size is"),
    too_many_sbps: (LayoutError, "one entry for each dimension"),
    split_dim_out_of_range: (LayoutError, "out of range"),
}


def make_each_mistake_and_go_on():
    errors = []
    for mistake, (kind, _) in MISTAKES.items():
        with pytest.raises(kind) as caught:
            mistake()
        errors.append(caught.value)
        assert split().to_global(sbp=S(1)).tolist() == X.tolist()
    return errors


@pytest.mark.parametrize(
    ("run", "size"),
    [*product([simulated, processes], [2, 3, 4]), (by_collectives, 2), (processes, 9)],
)
def test_mistakes_raise_the_same_error_on_every_rank_and_leave_them_usable(run, size):
    by_mistake = zip(*results(run(make_each_mistake_and_go_on, size)), strict=True)
    for (kind, pattern), errors in zip(MISTAKES.values(), by_mistake, strict=True):
        text = common_error(errors, kind)
        assert re.search(pattern.format(last=size - 1), text, re.DOTALL), text


@on_both
def test_error_names_the_line_of_each_rank(run):
    first = inspect.getsourcelines(lone_print_then_convert)[1]
    lines = common_error(run(lone_print_then_convert, 3), OutOfStepError).splitlines()
    places = [line.partition(", at ")[2] for line in lines[1:4]]
    assert places == [f"{__file__}:{first + offset}" for offset in (4, 4, 3)]


def last_rank_leaves(leave):
    x = split()
    return leave() if is_last() else x.tolist()


@on_both
@pytest.mark.parametrize("size", [2, 4])
def test_rank_that_finishes_early_is_named(run, size):
    *others, last = run(partial(last_rank_leaves, int), size)
    assert last == 0
    assert f"rank {size - 1}: has finished its program" in common_error(others, OutOfStepError)


def test_rank_that_exits_abruptly_is_named():
    *others, last = processes(partial(last_rank_leaves, partial(os._exit, 5)), 3)
    assert last.args == (5,)
    assert "rank 2: has died" in common_error(others, OutOfStepError)


def wait_in_a_circle():
    rank, size = flow.env.get_rank(), flow.env.get_world_size()
    pairs = [split(ranks=[at, (at + 1) % size]) for at in range(size)]
    pairs[rank].to_global(sbp=B)


@on_both
@pytest.mark.parametrize("size", [3, 4])
def test_cycle_in_which_no_two_ranks_meet_is_found(run, size):
    text = common_error(run(wait_in_a_circle, size), OutOfStepError)
    for rank in range(size):
        assert f"rank {rank}: to_global of float32[12, 4] from S0 on cpu [{rank}, " in text


def wait_in_a_circle_after_others_have_left(folder):
    rank = flow.env.get_rank()
    pairs = [split(ranks=[at, (at + 1) % 3]) for at in range(3)]
    if rank >= 3:
        return (folder / str(rank)).touch()
    wait_until(lambda: len(list(folder.iterdir())) == 4)
    # This holds Python's lock, so what the leaving ranks send piles up.
    ctypes.PyDLL(None).usleep(300_000)
    wait_until(lambda: len(current_world().lockstep._farewells) == 4)
    return pairs[rank].to_global(sbp=B)


def test_ranks_that_have_left_do_not_keep_the_others_from_hearing_each_other(tmp_path):
    outcomes = processes(partial(wait_in_a_circle_after_others_have_left, tmp_path), 7)
    assert "rank 6: has finished its program" in common_error(outcomes[:3], OutOfStepError)


def leave_together():
    lockstep.LEAVE_WITHIN_S = 1000  # a rank that has to use this up is taken for hung
    return split().tolist()


def test_ranks_that_leave_together_do_not_wait_for_each_other():
    for _ in range(3):
        assert processes(leave_together, 9) == [X.tolist()] * 9


def draw_with_different_seeds():
    torch.manual_seed(flow.env.get_rank() + 7)
    return flow.randn(4, placement=flow.placement.all("cpu"), sbp=B).to_local().tolist()


@on_both
def test_different_seeds_give_the_numbers_of_rank_0(run):
    expected = torch.randn(4, generator=torch.Generator().manual_seed(7)).tolist()
    assert run(draw_with_different_seeds, 3) == [expected] * 3


def die_soon(*_):
    time.sleep(0.002)
    os.kill(os.getpid(), signal.SIGKILL)


def last_rank_is_killed_while_it_sends():
    everyone = flow.placement.all("cpu")
    x, small = flow.ones(3, 1 << 22, placement=everyone, sbp=S(0)), split(ranks=[0, 1])
    if is_last():
        Carrier._wait = die_soon
    with pytest.raises(OutOfStepError, match="rank 2: has died"):
        x.to_global(sbp=B)
    return small.to_global(sbp=B).to_local().tolist()


@pytest.mark.parametrize("run", [processes, by_collectives])
def test_rank_killed_during_a_large_transfer_leaves_the_others_working(run):
    *others, last = run(last_rank_is_killed_while_it_sends, 3)
    assert last.args == (-signal.SIGKILL,)
    assert results(others) == [X.tolist()] * 2


def last_rank_is_killed_while_others_send():
    executor._SLICE_BYTES = 1 << 30  # so rank 1 is in the middle of a message to rank 0
    x = flow.ones(2, 1 << 25, placement=flow.placement("cpu", [2, 1]), sbp=S(0))
    small = split(ranks=[0, 1])
    if is_last():
        Carrier.batch = die_soon
    with pytest.raises(OutOfStepError, match="rank 2: has died"):
        x.to_global(flow.placement.all("cpu"), B)
    return small.to_global(sbp=B).to_local().tolist()


def test_failed_transfer_does_not_block_the_connections_of_living_ranks():
    *others, _ = processes(last_rank_is_killed_while_others_send, 3)
    assert results(others) == [X.tolist()] * 2


def slow_rank_holds_up_a_chain():
    """Rank 0 waits for rank 1, which waits in another exchange for rank 2."""
    first, second = split(ranks=[1, 2]), split(-X, ranks=[0, 1])
    if is_last():
        time.sleep(3)  # longer than any verdict takes
    return (first.to_global(sbp=B).to_local().numel(), second.to_global(sbp=B).to_local().numel())


def test_slow_process_is_no_error():
    assert processes(slow_rank_holds_up_a_chain, 3) == [(0, 48), (48, 48), (48, 0)]


def last_rank_waits_for_a_file(flag):
    x = split()
    os.environ["GLOBALTENSOR_TIMEOUT"] = "0.2"
    if is_last():
        return wait_until(flag.exists)
    try:
        return x.tolist()
    finally:
        flag.touch()


def test_slow_process_is_an_error_after_the_timeout(tmp_path):
    error, _ = processes(partial(last_rank_waits_for_a_file, tmp_path / "flag"))
    text = common_error([error], OutOfStepError)
    assert re.search("0.2 seconds for rank 1.*1: is running.*GLOBALTENSOR_TIMEOUT", text, re.DOTALL)


def freeze_until(flag):
    """Stop this process, as a debugger or a full disk might, until a file appears."""
    code = f"while [ ! -e '{flag}' ]; do sleep 0.05; done; kill -CONT {os.getpid()}"
    with subprocess.Popen(["sh", "-c", code]):
        os.kill(os.getpid(), signal.SIGSTOP)


def send_much_to_a_rank_that_freezes_in_the_exchange(flag):
    frozen = flag.with_name("frozen")
    split().tolist()
    if is_last():
        threading.Timer(0.3, lambda: (frozen.touch(), freeze_until(flag))).start()
        return current_world().share(Intent("share"), None)
    wait_until(frozen.exists)
    time.sleep(0.1)
    os.environ["GLOBALTENSOR_TIMEOUT"] = "0.3"
    try:
        return current_world().share(Intent("share"), bytes(16 << 20))
    finally:
        flag.touch()


def test_frozen_receiver_is_an_error_after_the_timeout(tmp_path):
    error, _ = processes(
        partial(send_much_to_a_rank_that_freezes_in_the_exchange, tmp_path / "flag")
    )
    assert "0.3 seconds for rank 1" in common_error([error], OutOfStepError)


def go_on_beside_a_frozen_rank(flag):
    x = split(ranks=[0, 1])
    if is_last():
        return freeze_until(flag)
    lockstep._INQUIRE_AFTER_S = lockstep._HEAR_OTHERS_S = 0
    for _ in range(50):  # each of these errors is news for every rank
        with pytest.raises(OutOfStepError):
            x.to_global(sbp=S(1) if flow.env.get_rank() else B)
    whole = x.to_global(sbp=B).to_local().tolist()
    flag.touch()
    return whole


def test_frozen_bystander_holds_nobody_up(tmp_path):
    outcomes = processes(partial(go_on_beside_a_frozen_rank, tmp_path / "flag"), 3)
    assert results(outcomes) == [X.tolist(), X.tolist(), None]


def test_slow_simulated_rank_is_an_error_after_the_timeout(monkeypatch):
    monkeypatch.setenv("GLOBALTENSOR_TIMEOUT", "0.2")
    with pytest.raises(OutOfStepError, match=r"Rank 1 has kept the others waiting for 0\.2 sec"):
        flow.simulate(lambda: wait_until(bool) if is_last() else split().tolist())


@pytest.mark.parametrize("text", ["0", "-1", "nan", "1m"])
def test_timeout_must_be_a_positive_number(text, monkeypatch):
    monkeypatch.setenv("GLOBALTENSOR_TIMEOUT", text)
    with pytest.raises(ValueError, match="GLOBALTENSOR_TIMEOUT"):
        simulated(int)


def interrupt_a_waiting_rank(flag):
    x = split()
    if is_last():
        wait_until(flag.exists)
        return x.tolist()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        x.to_global(sbp=B)
    return flag.touch()


def test_ctrl_c_ends_a_wait_and_the_other_rank_hears_of_it(tmp_path):
    interrupted, error = processes(partial(interrupt_a_waiting_rank, tmp_path / "flag"))
    assert interrupted is None
    assert "rank 0: raised KeyboardInterrupt during to_global" in str(error)
