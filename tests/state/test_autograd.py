"""What autograd keeps on a global tensor stays true: versions, views, hooks and Functions."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import common_error, simulated
from layouts import assert_same, on, on_ranks, spread
from torch.utils.checkpoint import checkpoint

import globaltensor as flow


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2 + second * 3


class WithIndices(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        order = x.argsort()
        ctx.mark_non_differentiable(order)
        return x * 2, order

    @staticmethod
    def backward(ctx, grad, for_order):
        return grad * 2 + for_order


def changing_gradient(change):
    class Changing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return change(grad)

    return Changing.apply


def written_column(x):
    base = x * 1
    column = base[:, 0]
    base.mul_(3)
    return column


def foreach_write(x):
    base = x * 1
    view = base.view(-1)
    torch._foreach_mul_([base, x * 1], 2)
    return view


def foreach_step_before_backward(x):
    x.grad, loss = torch.ones_like(x), x * x
    torch.optim.SGD([x], lr=1.0, foreach=True).step()
    return loss


def hook_on_written_view(x):
    column = written_column(x)
    if type(column) is torch.Tensor:
        assert column.grad_fn  # or plain torch crashes
    column.register_hook(lambda grad: grad * 5)
    return column


def module_hook_on_written_view(x):
    layer = torch.nn.Tanh()
    layer.register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,))
    return layer(written_column(x))


def writes_to_a_view_without_grad(x):
    with torch.no_grad():
        row = x[0]
        row.mul_(2)
        row.mul_(2)
    return x * x


def reshaped_base(reshape):
    def program(x):
        base = (x * 1)[None].clone()
        row = base[0, 0]
        assert reshape(base) is base
        base.mul_(2)
        return row.sin().sum() + (base * base).cumsum(-1).sum()

    return program


def reshaped_view(x):
    base = x * 1
    view = base[:, :1]
    view.t_()
    base.mul_(base.detach().clone())
    return view


def reshaped_view_with_a_hook(x):
    view = (x * 1)[:, :1]
    view.register_hook(lambda grad: grad * 10)
    return view.squeeze_(1)


def view_reshaped_without_grad(x):
    view = (x * 1)[:]
    with torch.no_grad():
        view.t_()
    return view.cumsum(0)


def reshaped_with_hooks(x):
    base = x * 1
    row = base[0]
    base.register_hook(lambda grad: grad * 2)
    base.t_()
    base.register_hook(lambda grad: grad * 3)
    return row + base.cumsum(0)


def reshaped_after_being_saved(x):
    base = x * 1
    result = base.sin() + base[0]
    base.t_()
    return result


def reshaped_leaf(x):
    row = x[0]
    row.sum().backward()
    with torch.no_grad():
        x.t_()
    x.grad.t_()
    return x.cumsum(0) + row


def under_inference_mode(x):
    with torch.inference_mode():
        moved = x.to("cpu") + x.type_as(x.double()) + F.rms_norm(x, [2])
    return x + moved


PROGRAMS = {
    "unused result": lambda x: Twice.apply(x)[1],
    "result without gradient": lambda x: WithIndices.apply(x)[0],
    "function of a written view": lambda x: sum(Twice.apply(written_column(x))),
    "checkpoint of a written view": lambda x: checkpoint(
        torch.sin, written_column(x), use_reentrant=True
    ),
    "plain gradient": changing_gradient(lambda grad: torch.ones(2, 2, dtype=grad.dtype)),
    "NumPy operand": lambda x: x + x * np.ones(2),
    "NumPy second tensor": lambda x: x + np.add(x.detach(), x),
    "NumPy operand of a constant": lambda x: x * (x.detach() * np.array([3.0, 4.0])),
    "t_ of a leaf": lambda x: x[0] + x.t_(),
    "transpose_": reshaped_base(lambda base: base.transpose_(1, 2)),
    "swapaxes_": reshaped_base(lambda base: base.swapaxes_(0, 2)),
    "squeeze_": reshaped_base(lambda base: base.squeeze_()),
    "unsqueeze_": reshaped_base(lambda base: torch.ops.aten.unsqueeze_.default(base, 2)),
    "as_strided_": reshaped_base(lambda base: torch.as_strided_(base, (2, 2), (1, 2))),
} | {
    program.__name__: program
    for program in (
        *(foreach_write, foreach_step_before_backward, writes_to_a_view_without_grad),
        *(hook_on_written_view, module_hook_on_written_view, under_inference_mode),
        *(reshaped_view_with_a_hook, view_reshaped_without_grad),
        *(reshaped_view, reshaped_with_hooks, reshaped_after_being_saved, reshaped_leaf),
    )
}
REFUSED_BY_TORCH = {
    *("foreach_step_before_backward", "reshaped_after_being_saved", "t_ of a leaf"),
    *("NumPy operand", "NumPy second tensor"),
}


def new_leaf():
    return torch.tensor([[1.0, 2.0], [4.0, 3.0]], dtype=torch.float64, requires_grad=True)


def result_and_gradient(program, x):
    result = program(x)
    (result * result).sum().backward()
    return result, x.grad


@pytest.mark.filterwarnings("ignore:__array_wrap__ must accept")  # torch's own does not
@pytest.mark.parametrize("sbp", ["S0", "S1", "B", "P"])
@pytest.mark.parametrize("name", PROGRAMS)
@on_ranks(2)
def test_program_ends_as_in_torch(name, sbp):
    leaves = new_leaf(), spread(new_leaf(), sbp)
    if name in REFUSED_BY_TORCH:
        for leaf in leaves:
            with pytest.raises(RuntimeError, match=r"in-?place|requires (a )?grad"):
                result_and_gradient(PROGRAMS[name], leaf)
    else:
        expected, actual = (result_and_gradient(PROGRAMS[name], leaf) for leaf in leaves)
        assert_same(actual, expected)


@on_ranks(2)
def test_view_that_retains_its_gradient_stops_reshaping():
    base = spread(new_leaf(), "S0") * 1
    row = base[0]
    row.retain_grad()
    with pytest.raises(RuntimeError, match="retains its gradient"):
        base.t_()
    assert_same([base, row], [new_leaf(), new_leaf()[0]])


def by_tensor_hook(w, change):
    w.register_hook(change)
    return w


def by_module_hook(w, change):
    layer = torch.nn.Identity()
    layer.register_full_backward_hook(lambda module, grads, _: (change(grads[0]),))
    return layer(w * 1)


def by_node_hook(w, change):
    scaled = w * w.detach()
    scaled.grad_fn.register_prehook(lambda grads: (change(grads[0]),))
    return scaled


WAYS_IN = {
    "hook of a leaf": by_tensor_hook,
    "hook of a result": lambda w, change: by_tensor_hook(w.exp(), change),
    "hook of a module": by_module_hook,
    "hook of a node": by_node_hook,
    "Function": lambda w, change: changing_gradient(change)(w.exp()),
    "two Functions": lambda w, change: changing_gradient(change)(changing_gradient(abs)(w)),
}


def gradient_changed(way_in, change):
    """The terms of the partial gradient are equal, so comparing them would not find the fault."""
    w = flow.ones(2, **on("B"), requires_grad=True)
    (flow.ones(2, 2, **on("S0")) * WAYS_IN[way_in](w, change)).sum().backward()


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_local_gradient_is_refused(way_in):
    outcomes = simulated(lambda: gradient_changed(way_in, lambda grad: grad.to_local() + 0))
    assert "returned a local one" in common_error(outcomes, RuntimeError)


@pytest.mark.parametrize("way_in", [name for name in WAYS_IN if name != "hook of a node"])
def test_plain_gradient_that_varies_by_rank_is_refused(way_in):
    def change(grad):
        return torch.full((2,), float(flow.env.get_rank()))

    outcomes = simulated(lambda: gradient_changed(way_in, change))
    assert "must not vary by rank" in common_error(outcomes, RuntimeError)


def test_numpy_operand_that_varies_by_rank_is_refused():
    outcomes = simulated(lambda: flow.ones(2, **on("B")) * np.full(2, flow.env.get_rank()))
    assert "must not vary by rank" in common_error(outcomes, RuntimeError)


@on_ranks(2)
def test_function_between_local_tensors_keeps_its_local_gradient():
    x = spread(new_leaf(), "S0")
    piece = Twice.apply(x.to_local())[1]
    piece.to_global(**on("S0")).sum().backward()
    assert_same(x.grad, torch.full_like(new_leaf(), 3))


@on_ranks(2)
def test_watched_graph_is_freed_without_the_collector():
    gc.disable()
    try:
        result = Twice.apply(spread(new_leaf(), "S0"))[0]
        result.sum().backward()
        node = weakref.ref(result.grad_fn)
        del result
        assert node() is None
    finally:
        gc.enable()
