"""OneFlow's factories, modes, attributes and errors, beyond the cases that were run on it."""

import copy
import importlib
import os
import pickle
import subprocess
import sys
import traceback
from functools import partial

import numpy as np
import pytest
import torch
from backends import common_error, on_both, processes, results, simulated
from layouts import GRID, assert_copies_agree, assert_same, on, on_ranks, sbp_of, spread

import globaltensor as flow
from globaltensor._launch.processes import LOOPBACK_ONLY
from globaltensor._values.errors import LayoutError
from globaltensor.utils import global_view

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split
WHOLE = torch.arange(20.0, dtype=torch.float64).reshape(4, 5).t()
FACTORIES = {
    "zeros_like": lambda lib, x, **kw: lib.zeros_like(input=x, **kw),
    "ones_like": lambda lib, x, **kw: lib.ones_like(x, dtype=torch.int8, **kw),
    "full_like": lambda lib, x, **kw: lib.full_like(x, fill_value=3, requires_grad=True, **kw),
    "empty_like": lambda lib, x, **kw: lib.empty_like(x, **kw).fill_(1),
    "rand_like": lambda lib, x, **kw: lib.rand_like(x, **kw),
    "randn_like": lambda lib, x, **kw: lib.randn_like(x, generator=torch.Generator(), **kw),
    "randint_like": lambda lib, x, **kw: lib.randint_like(x, 2, 90, **kw),
    "new_zeros": lambda lib, x, **kw: lib.Tensor.new_zeros(x, 3, 2, **kw),
    "new_ones": lambda lib, x, **kw: lib.Tensor.new_ones(x, size=(3,), **kw),
    "new_full": lambda lib, x, **kw: lib.Tensor.new_full(x, (3, 2), 7, **kw),
    "new_empty": lambda lib, x, **kw: lib.Tensor.new_empty(x, (3,), **kw).fill_(2),
    "new_tensor": lambda lib, x, **kw: lib.Tensor.new_tensor(x, [1, 2], requires_grad=True, **kw),
    "normal": lambda lib, x, **kw: lib.normal(2.0, 3.0, (5, 2), **kw),
    "logspace": lambda lib, x, **kw: lib.logspace(0, 2, 5, base=2, **kw),
    "hann_window": lambda lib, x, **kw: lib.hann_window(7, periodic=False, **kw),
    "kaiser_window": lambda lib, x, **kw: lib.kaiser_window(7, **kw),
    "tril_indices": lambda lib, x, **kw: lib.tril_indices(3, 3, **kw),
    "Tensor": lambda lib, x, **kw: lib.Tensor([[1, 2], [3, 4]], **kw),
    "Tensor of sizes": lambda lib, x, **kw: lib.Tensor(x.shape, **kw).fill_(1),
    "empty Tensor": lambda lib, x, **kw: lib.Tensor(**kw),
    "IntTensor": lambda lib, x, **kw: lib.IntTensor(3, 2, **kw).fill_(1),
    "DoubleTensor": lambda lib, x, **kw: lib.DoubleTensor(np.arange(3.0), **kw),
}


@pytest.mark.parametrize("name", FACTORIES)
@on_ranks(4)
def test_every_factory_takes_a_layout(name):
    torch.manual_seed(3)
    expected = FACTORIES[name](torch, WHOLE)
    layouts = on("S0"), on("P", [2, 0]), on("B,S0", GRID)
    for template in WHOLE, flow.tensor(WHOLE), spread(WHOLE, "S1", [1, 3]):
        strided = template if template is WHOLE else template.t().contiguous().t()
        for layout in layouts:
            torch.manual_seed(3)
            x = FACTORIES[name](flow, strided, **layout)
            assert (x.placement, list(x.sbp)) == (layout["placement"], list(layout["sbp"]))
            assert (x.is_leaf, x.requires_grad) == (True, expected.requires_grad)
            assert_same(x, expected)
            assert_copies_agree([x])
    torch.manual_seed(3)
    local = FACTORIES[name](flow, WHOLE)
    assert (type(local), local.is_leaf) == (flow.Tensor, True)
    assert_same(local, expected)


