"""flow.comm against plain torch, on both backends and on both ways of moving data."""

import re
from functools import partial

import pytest
import torch
from backends import by_collectives, common_error, processes, results, simulated
from torch.testing import assert_close

import globaltensor as flow
from globaltensor import OutOfStepError, comm


def data(rank, *shape):
    return torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(rank))


def call_each(shape):
    rank, size = flow.env.get_rank(), flow.env.get_world_size()
    last, lists = size - 1, torch.stack([data(at, size, *shape) for at in range(size)])
    singles, blank, blanks = lists[:, 0], partial(data, 9, *shape), partial(data, 9, size, *shape)
    comm.all_reduce(x := singles[rank].clone())
    assert_close(x, singles.sum(0))
    comm.reduce(x := singles[rank].clone(), last)
    assert_close(x, singles.sum(0) if rank == last else singles[rank])
    comm.broadcast(x := singles[rank].clone(), last)
    assert_close(x, singles[last])
    comm.all_gather(list(out := blanks()), singles[rank])
    assert_close(out, singles)
    comm.all_gather_into_tensor(out := blanks(), singles[rank])
    assert_close(out, singles)
    comm.gather(singles[rank], list(out := blanks()), dst=last)
    assert_close(out, singles if rank == last else blanks())
    comm.scatter(x := blank(), list(singles) if rank == last else None, src=last)
    assert_close(x, singles[rank])
    comm.reduce_scatter(x := blank(), list(lists[rank]))
    assert_close(x, lists.sum(0)[rank])
    comm.all_to_all(list(out := blanks()), list(lists[rank]))
    assert_close(out, lists[:, rank])
    if shape:
        comm.all_gather_into_tensor(out := blanks().flatten(0, 1), singles[rank])
        assert_close(out, singles.flatten(0, 1))
        comm.reduce_scatter_tensor(x := blank(), lists[rank].flatten(0, 1))
        assert_close(x, lists.sum(0)[rank])
    comm.barrier()
    if rank == last > 0:
        comm.send(singles[rank].double(), 0)
        comm.send(singles[rank], 0, send_meta=False)
    elif rank == 0 < last:
        assert_close(x := comm.recv(last), singles[last].double())
        assert x.is_local
        out = blank()
        assert comm.recv(last, shape, torch.int64, "cpu", out=out) is out
        assert_close(out, singles[last])


def call_each_with_every_shape():
    for shape in (), (0, 2), (2, 3), (150, 101):
        call_each(shape)


@pytest.mark.parametrize("run", [simulated, processes, by_collectives])
def test_calls_match_plain_torch(run):
    results(run(call_each_with_every_shape, 3))


def test_a_rank_that_nothing_launched_can_make_them_too():
    call_each_with_every_shape()


def test_strided_tensors_and_parameters_are_written_in_place():
    def program():
        grid, weight = torch.ones(2, 2), torch.nn.Parameter(torch.ones(2))
        comm.all_reduce(grid[:, 0])
        comm.all_reduce(weight)
        return grid.tolist(), weight.tolist(), weight.is_leaf

    assert flow.simulate(program) == [([[2, 1], [2, 1]], [2, 2], True)] * 2


def ones(*shape):
    return torch.ones(shape)


def everywhere():
    return flow.ones(2, placement=flow.placement.all("cpu"), sbp=flow.sbp.broadcast)


MISTAKES = [
    (
        lambda r: comm.barrier() if r else comm.all_reduce(ones(2)),
        OutOfStepError,
        "reduce.*barrier",
    ),
    (lambda r: comm.all_reduce(ones(0, 2 + r)), OutOfStepError, r"\[0, 2\].*\[0, 3\].*test_comm"),
    (lambda r: comm.all_reduce(ones(2).int() if r else ones(2)), OutOfStepError, "float32.*int32"),
    (lambda r: comm.broadcast(ones(2), r), OutOfStepError, "src=0.*src=1"),
    (lambda r: comm.send(ones(2), 1 - r), OutOfStepError, "0 to rank 1.*1 to rank 0"),
    (
        lambda r: comm.recv(0, [3]) if r else comm.send(ones(2), 1),
        OutOfStepError,
        r"\(2,\).*\(3,\)",
    ),
    (lambda r: comm.recv(0) if r else comm.send([1], 1), TypeError, "rank 0: input must hold"),
    (lambda r: comm.gather(ones(2)), TypeError, "rank 0: gather_list must be a list"),
    (lambda r: comm.all_gather([ones(2)] * (2 + r), ones(2)), ValueError, "1: .* 2 ranks, not 3"),
    (lambda r: comm.reduce_scatter_tensor(ones(2), ones(3)), ValueError, r"not float32\[3\]"),
    (lambda r: comm.reduce(ones(2), 2), ValueError, "dst must be a rank from 0 to 1"),
    (lambda r: comm.all_reduce(everywhere()), RuntimeError, "needs local tensors"),
]


def make_each_mistake():
    errors = []
    for mistake, kind, _ in MISTAKES:
        with pytest.raises(kind) as caught:
            mistake(flow.env.get_rank())
        errors.append(caught.value)
    return errors


@pytest.mark.parametrize("run", [simulated, processes])
def test_mistakes_raise_the_same_error_on_both_ranks(run):
    by_mistake = zip(*results(run(make_each_mistake)), strict=True)
    for (_, kind, pattern), errors in zip(MISTAKES, by_mistake, strict=True):
        assert re.search(pattern, text := common_error(errors, kind), re.DOTALL), text


def test_record_lists_the_calls():
    def program():
        rank = flow.env.get_rank()
        with flow.record() as graph:
            comm.all_reduce(ones(4))
            comm.gather(ones(4), [ones(4)] * 3)
            if rank < 2:
                comm.recv(0) if rank else comm.send(ones(4), 1)
        return [(x.kind, x.cause, x.bytes) for x in graph.transfers]

    shared = [("all-reduce", "comm.all_reduce", 64), ("gather", "comm.gather", 32)]
    own = [("send", "comm.send", 16)], [("recv", "comm.recv", 0)], []
    assert flow.simulate(program, 3) == [shared + each for each in own]
