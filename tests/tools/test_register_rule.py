"""``register_rule`` takes a right rule at once, and never lets a wrong one give a value."""

import pytest
import torch
from backends import on_both, results
from layouts import assert_same, on_ranks, sbp_of, spread

import globaltensor as flow

pytestmark = pytest.mark.usefixtures("own_registry")
X = torch.randn(5, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@torch.library.custom_op("rule_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, *, shift: float = 0.0) -> torch.Tensor:
    return x @ weight + shift


@torch.library.custom_op("rule_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x.sum(-1)


@torch.library.custom_op("rule_tests::shapeless", mutates_args=())
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("rule_tests::drop", mutates_args=())
def drop(x: torch.Tensor, p: float) -> torch.Tensor:
    return x * (torch.rand_like(x) >= p)


drop.register_fake(lambda x, p: torch.empty_like(x))
project.register_fake(lambda x, weight, shift=0.0: x @ weight)


def run_recorded(function, *args, **kwargs):
    with flow.record() as graph:
        result = function(*args, **kwargs)
    return result, graph.bytes


def before_and_after():
    x = spread(X, "S0")
    _, before = run_recorded(torch.cummax, x, 1)
    flow.register_rule(torch.cummax, "r_->r_", example=(X, 1))
    result, after = run_recorded(torch.cummax, x, 1)
    assert (before, after, list(map(sbp_of, result))) == (X.nbytes, 0, ["S0", "S0"])
    assert_same(result, X.cummax(1))


@on_both
def test_it_takes_effect_for_a_call_that_is_cached(run):
    results(run(before_and_after))


@pytest.mark.parametrize(
    "op",
    [
        project,
        torch.ops.rule_tests.project,
        torch.ops.rule_tests.project.default,
        "rule_tests::project",
    ],
    ids=lambda op: type(op).__name__,
)
def test_an_operator_of_ones_own(op, capsys):
    flow.register_rule(op, "mk,kn->mn", linear="x weight", example=(X, X.t()))
    flow.signatures(op)
    assert "  S1, S0 -> P\n" in capsys.readouterr().out

    def program():
        for first, second, due in [("S0", "B", "S0"), ("S1", "S0", "P"), ("B", "P", "P")]:
            result, sent = run_recorded(project, spread(X, first), spread(X.t(), second))
            assert (sbp_of(result), sent) == (due, 0)
            assert_same(result, X @ X.t())

    flow.simulate(program, 3)


@on_ranks(2)
def test_a_call_for_which_the_rule_is_wrong_falls_back():
    flow.register_rule(torch.cummax, "..._->..._", example=(X, 1))
    flow.register_rule(project, "mk,kn->mn", example=(X, X.t()))
    cube = X.view(5, 2, 3)
    for whole, sbp, dim, stays in [
        (X, "S0", 0, 0),
        (X, "S0", -1, 1),
        (cube, "S1", 1, 0),
        (cube, "S1", 2, 1),
    ]:
        result, sent = run_recorded(torch.cummax, spread(whole, sbp), dim)
        assert_same(result, whole.cummax(dim))
        assert (sent == 0) == stays
    assert_same(project(spread(X, "S1"), spread(X.t(), "S0"), shift=1.0), X @ X.t() + 1)


@on_ranks(2)
def test_a_shift_that_a_short_trial_would_not_show():
    flow.register_rule(torch.roll, "r_->r_", example=(X, [1], [1]))
    whole = torch.arange(400.0).view(200, 2)
    assert_same(spread(whole, "S0").roll(84, 0), whole.roll(84, 0))


@on_ranks(2)
def test_trying_a_later_call_uses_up_no_random_numbers():
    flow.register_rule(drop, "ab->ab", example=(X, 0.0))
    results = []
    for x in spread(X, "S0"), X:
        torch.manual_seed(0)
        results.append(drop(x, 0.5))
    assert_same(*results)


@on_ranks(2)
def test_rules_for_different_calls_add_up():
    flow.register_rule(torch.cummax, "r_->r_", example=(X, 1))
    flow.register_rule(torch.cummax, "_c->_c", example=(X, 0))
    with flow.strict():
        assert_same(spread(X, "S0").cummax(1), X.cummax(1))
        assert_same(spread(X, "S1").cummax(0), X.cummax(0))


@on_ranks(2)
def test_an_operator_that_writes():
    example = torch.zeros(5, dtype=torch.float64), X
    with pytest.raises(ValueError, match="B, S1 ->"):
        flow.register_rule(accumulate, "r,rc->", example=example)
    flow.register_rule(accumulate, "r,r_->", example=example)
    total = spread(example[0], "S0")
    assert run_recorded(accumulate, total, spread(X, "S0")) == (None, 0)
    assert_same(total, X.sum(1))


@pytest.mark.parametrize(
    ("op", "equation", "linear", "example", "text"),
    [
        (torch.cummax, "rc->rc", "", (X, 1), "signature S1 -> S1, S1 "),
        (torch.cummax, "rc->rc", "", (torch.ones(4, 4), 1), "signature S1 -> S1, S1 "),
        (torch.cummax, "r_->_r", "", (X, 1), "signature S0 -> S1, S1 splits differ in size"),
        (torch.cummax, "r_->_r", "", (X[:, :5], 1), "signature S0 -> S1, S1 .* shapes"),
        (torch.relu, "...->...", "self", (torch.ones(4, 4),), "signature P -> P "),
        (torch.clamp_max, "...->...", "self", (torch.ones(4), 10.0), "signature P -> P "),
        (project, "mk,kn->mn", "", (X, X.t(), {"shift": 1e-3}), "signature S1, S0 -> P "),
        (project, "mk,kn->mn", "x+weight", (X, X.t()), "signature P, P -> P "),
        (project, "mk,_n->mn", "", (X, X.t()), "signature S1, B -> P .* raises"),
        (project, "mk,kn->mn", "self", (X, X.t()), "'self' is none of its tensor arguments"),
        (project, "mk,kn,n->mn", "", (X, X.t()), "too many terms"),
        (project, "k,kn->n", "", (X, X.t()), "dimensions of the example"),
        (project, "mk;kn->mn", "", (X, X.t()), "malformed"),
        (project, "mk,kn->mn", "", (X[:1], X.t()), "too small"),
        (project, "mk,kn->mn", "", (X, X), "does not run"),
        (shapeless, "...->...", "", (X,), "register_fake"),
        (torch.bernoulli, "...->...", "", (X.sigmoid(),), "random"),
        (torch.tril, "ab->ab", "", (X, 10), "signature S0 -> S0 "),
        (torch.softmax, "r_->r_", "", (X, 1), "made of other operators"),
        (torch.kron, "...->...", "", (X, X), "made of other operators"),
        ("no_such", "...->...", "", (X,), "no operator named"),
    ],
)
def test_a_wrong_rule_is_refused_and_changes_nothing(op, equation, linear, example, text, capsys):
    def tables():
        for each in (torch.cummax, torch.relu, torch.clamp_max, project):
            flow.signatures(each)
        return capsys.readouterr().out

    before = tables()
    with pytest.raises(ValueError, match=text):
        flow.register_rule(op, equation, linear=linear, example=example)
    assert tables() == before


@pytest.mark.parametrize(
    ("op", "equation", "example"),
    [
        (lambda x: x, "a->a", (X,)),
        (3, "a->a", (X,)),
        (torch.relu, None, (X,)),
        (torch.relu, "ab->ab", X),
        (torch.relu, "ab->ab", ()),
    ],
)
def test_arguments_of_the_wrong_type(op, equation, example):
    with pytest.raises(TypeError, match=r"operator|text"):
        flow.register_rule(op, equation, example=example)


def test_checking_leaves_the_example_and_the_random_numbers_alone():
    total, state = torch.zeros(5, dtype=torch.float64), torch.get_rng_state()
    flow.register_rule(accumulate, "r,r_->", example=(total, X))
    assert not total.any()
    assert torch.equal(state, torch.get_rng_state())
