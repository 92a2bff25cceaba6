"""Conversions against the NumPy reference model, and their traffic against the byte table."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import GRID, on
from strategies import (
    DIFFERENTIABLE_DTYPES,
    DTYPES,
    WORLD_SIZE,
    Layout,
    generators,
    layout_pairs,
    layouts,
    random_array,
    random_pieces,
    seeded,
    shapes,
    to_numpy,
    to_torch,
)

import globaltensor as flow
from globaltensor import reference
from globaltensor._world import simulated

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
same = np.testing.assert_array_equal


def mine(pieces, dtype):
    """Return the calling rank's piece. Outside the placement, any tensor will do."""
    return to_torch(pieces.get(flow.env.get_rank(), np.ones((1, 2))), dtype)


def assert_holds(found, value, layout):
    """Check that the ranks' pieces stand for `value`, that replicas agree, and who has none."""
    inside = {rank: found[rank] for rank in layout.members}
    same(reference.value(inside, *layout), value, strict=True)
    grid = np.array(layout.ranks)
    firsts = np.broadcast_to(
        grid[tuple(slice(1 if s == "B" else None) for s in layout.sbp)], grid.shape
    )
    for rank, first in zip(grid.flat, firsts.flat, strict=True):
        same(found[rank], found[first], strict=True)
    assert all(piece.size == 0 for rank, piece in enumerate(found) if rank not in inside)


@seeded(200)
@given(st.data(), shapes(), st.sampled_from(DTYPES), generators())
def test_local_to_global_to_any_layout(data, shape, dtype, rng):
    source, target = data.draw(layout_pairs(len(shape)))
    pieces = random_pieces(rng, shape, source, dtype)
    value = reference.value(pieces, *source)

    def program():
        x = mine(pieces, dtype).to_global(**source.flow)
        y = x.to_global(**target.flow)
        assert (y.shape, y.dtype) == (shape, dtype)
        assert {"placement": y.placement, "sbp": y.sbp} == target.flow
        return to_numpy(x.to_local()), to_numpy(y.to_local())

    before, after = zip(*flow.simulate(program, WORLD_SIZE), strict=True)
    assert_holds(before, value, source)
    assert_holds(after, value, target)


@seeded(20)
@given(layout_pairs(2), generators())
def test_large_tensors_whose_sums_are_shared_out(pair, rng):
    source, target = pair
    pieces = random_pieces(rng, (131, 257), source)

    def program():
        x = mine(pieces, torch.float64).to_global(**source.flow)
        return x.to_global(**target.flow).to_local().numpy()

    assert_holds(flow.simulate(program, WORLD_SIZE), reference.value(pieces, *source), target)


@seeded(100)
@given(st.data(), shapes(), st.sampled_from(DIFFERENTIABLE_DTYPES), generators())
def test_gradients_of_all_three_conversions_accumulate(data, shape, dtype, rng):
    source, target = data.draw(layout_pairs(len(shape)))
    pieces, existing = (random_pieces(rng, shape, source, dtype, terms=64) for _ in range(2))
    upstream = random_pieces(rng, shape, target, dtype, terms=64)
    of_whole = np.zeros_like(reference.value(pieces, *source))
    reference.pieces_backward(upstream, of_whole, *target)

    def program():
        x, inside = mine(pieces, dtype).requires_grad_(), flow.env.get_rank() in target.members
        x.grad = mine(existing, dtype)
        y = x.to_global(**source.flow).to_global(**target.flow).to_local()
        y.backward(mine(upstream, dtype) if inside else torch.zeros_like(y))
        return to_numpy(x.grad)

    found = flow.simulate(program, WORLD_SIZE)
    added = {rank: found[rank] - existing[rank] for rank in source.members}
    if "B" in source.sbp:  # how the replicas share the gradient depends on the way it came
        same(reference.value(added, *source.replacing(B="P", P="B")), of_whole)
    else:
        reference.value_backward(of_whole, existing, *source)
        for rank in source.members:
            same(found[rank], existing[rank])


