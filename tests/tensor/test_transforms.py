"""torch.func, forward-mode differentiation and torch.compile are right, or refuse in true words."""

import pytest
import torch
from backends import on_both, results, simulated
from layouts import assert_same, on, on_ranks, spread, traffic
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import globaltensor as flow

# Forward mode and tracing make torch script some of its own functions.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def inputs():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return model, torch.randn(4, 3), torch.randn(4, 3)


def global_inputs():
    model, x, v = inputs()
    flow.to_global(model, **on("B"))
    flow.to_global(model, sbp={"0.*": flow.sbp.split(0)})
    return model, spread(x, "S0"), spread(v, "S1")


def moved(x):
    return x.to_global(**on("P")) if getattr(x, "is_global", False) else x


def tangent_of(function, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, v))).tangent


def gradient_for_each_sample(model, x, v):
    def loss(weights, row):
        return func.functional_call(model, weights, (row,)).square().sum()

    weights = dict(model.named_parameters())
    return list(func.vmap(func.grad(loss), (None, 0))(weights, x).values())


def using_constants(model, x, v):
    def loss(x):
        assert repr(v).startswith("tensor(")
        attended = nn.functional.scaled_dot_product_attention(*[v[None, None]] * 3)
        return (x * moved(v) * v.tolist()[0][0] * attended).sum() + model(v[None]).sum()

    return func.grad(loss)(x)


TRANSFORMS = {
    "grad": lambda model, x, v: func.grad(lambda x: model(x).sum())(x),
    "vmap": lambda model, x, v: func.vmap(lambda a, b: model(a) * a.dot(b))(x, v),
    "jvp": lambda model, x, v: func.jvp(model, (x[None],), (v[None],)),
    "vjp": lambda model, x, v: func.vjp(torch.sin, x)[1](v),
    "jacrev": lambda model, x, v: func.jacrev(model)(x),
    "hessian": lambda model, x, v: func.hessian(
        lambda x: model(x).sum() + (x**3).sum() + (x.sin() / (x * x + 1)).sum()
    )(x),
    "batched backward": lambda model, x, v: torch.autograd.functional.jacobian(
        model, x, vectorize=True
    ),
    "dual": lambda model, x, v: tangent_of(lambda x: moved(model(moved(x))).sin(), x, v),
    "make_fx": lambda model, x, v: make_fx(lambda x: x.sin())(x)(v),
    "each sample": gradient_for_each_sample,
    "constants": using_constants,
}


@pytest.mark.parametrize("name", TRANSFORMS)
@on_ranks(2)
def test_transform_gives_the_single_process_answer(name):
    assert_same(TRANSFORMS[name](*global_inputs()), TRANSFORMS[name](*inputs()))


REFUSED = {
    "to_global": lambda x: func.grad(lambda x: flow.to_global(x, **on("B")).sum())(x),
    "to_local": lambda x: func.vmap(flow.to_local)(x),
    "tangent of a piece": lambda x: tangent_of(flow.to_local, x, x),
    "tangent from pieces": lambda x: tangent_of(
        lambda piece: piece.to_global(**on("S0")), x.to_local(), x.to_local()
    ),
    "linearize": lambda x: func.linearize(torch.sin, x),
    "make_fx": lambda x: make_fx(moved)(x),
    "trace": lambda x: torch.jit.trace(moved, x),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_lost_is_refused(name):
    words = "torch.func is transforming|forward-mode tangent|trace cannot record"
    with pytest.raises((TypeError, RuntimeError), match=words):
        REFUSED[name](spread(torch.ones(4, 3), "S0"))


def test_plain_operand_that_varies_by_rank_is_noticed():
    def program():
        scales = torch.full((4,), float(flow.env.get_rank()))
        return func.vmap(torch.mul)(flow.ones(4, **on("S0")), scales).tolist()

    assert all("out of step" in str(outcome) for outcome in simulated(program))


@on_ranks(2)
def test_tangents_stay_in_their_pieces():
    x = spread(torch.ones(4, 3), "S0")
    with traffic() as log:
        tangent_of(torch.sin, x, x)
    assert log == []


def train_compiled():
    def train(model, x, v):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if isinstance(x, flow.Tensor):
            x = (x.to_local().sin() * 2).to_global(**on("S0")) + flow.ones(3, **on("B"))
        else:
            x = x.sin() * 2 + 1
        moved(model(x + v)).square().sum().backward()
        optimizer.step()
        return model(x)

    compiled = torch.compile(train, backend="aot_eager")
    assert_same(compiled(*global_inputs()), train(*inputs()))


@on_both
def test_compiled_training_step(run):
    results(run(train_compiled))
