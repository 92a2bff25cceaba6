"""torch.distributed.checkpoint on global tensors."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from backends import on_both, results
from layouts import GRID, assert_copies_agree, assert_same, on, on_ranks, spread
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import globaltensor as flow

SHAPES = [(5, 3), (1, 2), (0, 3)]
ON_GRID = [(",".join(pair), GRID) for pair in product(["S0", "S1", "B", "P"], repeat=2)]
ON_THREE = [(sbp, ranks) for sbp in ("S0", "S1", "B", "P") for ranks in ([0, 1, 2], [2, 0], [1])]


def numbers(shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).reshape(shape)


def in_one_process(folder):
    dcp_to_torch_save(folder, folder / "whole.pt")
    return torch.load(folder / "whole.pt")


def failure_of(call, *args, **options):
    with pytest.raises(dcp.CheckpointException) as raised:
        call(*args, **options)
    return str(next(iter(raised.value.failures.values()))[0])


def save_under_every_layout(folder):
    dist.init_process_group("gloo")
    cases = product(SHAPES, ON_GRID)
    state = {f"{shape} {sbp}": spread(numbers(shape), sbp, ranks) for shape, (sbp, ranks) in cases}
    dcp.save(state | {"number": spread(torch.tensor(7), "P")}, checkpoint_id=folder)


def load_under_other_layouts(folder):
    dist.init_process_group("gloo")
    for sbp, ranks in ON_THREE:
        cases = {f"{shape} {saved}": shape for shape, (saved, _) in product(SHAPES, ON_GRID[::3])}
        state = {name: spread(-torch.ones(shape), sbp, ranks) for name, shape in cases.items()}
        dcp.load(state, checkpoint_id=folder)
        assert_same(list(state.values()), list(map(numbers, cases.values())))
        assert_copies_agree(state.values())


@on_both
def test_any_layout_loads_into_any_other(run, tmp_path):
    results(run(partial(save_under_every_layout, tmp_path), 4))
    results(run(partial(load_under_other_layouts, tmp_path), 3))
    whole = in_one_process(tmp_path)
    assert whole.pop("number") == 7
    assert len(whole) == len(SHAPES) * len(ON_GRID)
    assert all(torch.equal(x, numbers(x.shape)) for x in whole.values())


@on_ranks(4)
def test_each_element_is_written_once_and_only_a_sum_sends(tmp_path):
    dist.init_process_group("gloo")
    state = {sbp: spread(numbers((64, 256)), sbp, GRID) for sbp in ("B,B", "B,S0", "S1,S0", "S0,P")}
    with flow.record() as graph:
        metadata = dcp.save(state, checkpoint_id=tmp_path).state_dict_metadata
    assert [len(metadata[name].chunks) for name in state] == [1, 2, 4, 2]
    written = sum(path.stat().st_size for path in tmp_path.glob("*.distcp"))
    assert 1 < written / (len(state) * 64 * 256 * 4) < 1.1
    assert [each.kind for each in graph.transfers if each.role != "local"] == ["all-reduce"]


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 5))


def tensor_parallel():
    model = flow.to_global(build(), **on("B"))
    splits = {"0.*": flow.sbp.split(0), "2.weight": flow.sbp.split(1)}
    return flow.to_global(model, sbp=splits), spread(numbers((6, 4)), "B")


def sharded():
    model = flow.shard(flow.to_global(build(), **on("B")), stage=1)
    model(x := spread(numbers((6, 4)), "S0"))  # the weights that it keeps must not outlive a load
    return model, x


def by_fsdp():
    return fully_shard(build()), numbers((6, 4))


def train(model, optimizer, x, steps):
    losses = []
    for _ in range(steps):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_and_save(scheme, folder):
    dist.init_process_group("gloo")
    model, x = scheme()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    train(model, optimizer, x, 2)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def resume(scheme, folder):
    dist.init_process_group("gloo")
    model, x = scheme()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    return train(model, optimizer, x, 3)


@pytest.mark.parametrize(
    ("before", "after"),
    [(tensor_parallel, by_fsdp), (by_fsdp, tensor_parallel), (tensor_parallel, sharded)],
)
def test_training_resumes_under_another_scheme_and_world_size(before, after, tmp_path):
    model = build()
    expected = train(model, torch.optim.AdamW(model.parameters(), lr=0.05), numbers((6, 4)), 5)
    flow.simulate(partial(train_and_save, before, tmp_path), 2)
    for losses in flow.simulate(partial(resume, after, tmp_path), 3):
        assert losses == pytest.approx(expected[2:], rel=1e-4)


@on_ranks(2)
def test_a_load_is_a_write_that_views_sums_and_autograd_see(tmp_path):
    dist.init_process_group("gloo")
    dcp.save(dict.fromkeys("xy", spread(numbers((4, 2)), "S0")), checkpoint_id=tmp_path)
    x, y = spread(torch.ones(4, 2).requires_grad_(), "S0"), spread(torch.ones(4, 2), "P")
    row, squares, _ = x.detach()[3], (x * x).sum(), y.tolist()
    dcp.load({"x": x.detach(), "y": y}, checkpoint_id=tmp_path)
    assert_same([row, y], [numbers((4, 2))[3], numbers((4, 2))])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        squares.backward()


@pytest.mark.filterwarnings("ignore:`_get_pg_default_device`")
@on_ranks(2)
def test_views_are_saved_as_they_are_now(tmp_path):
    dist.init_process_group("gloo")
    x = spread(numbers((4, 2)), "S0")
    views = {"row": x[3], "turned": x.t(), "wide": x[:, :1].expand(4, 3)}
    x.mul_(2)
    dcp.save(views, checkpoint_id=tmp_path)
    loaded = {
        name: flow.empty(view.shape, placement=flow.placement.all("meta"), sbp=flow.sbp.split(0))
        for name, view in views.items()
    }
    dcp.load(loaded, checkpoint_id=tmp_path)
    whole = 2 * numbers((4, 2))
    assert_same(list(loaded.values()), [whole[3], whole.t(), whole[:, :1].expand(4, 3)])
    assert "clone()" in failure_of(dcp.load, {"row": x[0]}, checkpoint_id=tmp_path)


@on_ranks(2)
def test_a_failed_load_loses_nothing(tmp_path):
    dist.init_process_group("gloo")
    dcp.save({"x": spread(torch.zeros(4), "S0")}, checkpoint_id=tmp_path)
    x = spread(numbers((4,)), "P")
    assert "Missing key" in failure_of(dcp.load, {"x": x, "y": x}, checkpoint_id=tmp_path)
    assert_same(x, numbers((4,)))


def save_inside_global_mode_with_a_key_of_one_rank(folder):
    dist.init_process_group("gloo")
    own = {"x": spread(numbers((3,)), "S0"), "whole": flow.ones(2, **on("B"))}
    with flow.global_mode(flow.placement.all("cpu")):
        dcp.save({"x": own["x"]} if flow.env.get_rank() else own, checkpoint_id=folder)
        loaded = {"x": torch.zeros(3), "whole": torch.zeros(2)}
        dcp.load(loaded, checkpoint_id=folder)
    assert_same(list(loaded.values()), list(own.values()))


@on_both
def test_global_mode_and_a_broadcast_tensor_that_one_rank_saves(run, tmp_path):
    results(run(partial(save_inside_global_mode_with_a_key_of_one_rank, tmp_path)))


@on_ranks(2)
def test_the_folder_does_not_name_this_package(tmp_path):
    dist.init_process_group("gloo")
    dcp.save({"local": flow.ones(2), "x": flow.ones(2, **on("S0"))}, checkpoint_id=tmp_path / "c")
    assert not any(b"globaltensor" in path.read_bytes() for path in (tmp_path / "c").iterdir())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("way", ["no group", "no_dist", "no collectives", "subgroup"])
@on_ranks(2)
def test_a_rank_cannot_save_a_split_tensor_alone(way, tmp_path):
    options = {"no_dist": way == "no_dist", "use_collectives": way != "no collectives"}
    if way != "no group":
        dist.init_process_group("gloo")
    if way == "subgroup":
        options["process_group"] = dist.new_subgroups(1)[0]
    kind = RuntimeError if way == "no collectives" else dcp.CheckpointException
    with pytest.raises(kind, match=f"x is also on rank {1 - flow.env.get_rank()}"):
        dcp.save({"x": flow.ones(2, **on("S0"))}, checkpoint_id=tmp_path, **options)
    assert not list(tmp_path.iterdir())
