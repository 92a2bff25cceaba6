"""Giving a tensor other memory works between global tensors, and never crashes otherwise."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from backends import common_error, processes
from layouts import assert_same, on, on_ranks, spread
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import globaltensor as flow


def assign_data(target, source):
    target.data = source


@pytest.mark.parametrize("in_global_mode", [False, True])
@pytest.mark.parametrize("rebind", [assign_data, torch.Tensor.set_])
@pytest.mark.parametrize("make", [torch.zeros, flow.zeros, lambda n: nn.Parameter(torch.zeros(n))])
@on_ranks(2)
def test_local_tensor_cannot_take_global_memory(make, rebind, in_global_mode):
    local, x = make(2), flow.ones(2, **on("S0"))
    mode = flow.global_mode(x.placement) if in_global_mode else nullcontext()
    with mode, torch.no_grad(), pytest.raises(RuntimeError, match="global"):
        rebind(local, x)
    assert_same(local * 2, torch.zeros(2))


@pytest.mark.parametrize("rebind", [assign_data, torch.Tensor.set_, torch.Tensor.data.__set__])
@on_ranks(2)
def test_global_tensor_takes_the_memory_and_layout_of_another(rebind):
    x, source = flow.zeros(3, **on("B")), flow.ones(2, 4, **on("S1"))
    rebind(x, source)
    source += 1
    assert (x.placement, x.sbp) == (source.placement, source.sbp)
    assert_same(x, torch.full((2, 4), 2.0))


@pytest.mark.parametrize(
    "read", [torch.utils.dlpack.to_dlpack, lambda x: torch.Tensor.apply_(x, abs)]
)
@on_ranks(2)
def test_reading_raw_memory_raises(read):
    with pytest.raises(RuntimeError, match="data pointer"):
        read(flow.ones(2, **on("S0")))


@pytest.mark.parametrize("sbp", ["B", "S0"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
@on_ranks(2)
def test_parametrization_is_added_trained_and_folded_in(wrap, sbp):
    def weight_after(convert, x):
        torch.manual_seed(0)
        layer = wrap(convert(nn.Linear(4, 4)))
        layer(x).sin().sum().backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
        return parametrize.remove_parametrizations(layer, "weight").weight

    def sharded(layer):
        return flow.to_global(flow.to_global(layer, **on("B")), **on(sbp))

    x = torch.arange(12.0).view(3, 4).sin()
    assert_same(weight_after(sharded, spread(x, "S0")), weight_after(lambda layer: layer, x))


def convert_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo")
    x = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    flow.to_global(x, **on("S0"))


def test_dtensor_is_not_taken_for_a_piece():
    assert "A DTensor is no local tensor" in common_error(processes(convert_dtensor), TypeError)
