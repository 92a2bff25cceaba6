"""Torch's training machinery gives on global tensors what it gives on plain ones."""

import copy
import dataclasses
import pickle
from collections import UserDict
from contextlib import nullcontext

import pytest
import torch
from layouts import GRID, assert_same, on, on_ranks, plain, sbp_of, spread, traffic
from torch import nn
from torch.utils.checkpoint import checkpoint

import globaltensor as flow

S0, S1, B = flow.sbp.split(0), flow.sbp.split(1), flow.sbp.broadcast
SPLIT_MLP = {"0.*": S0, "2.weight": S1}
PARALLELISM = {"data": ({}, "S0"), "tensor": (SPLIT_MLP, "B"), "sharded": ({"*": S0}, "S0")}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def batch(seed=0):
    return torch.randn(5, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def compare(program, parallelism, **tolerances):
    """`program(model, place)` returns tensors. Run it plainly, and then on three ranks."""
    expected = program(mlp(), lambda x: x)
    patterns, sbp = PARALLELISM[parallelism]

    def parallel():
        model = flow.to_global(flow.to_global(mlp(), **on("B")), sbp=patterns)
        layouts = list(map(sbp_of, model.parameters()))
        assert_same(program(model, lambda x: spread(x, sbp)), expected, **tolerances)
        assert list(map(sbp_of, model.parameters())) == layouts
        assert all(p.grad is None or p.grad.sbp == p.sbp for p in model.parameters())

    flow.simulate(parallel, 3)


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


every_parallelism = pytest.mark.parametrize("parallelism", PARALLELISM)
OPTIMIZERS = [
    *((name, {"foreach": foreach}) for name in ("AdamW", "Adafactor") for foreach in (False, True)),
    *((name, {"foreach": True}) for name in ("NAdam", "RAdam", "RMSprop", "Adagrad", "ASGD")),
    *((name, {"foreach": True}) for name in ("Adamax", "Adadelta", "Rprop")),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "foreach": True}),
    ("Adam", {"amsgrad": True, "fused": True}),
    ("LBFGS", {"max_iter": 2}),
]


@pytest.mark.parametrize("parallelism", ["data", "tensor"])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizers(name, options, parallelism):
    def program(model, place):
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.005, **options)

        def closure():
            optimizer.zero_grad()
            loss = model(place(batch())).square().mean()
            loss.backward()
            return loss

        losses = [optimizer.step(closure) for _ in range(3)]
        assert losses[-1] < losses[0]
        return [*losses, *model.parameters()]

    compare(program, parallelism)


@pytest.mark.parametrize("foreach", [False, True])
@on_ranks(2)
def test_an_optimizer_step_sends_nothing(foreach):
    model = flow.to_global(flow.to_global(mlp(), **on("B")), sbp=SPLIT_MLP)
    model(spread(batch(), "B")).sum().backward()
    with traffic() as sent:
        torch.optim.AdamW(model.parameters(), foreach=foreach).step()
    assert sent == []


@every_parallelism
@pytest.mark.parametrize("foreach", [None, True])
def test_accumulation_and_clipping(parallelism, foreach):
    def program(model, place):
        for seed in range(2):
            model(place(batch(seed))).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
        nn.utils.clip_grad_value_(model.parameters(), 0.05, foreach=foreach)
        return [norm, *grads(model)]

    compare(program, parallelism)


@every_parallelism
def test_double_backward(parallelism):
    def program(model, place):
        x = place(batch().requires_grad_())
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return [slope, x.grad, *grads(model)]

    compare(program, parallelism)