@on_ranks(2)
def test_what_is_left_out_comes_from_a_global_template():
    x, last = spread(WHOLE, "S1"), flow.placement("cpu", [1])
    assert flow.ones_like(x, sbp=P).placement == x.placement
    assert flow.ones_like(x, placement=last).sbp == x.new_ones(placement=last).sbp == (S(1),)
    assert x.new_ones(3, placement=last).sbp == x.new_tensor([1], placement=last).sbp == (B,)
    assert flow.new_tensor(x, data=[[1, 2]]).sbp == (S(1),)
    assert x.new_zeros().shape == x.shape
    with pytest.raises(ValueError, match="both placement and sbp"):
        flow.ones_like(WHOLE, sbp=B)
    with pytest.raises(ValueError, match="out of range"):
        x.new_ones(3, sbp=S(1))
    with pytest.raises(TypeError, match="no tensors"):
        flow.normal(WHOLE, 1.0, **on("B"))


@on_ranks(2)
def test_a_class_joins_local_tensors_and_keeps_global_ones():
    own = flow.tensor([flow.env.get_rank()])
    joined = flow.Tensor(own, **on("S0"))
    own += 5
    assert_same(joined, torch.tensor([0.0, 1.0]))
    assert_same(flow.LongTensor(joined), torch.tensor([0, 1]))
    assert sbp_of(flow.Tensor(joined)) == "S0"
    assert sbp_of(flow.Tensor(joined, sbp=B)) == "B"


def test_a_typed_constructor_still_serves_as_torchs_type():
    assert isinstance(torch.ones(1), flow.FloatTensor | flow.IntTensor)
    assert not isinstance(flow.ones(1), (flow.LongTensor, flow.DoubleTensor))
    assert torch.ones(1).type(flow.LongTensor).dtype == flow.LongTensor.dtype == torch.int64
    assert torch.nn.Linear(1, 1).type(flow.DoubleTensor).weight.dtype == torch.float64
    assert isinstance(None, None | flow.FloatTensor)
    assert pickle.loads(pickle.dumps(flow.IntTensor))([1]).is_local
    assert {torch.FloatTensor: 1}[flow.FloatTensor] == 1
    assert isinstance(flow.FloatTensor, type)
    given = torch.ones(1)
    assert (type(flow.FloatTensor(given)), type(given)) == (flow.Tensor, torch.Tensor)


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
@on_ranks(1)
def test_a_typed_constructor_sets_the_default_type():
    flow.set_default_tensor_type(flow.DoubleTensor)
    assert flow.Tensor(2, **on("B")).dtype == torch.float64


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: flow.full_like(WHOLE, fill_value=rank, **on("S0")).tolist(),
        lambda rank: flow.rand_like(WHOLE[rank:], **on("B")),
    ],
)
def test_templates_and_values_that_vary_by_rank_are_noticed(make):
    assert common_error(simulated(lambda: make(flow.env.get_rank())), flow.OutOfStepError)


def test_what_worked_on_torchs_own_objects_still_does():
    from globaltensor.utils.data._utils.collate import default_collate

    assert default_collate is torch.utils.data.default_collate
    assert "DataLoader" in dir(flow.utils.data)
    theirs, ours = (
        torch.utils.data.DistributedSampler([1], 1, 0),
        flow.utils.data.DistributedSampler,
    )
    assert isinstance(theirs, ours)
    assert not isinstance(theirs, type("Own", (ours,), {"__module__": "user"}))
    assert torch.fx.symbolic_trace(lambda a: flow.ones_like(a))(torch.zeros(1)) == 1
    with pytest.raises(TypeError):
        flow.ones(2).new_tensor()


def test_check_follows_the_new_factories():
    def model(x):
        with global_view.global_mode(True, **on("S0")):
            ones = torch.ones(5, 4) + flow.Tensor(5, 4).fill_(1)
        x.check_meta_consistency()
        return flow.matmul(x * ones, flow.ones_like(x, sbp=B), transpose_b=True, alpha=2)

    def program():
        x = spread(WHOLE, "S0")
        assert flow.check(model, x)
        assert_same(model(x), 4 * WHOLE @ torch.ones_like(WHOLE).t())

    flow.simulate(program)


