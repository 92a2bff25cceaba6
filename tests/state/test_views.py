"""Views that need boxing copy only what they show, and long chains of views stay cheap."""

import gc
import weakref

import pytest
import torch
from layouts import GRID, assert_same, on_ranks, sbp_of, spread

import globaltensor as flow
from globaltensor._tensor.view_chains import LONGEST_CHAIN

ROWS = torch.arange(35.0).view(7, 5)


@on_ranks(2)
def test_reading_every_row_sends_and_keeps_the_tensor_once():
    x = spread(ROWS, "S0")
    with flow.record() as graph:
        rows = [x[at] for at in range(7)]
    assert graph.bytes == ROWS.nbytes
    assert sum(row.to_local().untyped_storage().nbytes() for row in rows) == ROWS.nbytes
    assert_same(rows, list(ROWS))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[-2],
        lambda x: x[2:5],
        lambda x: x[1::3],
        lambda x: x[5:2],
        lambda x: x[-100:3, 1:],
        lambda x: x.t()[3, 4:],
        lambda x: x[1:][2:4][1],
    ],
)
@pytest.mark.parametrize(
    ("sbp", "ranks"), [("S0", [3, 0, 1]), ("S1", [1, 2]), ("S0,S0", GRID), ("P,S0", GRID)]
)
@on_ranks(4)
def test_a_window_and_its_base_are_one_memory(view, sbp, ranks):
    def program(x):
        part, other = view(x), x[3]
        part.mul_(2).add_(1)
        seen = other.clone()
        x.neg_()
        return x, part, other, seen

    assert_same(program(spread(ROWS, sbp, ranks)), program(ROWS.clone()))


@on_ranks(2)
def test_a_write_to_the_base_refreshes_only_the_window():
    x = spread(ROWS, "S0")
    row = x[6]
    x += 1
    with flow.record() as graph:
        row.sin(), row.cos()
    assert [(each.cause, each.bytes) for each in graph.transfers] == [("refresh of a view", 20)]


@on_ranks(2)
def test_a_view_that_was_written_needs_no_refresh():
    row = spread(ROWS, "S0")[6]
    with flow.record() as graph:
        row.add_(1).sin()
    assert graph.transfers == []


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda x: x[:1].expand(3, 5).copy_(x[:3]), "elements share memory"),
        (lambda x: x.as_strided((40,), (1,)), "within the elements"),
        (lambda x: x[:, :1].expand(7, 5)[2:4].add_(1), "expanded or overlapping"),
    ],
)
@on_ranks(2)
def test_memory_that_overlaps_or_is_missing_is_refused(write, words):
    x = spread(ROWS, "S0")
    with pytest.raises(RuntimeError, match=words):
        write(x)
    assert_same(x, ROWS)


@on_ranks(2)
def test_a_gradient_that_arrives_as_a_view_owns_its_memory():
    leaf, seed = spread(ROWS[:2].clone().requires_grad_(), "B"), spread(ROWS, "S0")
    torch.cat([leaf, spread(ROWS[2:], "B")]).backward(seed)
    seed.zero_()
    assert_same(leaf.grad, ROWS[:2])


LINKS = [lambda x: x[:, 1:], lambda x: x.t().t()[:, :-1], lambda x: x.split(x.shape[1] - 1, 1)[0]]
WIDE = torch.arange(3.0 * 4 * LONGEST_CHAIN).view(3, -1)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("requires_grad", [False, True])
@on_ranks(2)
def test_a_chain_of_views_lets_go_of_its_early_links(link, requires_grad):
    x, states = spread(WIDE, "B").requires_grad_(requires_grad), []
    for _ in range(3 * LONGEST_CHAIN):
        x = link(x)
        states.append(weakref.ref(x._state))
    gc.collect()
    assert sum(state() is not None for state in states) <= LONGEST_CHAIN


@pytest.mark.parametrize("written", ["nothing", "base", "view"])
@pytest.mark.parametrize("sbp", ["S0", "S1", "P"])
@on_ranks(2)
def test_a_long_chain_has_the_values_and_gradients_of_torch(sbp, written):
    def program(leaf):
        view = base = leaf * 1
        for at in range(2 * LONGEST_CHAIN + 5):
            view = LINKS[at % 2](view)
            first = view if at == 0 else first  # noqa: F821
        if written != "nothing":
            {"base": base, "view": view}[written].mul_(3)
        inputs = [leaf] + [first] * (written == "nothing")
        return [view, base, *torch.autograd.grad((view * view).sum() + base.sum(), inputs)]

    leaf = WIDE.clone().requires_grad_()
    assert_same(program(spread(leaf, sbp)), program(leaf))


@on_ranks(2)
def test_a_long_chain_keeps_its_layout_and_sends_nothing():
    x = spread(WIDE, "S0")
    with flow.strict():
        for _ in range(2 * LONGEST_CHAIN):
            x = x[:, 1:]
    assert sbp_of(x) == "S0"


@on_ranks(2)
def test_a_long_chain_from_an_expanded_view_has_the_gradient_of_torch():
    def program(leaf):
        base = leaf * 1
        view = base[:1].expand(3, -1)
        for _ in range(LONGEST_CHAIN + 5):
            view = view[:, 1:]
        base.mul_(3)
        return torch.autograd.grad((view * view.detach().cumsum(0)).sum(), leaf)

    leaf = WIDE.clone().requires_grad_()
    assert_same(program(spread(leaf, "B")), program(leaf))


@on_ranks(2)
def test_a_view_may_be_written_at_any_depth_exactly_if_torch_allows_it():
    base = spread(WIDE.clone().requires_grad_(), "S0") * 1
    allowed, refused = base[:, 1:], base.chunk(2, 1)[0]
    for _ in range(LONGEST_CHAIN + 5):
        allowed, refused = allowed[:, 1:], refused[:, 1:]
    with pytest.raises(RuntimeError, match="returns multiple views"):
        refused.mul_(2)
    allowed.mul_(2)
