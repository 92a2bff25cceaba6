"""``local_map`` gives the values and gradients of its function on whole tensors."""

from functools import partial

import pytest
import torch
from backends import common_error, on_both, results, simulated
from layouts import GRID, assert_same, on, on_ranks, sbp_of, spread

import globaltensor as flow

S0, S1, B, P = flow.sbp.split(0), flow.sbp.split(1), flow.sbp.broadcast, flow.sbp.partial_sum
# A function, its in_sbp and out_sbp, the layout that its arguments come in, and their ranks.
CASES = {
    "rows": (lambda x, w: (x @ w).sin(), [S0, B], S0, "S1", [0, 1, 2]),
    "columns": (lambda x, w: x @ w, [B, S1], [S1], "P", [3, 1]),
    "inner": (lambda x, w: x @ w, [S1, S0], P, "S0", [0, 1, 2, 3]),
    "copies": (lambda x, w: (x @ w).cos(), [B, B], B, "S0", [2, 1]),
    "terms": (lambda x, w: x @ w, [P, B], P, "B", [0, 1]),
    "grid": (lambda x, w: x @ w, [[S0, S1], [B, S0]], [S0, P], "B,S1", GRID),
    "several": (lambda x, w: (x * 2, w.exp(), x.argmax(1)), [S0, B], [S0, B, S0], "B", [1, 2]),
}


def compare(name):
    function, in_sbp, out_sbp, given, ranks = CASES[name]
    torch.manual_seed(0)
    wholes = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in [(5, 3), (3, 4)]]

    def outcome(function, inputs):
        made = function(*inputs)
        made = list(made) if isinstance(made, tuple) else [made]
        loss = sum(y.sin().sum() for y in made if y.requires_grad)
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return [*made, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), inputs)]

    ours = [spread(whole, given, ranks) for whole in wholes]
    assert_same(outcome(flow.local_map(function, in_sbp, out_sbp), ours), outcome(function, wholes))


@on_both
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(run, name):
    results(run(partial(compare, name), 4))


@on_ranks(2)
def test_only_the_arguments_are_sent_and_strict_allows_that():
    x = spread(torch.ones(4, 2), "S0")
    with flow.record() as graph, flow.strict():
        y = flow.local_map(torch.neg, [B], B)(x)
    assert [(each.cause, each.bytes) for each in graph.transfers] == [("local_map", 32)]
    assert sbp_of(y) == "B"


@on_ranks(2)
def test_other_arguments_pass_and_global_mode_rests():
    def scale(factor, piece, *, shift):
        assert not getattr(torch.ones(1), "is_global", False)
        return piece * factor + shift

    with flow.global_mode(flow.placement.all("cpu")):
        y = flow.local_map(scale, [None, S0], S0)(3, torch.ones(3), shift=1)
    assert y.tolist() == [4, 4, 4]


@on_ranks(2)
def test_a_result_never_shares_memory_with_an_argument():
    x = spread(torch.ones(2), "S0")
    flow.local_map(lambda piece: piece, [S0], S0)(x).zero_()
    assert x.tolist() == [1, 1]


@on_ranks(2)
def test_a_write_that_inference_mode_hides_does_not_reach_the_argument():
    with torch.inference_mode():
        x = spread(torch.ones(2), "S0")
        y = flow.local_map(lambda piece: piece.mul_(2), [S0], S0)(x)
    assert (x.tolist(), y.tolist()) == ([1, 1], [2, 2])


@on_ranks(3)
def test_an_argument_that_no_used_result_depends_on_gets_no_gradient():
    x, y, z = (flow.ones(2, requires_grad=True, **on("S0", [0, 1])) for _ in range(3))
    flow.local_map(lambda a, b, c: (a * 2, b * 3), [S0] * 3, [S0] * 2)(x, y, z)[0].sum().backward()
    assert (x.grad.tolist(), y.grad, z.grad) == ([2, 2], None, None)


@on_ranks(2)
def test_a_global_gradient_for_a_piece_is_refused():
    def hooked(piece):
        result = piece * 2
        result.register_hook(lambda grad: grad * torch.ones(grad.shape))
        return result

    with flow.global_mode(flow.placement.all("cpu")):
        y = flow.local_map(hooked, [S0], S0)(torch.ones(2, requires_grad=True))
        with pytest.raises(RuntimeError, match="must be local"):
            y.sum().backward()


@on_ranks(2)
def test_a_rank_that_ignores_its_piece_still_takes_part_in_backward():
    x = flow.ones(2, 2, requires_grad=True, **on("S1"))
    first_only = flow.local_map(lambda a: torch.zeros(1, 2) if flow.env.get_rank() else a, [S0], S0)
    first_only(x).sum().backward()
    assert x.grad.tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize(("out_sbp", "is_right"), [(S0, True), (P, False)])
@on_ranks(2)
def test_check_compares_with_the_function_on_whole_tensors(out_sbp, is_right):
    def model(x):
        return flow.local_map(lambda a: a.square(), [S0], out_sbp)(x).sum(0).sin().sum()

    def wrong(x):
        return flow.local_map(lambda a: a.mean(0), [S0], out_sbp)(x)

    x = spread(torch.arange(8.0).view(4, 2).requires_grad_(), "S0")
    assert bool(flow.check(model if is_right else wrong, x).ok) == is_right


@pytest.mark.parametrize(
    ("function", "in_sbp", "out_sbp", "error", "text"),
    [
        (torch.neg, [S0, S0], S0, TypeError, "one entry of in_sbp for each"),
        (torch.neg, [None], S0, TypeError, "at least one"),
        (torch.neg, [flow.sbp.split(2)], S0, ValueError, "out of range"),
        (torch.neg, ["S0"], S0, TypeError, "sbp must be"),
        (torch.neg, [S0], [S0, S0], ValueError, "out_sbp is wrong: sbp needs one entry"),
        (lambda a: (a, a), [S0], S0, ValueError, "returned 2 tensor"),
        (lambda a: a.to("meta"), [S0], S0, ValueError, "has no data"),
        (lambda a: 3, [S0], S0, TypeError, "must return a local tensor"),
        (lambda a: a.add_(1), [S0], S0, RuntimeError, "must not write"),
        (lambda a: a.sum(), [S0], B, ValueError, "broadcast copies differ"),
        (lambda a: a[a > 0], [S0], S0, ValueError, "local_map to S0 .* balanced"),
    ],
)
@on_ranks(2)
def test_every_rank_gets_the_error_and_can_go_on(function, in_sbp, out_sbp, error, text):
    x = spread(torch.arange(4.0), "S0")
    with pytest.raises(error, match=text):
        flow.local_map(function, in_sbp, out_sbp)(x)
    assert x.shape == (len(x.tolist()),)


def test_an_error_on_one_rank_reaches_the_others():
    def program():
        x = spread(torch.ones(2), "S0", [0, 1])
        flow.local_map(lambda a: a * (1 / flow.env.get_rank()), [S0], S0)(x)

    own, *others = simulated(program, 3)
    assert isinstance(own, ZeroDivisionError)
    assert "rank 0: ZeroDivisionError" in common_error(others, RuntimeError)
