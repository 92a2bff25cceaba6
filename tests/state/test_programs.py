"""Random short programs give the values and gradients of plain torch, under random layouts.

At the end, broadcast copies must agree. A program that hangs meets pytest's faulthandler_timeout.
"""

import os
import random

import pytest
import torch
from layouts import GRID, assert_copies_agree, assert_same, on, spread
from torch.utils.checkpoint import checkpoint

import globaltensor as flow

PLACEMENTS = [[0, 1], [2, 0, 3], GRID, [[3, 1], [0, 2]], [1]]


def dim_of(x, rng):
    return rng.randrange(max(x.ndim, 1))


def some_slice(x, rng):
    start = rng.randrange(2)
    return (slice(None),) * dim_of(x, rng) + (slice(start, None, rng.choice([1, 2])),)


class SumAndProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x + y, x * y

    @staticmethod
    def backward(ctx, for_sum, for_product):
        x, y = ctx.saved_tensors
        return for_sum + for_product * y, for_sum + for_product * x


def checkpointed(x, y, rng):
    is_reentrant = x.requires_grad and rng.random() < 0.5
    return checkpoint(lambda a, b: (a * b).sin(), x, y, use_reentrant=is_reentrant)


def add_hook(x, y, rng):
    if type(x) is torch.Tensor:
        _ = x.grad_fn  # or plain torch crashes on a view whose base was written
    x.register_hook(lambda grad: grad * 0.5)


def reshape_in_place(x, y, rng):
    x = rng.choice([x, x if x._base is None else x._base])
    rng.choice([x.t_, x.squeeze_, lambda: x.unsqueeze_(0), lambda: x.transpose_(0, -1)])()


def replace_data(x, y, rng):
    """Torch would send the gradient of an older view to the wrong place, so there is none."""
    result = y * 1
    result.data = x.data if x.shape == y.shape else y.data
    return result


def from_one_local(x, y, rng):
    """Return two broadcast tensors from the same local memory."""
    local = torch.randn(x.shape, dtype=x.dtype)
    pair = local, rng.choice([local, local.transpose(0, -1), local.flatten()[1:]]).detach()
    if not getattr(x, "is_global", False):
        return pair
    return flow.to_global(pair, x.placement, [flow.sbp.broadcast] * len(x.sbp))


# Each takes two tensors and a source of choices. Plain torch may refuse the shapes.
OPERATORS = [
    lambda x, y, rng: x + y,
    lambda x, y, rng: x * y,
    lambda x, y, rng: x - 2 * y,
    lambda x, y, rng: x / (y * y + 1),
    lambda x, y, rng: x.sin() + 1,
    lambda x, y, rng: x @ y.mT,
    lambda x, y, rng: x.sum(dim_of(x, rng), keepdim=rng.random() < 0.5),
    lambda x, y, rng: x.mean(dim_of(x, rng)),
    lambda x, y, rng: x.logsumexp(dim_of(x, rng)),
    lambda x, y, rng: x.softmax(dim_of(x, rng)),
    lambda x, y, rng: x.cumsum(dim_of(x, rng)),
    lambda x, y, rng: torch.cat([x, y], dim_of(x, rng)),
    lambda x, y, rng: torch.dropout(x, 0.3, True),
    lambda x, y, rng: x.clone(),
]
MACHINERY = [
    lambda x, y, rng: rng.choice(SumAndProduct.apply(x, y)),
    lambda x, y, rng: torch._foreach_add([x, y], [y, x]),
    *(checkpointed, replace_data, from_one_local),
]
VIEWS = [
    lambda x, y, rng: x[some_slice(x, rng)],
    lambda x, y, rng: x.select(dim_of(x, rng), rng.randrange(2)),
    lambda x, y, rng: x.transpose(0, -1),
    lambda x, y, rng: x.view(rng.choice([(-1,), (2, -1), (-1, 3), (2, -1, 2)])),
    lambda x, y, rng: x.reshape(rng.choice([(-1,), (4, -1)])),
    lambda x, y, rng: x.unsqueeze(dim_of(x, rng)),
    lambda x, y, rng: x.diagonal(),
    lambda x, y, rng: x.chunk(2, dim_of(x, rng))[-1],
    lambda x, y, rng: x.detach(),
    lambda x, y, rng: x.data,
]
WRITES = [
    lambda x, y, rng: x.add_(1.5),
    lambda x, y, rng: x.mul_(-2),
    lambda x, y, rng: x.add_(y.clone()),
    lambda x, y, rng: x.copy_(y.clone()),
    lambda x, y, rng: x.tanh_(),
    lambda x, y, rng: x.zero_(),
    lambda x, y, rng: x.detach().uniform_(),
    lambda x, y, rng: x.__setitem__(some_slice(x, rng), 3.0),
]
BOOKKEEPING = [
    lambda x, y, rng: torch._foreach_mul_([x, y], 1.5),
    lambda x, y, rng: x.data.mul_(0.5),
    *(add_hook, reshape_in_place),
]


def some_sbp(ndim, ranks, rng):
    names = ["B", "P", *(f"S{dim}" for dim in range(ndim))]
    return ",".join(rng.choice(names) for _ in range(2 if isinstance(ranks[0], list) else 1))


def convert(x, y, rng):
    """Go to another placement and back, to another SBP. For plain torch, that is a copy."""
    ranks = rng.choice(PLACEMENTS)
    away, seed = on(some_sbp(x.ndim, ranks, rng), ranks), rng.random()
    if not getattr(x, "is_global", False):
        return x.clone(memory_format=torch.contiguous_format)
    home = x.placement.ranks.tolist()
    back = on(some_sbp(x.ndim, home, random.Random(seed)), home)
    return x.to_global(**away).to_global(**back, copy=True)


def run(steps, leaves):
    torch.manual_seed(0)
    values = [leaf * 1 for leaf in leaves]
    for function, seed in steps:
        rng = random.Random(seed)
        result = function(rng.choice(values[-4:]), rng.choice(values), rng)
        if function not in WRITES + BOOKKEEPING:
            values += [result] if torch.is_tensor(result) else result
    sum((value * value).sum() for value in values).backward()
    return [*values, *(leaf.grad for leaf in leaves)]


def new_leaves():
    torch.manual_seed(1)
    shapes = [(4, 6), (6,), (3, 4, 6), (4, 6)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def valid_program(rng, length=14):
    steps = []
    while len(steps) < length:
        kinds = [OPERATORS, MACHINERY, VIEWS, VIEWS, WRITES, BOOKKEEPING, [convert]]
        step = rng.choice(rng.choice(kinds)), rng.random()
        try:
            run([*steps, step], new_leaves())
        except (RuntimeError, IndexError, UserWarning):
            continue
        steps.append(step)
    return steps


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", "100"))))
def test_random_program(seed):
    rng = random.Random(seed)
    steps, ranks = valid_program(rng), rng.choice(PLACEMENTS)
    layouts = [some_sbp(leaf.ndim, ranks, rng) for leaf in new_leaves()]
    expected = run(steps, new_leaves())

    def program():
        leaves = [spread(*pair, ranks) for pair in zip(new_leaves(), layouts, strict=True)]
        actual = run(steps, leaves)
        assert_same(actual, expected)
        assert_copies_agree(actual)

    flow.simulate(program, 4)
