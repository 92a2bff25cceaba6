"""Which signature an operator takes, when the operands fit one and when they do not."""

import numpy as np
import pytest
import torch
from layouts import GRID, assert_same, on_ranks, sbp_of, spread, traffic

import globaltensor as flow
from globaltensor._boxing import cells
from globaltensor._rules import choice
from globaltensor._rules.notation import Signature
from globaltensor._values.layout import Layout
from globaltensor._values.spec import contiguous_spec


@on_ranks(4)
def test_each_axis_of_a_grid_gets_its_own_signature():
    a, b = torch.arange(30.0).view(5, 6), torch.arange(18.0).view(6, 3)
    x, w = spread(a, "S0,S1", GRID), spread(b, "B,S0", GRID)
    with traffic() as sent:
        y = x @ w
    assert (sbp_of(y), sent) == ("S0,P", [])
    assert_same(y, a @ b)


@on_ranks(2)
def test_an_activation_moves_rather_than_a_smaller_weight():
    x, w = spread(torch.ones(64, 4), "S0"), torch.nn.Parameter(spread(torch.ones(2, 4), "S0"))
    with traffic() as sent:
        x @ w.t()
    assert sent == [("S0->B", (64, 4), False)]


@pytest.mark.parametrize("copy", [torch.clone, torch.Tensor.half])
@on_ranks(2)
def test_a_copy_of_a_weight_stays_as_the_weight_does(copy):
    x, w = spread(torch.ones(64, 4), "S0"), torch.nn.Parameter(spread(torch.ones(4, 2), "S1"))
    with traffic() as sent:
        copy(x) @ copy(w)
    assert sent == [("S0->B", (64, 4), False)]


@on_ranks(2)
def test_the_operand_with_narrower_items_moves():
    wide, narrow = spread(torch.ones(4, 4), "S0"), spread(torch.ones(4, 4).half(), "S1")
    assert (sbp_of(wide + narrow), sbp_of(wide.half() + narrow.float())) == ("S0", "S1")


@on_ranks(2)
def test_the_target_of_a_write_stays_though_it_is_smaller():
    target, other = spread(torch.ones(4, 4).half(), "S0"), spread(torch.ones(4, 4), "S1")
    with traffic() as sent:
        target += other
    assert sent == [("S1->S0", (4, 4), False)]


@on_ranks(2)
def test_among_free_signatures_the_one_that_changes_fewest_operands_wins():
    x = spread(torch.ones(0, 4), "S1")
    assert sbp_of(x + x) == "S1"


@on_ranks(2)
def test_a_partial_branch_is_reduced_where_it_meets_a_whole_one():
    residual, branch = spread(torch.ones(4), "B"), spread(torch.ones(4), "P")
    with traffic() as sent:
        y = residual + branch
    assert (sbp_of(y), sent) == ("B", [("P->B", (4,), False)])


@pytest.mark.parametrize("divisor", [0, 0.0, float("inf"), torch.tensor([0.0, 2.0])])
@on_ranks(2)
def test_a_partial_sum_is_added_up_before_a_division_that_is_not_linear(divisor):
    whole = torch.tensor([3.0, -5.0])
    ours = spread(divisor, "B") if isinstance(divisor, torch.Tensor) else divisor
    assert sbp_of(spread(whole, "P") / 4.0) == "P"
    assert_same(spread(whole, "P") / ours, whole / divisor)


@on_ranks(4)
def test_a_weight_stays_though_splitting_it_would_be_free_on_its_own_axis():
    """From (B, S0) to (S0, S0), the second axis cuts in other places, so data would move."""
    x = spread(torch.ones(8, 8), "S0,B", GRID)
    w = torch.nn.Parameter(spread(torch.ones(8, 8), "B,S0", GRID))
    with traffic() as sent:
        y = x + w
    assert (sbp_of(y), [is_weight for *_, is_weight in sent]) == ("B,S0", [False])


@on_ranks(4)
def test_axes_share_a_signature_only_as_far_as_the_pieces_line_up():
    whole = torch.arange(24.0).view(2, 12)
    y = spread(whole, "S1,S1", GRID).view(2, 6, 2)
    assert sbp_of(y) == "S1,B"
    assert_same(y, whole.view(2, 6, 2))


def test_the_work_of_choosing_grows_with_the_axes_and_not_with_their_combinations(monkeypatch):
    prices, price = [], choice.price
    monkeypatch.setattr(choice, "price", lambda *args: prices.append(args) or price(*args))
    monkeypatch.setattr(cells, "_tiles", None)  # no schedule may be made
    grid = flow.placement("cpu", np.arange(2**10).reshape([2] * 10))
    rows, columns = flow.sbp.split(0), flow.sbp.split(1)
    inputs = [
        contiguous_spec(Layout(grid, (sbp,) * 10), (1024, 1024), torch.float32)
        for sbp in (rows, columns)
    ]
    signatures = [Signature((sbp, sbp), (sbp,)) for sbp in (flow.sbp.broadcast, rows, columns)]
    assert choice.choose(signatures, inputs, written=[]) == [signatures[1]] * 10
    assert len(prices) == 2 * 10 * len(signatures)
