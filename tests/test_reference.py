"""The reference model itself: against torch's autograd, and against figures worked out by eye."""

import ast
import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from strategies import generators, layouts, random_array, random_pieces, seeded, shapes

from globaltensor import reference


def assert_same(actual, expected):
    assert isinstance(actual, np.ndarray)
    assert_array_equal(actual, expected, strict=True)


def check_against_torch(rng, inputs, forward, backward, in_torch):
    """Compare a kernel with torch, from the same inputs and the same existing gradients."""
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    grads = [random_array(rng, leaf.shape, leaf.dtype) for leaf in leaves]
    for leaf, grad in zip(leaves, grads, strict=True):
        leaf.grad = torch.tensor(grad)

    outputs, expected = forward(inputs), in_torch(leaves)
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same(output, wanted.detach().numpy())
        assert not any(np.shares_memory(output, x) for x in inputs)

    upstream = [random_array(rng, y.shape, y.dtype) for y in expected]
    torch.autograd.backward(expected, [torch.tensor(grad) for grad in upstream])
    assert backward(upstream, grads) is None
    for grad, leaf in zip(grads, leaves, strict=True):
        assert_same(grad, leaf.grad.numpy())


@st.composite
def shapes_with_a_dim(draw):
    shape = draw(shapes(min_dims=1))
    return shape, draw(st.integers(0, len(shape) - 1))


counts = st.integers(1, 5)


@seeded(25)
@given(generators(), shapes_with_a_dim(), counts)
def test_partition(rng, shape_and_dim, parts):
    shape, dim = shape_and_dim
    check_against_torch(
        rng,
        [random_array(rng, shape)],
        lambda xs: reference.partition(xs[0], dim, parts),
        lambda upstream, grads: reference.partition_backward(upstream, grads[0], dim),
        lambda xs: xs[0].tensor_split(parts, dim),
    )


@seeded(25)
@given(generators(), shapes_with_a_dim(), counts)
def test_combine(rng, shape_and_dim, parts):
    shape, dim = shape_and_dim
    check_against_torch(
        rng,
        [random_array(rng, x.shape) for x in torch.empty(shape).tensor_split(parts, dim)],
        lambda xs: [reference.combine(xs, dim)],
        lambda upstream, grads: reference.combine_backward(upstream[0], grads, dim),
        lambda xs: [torch.cat(xs, dim)],
    )


@seeded(25)
@given(generators(), shapes(), counts)
def test_replicate(rng, shape, copies):
    check_against_torch(
        rng,
        [random_array(rng, shape)],
        lambda xs: reference.replicate(xs[0], copies),
        lambda upstream, grads: reference.replicate_backward(upstream, grads[0]),
        lambda xs: [xs[0].clone() for _ in range(copies)],
    )


@seeded(25)
@given(generators(), shapes(), counts)
def test_reduce(rng, shape, terms):
    check_against_torch(
        rng,
        [random_array(rng, shape) for _ in range(terms)],
        lambda xs: [reference.reduce(xs)],
        lambda upstream, grads: reference.reduce_backward(upstream[0], grads),
        lambda xs: [torch.stack(xs).sum(0)],
    )


@pytest.mark.filterwarnings("ignore:Casting complex values to real:UserWarning")
@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "float64"), ("float64", "float32"), ("float32", "complex128")],
)
@seeded(10)
@given(rng=generators(), shape=shapes())
def test_cast(source, target, rng, shape):
    check_against_torch(
        rng,
        [random_array(rng, shape, getattr(torch, source))],
        lambda xs: [reference.cast(xs[0], target)],
        lambda upstream, grads: reference.cast_backward(upstream[0], grads[0]),
        lambda xs: [xs[0].to(getattr(torch, target))],
    )


def test_a_cast_to_integers_rounds_toward_zero():
    x = np.array([-2.75, -0.5, 1.5, 300.25])
    assert_same(reference.cast(x, np.int32), np.array([-2, 0, 1, 300], np.int32))


@seeded(25)
@given(generators(), shapes_with_a_dim())
def test_reverse(rng, shape_and_dim):
    shape, dim = shape_and_dim
    check_against_torch(
        rng,
        [random_array(rng, shape)],
        lambda xs: [reference.reverse(xs[0], dim)],
        lambda upstream, grads: reference.reverse_backward(upstream[0], grads[0], dim),
        lambda xs: [xs[0].flip(dim)],
    )


