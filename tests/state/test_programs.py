"""Random short programs give the values and gradients of plain torch, under random layouts."""

import random

import pytest
import torch
from layouts import GRID, assert_same, on, spread

import globaltensor as flow

PLACEMENTS = [[0, 1], [2, 0, 3], GRID, [[3, 1], [0, 2]], [1]]


def dim_of(x, rng):
    return rng.randrange(max(x.ndim, 1))


def some_slice(x, rng):
    start = rng.randrange(2)
    return (slice(None),) * dim_of(x, rng) + (slice(start, None, rng.choice([1, 2])),)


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
        values += [result] if function not in WRITES else []
    sum((value * value).sum() for value in values).backward()
    return [*values, *(leaf.grad for leaf in leaves)]


def new_leaves():
    torch.manual_seed(1)
    shapes = [(4, 6), (6,), (3, 4, 6), (4, 6)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def valid_program(rng, length=12):
    steps = []
    while len(steps) < length:
        step = rng.choice(rng.choice([OPERATORS, VIEWS, VIEWS, WRITES, [convert]])), rng.random()
        try:
            run([*steps, step], new_leaves())
        except (RuntimeError, IndexError):
            continue
        steps.append(step)
    return steps


@pytest.mark.parametrize("seed", range(60))
def test_random_program(seed):
    rng = random.Random(seed)
    steps, ranks = valid_program(rng), rng.choice(PLACEMENTS)
    layouts = [some_sbp(leaf.ndim, ranks, rng) for leaf in new_leaves()]
    expected = run(steps, new_leaves())

    def program():
        leaves = [spread(*pair, ranks) for pair in zip(new_leaves(), layouts, strict=True)]
        assert_same(run(steps, leaves), expected)

    flow.simulate(program, 4)
