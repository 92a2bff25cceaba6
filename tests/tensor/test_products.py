"""Products with batch dimensions keep any split, and torch's tools see them as torch's own."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layouts import assert_same, on_ranks, spread
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import globaltensor as flow

aten = torch.ops.aten
PRODUCTS = [aten.mm.default, aten.addmm.default, aten.bmm.default]
CASES = {
    "mm": (torch.mm, [(13, 17), "S0", (17, 19), "B"]),
    "linear by batch": (F.linear, [(3, 5, 4), "S0", (6, 4), "B"]),
    "linear by sequence": (F.linear, [(3, 5, 4), "S1", (6, 4), "B", (6,), "B"]),
    "linear by outputs": (F.linear, [(3, 5, 4), "B", (7, 4), "S0", (7,), "S0"]),
    "linear by inputs": (F.linear, [(2, 3, 5, 4), "S3", (7, 4), "S1", (7,), "B"]),
    "matmul by heads": (torch.matmul, [(2, 3, 4, 5), "S1", (2, 3, 5, 4), "S1"]),
    "matmul that broadcasts": (torch.matmul, [(3, 1, 4, 5), "S0", (2, 5, 4), "B"]),
    "a matrix times a batch": (torch.matmul, [(4, 5), "B", (3, 5, 2), "S0"]),
}
every_case = pytest.mark.parametrize("name", CASES)


def operands(name, dtype=torch.float64):
    """Return the function, its plain operands, and its global ones."""
    function, described = CASES[name]
    torch.manual_seed(0)
    wholes = [torch.randn(x, dtype=dtype, requires_grad=True) for x in described[::2]]
    return function, wholes, list(map(spread, wholes, described[1::2]))


@every_case
@on_ranks(2)
def test_the_flop_counter_counts_the_whole_product_forward_and_backward(name):
    function, *both = operands(name)
    counts = []
    for tensors in both:
        with FlopCounterMode(display=False) as counter:
            function(*tensors).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@every_case
@on_ranks(2)
def test_a_selective_checkpoint_keeps_the_product_and_does_not_compute_it_again(name):
    function, wholes, ours = operands(name)
    contexts = partial(create_selective_checkpoint_contexts, PRODUCTS)
    with flow.record() as graph:
        y = checkpoint(
            lambda *x: function(*x).sin(), *ours, use_reentrant=False, context_fn=contexts
        )
        y.sum().backward()
    function(*wholes).sin().sum().backward()
    assert_same([x.grad for x in ours], [x.grad for x in wholes])
    products = [op.phase for op in graph.ops if op.name in ("mm", "matmul", "linear")]
    assert products == ["forward", "backward", "backward"]


@on_ranks(2)
def test_a_kept_product_that_was_written_is_refused():
    _, _, ours = operands("linear by batch")
    contexts = partial(create_selective_checkpoint_contexts, PRODUCTS)
    y = checkpoint(
        lambda *x: F.linear(*x).mul_(2).sin(), *ours, use_reentrant=False, context_fn=contexts
    )
    with pytest.raises(RuntimeError, match="written in place"):
        y.sum().backward()


class Meddling(TorchDispatchMode):
    """Reads the operands and the result of each product, and doubles its last factor."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op not in PRODUCTS:
            return op(*args, **kwargs or {})
        *bias, a, b = args
        assert_same(op(*args), sum(bias, a @ b))
        return op(*bias, a, b * 2)


@every_case
@on_ranks(2)
def test_a_mode_may_read_and_replace_what_it_is_shown(name):
    function, wholes, ours = operands(name)
    with Meddling():
        result = function(*ours)
    assert_same(result, function(wholes[0], wholes[1] * 2, *wholes[2:]))


@every_case
@on_ranks(2)
def test_second_derivatives(name):
    function, *both = operands(name)

    def penalty(tensors):
        first = torch.autograd.grad(function(*tensors).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), tensors)

    assert_same(penalty(both[1]), penalty(both[0]))


@every_case
@on_ranks(2)
def test_complex_gradients(name):
    function, wholes, ours = operands(name, torch.complex128)
    assert_same(*(torch.autograd.grad(function(*x).abs().sum(), x) for x in (ours, wholes)))


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@on_ranks(2)
def test_autocast_gives_the_dtype_of_torch(name, dtype):
    function, wholes, ours = operands(name, dtype)
    with torch.autocast("cpu", torch.bfloat16):
        assert function(*ours).dtype == function(*wholes).dtype


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("count", [1, 3])
@on_ranks(1)
def test_tangents_pass_through(count):
    function, *both = operands("linear by sequence")

    def tangent(*tensors):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, x.detach().cos()) for x in tensors[:count]]
            return forward_ad.unpack_dual(function(*duals, *tensors[count:])).tangent

    assert_same(tangent(*both[1]), tangent(*both[0]))


@pytest.mark.parametrize("shapes", [[(2, 3, 4), (3, 4, 5)], [(2, 3, 4), (2, 5, 4)]])
@on_ranks(2)
def test_shapes_that_do_not_fit_get_torchs_error(shapes):
    with pytest.raises(RuntimeError) as expected:
        torch.matmul(*map(torch.ones, shapes))
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
        torch.matmul(*(spread(torch.ones(shape), "S0") for shape in shapes))
