"""``signatures`` finds an operator by whatever a user calls it."""

import pytest
import torch
import torch.nn.functional as F

import globaltensor as flow
from globaltensor._tools.signatures import WORKERS


@pytest.mark.parametrize(
    ("op", "start"),
    [
        (torch.ops.aten.mm.default, "mm(self="),
        (flow.matmul, "matmul(a="),
        (F.conv2d, "convolution(input="),
        (torch.Tensor.add_, "add(self="),
        (torch.Tensor.__add__, "add(self="),
        (
            F.linear,
            "linear(input=<3x4x6>, weight=<5x6>)\n  S0, B -> S0\n  S1, B -> S1\n  S2, S1 -> P",
        ),
        (torch.trace, "trace has no rule"),
        (F.normalize, "normalize is made of other operators"),
        (F.interpolate, "upsample_nearest1d(self="),
        (F.group_norm, "native_group_norm(input="),
        (torch.Tensor.bernoulli_, "bernoulli_(self="),
        (torch.Tensor.transpose_, "transpose(self="),
        (torch.rand_like, "rand_like is random"),
        (torch.tanh, "tanh(self="),
        ("native_batch_norm", "native_batch_norm is made of other operators"),
    ],
)
def test_signatures_finds_the_operator(op, start, capsys):
    flow.signatures(op)
    assert capsys.readouterr().out.startswith(start)


@pytest.mark.parametrize("name", WORKERS)
def test_a_function_gets_a_table_for_each_of_its_workers(name, capsys):
    assert any(hasattr(owner, name) for owner in (torch, torch.Tensor, F))
    flow.signatures(name)
    calls = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    shown = dict.fromkeys(call.partition("(")[0] for call in calls)
    assert list(shown) == [worker.rpartition("::")[2] for worker in WORKERS[name]]


@pytest.mark.parametrize(
    ("op", "error"), [("no such", ValueError), ("", ValueError), (3, TypeError)]
)
def test_signatures_refuses_what_is_no_operator(op, error):
    with pytest.raises(error, match="operator"):
        flow.signatures(op)
