"""`shard` and `no_sync` train as plain torch does, at the cost and in the memory of the papers."""

import contextlib
import copy
import weakref

import pytest
import torch
from backends import common_error, simulated
from layouts import GRID, assert_same, on, on_ranks, sbp_of, spread, traffic
from torch import nn
from torch.utils.checkpoint import checkpoint

import globaltensor as flow

B, S0, S1 = flow.sbp.broadcast, flow.sbp.split(0), flow.sbp.split(1)
TOKENS = torch.arange(24).view(8, 3) % 7
MEGATRON = {"*.up.*": [B, S0], "*.down.weight": [B, S1]}


class Block(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 12), nn.Linear(12, 6)
        self.recomputes = recomputes

    def branch(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, x):
        if self.recomputes == "inside":
            return x + checkpoint(self.branch, x, use_reentrant=False)
        return x + self.branch(x)


class Net(nn.Module):
    """Its head is tied to its embedding, and one weight is frozen."""

    def __init__(self, recomputes=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(7, 6), nn.Linear(6, 7, bias=False)
        self.blocks = nn.ModuleList(Block(recomputes) for _ in range(2))
        self.head.weight, self.recomputes = self.embed.weight, recomputes
        self.blocks[1].up.weight.requires_grad_(False)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            if self.recomputes in ("around", "reentrant"):
                x = checkpoint(block, x, use_reentrant=self.recomputes == "reentrant")
            else:
                x = block(x)
        return self.head(x).square().mean()


def made_global(model, sbp="B", ranks=None):
    return flow.to_global(model, **on(sbp, ranks))


def train(model, batch, micro_batches=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        with flow.no_sync():
            for _ in range(micro_batches - 1):
                model(batch).backward()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return list(model.state_dict().values())


def weight_bytes(model):
    return sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize("recomputes", [None, "inside", "around", "reentrant"])
@pytest.mark.parametrize(("stage", "passes"), [(2, 2), (3, 3)])
@on_ranks(4)
def test_it_trains_as_torch_does_and_sends_only_weights_and_their_gradients(
    stage, passes, recomputes
):
    model = made_global(Net(recomputes), ranks=[0, 2, 3])
    names, batch = list(model.state_dict()), spread(TOKENS, "S0", [0, 2, 3])
    assert flow.shard(model, units=["blocks.*", "head"], stage=stage) is model
    with flow.record() as graph:
        trained = train(model, batch)
    assert_same(trained, train(Net(recomputes), TOKENS))
    assert (list(model.state_dict()), model.head.weight is model.embed.weight) == (names, True)
    assert graph.bytes_by_role()["input_grad"] == 0
    sent = sum(t.bytes for t in graph.transfers if t.cause != "linalg_vector_norm")
    assert sent <= 2 * passes * 2 * weight_bytes(model)
    assert graph.warnings() == []


@on_ranks(4)
def test_it_goes_on_top_of_tensor_parallelism():
    model = flow.to_global(made_global(Net(), "B,B", GRID), sbp=MEGATRON)
    flow.shard(model, units="blocks.*")
    up, down = model.blocks[0].up, model.blocks[0].down
    assert list(map(sbp_of, [up.weight, up.bias, down.weight])) == ["S1,S0", "S0,S0", "S0,S1"]
    assert_same(train(model, spread(TOKENS, "S0,B", GRID), 2), train(Net(), TOKENS, 2))


@pytest.mark.parametrize("stage", [None, 1])
@on_ranks(2)
def test_micro_batches_cost_what_one_batch_does(stage):
    sent = []
    for micro_batches in 1, 3:
        model, batch = made_global(Net()), spread(TOKENS, "S0")
        model = flow.shard(model, units="blocks.*", stage=stage) if stage else model
        with flow.record() as graph:
            trained = train(model, batch, micro_batches)
        assert_same(trained, train(Net(), TOKENS, micro_batches))
        sent.append(graph.bytes)
    assert sent[0] == sent[1]


@on_ranks(2)
def test_micro_batches_under_autocast_cost_one_sum():
    layer, batch = made_global(nn.Linear(3, 2)), spread(torch.ones(4, 3), "S0")
    with traffic() as sent:
        for block in flow.no_sync(), flow.no_sync(), contextlib.nullcontext():
            with block, torch.autocast("cpu"):
                (layer(batch) * batch[:, :2]).sum().backward()
    assert sorted(shape for _, shape, _ in sent) == [(2,), (2, 3)]
    assert_same(layer.weight.grad, torch.full((2, 3), 12.0))


@on_ranks(2)
def test_a_waiting_gradient_can_be_read_and_is_summed_by_the_next_backward_or_step():
    used, unused, stepped = (spread(torch.ones(2, requires_grad=True), "B") for _ in range(3))
    batch = spread(torch.arange(4.0).view(2, 2), "S0")
    with flow.no_sync():
        (batch * used * unused * stepped).sum().backward()
    assert (sbp_of(used.grad), used.grad.tolist()) == ("P", [2, 4])
    torch.optim.SGD([stepped], lr=1, momentum=0.5).step()
    assert (sbp_of(stepped.grad), sbp_of(unused.grad), stepped.tolist()) == ("B", "P", [-1, -3])
    used.sum().backward()
    assert [(sbp_of(x.grad), x.grad.tolist()) for x in (used, unused)] == [
        ("B", [3, 5]),
        ("B", [2, 4]),
    ]


def watch_gathered(model):
    """Return a function that tells how many bytes of gathered weights this rank holds."""
    storages = []

    def note(module, args):
        storages.append(weakref.ref(module.weight._state.piece.untyped_storage()))

    for block in model.blocks:
        block.up.register_forward_pre_hook(note)
    return lambda: [storage.nbytes() if (storage := each()) else 0 for each in storages]


@pytest.mark.parametrize(("stage", "between"), [(2, 288), (3, 0)])
@on_ranks(2)
def test_stage_3_holds_a_gathered_weight_only_while_it_is_used(stage, between):
    model = flow.shard(made_global(Net()), units="blocks.*", stage=stage)
    held, seen = watch_gathered(model), []
    model.blocks[1].register_forward_pre_hook(lambda *_: seen.append(held()))
    model.blocks[0].register_full_backward_pre_hook(lambda *_: seen.append(held()))
    loss = model(spread(TOKENS, "S0"))
    loss.backward()
    assert [*seen, held()] == [[between], [between] * 2, [between] * 2]


@on_ranks(2)
def test_kept_weights_follow_a_write_to_one_rank_s_piece():
    layer = flow.shard(made_global(nn.Linear(2, 2, bias=False)), stage=2)
    before = layer(batch := spread(torch.eye(2), "S0")).t().tolist()
    if flow.env.get_rank() == 1:
        layer.weight.detach().to_local().zero_()
    assert layer(batch).t().tolist() == [before[0], [0, 0]]


class Odd(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.2, 0.2)
        with torch.no_grad():
            self.bias.mul_(2)
        return super().forward(x), self.weight.t(), flow.to_local(self.bias.detach())


@on_ranks(2)
def test_forward_may_write_its_weights_and_hand_them_out():
    torch.manual_seed(0)
    plain = Odd(3, 2)
    ours = flow.shard(made_global(copy.deepcopy(plain)))
    assert_same(ours(spread(torch.ones(4, 3), "S0")), plain(torch.ones(4, 3)))
    assert_same(list(ours.parameters()), list(plain.parameters()))


def with_other_data(layer, x):
    for parameter in layer.parameters():
        parameter.data = parameter.data * 2
    return layer(x)


def frozen_for_a_call(layer, x):
    y = layer.requires_grad_(False)(x)
    return y + layer.requires_grad_(True).bias


def with_a_hook(layer, x):
    layer.weight.register_hook(lambda grad: grad * 2)
    return layer(x)


class Meddling(nn.Module):
    def __init__(self, meddle):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.meddle = nn.Linear(2, 2), meddle

    def forward(self, x):
        return self.meddle(self.layer, x).square().sum()


@pytest.mark.parametrize(
    "meddle",
    [
        *(with_other_data, frozen_for_a_call, with_a_hook),
        lambda layer, x: torch.func.functional_call(layer, {"weight": layer.weight * 2}, x),
        lambda layer, x: torch.func.grad(lambda x: layer(x).sin().sum())(x),
    ],
)
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_forward_may_change_the_parameters_of_a_layer(stage, meddle):
    model = flow.shard(made_global(Meddling(meddle)), units="layer", stage=stage)
    unit = flow.shard(made_global(Meddling(meddle)), stage=stage)
    expected = train(Meddling(meddle), torch.ones(4, 2))
    assert_same(
        [train(each, spread(torch.ones(4, 2), "S0")) for each in (model, unit)], [expected] * 2
    )


@on_ranks(2)
def test_a_gathered_weight_whose_parameter_has_other_data_is_refused():
    def meddle(layer, x):
        return with_other_data(layer, x) @ layer.weight

    with pytest.raises(RuntimeError, match="has since got other data"):
        flow.shard(made_global(Meddling(meddle)))(spread(torch.ones(4, 2), "S0"))


@pytest.mark.parametrize("is_in_buffer", [False, True])
@on_ranks(2)
def test_a_gradient_that_the_user_holds_follows_through_no_sync(is_in_buffer):
    weight, held = spread(torch.ones(2, requires_grad=True), "B"), spread(torch.zeros(2), "B")
    weight.grad = held.view(2) if is_in_buffer else held
    for block in flow.no_sync(), contextlib.nullcontext():
        with block:
            (spread(torch.ones(4, 2), "S0") * weight).sum().backward()
    assert (held.tolist(), sbp_of(held)) == ([8, 8], "B")


@on_ranks(2)
def test_a_step_between_forward_and_backward_raises_as_in_torch():
    model = flow.shard(made_global(Net()))
    loss = model(spread(TOKENS, "S0"))
    with torch.no_grad():
        model.blocks[1].down.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@on_ranks(2)
def test_a_forward_that_fails_leaves_the_model_usable(error):
    def fail(*_):
        raise error

    model, batch = flow.shard(made_global(Net()), units="blocks.*"), spread(TOKENS, "S0")
    with model.blocks[0].up.register_forward_hook(fail), torch.no_grad(), pytest.raises(error):
        model(batch)
    twin = copy.deepcopy(model)
    for each in model, twin:
        assert_same(train(each, batch), train(Net(), TOKENS))
        assert isinstance(each.blocks[0].up.weight, nn.Parameter)


def test_a_model_from_meta_loads_the_checkpoint_of_another_world(tmp_path):
    def save():
        model = flow.shard(made_global(Net()))
        train(model, spread(TOKENS, "S0"))
        flow.save(model.state_dict(), tmp_path / "net.pt", global_dst_rank=0)

    def resume():
        with torch.device("meta"):
            model = Block(None)
        flow.shard(flow.to_global(model, flow.placement.all("meta"), B)).to_empty(device="cpu")
        state = flow.load(tmp_path / "net.pt", global_src_rank=0)
        model.load_state_dict({name: state[f"blocks.0.{name}"] for name in model.state_dict()})
        x = spread(torch.ones(4, 6), "S0")
        with traffic() as sent:
            y = model(x)
        assert {is_weight for *_, is_weight in sent} == {True}
        assert_same(y, plain.blocks[0](torch.ones(4, 6)))

    train(plain := Net(), TOKENS)
    flow.simulate(save, 2)
    flow.simulate(resume, 3)


def test_check_runs_a_program_that_shards():
    def program():
        everyone = flow.placement.all("cpu")
        model = flow.shard(flow.to_global(Net(), everyone, B), units="blocks.*")
        return train(model, flow.tensor(TOKENS, placement=everyone, sbp=S0), 2)

    assert flow.check(program)


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"stage": 0}, ValueError, "stage must be"),
        ({"axis": 1}, ValueError, "axis must be from 0 to 0"),
        ({"units": ["blocks.*", "layers.*"]}, ValueError, "'layers.*' matches no submodule"),
        ({"units": Block}, TypeError, "patterns of names"),
    ],
)
def test_bad_arguments_raise_and_change_nothing(options, kind, text):
    def program():
        model = made_global(Net())
        try:
            flow.shard(model, **options)
        finally:
            assert set(map(sbp_of, model.parameters())) == {"B"}

    assert text in common_error(simulated(program), kind)


@on_ranks(2)
def test_it_needs_a_global_module_that_is_not_yet_sharded():
    with pytest.raises(ValueError, match="is local"):
        flow.shard(Net())
    with pytest.raises(ValueError, match="shard it once"):
        flow.shard(flow.shard(made_global(Net())))
