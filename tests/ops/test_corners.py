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