@pytest.mark.parametrize(
    ("ranks", "sbp", "expected"),
    [
        ([0, 1, 2, 3], ["S0"], {0: [1, 2], 1: [3, 4], 2: [5], 3: [6]}),
        ([[0, 1], [2, 3]], ["S0", "S0"], {0: [1, 2], 1: [3], 2: [4, 5], 3: [6]}),
        ([[3, 1], [2, 0]], ["B", "S0"], {3: [1, 2, 3], 1: [4, 5, 6], 2: [1, 2, 3], 0: [4, 5, 6]}),
        ([[3, 1], [2, 0]], ["S0", "P"], {3: [1, 2, 3], 1: [0, 0, 0], 2: [4, 5, 6], 0: [0, 0, 0]}),
        (range(7), ["S0"], {0: [1], 1: [2], 2: [3], 3: [4], 4: [5], 5: [6], 6: []}),
    ],
)
def test_pieces_of_six_items(ranks, sbp, expected):
    pieces = reference.pieces(np.arange(1, 7), ranks, sbp)
    assert {rank: piece.tolist() for rank, piece in pieces.items()} == expected


def test_b_keeps_the_first_rank_of_each_group():
    held = {rank: np.array([10**rank]) for rank in range(4)}
    assert reference.value(held, [[1, 0], [2, 3]], ["S0", "B"]).tolist() == [10, 100]
    assert reference.value(held, [[1, 0], [2, 3]], ["B", "P"]).tolist() == [11]


@seeded(60)
@given(generators(), shapes(), st.data())
def test_value_undoes_pieces(rng, shape, data):
    layout, x = data.draw(layouts(len(shape))), random_array(rng, shape)
    pieces = reference.pieces(x, *layout)
    assert list(pieces) == layout.members
    assert not any(np.shares_memory(piece, x) for piece in pieces.values())
    assert_same(reference.value(pieces, *layout), x)


@seeded(60)
@given(generators(), shapes(), st.data())
def test_the_backward_of_a_layout_is_its_adjoint(rng, shape, data):
    """For a linear ``f``, ``<f(x), g> == <x, f_backward(g)>`` defines the backward."""
    layout = data.draw(layouts(len(shape)))
    whole = random_array(rng, shape, torch.float16).astype(float)
    held = {r: x.astype(float) for r, x in random_pieces(rng, shape, layout, torch.float16).items()}

    grad = np.full(shape, 3.0)
    reference.pieces_backward(held, grad, *layout)
    pieces = reference.pieces(whole, *layout)
    assert np.vdot(whole, grad - 3) == sum(np.vdot(pieces[rank], held[rank]) for rank in held)

    grads = {rank: np.full(piece.shape, 3.0) for rank, piece in held.items()}
    reference.value_backward(whole, grads, *layout)
    value = reference.value(held, *layout)
    assert np.vdot(value, whole) == sum(np.vdot(held[rank], grads[rank] - 3) for rank in held)


@pytest.mark.parametrize(
    ("ranks", "sbp", "message"),
    [
        ([0, 0], ["B"], "distinct integers"),
        ([], ["B"], "distinct integers"),
        ([0.5], ["B"], "distinct integers"),
        ([0, 1], ["B", "B"], "each axis"),
        ([[0, 1]], ["B"], "each axis"),
        ([0, 1], "S0", "each axis"),
        ([0, 1], ["S-1"], "each axis"),
    ],
)
def test_a_bad_layout_is_refused(ranks, sbp, message):
    with pytest.raises(ValueError, match=message):
        reference.pieces(np.ones(2), ranks, sbp)
    with pytest.raises(ValueError, match=message):
        reference.value({0: np.ones(2), 1: np.ones(2)}, ranks, sbp)


def test_kernels_neither_broadcast_nor_promote():
    with pytest.raises(ValueError, match="Cannot add shape"):
        reference.reduce([np.ones(2), np.ones(1)])
    with pytest.raises(TypeError):
        reference.reduce([np.ones(2), np.ones(2, np.float32)])
    with pytest.raises(TypeError):
        reference.combine([np.ones(2), np.ones(2, np.float32)], 0)
    with pytest.raises(ValueError, match=r"balanced sizes \[2, 2\], not \[3, 1\]"):
        reference.combine([np.ones(3), np.ones(1)], 0)


def test_the_model_needs_only_numpy_and_exports_all_that_it_defines():
    body = ast.parse(inspect.getsource(reference)).body
    imported = {node.module for node in body if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in body if isinstance(node, ast.Import) for name in node.names}
    assert {name.partition(".")[0] for name in imported} == {"collections", "numpy", "re", "typing"}
    defined = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    assert sorted(name for name in defined if name[0] != "_") == reference.__all__
