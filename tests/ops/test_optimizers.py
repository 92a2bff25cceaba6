"""Fused optimizers and GradScaler give torch's steps, and leave the pieces where they are."""

from contextlib import nullcontext

import pytest
import torch
from layouts import assert_same, on, on_ranks, spread

import globaltensor as flow

# On 3 ranks: a shape, an SBP and the ranks of each parameter.
PARAMETERS = [
    ((5, 4), "S0", [0, 1]),
    ((3, 4), "S1", [0, 1]),
    ((1, 3), "S0", [2, 1]),
    ((4,), "B", [2]),
    ((), "B", [1, 2]),
]
OPTIMIZERS = [
    ("Adam", {"amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": torch.tensor(0.1)}),
    ("SGD", {}),
    ("SGD", {"lr": torch.tensor(0.1), "momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.1}),
]


def parameters():
    torch.manual_seed(0)
    wholes = [torch.randn(shape, requires_grad=True) for shape, *_ in PARAMETERS]
    pairs = zip(wholes, PARAMETERS, strict=True)
    return wholes, [torch.nn.Parameter(spread(x, *layout)) for x, (_, *layout) in pairs]


def mode(is_on):
    return flow.global_mode(flow.placement.all("cpu")) if is_on else nullcontext()


@pytest.mark.parametrize("in_mode", [False, True])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@on_ranks(3)
def test_a_fused_step_sends_nothing(name, options, in_mode):
    def train(tensors):
        optimizer = getattr(torch.optim, name)(tensors, **{"lr": 0.1, **options}, fused=True)
        for _ in range(2):
            for x in tensors:
                x.grad = x.detach().cos()
            optimizer.step()

    wholes, ours = parameters()
    train(wholes)
    with mode(in_mode), flow.record() as graph:
        train(ours)
    assert graph.bytes == 0
    assert_same(ours, wholes)


@pytest.mark.parametrize("sbp", ["S0", "P"])
@on_ranks(2)
def test_a_fused_step_does_not_depend_on_the_strides_of_pieces(sbp):
    whole = torch.arange(12.0).view(4, 3)
    by_columns = spread(whole, sbp).to_local().t().contiguous().t()
    ours = by_columns.to_global(**on(sbp))
    ours.grad, whole.grad = spread(whole.cos(), sbp), whole.cos()
    for x in (ours, whole):
        torch.optim.SGD([x], lr=1, fused=True).step()
    assert_same(ours, whole)


@pytest.mark.parametrize("in_mode", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@on_ranks(3)
def test_an_overflow_in_one_piece_skips_the_step_everywhere(fused, in_mode):
    def train(tensors):
        optimizer = torch.optim.Adam(tensors, lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        for overflowing in (None, 1, 3, None):
            optimizer.zero_grad()
            for x in tensors:
                scaler.scale(x.sin().sum()).backward()
            if overflowing is not None:
                grad = tensors[overflowing].grad
                grad.masked_fill_(grad == grad.max(), torch.inf)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    wholes, ours = parameters()
    expected = train(wholes)
    with mode(in_mode), flow.record() as graph:
        assert train(ours) == expected == 4
    assert {each.source.shape for each in graph.transfers if each.cause != "max"} == {()}
    assert_same(ours, wholes)