@on_ranks(2)
def test_double_backward_through_conversions():
    def second_derivative(x, cube):
        (slope,) = torch.autograd.grad(cube(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    def cube_in_pieces(x):
        return (x.to_global(sbp=S0).to_local() ** 3).to_global(**on("S0")).to_global(sbp=B)

    x = torch.arange(5.0, requires_grad=True)
    expected = second_derivative(x, lambda x: x**3)
    assert_same(second_derivative(spread(x, "P"), cube_in_pieces), expected)


@every_parallelism
def test_hooks(parallelism):
    def program(model, place):
        seen = []
        model[0].weight.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        model[2].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        model[1].register_forward_hook(lambda module, inputs, output: output * 2)
        model[2].register_full_backward_hook(lambda module, ins, outs: seen.extend(ins))
        model(place(batch())).square().sum().backward()
        return [*seen, *grads(model)]

    compare(program, parallelism)


@on_ranks(2)
def test_a_leaf_that_is_the_output_gets_a_gradient_of_its_own_layout():
    leaf = flow.ones(4, **on("S0")).detach().requires_grad_()
    leaf.backward(spread(torch.arange(4.0), "P"))
    assert sbp_of(leaf.grad) == "S0"
    assert_same(leaf.grad, torch.arange(4.0))


@every_parallelism
def test_a_hook_may_keep_gradients_on_one_rank_only(parallelism):
    def program(model, place):
        kept = []
        if flow.env.get_rank() == 0:  # autograd then copies the gradient, rather than taking it
            for parameter in model.parameters():
                parameter.register_hook(kept.append)
        model(place(batch())).sum().backward()
        return grads(model)

    compare(program, parallelism)


@every_parallelism
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(parallelism, reentrant):
    def program(model, place):
        x = place(batch().requires_grad_())
        y = checkpoint(lambda x: torch.dropout(model(x), 0.4, True), x, use_reentrant=reentrant)
        y.square().sum().backward()
        return [y, x.grad, *grads(model)]

    compare(program, parallelism)


@every_parallelism
def test_autocast(parallelism):
    def program(model, place):
        with torch.autocast("cpu", torch.bfloat16):
            y = model.float()(place(batch().float()))
        y.float().square().mean().backward()
        return [y, *grads(model)]

    compare(program, parallelism, rtol=0.03, atol=0.01)


@pytest.mark.parametrize(
    "build", [lambda: nn.LayerNorm(4), lambda: nn.GroupNorm(1, 2), lambda: nn.BatchNorm1d(2)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(3)
def test_norms_in_low_precision(build, dtype):
    def program(norm, x):
        y = norm(x)
        y.float().sin().sum().backward()
        return [y, x.grad, *grads(norm)]

    x = batch().bfloat16().requires_grad_()
    actual = program(flow.to_global(build().to(dtype), **on("B", [0, 2])), spread(x, "S0", [0, 2]))
    assert_same(actual, program(build().to(dtype), x), rtol=0.05, atol=0.05)


@every_parallelism
def test_inference_mode(parallelism):
    def program(model, place):
        with torch.inference_mode():
            y = model(place(batch())).log_softmax(0)
            y[1:3].mul_(2)
            return [y, model[0].weight.t()[1]]

    compare(program, parallelism)


VIEWS = {
    "detach": lambda x: x.detach(),
    "transpose": lambda x: x.t(),
    "row": lambda x: x[1],
    "chunk": lambda x: x.chunk(2)[1],
    "as_strided": lambda x: x.as_strided((2, 2), (1, 3)),
    "in place": lambda x: x.unsqueeze_(0),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("base_is_inference", [False, True])
@pytest.mark.parametrize("viewed_in_inference", [False, True])
@on_ranks(2)
def test_views_across_inference_mode(view, base_is_inference, viewed_in_inference):
    def program(x):
        with torch.inference_mode(base_is_inference):
            base = x * 2
        with torch.inference_mode(viewed_in_inference or view == "in place"):
            part = VIEWS[view](base)
        with torch.inference_mode(base_is_inference):
            base.add_(1)
        return [part + part, base.is_inference(), part.is_inference()]

    whole = torch.arange(16.0).view(4, 4)
    assert_same(program(spread(whole, "S0")), program(whole))


@on_ranks(2)
def test_conversions_that_share_memory_keep_an_inference_tensor_out_of_backward():
    with torch.inference_mode():
        local, x = flow.ones(2), flow.ones(4, **on("S0"))
    for alias in local.to_global(**on("S0")), x.to_local():
        with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
            alias * torch.ones_like(alias, requires_grad=True)


@every_parallelism
def test_deepcopy_is_independent(parallelism):
    def program(model, place):
        twin = copy.deepcopy(model)
        twin(place(batch())).sum().backward()
        torch.optim.SGD(twin.parameters(), lr=0.1).step()
        return [*model.parameters(), *twin.parameters(), *grads(twin)]

    compare(program, parallelism)


@pytest.mark.parametrize("sbp", ["S0", "P", None])
@on_ranks(2)
def test_copies_share_memory_as_in_torch(sbp):
    def program(x):
        (twin, row), alias = copy.deepcopy([x, x[1]]), copy.copy(x)
        twin.add_(1)
        alias.mul_(2)
        return [x, twin, row, x.is_set_to(alias), x.is_set_to(twin)]

    whole = torch.arange(6.0).view(3, 2)
    ours = spread(whole, sbp) if sbp else flow.tensor(whole)
    assert_same(program(ours), program(whole.clone()))


@on_ranks(2)
def test_a_list_of_global_numbers_makes_a_tensor():
    x = spread(torch.arange(4), "S0")
    assert torch.tensor([x.sum(), x.max()]).tolist() == [6, 3]
    with flow.global_mode(x.placement):
        assert torch.tensor([x.sum() / 4, x[1]]).tolist() == [1.5, 1]


@on_ranks(2)
def test_module_conversion_keeps_hooks():
    model, seen = nn.Linear(2, 1), []
    doubling = model.weight.register_hook(lambda grad: grad * 2)
    model.weight.register_post_accumulate_grad_hook(
        lambda p: seen.append((sbp_of(p.grad), p.grad.tolist()))
    )
    flow.to_global(model, **on("B"))
    model(flow.ones(3, 2, **on("S0"))).sum().backward()
    doubling.remove()
    model(flow.ones(3, 2, **on("S0"))).sum().backward()
    assert seen == [("B", [[6, 6]]), ("B", [[9, 9]])]


@on_ranks(2)
def test_to_global_reaches_into_user_dicts_and_dataclasses():
    pair = dataclasses.make_dataclass("Pair", ["x", "name"], frozen=True)
    given = UserDict(pair=pair(torch.ones(1), "one"))
    assert flow.to_global(given, **on("S0"))["pair"].x.shape == (2,)
    assert given["pair"].x.shape == (1,)
    with pytest.raises(TypeError, match="not ndarray"):
        flow.to_global(torch.ones(1).numpy(), **on("S0"))


@pytest.mark.parametrize(
    "init",
    [
        *(nn.init.uniform_, nn.init.normal_, nn.init.trunc_normal_, nn.init.kaiming_uniform_),
        *(nn.init.xavier_normal_, nn.init.orthogonal_, nn.init.eye_, nn.init.ones_),
    ],
)
def test_init(init):
    compare(lambda model, place: [init(model[0].weight), init(model[2].weight)], "tensor")


def draws(like):
    return [
        torch.randn_like(like),
        like.t().clone().normal_(),
        torch.dropout(like, 0.5, True),
        torch.bernoulli(like / 40),
        torch.multinomial(like + 1, 2),
    ]


@pytest.mark.parametrize(
    ("world_size", "sbp", "ranks"),
    [(1, "B", [0]), (2, "S1", [0, 1]), (3, "P", [2, 1]), (4, "S0,B", GRID)],
)
def test_one_seed_gives_the_values_of_one_process(world_size, sbp, ranks):
    whole = torch.arange(35.0).view(5, 7)
    torch.manual_seed(0)
    expected = [torch.randn(5, 7), torch.randint(9, (5, 7)), *draws(whole)]

    def program():
        torch.manual_seed(flow.env.get_rank())
        made = [flow.randn(5, 7, **on(sbp, ranks)), flow.randint(9, (5, 7), **on(sbp, ranks))]
        assert_same([*made, *draws(spread(whole, sbp, ranks))], expected)
        return torch.rand(()).item()

    assert len(set(flow.simulate(program, world_size))) == world_size  # own streams stay apart


@on_ranks(2)
def test_random_factories_agree_in_global_mode():
    def make():
        return [torch.rand(3), torch.randperm(5), torch.normal(0.0, 2.0, (4,))]

    torch.manual_seed(0)
    expected = make()
    torch.manual_seed(flow.env.get_rank())
    with flow.global_mode(flow.placement.all("cpu")):
        made = make()
    assert_same([x.to_local() for x in made], expected)


def test_ranks_may_share_a_generator_object():
    generator = torch.Generator().manual_seed(3)
    found = flow.simulate(
        lambda: [flow.rand(4, generator=generator, **on("S0")).tolist() for _ in "ab"]
    )
    generator.manual_seed(3)
    assert found == [[torch.rand(4, generator=generator).tolist() for _ in "ab"]] * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.t_(),
        lambda x: x.unsqueeze_(0).squeeze_(),
        lambda x: x.resize_(2, 3),
        lambda x: setattr(x, "data", x[1:].double()),
        lambda x: x.as_strided((2, 2), (1, 5), 2).add_(100),
        lambda x: torch.add(x[:2], 1, out=x[2:]),
        lambda x: torch.max(x[:, 1:].clone(), 1, out=(x[:, 0], x.new_empty(0, dtype=torch.int64))),
        lambda x: torch.aminmax(x.clone(), dim=0, out=(x[0], x[3])),
        lambda x: torch.aminmax(x[:2, :2].clone(), dim=0, out=(x[0, 1:], x[:2, 0])),
        lambda x: x.__setitem__(x > 4, -1),
        lambda x: x.__setitem__([3, 0], x[:2] * 2),
    ],
)
@pytest.mark.parametrize("sbp", ["S0", "S1", "P"])
@on_ranks(3)
def test_writes_and_changes_of_shape_show_in_earlier_views(change, sbp):
    def program(x):
        views = [x[1], x[:, 1], x.view(-1)[2:]]
        change(x)
        return [x, x * 2, *views]

    whole = torch.arange(12.0).view(4, 3)
    assert_same(program(spread(whole, sbp)), program(whole.clone()))


@pytest.mark.parametrize("sbp", ["S0", "P"])
@on_ranks(2)
def test_lazy_conjugation(sbp):
    def program(x):
        y = x.conj()
        y[1].imag.add_(1)
        return [x, y + 1, y.imag, y @ x.t(), x.mH[:, 1:].clone(), y.sum(0), torch.view_as_real(x)]

    whole = torch.complex(torch.arange(6.0), torch.arange(1.0, 7.0)).view(3, 2)
    assert_same(program(spread(whole, sbp)), program(whole.clone()))


@on_ranks(2)
def test_autograd_notices_a_write_through_memory_that_a_conversion_shares():
    w, local = spread(torch.ones(4, requires_grad=True), "S0"), flow.ones(2)
    x = local.to_global(**on("S0"))
    for write in (local.add_, x.to_local().add_):
        loss = (w * x).sum()
        write(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        (w * 2).to_local().relu_()


@on_ranks(2)
def test_module_conversion_keeps_ties_and_gradients():
    model = flow.nn.Sequential(flow.nn.Linear(3, 3), flow.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model(flow.ones(3)).sum().backward()
    before = [plain(grad) for grad in grads(model)]
    model.to_global(**on("B")).to_global(sbp=S0)
    assert_same(grads(model), before)
    assert list(map(sbp_of, grads(model))) == ["S0"] * 3
    model.to_global(sbp=B).to_local()
    assert model[1].weight is model[0].weight
    assert_same(grads(model), before)


@pytest.mark.parametrize("name", ["Linear", "BatchNorm1d", "MultiheadAttention", "LSTM"])
def test_forwarded_layers_pickle_and_hold_our_tensors(name):
    layer = pickle.loads(pickle.dumps(getattr(flow.nn, name)(4, 2)))
    assert type(layer) is getattr(flow.nn, name)
    assert isinstance(layer, flow.nn.Module)
    assert isinstance(layer, getattr(nn, name))
    assert all(isinstance(p, nn.Parameter) and p.is_local for p in layer.parameters())


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(4, 3, batch_first=True),
        lambda: nn.GRU(4, 3),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lambda: nn.Sequential(nn.InstanceNorm1d(2, track_running_stats=True), nn.GroupNorm(1, 2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    ],
)
@pytest.mark.parametrize("training", [True, False])
@on_ranks(3)
def test_other_layers_with_a_rank_outside(build, training):
    def program(convert, place, mode):
        torch.manual_seed(0)
        module, x = convert(build().double().train(training)), place(batch())
        with mode:  # recurrent layers make their initial state themselves
            y = module(x)
        y = y[0] if isinstance(y, tuple) else y
        y.sin().sum().backward()
        return [y, *grads(module), *module.buffers()]

    expected = program(lambda module: module, lambda x: x, nullcontext())
    actual = program(
        lambda module: flow.to_global(module, **on("B", [0, 2])),
        lambda x: spread(x, "S0", [0, 2]),
        flow.global_mode(flow.placement("cpu", [0, 2])),
    )
    assert_same(actual, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda lib, **layout: lib.arange(0.5, 9, 0.7, **layout),
        lambda lib, **layout: lib.arange(9, -2, -2, **layout),
        lambda lib, **layout: lib.linspace(-1, 2.5, 7, **layout),
        lambda lib, **layout: lib.linspace(-4.5, 9, 6, dtype=torch.int32, **layout),
        lambda lib, **layout: lib.linspace(3, 4, 1, **layout),
        lambda lib, **layout: lib.linspace(-3, 7.3, 101, dtype=torch.int64, **layout),
        lambda lib, **layout: lib.linspace(1, 2.5, 40_001, **layout),
        lambda lib, **layout: lib.arange(1, 9, 1e-4, **layout),
        lambda lib, **layout: lib.arange(90_000, -7, -2, **layout),
        lambda lib, **layout: lib.eye(5, 3, **layout),
        lambda lib, **layout: lib.full((4, 2), True, **layout),
        lambda lib, **layout: lib.ones(size=(2, 3), dtype=torch.int8, **layout),
    ],
)
@pytest.mark.parametrize("sbp", ["S0,B", "P,S0"])
@on_ranks(4)
def test_constant_factories(make, sbp):
    assert_same(make(flow, **on(sbp, GRID)), make(torch))


@pytest.mark.parametrize("make", [flow.zeros, flow.ones, flow.empty, flow.arange, flow.eye])
@on_ranks(4)
def test_constant_factories_allocate_only_the_piece(make):
    piece = make(400, **on("S0")).to_local()
    assert piece.untyped_storage().nbytes() == piece.nbytes
    assert len(piece) == 100
