"""Restated operators round as torch does, and take the unusual numbers that torch takes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from layouts import GRID, assert_same, on_ranks, plain, sbp_of, spread

import globaltensor as flow

# The shapes of the addend and of the two factors.
SHAPES = {
    torch.addmm: [(6, 5), (6, 8), (8, 5)],
    torch.addmv: [(6,), (6, 8), (8,)],
    torch.addr: [(6, 5), (6,), (5,)],
    torch.addbmm: [(6, 5), (2, 6, 8), (2, 8, 5)],
    torch.baddbmm: [(2, 6, 5), (2, 6, 8), (2, 8, 5)],
}
family = pytest.mark.parametrize("function", SHAPES, ids=lambda function: function.__name__)
narrow = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def random(shapes, dtype):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(x, generator=generator) * 3).to(dtype) for x in shapes]


def splits_of(wholes):
    return itertools.product(*(["B", *(f"S{dim}" for dim in range(x.ndim))] for x in wholes))


def assert_rounded_once(function, wholes, sbps):
    """The result is torch's, or else as near to the exact one as its dtype allows."""
    actual = plain(function(*map(spread, wholes, sbps)))
    if not actual.equal(expected := function(*wholes)):
        exact = function(*(x.double() for x in wholes))
        bound = exact.abs() * torch.finfo(actual.dtype).eps / 2 + 1e-5
        assert actual.dtype == expected.dtype
        assert ((actual == expected) | ((actual - exact).abs() <= bound)).all(), sbps


@family
@narrow
@on_ranks(2)
def test_a_product_and_its_addend_are_rounded_once(function, dtype):
    wholes = random(SHAPES[function], dtype)
    for sbps in splits_of(wholes):
        assert_rounded_once(lambda *x: function(*x, beta=-4.775, alpha=2.0315), wholes, sbps)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(6, 8), (5, 8), (5,)]),
        (F.linear, [(2, 6, 8), (5, 8), (5,)]),
        (F.conv1d, [(2, 8, 4), (5, 8, 3), (5,)]),
    ],
)
@narrow
@on_ranks(2)
def test_a_layer_sends_its_terms_in_its_own_dtype(function, shapes, dtype):
    wholes = [x.round().clamp(-2, 2) for x in random(shapes, dtype)]
    x, weight, bias = map(spread, wholes, [f"S{shapes[0].index(8)}", "S1", "B"])
    with flow.record() as graph:
        result = function(x, torch.nn.Parameter(weight), bias)
    assert_same(result, function(*wholes))
    assert graph.bytes == 2 * result.numel() * dtype.itemsize


@on_ranks(2)
def test_a_term_may_overflow_where_the_result_does_not():
    a, b = torch.tensor([[300.0, -300.0]]).half(), torch.tensor([[300.0], [299.0]]).half()
    assert torch.addmm(spread(b[0], "B"), spread(a, "S1"), spread(b, "S0")).item() == 600


@pytest.mark.parametrize("sbps", [("P", "S1", "S0"), ("P", "P", "B"), ("P", "B", "P")])
@narrow
@on_ranks(2)
def test_a_partial_addend_keeps_the_result_partial(sbps, dtype):
    wholes = [x.round().clamp(-2, 2) for x in random(SHAPES[torch.addmm], dtype)]
    ours = list(map(spread, wholes, sbps))
    with flow.strict():
        result = torch.addmm(*ours, beta=2)
    assert sbp_of(result) == "P"
    assert_same(result, torch.addmm(*wholes, beta=2))


# Split along the sum, the plain product that begins each iteration has rounded terms.
@pytest.mark.parametrize(("sbp", "error"), [("S0", 0.005), ("S1", 0.035)])
@on_ranks(2)
def test_muon_takes_the_step_of_a_single_process(sbp, error):
    def update(weight, gradient):
        weight.requires_grad_().grad = gradient
        torch.optim.Muon([weight]).step()
        return plain(weight)

    (gradient,) = random([(16, 32)], torch.float32)
    expected = update(torch.zeros(16, 32), gradient)
    actual = update(spread(torch.zeros(16, 32), sbp), spread(gradient, sbp))
    assert (actual - expected).norm() <= error * expected.norm()


@family
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128, torch.int64], ids=str)
@on_ranks(2)
def test_factors_of_any_kind_give_what_torch_gives(function, dtype):
    def outcome(*operands, **factors):
        try:
            return plain(function(*operands, **factors))
        except RuntimeError:
            return None

    wholes = random(SHAPES[function], dtype)
    summed = f"S{wholes[1].ndim - 1}", f"S{max(wholes[2].ndim - 2, 0)}"
    for sbps in [("B", *summed), ("S0", "S0", "B"), ("P", "P", "B")]:
        ours = list(map(spread, wholes, sbps))
        for name, factor in itertools.product(["beta", "alpha"], [True, False, 0, 2 + 0j, 1j]):
            assert_same(outcome(*ours, **{name: factor}), outcome(*wholes, **{name: factor}))


@pytest.mark.parametrize(
    "name",
    [
        *("sum", "nansum", "mean", "nanmean", "amax", "amin", "any", "all", "count_nonzero"),
        *("var", "std", "var_mean", "std_mean", "norm", "linalg.vector_norm", "hash_tensor"),
    ],
)
@on_ranks(4)
def test_an_empty_list_of_dimensions_means_what_it_does_to_torch(name):
    function = getattr(torch.linalg if "." in name else torch, name.rpartition(".")[2])
    (whole,) = random([(5, 3)], torch.float64)
    options = [{}] if name == "count_nonzero" else [{}, {"keepdim": True}]
    for sbp, option in itertools.product(["S0,S1", "P,S0", "B,B"], options):
        x, ours = whole.clone().requires_grad_(), spread(whole, sbp, GRID).requires_grad_()
        expected, actual = function(x, dim=[], **option), function(ours, dim=[], **option)
        assert_same(actual, expected)
        # Torch's gradient of a spread over no dimensions is infinite.
        if name not in ("var", "std") and getattr(expected, "requires_grad", False):
            assert_same(
                torch.autograd.grad(actual.sum(), ours), torch.autograd.grad(expected.sum(), x)
            )