@on_ranks(2)
def test_modes_nest():
    def state():
        x, now = torch.ones(2), global_view.current_global_mode()
        assert getattr(x, "is_global", False) == now.is_enabled
        return now.is_enabled and (x.sbp == now.sbp, sbp_of(x))

    with flow.global_mode(flow.placement.all("cpu")):
        assert state() == (True, "B")
        assert flow.Tensor(2).is_local
        with global_view.global_mode(True, **on("S0")):
            assert state() == (True, "S0")
            x = flow.Tensor(2)
            assert (sbp_of(x), sbp_of(torch.tensor(1.0))) == ("S0", "B")
            assert sbp_of(flow.ones_like(WHOLE[0, 0])) == sbp_of(flow.normal(0, 1, ())) == "B"
            assert flow.normal(0, 1, 3).shape == flow.normal(0, 1, size=3).shape == (3,)
            assert sbp_of(flow.ones_like(WHOLE)) == sbp_of(flow.nn.Linear(2, 2).weight) == "S0"
            with global_view.global_mode(False):
                assert state() is False
                with pytest.raises(RuntimeError, match="a local one"):
                    x + torch.ones(2)
                with global_view.global_mode(True, **on("P")):
                    assert state() == (True, "P")
                    assert torch.arange(3).tolist() == [0, 1, 2]
            assert state() == (True, "S0")
    with pytest.raises(RuntimeError, match="no placement"):
        _ = global_view.current_global_mode().placement


def test_leaves_that_are_not_tensors():
    with pytest.warns(UserWarning, match=r"input\['a'\] is no tensor"):
        assert global_view.to_global({"a": "text"}, *on("B").values(), True) == {"a": "text"}


@on_ranks(2)
def test_ids_agree_between_ranks_and_tell_tensors_apart():
    x, twin, other = flow.ones(2, **on("S0")), flow.ones(2, **on("S0")), flow.zeros(2, **on("B"))
    if flow.env.get_rank():
        other.global_id()
    ids = [each.global_id() for each in (x, twin, other, copy.deepcopy(x))]
    assert len(set(ids)) == 4
    assert x.add_(1).global_id() == ids[0]
    assert flow.tensor(ids, **on("B")).tolist() == ids


def test_meta_that_differs_by_rank_is_found():
    def program():
        flow.ones(2 + flow.env.get_rank(), **on("B")).check_meta_consistency()

    assert "rank 1: float32[3], B on cpu" in common_error(simulated(program), LayoutError)


def placement_by_nodes():
    grid = flow.placement(device_type="cpu", device_ids={1: range(2), 0: 1}, hierarchy=(3, 1))
    return flow.env.get_node_size(), grid.ranks.tolist(), grid.hierarchy


def test_nodes_are_the_launchers():
    expected = [(2, [[2], [3], [1]], (3, 1))] * 4
    assert results(processes(placement_by_nodes, 4, LOCAL_WORLD_SIZE="2")) == expected
    assert "no device 0 on node 1" in common_error(simulated(placement_by_nodes, 4), LayoutError)
    with pytest.raises(ValueError, match="cannot fill"):
        flow.placement("cpu", [0, 1], (3,))


@pytest.mark.parametrize("sbp", ["S0", "S1", "P"])
@on_ranks(2)
def test_matmul_keywords(sbp):
    a = spread(WHOLE.clone().requires_grad_(), sbp)
    product = flow.matmul(a, a, True, False, 0.5)
    assert_same(product, 0.5 * WHOLE.t() @ WHOLE)
    product.sum().backward()
    assert_same(a.grad, WHOLE.sum(1, keepdim=True).expand(5, 4))
    counts, out = a.long(), flow.empty(5, 5, dtype=torch.int64, **on("B"))
    assert flow.matmul(counts, counts, transpose_b=True, alpha=2.0, out=out) is out
    assert_same(out, 2 * (WHOLE @ WHOLE.t()).long())
    with pytest.raises(ValueError, match="whole alpha"):
        flow.matmul(counts, counts, transpose_b=True, alpha=0.5)


@on_ranks(2)
def test_functions_for_the_two_conversions():
    own = torch.ones(2, requires_grad=True)
    x = flow.global_to_global(flow.local_to_global(own, **on("S0")), sbp=B, grad_sbp=())
    (3 * x).sum().backward()
    assert (x.shape, own.grad.tolist()) == ((4,), [3, 3])


