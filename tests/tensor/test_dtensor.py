"""to_dtensor and from_dtensor."""

from itertools import product

import pytest
import torch
from backends import common_error, on_both, results, simulated
from layouts import GRID, assert_same, on, on_ranks, sbp_of, spread
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import globaltensor as flow
from globaltensor._values.errors import LayoutError

NAMES = ["S0", "S1", "B", "P"]
PLACEMENTS = {"S0": Shard(0), "S1": Shard(1), "B": Replicate(), "P": Partial()}


def numbers(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).reshape(shape)


def round_trip(whole, sbp, ranks=None):
    x = spread(whole.clone().requires_grad_(), sbp, ranks)
    d = flow.to_dtensor(x)
    assert d.placements == tuple(PLACEMENTS[name] for name in sbp.split(","))
    assert torch.equal(d.full_tensor(), whole)
    if "P" not in sbp:
        theirs = distribute_tensor(whole, d.device_mesh, d.placements, src_data_rank=None)
        assert torch.equal(d.to_local(), theirs.to_local())
    back = flow.from_dtensor(d * 3)
    assert sbp_of(flow.from_dtensor(d)) == sbp
    assert_same(back, whole * 3)
    (back * back).sum().backward()
    assert_same(x.grad, 18 * whole)
    assert sbp_of(x.grad) == sbp


def on_one_axis():
    for shape, sbp in product([(6, 3), (4, 7), (1, 2), (0, 4)], NAMES):
        round_trip(numbers(*shape), sbp)
    round_trip(torch.tensor(5.0), "P")


@on_both
def test_value_pieces_and_gradient_on_one_axis(run):
    results(run(on_one_axis, 3))


@pytest.mark.parametrize("grid", [[[0, 1, 2], [3, 4, 5]], [[0, 3], [1, 4], [2, 5]]])
@on_ranks(6)
def test_value_pieces_and_gradient_on_a_grid(grid):
    for shape, sbp in product([(7, 4), (2, 9)], product(NAMES, repeat=2)):
        round_trip(numbers(*shape), ",".join(sbp), grid)


@on_ranks(3)
def test_only_what_changes_rank_is_sent():
    with flow.record() as graph:
        d = flow.to_dtensor(flow.arange(4.0, **on("S0")))
        flow.from_dtensor(d)
    assert d.to_local().tolist() == [[0, 1], [2, 3], []][flow.env.get_rank()]
    assert [transfer.bytes for transfer in graph.transfers] == [4, 4]


@pytest.mark.parametrize("sbp", ["S0,S1", "B,S0", "P,B"])
@on_ranks(4)
def test_memory_is_shared_and_nothing_sent(sbp):
    x = spread(numbers(3, 4), sbp, GRID)
    flow.to_dtensor(x)  # which makes the mesh
    with flow.strict():
        d = flow.to_dtensor(x)
        back = flow.from_dtensor(d)
    assert x.data_ptr() == d.to_local().data_ptr() == back.data_ptr()
    row = x[1]
    back.mul_(2)
    assert torch.equal(d.full_tensor(), 2 * numbers(3, 4))
    assert_same(row, 2 * numbers(3, 4)[1])


@on_ranks(2)
def test_a_sum_is_not_reused_after_a_write_to_the_dtensor():
    x = spread(numbers(4), "P")
    d = flow.to_dtensor(x)
    assert_same(x, numbers(4))
    d.mul_(2)
    assert_same(x, 2 * numbers(4))


@on_ranks(2)
def test_autograd_sees_writes_to_the_shared_memory():
    x = spread(numbers(4).requires_grad_(), "S0")
    d = flow.to_dtensor(x.detach()).clone().requires_grad_()
    for source, convert in (x, flow.to_dtensor), (d, flow.from_dtensor):
        with pytest.raises(RuntimeError, match="modified inplace"):
            convert(source * 1).mul_(2)
        squares = (source * source).sum()
        convert(source.detach()).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            squares.backward()


@on_ranks(2)
def test_gradients_of_two_leaves_do_not_share_memory():
    a, b = (spread(numbers(4).requires_grad_(), "S0") for _ in range(2))
    for _ in range(2):
        (flow.to_dtensor(a) + flow.to_dtensor(b)).square().sum().backward()
    assert_same([a.grad, b.grad], [8 * numbers(4)] * 2)


