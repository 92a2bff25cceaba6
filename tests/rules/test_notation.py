"""Equations and claims of linearity are parsed, and a malformed one raises."""

import pytest
import torch
from layouts import assert_same, on_ranks, sbp_of, spread

from globaltensor._rules.call import example_call, like
from globaltensor._rules.rule import Rule

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("equation", "problem"),
    [
        ("", "needs one ->"),
        ("mk,kn", "needs one ->"),
        ("a->a->a", "needs one ->"),
        ("a..->a", "something other than letters"),
        ("...a...->a", "something other than letters"),
        ("a1->a", "something other than letters"),
        ("n{}->n{}", "something other than letters"),
        ("aa->a", "a letter twice"),
        ("ab->ac", "no input has the letter 'c'"),
    ],
)
def test_a_malformed_equation_raises(equation, problem):
    with pytest.raises(ValueError, match=problem):
        Rule(aten.relu, equation)


@pytest.mark.parametrize("linear", ["self,other", "self+", "/other", "a/b/c"])
def test_a_malformed_claim_of_linearity_raises(linear):
    with pytest.raises(ValueError, match="malformed"):
        Rule(aten.relu, "...->...", linear=linear)


@pytest.mark.parametrize(
    ("equation", "linear", "other", "expected"),
    [
        ("ab, ab -> ab", "", (4, 6), ["S0, S0 -> S0", "S1, S1 -> S1"]),
        ("a_->a_", "self + other", (4, 6), ["S0, S0 -> S0", "P, P -> P"]),
        ("...->...", "", (6,), ["S0, B -> S0", "S1, S0 -> S1"]),
        ("ab->ab", "other", (4, 1), ["S0, S0 -> S0", "S1, B -> S1", "B, P -> P"]),
        ("__->__", "self/other", (4, 6), []),
    ],
)
def test_signatures(equation, linear, other, expected):
    call = example_call(aten.mul.Tensor, like(4, 6), like(*other))
    assert list(map(str, Rule([], equation, linear=linear).signatures(call))) == expected


@pytest.mark.parametrize(
    ("equation", "fits"), [("ab->ab", True), ("a->a", False), ("abc...->a", False)]
)
def test_a_rule_covers_only_calls_with_the_dimensions_that_it_names(equation, fits):
    assert Rule([], equation).covers(example_call(aten.relu, like(4, 6))) == fits


@on_ranks(2)
def test_there_are_letters_for_as_many_dimensions_as_torch_allows():
    whole = torch.arange(4.0).view(*[1] * 63, 4)
    moved = spread(whole, "S63").transpose(0, 63)
    assert sbp_of(moved) == "S0"
    assert_same(moved.flatten(), whole.flatten())