@on_ranks(4)
def test_load_maps_to_a_device_or_a_placement(tmp_path):
    path, grid = tmp_path / "x.pt", flow.placement("cpu", GRID)
    flow.save({"x": WHOLE, "tied": WHOLE}, path, global_dst_rank=0)
    for source in None, 1:
        loaded = flow.load(path, source, grid)
        assert (loaded["x"].placement, loaded["x"] is loaded["tied"]) == (grid, True)
        assert_same(loaded["x"], WHOLE)
        on_meta = flow.load(path, source, map_location="meta")["x"]
        assert (on_meta.is_meta, on_meta.is_global) == (True, source is not None)
    with flow.global_mode(grid):
        flow.save(torch.arange(3), path, global_dst_rank=0)
        assert flow.load(path, 0).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="device or a placement"):
        flow.load(path, map_location={})


def train_in_parallel():
    torch.manual_seed(flow.env.get_rank())
    model = flow.nn.parallel.DistributedDataParallel(flow.nn.Linear(1, 1), bucket_size=2)
    data = flow.utils.data.TensorDataset(flow.arange(4.0)[:, None])
    sampler = flow.utils.data.DistributedSampler(data, shuffle=False)
    ((x,),) = flow.utils.data.DataLoader(data, batch_size=4, sampler=sampler)
    model(x).mean().backward()
    everyone = flow.ones(2, **on("S0")).sum().item()
    return model.weight.item(), model.weight.grad.item(), everyone


@on_both
@pytest.mark.parametrize("size", [1, 2])
def test_data_parallelism_needs_no_set_up(run, size):
    torch.manual_seed(0)
    assert results(run(train_in_parallel, size)) == [(torch.nn.Linear(1, 1).weight, 1.5, 2)] * size


def test_data_parallelism_refuses_a_global_module():
    with pytest.raises(ValueError, match="weight is global"):
        flow.nn.parallel.DistributedDataParallel(flow.nn.Linear(1, 1).to_global(**on("B")))


@pytest.mark.parametrize(
    "mistake",
    [
        partial(flow.placement, "gpu", [0]),
        partial(flow.placement, "cpu", [0, 0]),
        partial(flow.ones, 2, placement=flow.placement("cpu", [5]), sbp=B),
        partial(flow.ones, 2, placement=flow.placement("cpu", [0]), sbp=[B, B]),
        partial(flow.tensor, 1, placement=flow.placement("cpu", [0]), sbp=S(0)),
        partial(flow.to_global, torch.ones(1), sbp=B),
    ],
)
def test_a_bad_layout_is_both_errors_and_prints_as_it_did(mistake):
    with pytest.raises(RuntimeError) as raised:
        mistake()
    for error in raised.value, pickle.loads(pickle.dumps(raised.value)):
        assert isinstance(error, ValueError)
        assert isinstance(error, RuntimeError)
        assert traceback.format_exception_only(error) == [f"ValueError: {raised.value}\n"]


@pytest.mark.parametrize("name", ["nn.Graph", "nn.graph", "_C", "_oneflow_internal"])
def test_what_is_left_out_says_so(name):
    parent, _, child = f"globaltensor.{name}".rpartition(".")
    with pytest.raises(AttributeError, match="not provided"):
        getattr(importlib.import_module(parent), child)
    with pytest.raises(ImportError, match="not provided"):
        exec(f"from {parent} import {child}")


def test_the_package_can_stand_in_for_oneflow():
    program = """
import sys, globaltensor, torch
sys.modules["oneflow"] = globaltensor
import oneflow.nn.functional as F, oneflow.sbp
from oneflow.nn.parallel import DistributedDataParallel
from oneflow.utils.data.dataloader import DataLoader
from oneflow.utils.global_view import global_mode
assert F is torch.nn.functional and DataLoader is torch.utils.data.DataLoader
assert oneflow.nn is sys.modules["globaltensor.nn"]
DistributedDataParallel(oneflow.nn.Linear(1, 1))(oneflow.ones(1)).backward()
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | LOOPBACK_ONLY)
