"""Calls that are easy to get wrong on the one path."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from backends import common_error, simulated
from layouts import assert_same, on_ranks, spread

import globaltensor as flow
from globaltensor._tensor.view_chains import LONGEST_CHAIN

X = torch.arange(8.0).view(4, 2)


@on_ranks(2)
def test_a_subclass_of_our_local_tensor_is_refused_as_an_operand():
    class Mine(flow.Tensor):
        pass

    with pytest.raises(RuntimeError, match="a global tensor and a local one"):
        X.as_subclass(Mine) + spread(X, "S0")


def test_two_targets_of_one_call_are_told_apart():
    def program():
        targets = spread(X[:, 0], "S0"), spread(X[:, 0], "S0")
        torch.aminmax(spread(X, "S0"), dim=1, out=targets)
        targets[flow.env.get_rank()].tolist()

    assert "the tensors do not" in common_error(simulated(program), flow.OutOfStepError)


@torch.library.custom_op("corner_tests::times_length", mutates_args=())
def times_length(x: torch.Tensor, *, device: str = "a") -> torch.Tensor:
    return x * len(device)


times_length.register_fake(lambda x, device="a": torch.empty_like(x))


@on_ranks(2)
def test_another_operators_argument_named_device_is_passed_on():
    assert_same(times_length(spread(X, "S0"), device="abc"), X * 3)


@on_ranks(2)
def test_copying_a_number():
    assert_same(spread(X, "P").copy_(3), X.clone().copy_(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, extra: F.linear(x, x[0], extra),
        lambda x, extra: F.scaled_dot_product_attention(x, x, x, extra),
    ],
)
@on_ranks(2)
def test_a_bias_or_mask_that_would_enlarge_the_product_is_refused(function):
    wholes = torch.ones(2, 3, 3), torch.ones(5, 2, 3, 3)
    for tensors in wholes, [spread(whole, "B") for whole in wholes]:
        with pytest.raises(RuntimeError):
            function(*tensors)


@on_ranks(1)
def test_a_tensor_that_was_filled_at_random_is_freed_at_once():
    x = spread(X, "S0")
    state = weakref.ref(x._state)
    gc.disable()
    try:
        x.uniform_()
        del x
        assert state() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("links", range(LONGEST_CHAIN - 6, LONGEST_CHAIN - 4))
@on_ranks(3)
def test_ranks_shorten_a_chain_alike_though_only_some_needed_a_mirror(links):
    def gradient(leaf):
        base = leaf * 1
        view = base.permute(2, 1, 0)[:, :, 1].t().view(-1)
        for _ in range(links):
            view = view.view(-1)
        base.mul_(2)
        return torch.autograd.grad(view.square().sum(), leaf)

    whole = torch.arange(24.0).view(4, 3, 2).requires_grad_()
    assert_same(gradient(spread(whole, "S0", [0, 1])), gradient(whole))


CUBE, Z = torch.arange(24.0).view(2, 3, 4), torch.complex(X, X.flip(0))
# A function, and each operand with its SBP.
EDGES = {
    "lists that differ only in where they end": (
        lambda x: [F.avg_pool2d(x, [2, 1], [1]), F.avg_pool2d(x, [2], [1, 1])],
        [(CUBE, "S0")],
    ),
    "floats that choose another step": (
        lambda x: [torch.linalg.vector_norm(x, order) for order in (float("inf"), 0.0)],
        [(X, "S0")],
    ),
    "a lazy conjugate inside a restatement": (
        lambda z, w: torch.addmm(z.conj(), z, w),
        [(Z, "S1"), (Z[:2], "S0")],
    ),
    "a whole target times a partial sum": (lambda x, y: x.mul_(y), [(X, "B"), (X, "P")]),
    "draws that follow the strides": (
        lambda x: [torch.manual_seed(0), torch.native_dropout(x.t(), 0.5, True)][1],
        [(X, "S0")],
    ),
    "a copy whose pieces overlap": (lambda x: x[:, :-1].copy_(x[:, 1:]), [(CUBE[:, 0], "S0")]),
}


@pytest.mark.parametrize("name", EDGES)
@on_ranks(2)
def test_an_edge_gives_the_result_of_torch(name):
    function, operands = EDGES[name]
    expected = function(*(whole.clone() for whole, _ in operands))
    assert_same(function(*(spread(*pair) for pair in operands)), expected)


def test_the_names_of_keywords_are_part_of_a_fingerprint():
    def program():
        x, keyword = spread(X, "S0"), ["alpha", "beta"][flow.env.get_rank()]
        torch.addmm(x, x, spread(X[:2], "B"), **{keyword: 2}).tolist()

    assert "the tensors do not" in common_error(simulated(program), flow.OutOfStepError)


@on_ranks(2)
def test_group_norm_of_pieces_that_are_not_contiguous():
    whole = torch.arange(48.0).view(4, 3, 4).sin()
    piece = whole.chunk(2)[flow.env.get_rank()].mT.contiguous().mT
    x = flow.to_global(piece, flow.placement.all("cpu"), flow.sbp.split(0))
    assert_same(F.group_norm(x, 3), F.group_norm(whole, 3))


@on_ranks(2)
def test_one_rank_alone_may_ask_for_the_shape_of_a_view_whose_base_was_written():
    base = spread(X, "S0").requires_grad_() * 1
    row = base[1]
    base.mul_(2)
    with flow.record() as graph:
        assert (row.shape, row.dtype, row.numel()) == ((2,), torch.float32, 2)
    assert graph.transfers == []


@on_ranks(2)
def test_a_long_chain_that_strides_cannot_describe_is_left_as_it_is():
    def gradient(leaf):
        base = leaf * 1
        view = torch.view_as_complex(base)
        for _ in range(LONGEST_CHAIN):
            view = view.view(-1)
        base.mul_(2)
        return torch.autograd.grad(view.abs().sum(), leaf)

    whole = X.clone().requires_grad_()
    assert_same(gradient(spread(whole, "S0")), gradient(whole))
