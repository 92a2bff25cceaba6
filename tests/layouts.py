"""Global tensors with a given value and layout, and a log of what is sent."""

from contextlib import contextmanager
from functools import wraps

import numpy as np
import torch
from strategies import Layout

import globaltensor as flow
from globaltensor._values.sbp import short_name

GRID = [[0, 1], [2, 3]]


def on(sbp, ranks=None):
    """Return the keywords for text such as "S0,B", by default on the whole world."""
    ranks = list(range(flow.env.get_world_size())) if ranks is None else ranks
    return Layout(ranks, tuple(sbp.split(","))).flow


def spread(whole, sbp, ranks=None):
    """Return a global leaf equal to `whole`. Under P, each rank's term differs from the sum."""
    layout = on(sbp, ranks)
    value, grid = whole.detach(), layout["placement"].ranks
    for position in np.argwhere(grid == flow.env.get_rank()):
        for name, index, size in zip(sbp.split(","), position, grid.shape, strict=True):
            if name == "P":
                value = _terms(value, size)[index]
            elif name != "B":
                value = value.tensor_split(size, int(name[1:]))[index]
    return flow.to_global(value, **layout, copy=True).requires_grad_(whole.requires_grad)


def _terms(value, count):
    """The first two terms are 2 and -1 times the value, in turns, so that they add up exactly."""
    terms = [torch.zeros_like(value)] * count
    if count == 1 or value.dtype in (torch.bool, torch.uint64):
        return [*terms[1:], value]
    odd = (torch.arange(value.numel()) % 2 == 1).view(value.shape)
    first, second = torch.where(odd, value + value, -value), torch.where(odd, -value, value + value)
    exact = (first + second == value) & first.isfinite() & (value != 0)
    terms = [-term for term in terms]  # adding -0.0 keeps the sign of a zero
    return [torch.where(exact, first, value), torch.where(exact, second, terms[0]), *terms[2:]]


def plain(value):
    """Return the whole value of a local or global tensor, as a plain one."""
    if getattr(value, "is_global", False):
        everyone = flow.placement.all("cpu")
        value = value.detach().to_global(everyone, flow.sbp.broadcast).to_local(copy=True)
    return value.detach().as_subclass(torch.Tensor)


def assert_same(actual, expected, **tolerances):
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, **tolerances)
    elif isinstance(expected, torch.Tensor):
        assert actual.shape == expected.shape
        torch.testing.assert_close(plain(actual), plain(expected), equal_nan=True, **tolerances)
    else:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def assert_copies_agree(tensors):
    """Ranks that differ only along broadcast axes hold the same piece."""
    for tensor in tensors:
        piece = tensor.detach().to_local(copy=True)
        first = piece.to_global(tensor.placement, tensor.sbp, copy=True).to_local()
        torch.testing.assert_close(piece, first, rtol=0, atol=0, equal_nan=True)


def sbp_of(tensor):
    return str(tensor._state.spec.layout).split()[0]


@contextmanager
def traffic():
    """Yield a list that, after the block, has ("S0->B", shape, is_weight) for each transfer."""
    log = []

    with flow.record() as graph:
        yield log
    for transfer in graph.transfers:
        names = (",".join(map(short_name, x.sbp)) for x in (transfer.source, transfer.target))
        log.append(("->".join(names), transfer.source.shape, transfer.role == "weight"))


def on_ranks(world_size):
    """Run the body of a test on simulated ranks."""

    def decorate(test):
        @wraps(test)
        def run(*args, **kwargs):
            flow.simulate(lambda: test(*args, **kwargs), world_size)

        return run

    return decorate
