"""What converting a module leaves behind: optimizers, and other modules with the same weights."""

import copy
import io

import pytest
import torch
from backends import common_error, on_both, simulated
from layouts import assert_same, on, on_ranks
from torch import nn

import globaltensor as flow


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


def step_with_early_optimizer():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    step(flow.to_global(model, **on("B")), optimizer, flow.ones(4, 2, **on("S0")))


@on_both
def test_optimizer_made_before_to_global_raises(run):
    assert "would not train weight" in common_error(run(step_with_early_optimizer), RuntimeError)


@pytest.mark.parametrize("has_gradient", [False, True])
@on_ranks(2)
def test_optimizer_made_before_to_local_raises(has_gradient):
    model = flow.to_global(nn.Linear(2, 2), **on("B"))
    optimizer = torch.optim.SGD(model.parameters())
    if has_gradient:
        step(model, optimizer, flow.ones(4, 2, **on("S0")))
    flow.to_local(model)(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="Create the optimizer after"):
        optimizer.step()


def tied_layers():
    torch.manual_seed(0)
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    return nn.Sequential(first, second)


@on_ranks(2)
def test_layers_converted_by_separate_calls_stay_tied():
    model, reference = tied_layers(), tied_layers()
    for convert in [lambda x: flow.to_global(x, **on("B")), flow.to_local] * 2:
        for layer in model:
            convert(layer)
        assert model[0].weight is model[1].weight
    flow.to_global(list(model), **on("B"))
    step(model, torch.optim.SGD(model.parameters()), flow.ones(4, 2, **on("S0")))
    step(reference, torch.optim.SGD(reference.parameters()), torch.ones(4, 2))
    assert_same(list(model.parameters()), list(reference.parameters()))


@pytest.mark.parametrize("frozen", [0, 1])
@on_ranks(2)
def test_either_tied_layer_can_be_frozen_between_the_calls(frozen):
    model = tied_layers()
    flow.to_global(model[0], **on("B"))
    model[frozen].requires_grad_(False)
    assert not flow.to_global(model[1], **on("B")).weight.requires_grad


def test_tied_layers_cannot_go_to_different_placements():
    def program():
        model = tied_layers()
        flow.to_global(model[0], **on("B", [0]))
        try:
            flow.to_global(model[1], **on("B", [1]))
        finally:
            assert type(model[1].weight) is type(model[1].bias) is nn.Parameter

    assert "would come untied" in common_error(simulated(program), ValueError)


@on_ranks(2)
def test_constants_may_go_to_different_placements():
    model = tied_layers().requires_grad_(False)
    for rank, layer in enumerate(model):
        flow.to_global(layer, **on("B", [rank]))
        assert layer.weight.placement == on("B", [rank])["placement"]


@pytest.mark.parametrize("is_tied_when_local", [False, True])
@on_ranks(2)
def test_weights_tied_through_data_are_not_moved_apart(is_tied_when_local):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    if not is_tied_when_local:
        flow.to_global(model, **on("B"))
    model[1].weight.data = model[0].weight.data
    flow.to_global(model, **on("B"))
    for part in model, *model:
        with pytest.raises(ValueError, match="shares its memory with another"):
            flow.to_global(part, sbp=flow.sbp.split(0))
    model[1].weight.data = model[1].weight.data.clone()
    assert flow.to_global(model, sbp=flow.sbp.split(0))[0].weight.sbp == (flow.sbp.split(0),)


@pytest.mark.parametrize("ranks", [[0, 1], [1]])
@on_ranks(2)
def test_parameters_that_a_module_has_left_behind_are_not_tied_to_it(ranks):
    model, reference = tied_layers()[0], tied_layers()[0]
    held = [*flow.to_global(model, **on("B")).parameters(), model.state_dict()]
    flow.to_global(flow.to_local(model), **on("B", ranks))
    flow.to_global(model, **on("S0"))
    assert_same([model.weight, held[0]], [reference.weight] * 2)


@on_ranks(2)
def test_optimizer_made_before_unfreezing_raises():
    model = nn.Linear(2, 2).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    flow.to_global(model, **on("B"))
    optimizer.step()
    with pytest.raises(RuntimeError, match="would not train weight"):
        step(model.requires_grad_(), optimizer, flow.ones(4, 2, **on("S0")))


@on_ranks(2)
def test_replaced_parameter_can_still_be_used_alone():
    weight = nn.Parameter(torch.ones(2, 2))
    for sbp in "B", "S0":
        layer = nn.Linear(2, 2)
        layer.weight = weight
        assert flow.to_global(layer, **on(sbp)).weight.sbp == on(sbp)["sbp"]
    torch.save(weight, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(weight))
    step(weight.mul, torch.optim.SGD([weight], lr=0.25), 1.0)
    assert_same(weight, torch.full((2, 2), 0.5))


@on_ranks(2)
def test_module_split_on_meta_is_initialised_in_slices():
    def initialised(layer):
        torch.manual_seed(5)
        layer.to_empty(device="cpu").reset_parameters()
        for number, block in enumerate(layer.weight.detach().chunk(3), 1):
            nn.init.trunc_normal_(block, std=0.1 * number)
        return list(layer.parameters())

    layer = nn.Linear(4, 9, device="meta")
    flow.to_global(layer, flow.placement("meta", [0, 1]), flow.sbp.broadcast)
    flow.to_global(layer, sbp=flow.sbp.split(0))
    assert_same(initialised(layer), initialised(nn.Linear(4, 9, device="meta")))
    assert layer.weight.sbp == (flow.sbp.split(0),)


@on_ranks(2)
def test_state_that_is_assigned_keeps_the_placement_it_was_loaded_on(tmp_path):
    model, reference = flow.to_global(nn.Linear(2, 2), **on("B")), tied_layers()[0]
    flow.save(reference.state_dict(), tmp_path / "weights.pt", global_dst_rank=0)
    model.load_state_dict(flow.load(tmp_path / "weights.pt", global_src_rank=0), assign=True)
    with pytest.raises(RuntimeError, match="one placement"):
        model(flow.ones(4, 2, **on("S0")))
    flow.to_global(model, **on("B"))
    assert_same(model(flow.ones(4, 2, **on("S0"))), reference(torch.ones(4, 2)))