@seeded(60)
@given(st.data(), shapes(min_dims=1), st.sampled_from([np.int32, np.float32]), generators())
def test_cast_and_reverse(data, shape, kind, rng):
    layout = data.draw(layouts(len(shape)))
    dim = data.draw(st.integers(0, len(shape) - 1))
    pieces = random_pieces(rng, shape, layout, torch.float16)
    pieces = {rank: piece.astype(np.float64) for rank, piece in pieces.items()}
    upstream, existing = (random_array(rng, shape, torch.float16).astype(kind) for _ in range(2))
    expected = reference.reverse(reference.cast(reference.value(pieces, *layout), kind), dim)
    of_cast, grad = np.zeros(shape, kind), existing.astype(np.float64)
    reference.reverse_backward(upstream, of_cast, dim)
    reference.cast_backward(of_cast, grad)

    def program():
        x = mine(pieces, torch.float64).to_global(**layout.flow).requires_grad_()
        y = x.to(getattr(torch, kind.__name__)).flip(dim)
        same(y.numpy(), expected, strict=True)
        if y.requires_grad:
            x.grad = torch.zeros_like(x) + flow.tensor(existing, **layout.flow)
            y.backward(flow.tensor(upstream, **layout.flow))
            same(x.grad.numpy(), grad, strict=True)

    flow.simulate(program, WORLD_SIZE)


@pytest.fixture
def multiples_sent(monkeypatch):
    """Return a function that converts a tensor, and counts what the backend delivers."""
    counts, transfer = [], simulated._SimulatedRank.transfer

    def counting(self, intent, members, device, sends, receives):
        receives = list(receives)
        counts.extend(receive.buffer.numel() for receive in receives)
        transfer(self, intent, members, device, sends, receives)

    def convert(source, target, shape=(120, 120)):
        flow.simulate(lambda: flow.ones(shape, **source.flow).to_global(**target.flow), WORLD_SIZE)
        return sum(counts) / np.prod(shape)

    monkeypatch.setattr(simulated._SimulatedRank, "transfer", counting)
    return convert


P, Q = 3, 5
BYTE_TABLE = {
    ("S0", "S0"): (0, 1),
    ("S0", "S1"): ((P - 1) / P, 1),
    ("S0", "B"): (P - 1, Q),
    ("S0", "P"): (0, 1),
    ("B", "S0"): (0, 1),
    ("B", "P"): (0, 1),
    ("B", "B"): (0, Q),
    ("P", "S0"): (P - 1, P),
    ("P", "B"): (2 * (P - 1), P + Q - 1),
    ("P", "P"): (0, P),
}


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize(("source", "target"), BYTE_TABLE)
def test_traffic_is_that_of_the_byte_table(source, target, disjoint, multiples_sent):
    first, second = list(range(P)), list(range(P, P + Q))
    sent = multiples_sent(
        Layout(first, (source,)), Layout(second if disjoint else first, (target,))
    )
    assert sent == pytest.approx(BYTE_TABLE[source, target][disjoint])


@pytest.mark.parametrize(
    ("source", "target", "lacking"),
    [
        (Layout(GRID, ("S0", "S1")), Layout(GRID, ("S1", "S0")), 0.5),
        (Layout(GRID, ("S0", "S0")), Layout([0, 1, 2, 3], ("S0",)), 0),
        (Layout([0, 1], ("B",)), Layout([1, 2], ("B",)), 1),
    ],
)
def test_only_what_a_receiver_lacks_is_sent(source, target, lacking, multiples_sent):
    assert multiples_sent(source, target) == lacking


def test_the_first_rank_of_a_placement_is_the_first_given():
    def program():
        return flow.tensor([flow.env.get_rank()]).to_global(**on("B", [1, 0])).tolist()

    assert flow.simulate(program) == [[1], [1]]
