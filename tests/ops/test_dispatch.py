"""The cache of steps serves the right step, and fingerprints tell different work apart."""

import pytest
import torch
import torch.nn.functional as F
from backends import common_error, simulated
from layouts import assert_same, on_ranks, sbp_of, spread

import globaltensor as flow
from globaltensor._ops import dispatch

X = torch.arange(9.0).view(3, 3)


@pytest.mark.parametrize("function", [torch.add, torch.matmul, lambda x, y: x.clone().mul_(y)])
@on_ranks(2)
def test_ranks_agree_though_only_one_records_or_needs_a_gradient(function):
    x, y = spread(X, "S0"), spread(X.t(), "B")
    if flow.env.get_rank():
        with flow.record():
            result = function(x, y)
    else:
        result = function(x.requires_grad_(), y)
    assert_same(result, function(X, X.t()))


@pytest.mark.usefixtures("own_registry")
def test_record_watches_the_step_and_the_closure_that_run_unwatched():
    def program():
        x = spread(X, "S0")
        x.relu()
        before = {key: dict(cached.closures) for key, cached in dispatch._cache.items()}
        with flow.record() as graph:
            x.relu()
        assert [op.name for op in graph.ops] == ["relu"]
        assert {key: cached.closures for key, cached in dispatch._cache.items()} == before

    flow.simulate(program)


@pytest.mark.usefixtures("own_registry")
@on_ranks(1)
def test_the_cache_is_bounded_and_a_changing_step_size_needs_one_entry(monkeypatch):
    x = spread(X, "S0")
    dispatch._cache.clear()
    for size in range(1, 20):
        x.add_(x, alpha=1 / size)
    assert len(dispatch._cache) == 1
    monkeypatch.setattr(dispatch, "_MOST_STEPS", 5)
    assert_same([x.new_ones(size) for size in range(20)], [torch.ones(size) for size in range(20)])
    assert len(dispatch._cache) == 5


@on_ranks(2)
def test_numbers_that_are_equal_but_of_another_type_get_their_own_steps():
    whole = torch.tensor([True, False])
    x = spread(whole, "S0")
    assert_same([x * n for n in (True, 1, 1.0, 1j)], [whole * n for n in (True, 1, 1.0, 1j)])
    torch.set_default_dtype(torch.float64)
    assert_same(x * 1.0, whole * 1.0)


@pytest.mark.parametrize(
    "calls",
    [
        lambda x: [x.var(1, correction=True), x.var(1, keepdim=True)],
        lambda x: [F.avg_pool2d(x[None], [2], [1, 2]), F.avg_pool2d(x[None], [2, 1], [2])],
        lambda x: [x.long() * torch.tensor(2), x.long() * torch.tensor(2.5)],
    ],
)
@on_ranks(2)
def test_calls_that_differ_little_get_their_own_steps(calls):
    assert_same(calls(spread(X, "S0")), calls(X))


def test_a_step_is_not_reused_in_a_world_of_another_size():
    def program():
        x = spread(X, "S0", [0, 1])
        with flow.record() as graph:
            x.nonzero()
        return [len(each.placement.ranks) for op in graph.ops for each in op.inputs]

    assert [flow.simulate(program, size)[0] for size in (2, 3)] == [[2], [3]]


@on_ranks(2)
def test_a_number_that_fails_does_not_change_the_layout_for_others():
    x = spread(torch.arange(23, dtype=torch.int32), "S0")
    with pytest.raises(RuntimeError, match="overflow"):
        x.masked_fill(x > 3, 1e30)
    assert sbp_of(x.masked_fill(x > 3, 2.0)) == "S0"


@on_ranks(3)
def test_an_idle_rank_follows_lazy_conjugation():
    whole = torch.tensor([1j, 2j])
    z = spread(whole, "S0")
    assert_same([z.conj() * z, z.conj().imag + z.real], [whole.conj() * whole, -whole.imag])


@pytest.mark.parametrize(
    "by_rank",
    [
        lambda x, rank: x + rank,
        lambda x, rank: x * (rank - 2.0),
        lambda x, rank: x * torch.tensor(rank),
        lambda x, rank: x.sin() if rank else x.cos(),
        lambda x, rank: x.sort(1)[0] if rank else x.sort(1, True)[0],
        lambda x, rank: x.unbind(1)[rank],
        lambda x, rank: [x.t(), x.mul_(2) if rank else x][0],
        lambda x, rank: [x, x[:, 0].copy_(x[:, 1 + rank])][0],
        lambda x, rank: [torch.rand_like(x), torch.rand_like(x)][rank],
    ],
)
def test_different_work_has_different_fingerprints(by_rank):
    def program():
        by_rank(spread(X, "S0"), flow.env.get_rank()).tolist()

    assert "the tensors do not" in common_error(simulated(program), flow.OutOfStepError)
