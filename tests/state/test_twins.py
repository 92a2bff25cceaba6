"""Global tensors that are made from the same local memory never let their copies drift apart."""

import copy

import numpy as np
import pytest
import torch
from backends import common_error, on_both, results, simulated
from layouts import GRID, assert_copies_agree, assert_same, on, on_ranks

import globaltensor as flow
from globaltensor._values.errors import LayoutError


def matrix():
    return torch.arange(12.0).view(3, 4)


def from_one_array():
    array = np.arange(12.0, dtype="f").reshape(3, 4)
    return torch.from_numpy(array), torch.from_numpy(array[1:])


# The second lies within the first.
NESTED = {
    "the same": lambda: (x := matrix(), x),
    "detached": lambda: (x := matrix(), x.detach()),
    "a row": lambda: (x := matrix(), x[1]),
    "a column": lambda: (x := matrix(), x[:, 1]),
    "transposed": lambda: (x := matrix(), x.t()),
    "transposed first": lambda: ((x := matrix()).t(), x),
    "the same column": lambda: ((x := matrix())[:, 1], x[:, 1]),
    "one array": from_one_array,
}
OTHERS = {
    "the row first": lambda: ((x := matrix())[1], x),
    "overlapping": lambda: ((x := matrix())[:2], x[1:]),
    "another dtype": lambda: (x := matrix(), x.view(torch.int32)),
    "expanded": lambda: ((x := matrix())[0].expand(2, 4), x),
}


def write_both(first, second):
    first[0] = 7
    second[-1] += 1
    return first, second


@pytest.mark.parametrize("check_meta", [True, False])
@pytest.mark.parametrize("layout", [("B", [0, 1, 2, 3]), ("B", [2, 1]), ("B,B", GRID)])
@pytest.mark.parametrize("name", NESTED)
@on_ranks(4)
def test_tensors_from_the_same_memory_share_it_on_every_rank(name, layout, check_meta):
    pair = [flow.to_global(x, **on(*layout), check_meta=check_meta) for x in NESTED[name]()]
    assert_same(write_both(*pair), write_both(*NESTED[name]()))
    assert_copies_agree(pair)


@pytest.mark.parametrize("sbps", [("B", "B"), ("B", "S0"), ("S0", "B"), ("P", "B")])
@pytest.mark.parametrize("name", OTHERS | NESTED)
@on_ranks(2)
def test_copies_agree_after_writes_to_global_tensors(name, sbps):
    locals_ = (OTHERS | NESTED)[name]()
    pair = [flow.to_global(x, **on(sbp)) for x, sbp in zip(locals_, sbps, strict=True)]
    assert_copies_agree(write_both(*pair))


@pytest.mark.parametrize("sbp", ["B,B", "B,S0", "S1,B", "S0,S1"])
@on_ranks(4)
def test_round_trip_through_the_piece_gives_a_twin(sbp):
    x = flow.tensor(matrix(), **on(sbp, GRID))
    twin = x.to_local().to_global(**on(sbp, GRID))
    flat = twin.view(-1)
    x += 1
    assert_same(flat, matrix().view(-1) + 1)
    x, twin = copy.deepcopy((x, twin))
    flat = twin.view(-1)
    x += 1
    assert_same(flat, matrix().view(-1) + 2)


@on_ranks(2)
def test_second_tensor_is_a_copy_if_only_the_giver_reuses_its_memory():
    given, others = matrix(), [torch.empty(3, 4), torch.empty(3, 4)]
    pair = [flow.to_global(x if flow.env.get_rank() else given, **on("B")) for x in others]
    pair[0] += 1
    assert_same(pair, [matrix() + 1, matrix()])
    assert_copies_agree(pair)


@on_ranks(2)
def test_piece_that_receives_a_broadcast_is_left_as_it_was():
    x, rank = flow.tensor(matrix(), **on("B")), flow.env.get_rank()
    piece = x.to_local().add_(rank)
    assert_same([piece.to_global(**on("B")), piece], [matrix(), matrix() + rank])


@on_ranks(2)
def test_memory_is_shared_again_once_its_holder_is_gone():
    local = matrix()
    for sbp in ["B", "S0"] * 20:
        shares = flow.to_global(local, **on(sbp)).data_ptr() == local.data_ptr()
        assert shares == (sbp == "S0" or flow.env.get_rank() == 0)


def tied_through_data():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    model[1].weight.data = model[0].weight.data
    model[2].weight.data = model[0].weight.data.t()
    return model


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
    return list(model.parameters())


def train_tied_weights():
    model, reference = tied_through_data(), tied_through_data()
    snapshot = flow.to_global(model.state_dict(), **on("B"))
    flow.to_global(model, **on("B"))
    expected = trained(reference, torch.ones(4, 2))
    assert_same(trained(model, flow.ones(4, 2, **on("S0"))), expected)
    assert_same(list(snapshot.values()), expected)
    assert_copies_agree([*model.parameters(), *snapshot.values()])


@on_both
def test_weights_tied_through_data_and_a_state_dict_follow_training(run):
    results(run(train_tied_weights))


def test_tied_weights_cannot_get_different_layouts():
    def program():
        model = tied_through_data()
        flow.to_global(model[0], **on("B"))
        flow.to_global(model[1], **on("B", [0]))

    assert "cannot stay tied" in common_error(simulated(program), LayoutError)


@pytest.mark.parametrize("sbp", ["B,B", "S0,B", "B,P"])
def test_save_refuses_copies_that_differ(sbp, tmp_path):
    path = tmp_path / "weights.pt"

    def program():
        x = flow.tensor(matrix(), **on(sbp, GRID))
        flow.save({"w": x}, path, global_dst_rank=0)
        x.to_local().add_(flow.env.get_rank() == 3)
        with pytest.raises(ValueError, match=r"copies of the global tensor obj\['w'\] differ"):
            flow.save({"w": x}, path, global_dst_rank=0)
        assert_same(flow.load(path)["w"], matrix())
        flow.save(x.to_local().to_global(x.placement, x.sbp), path, global_dst_rank=0)
        assert_same(flow.load(path), matrix())

    flow.simulate(program, 4)
