"""A partial sum is summed once, and never read from a total that has ceased to be true."""

import copy

import pytest
import torch
import torch.nn.functional as F
from backends import on_both, results
from layouts import GRID, assert_same, on, on_ranks, sbp_of, spread, traffic
from torch import nn

import globaltensor as flow

B, S0 = flow.sbp.broadcast, flow.sbp.split(0)
WHOLE = torch.arange(-12.0, 12).view(4, 6)
READERS = {
    "an operator": torch.relu,
    "a conversion": lambda x: (
        x.to_global(sbp=[B if s != S0 else s for s in x.sbp]) if hasattr(x, "sbp") else x
    ),
    "a transpose": lambda x: x.t().relu(),
    "a reshaped view": lambda x: x.view(4, 3, 2).relu(),
    "a detached alias": lambda x: x.detach().relu(),
}
LATER_READERS = READERS | {
    "a part": lambda x: x[:, 1:5:2].relu(),
    "an expanded view": lambda x: x[:, None].expand(4, 3, 6).relu(),
    "a linear function": lambda x: (2 * x - x.sum(1, keepdim=True)).relu(),
}


@pytest.mark.parametrize("first", READERS)
@pytest.mark.parametrize(("sbp", "ranks"), [("P", [1, 2, 3]), ("S0,P", GRID)])
@on_ranks(4)
def test_whoever_reads_it_later_sends_nothing(first, sbp, ranks):
    for name, later in LATER_READERS.items():
        x = spread(WHOLE, sbp, ranks)
        with traffic() as sent:
            found = READERS[first](x), later(x)
        assert (len(sent), sbp_of(x)) == (1, sbp), name
        assert_same(found, (READERS[first](WHOLE), later(WHOLE)))


@on_ranks(2)
def test_a_linear_operator_keeps_its_terms_whether_the_total_is_known_or_not():
    x = spread(WHOLE, "P")
    before = (x * 2).to_local()
    x.relu()
    assert sbp_of(x * 2) == "P"
    assert_same((x * 2).to_local(), before)


@pytest.mark.parametrize(("other", "exchange"), [("B", "P->B"), ("S0", "P->S0")])
@on_ranks(2)
def test_backward_uses_the_sum_of_forward(other, exchange):
    x, y = spread(WHOLE, "P"), spread(WHOLE.clone().requires_grad_(), other)
    with traffic() as sent:
        torch.atan2(x, y).sum().backward()
    assert [kind for kind, _, _ in sent] == [exchange]


WRITES = {
    "in place": lambda x: x.mul_(2),
    "through a view": lambda x: x.t().mul_(2),
    "by copy": lambda x: x.copy_(x * 2),
    "through data": lambda x: setattr(x, "data", x * 2),
    "through the piece": lambda x: x.to_local().mul_(2),
    "through NumPy": lambda x: x.to_local().numpy().__imul__(2),
}


@pytest.mark.parametrize("name", WRITES)
@on_ranks(2)
def test_a_write_ends_the_total(name):
    x = spread(WHOLE, "P")
    view = x.t()
    x.relu()
    earlier, twin = x * 3, copy.deepcopy(x)
    WRITES[name](x)
    assert_same([x.relu(), (x * 3).relu()], [2 * WHOLE.relu(), 6 * WHOLE.relu()])
    assert_same([earlier.relu(), twin.relu()], [3 * WHOLE.relu(), WHOLE.relu()])
    assert_same(view.relu(), WHOLE.t().relu() * (1 if name == "through data" else 2))


def written_on_one_rank():
    term = torch.ones(2)
    x = flow.to_global(term, **on("P"))
    with traffic() as sent:
        seen = [x.tolist(), x.tolist()]
        if flow.env.get_rank() == 1:
            term += 10
        seen += [(x * 2).tolist(), x.tolist(), x.tolist()]
    return [first for first, _ in seen], len(sent)


@on_both
def test_a_write_that_only_one_rank_knows_of_is_summed_by_all(run):
    assert results(run(written_on_one_rank)) == [([2, 2, 24, 12, 12], 3)] * 2


@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda x: x.to_local().zero_()])
@on_ranks(2)
def test_a_write_to_the_result_of_a_conversion_leaves_the_terms_their_value(write):
    x = spread(WHOLE, "P")
    write(x.to_global(sbp=B))
    assert_same(x.relu(), WHOLE.relu())


@on_ranks(2)
def test_a_total_may_be_added_to_its_own_transpose():
    x = spread(square := WHOLE[:, :4].contiguous(), "P")
    total = x.to_global(sbp=B)
    assert_same(total.t().add_(x), square.t() + square)


@on_ranks(4)
def test_ranks_with_empty_pieces_or_none_know_of_the_same_totals():
    x, rows = spread(WHOLE[:3], "P")[:, :4], spread(WHOLE[:3, :4], "S0")
    x.relu(), torch.maximum(x, rows)
    assert_same(x.tanh().sum(), WHOLE[:3, :4].tanh().sum())
    local = torch.ones(2, 2)
    matrix, row = (flow.to_global(each, **on("P", [0, 1, 2])) for each in (local, local[0]))
    matrix.tolist(), row.mul_(2)
    assert matrix.tolist() == [[6, 6], [3, 3]]


@on_ranks(2)
def test_terms_too_large_to_watch_are_summed_again(monkeypatch):
    monkeypatch.setattr("globaltensor._state.totals._MOST_BYTES_WATCHED", 4)
    x = flow.to_global(torch.ones(2), **on("P"))
    with traffic() as sent:
        assert x.tolist() == x.tolist() == [2, 2]
    assert len(sent) == 2


@on_ranks(2)
def test_gradients_that_meet_are_summed_once_and_before_the_next_weight():
    def gradients(place):
        x = place(WHOLE / 9, "B")
        first, *branches = (
            nn.Parameter(place(WHOLE.t() @ WHOLE / 99, sbp)) for sbp in ("B", "S1", "S1", "S1")
        )
        hidden = x @ first
        sum(
            y.sin().sum(0).sum().tanh() for y in [*(hidden @ w for w in branches), hidden]
        ).backward()
        return [w.grad for w in (first, *branches)]

    with traffic() as sent:
        found = gradients(spread)
    assert [shape for kind, shape, _ in sent if shape and kind != "B->B"] == [(4, 6)]
    assert_same(found, gradients(lambda x, sbp: x.clone()), rtol=1e-3, atol=1e-3)


@on_ranks(2)
def test_under_autocast_split_layers_share_one_narrow_sum_and_see_a_write():
    weights = [nn.Parameter(spread(torch.ones(4, 6), "S0")) for _ in range(3)]
    x = spread(torch.ones(1, 2, 6, requires_grad=True), "B").relu() * 1
    with flow.record() as graph, torch.autocast("cpu"):
        sum(F.linear(x, weight) for weight in weights).sum().backward()
        later = F.linear(x.mul_(2), weights[0])
    assert [(t.source.dtype, t.source.shape) for t in graph.transfers] == [
        (torch.bfloat16, (1, 2, 6))
    ]
    assert_same(later, torch.full((1, 2, 4), 12, dtype=torch.bfloat16))


@on_ranks(2)
def test_a_checkpointed_layer_has_the_same_layouts_when_it_runs_again():
    weight, bias = (nn.Parameter(spread(*pair)) for pair in [(WHOLE, "S1"), (WHOLE[:, 0], "B")])
    seen = []

    def layer(x):
        seen.append(sbp_of(y := F.linear(x, weight, bias)))
        return y.sin()

    x = spread(torch.ones(2, 3, 6), "S2")
    torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert seen == ["B", "B"]