@on_ranks(3)
def test_second_derivative():
    x = spread(numbers(4).requires_grad_(), "S0")
    cubes = flow.from_dtensor(flow.to_dtensor(x) ** 3).sum()
    (slope,) = torch.autograd.grad(cubes, x, create_graph=True)
    assert_same(torch.autograd.grad(slope.sum(), x)[0], 6 * numbers(4))


@on_ranks(2)
def test_views_keep_working():
    x = spread(numbers(4, 6), "S0")
    joined = flow.to_global(numbers(3, 2).t(), **on("S0"))
    for view, whole in [
        (x.t(), numbers(4, 6).t()),
        (x[:, :3], numbers(4, 6)[:, :3]),
        (x[1], numbers(4, 6)[1]),
        (joined, numbers(3, 2).t().repeat(2, 1)),
    ]:
        d = flow.to_dtensor(view)
        assert torch.equal(d.contiguous().full_tensor(), whole)
        if d.placements != (Shard(1),):
            assert torch.equal(d.reshape(-1).full_tensor(), whole.reshape(-1))


@pytest.mark.parametrize("sbp", ["S0", "B", "P"])
@on_ranks(3)
def test_ranks_out_of_order_and_outside(sbp):
    x = spread(numbers(5).requires_grad_(), sbp, [2, 0])
    d = flow.to_dtensor(x)
    assert d.device_mesh.mesh.tolist() == [0, 2]
    if flow.env.get_rank() != 1:
        assert torch.equal(d.detach().full_tensor(), numbers(5))
    back = flow.from_dtensor(d)
    assert_same(back, numbers(5))
    back.square().sum().backward()
    assert_same(x.grad, 2 * numbers(5))


@on_ranks(4)
def test_a_mesh_of_the_user_and_placements_without_an_sbp():
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    assert flow.to_dtensor(spread(numbers(4), "S0,B", GRID), mesh).device_mesh is mesh
    own = torch.tensor([float(flow.env.get_rank())])
    for op, expected in ("max", [1.0, 3.0]), ("avg", [0.5, 2.5]):
        x = flow.from_dtensor(DTensor.from_local(own, mesh, [Shard(0), Partial(op)]))
        assert (sbp_of(x), x.tolist()) == ("S0,B", expected)
    layer = torch.nn.Linear(3, 8)
    whole = layer.weight.detach().clone()
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    assert_same(flow.from_dtensor(layer.weight), whole)


def test_alone_and_on_meta():
    def program():
        x = flow.empty(4, 2, placement=flow.placement.all("meta"), sbp=flow.sbp.split(0))
        with flow.global_mode(flow.placement.all("cpu")):
            back = flow.from_dtensor(flow.to_dtensor(x))
        return back.placement == x.placement, back.shape

    for size in 1, 3:
        assert flow.simulate(program, size) == [(True, (4, 2))] * size


def uneven_without_a_shape(mesh):
    return DTensor.from_local(torch.ones(2 - flow.env.get_rank()), mesh, [Shard(0)])


def small_piece_first(mesh):
    piece = torch.ones(1 + flow.env.get_rank())
    return DTensor.from_local(piece, mesh, [Shard(0)], shape=(3,), stride=(1,))


def backwards(mesh):
    return DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [1, 0]), [Shard(0)])


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (uneven_without_a_shape, "rank 1: float32[2]"),
        (small_piece_first, "a piece of another shape"),
        (backwards, "must ascend"),
    ],
)
def test_a_bad_dtensor_raises_on_every_rank(make, text):
    def program():
        torch.distributed.init_process_group("gloo")
        flow.from_dtensor(make(DeviceMesh("cpu", [0, 1])))

    assert text in common_error(simulated(program), LayoutError)


def test_other_tensors_are_refused():
    with pytest.raises(TypeError, match="needs a global tensor"):
        flow.to_dtensor(flow.ones(2))
    with pytest.raises(TypeError, match="needs a DTensor"):
        flow.from_dtensor(flow.ones(2))
