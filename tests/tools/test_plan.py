"""flow.plan places what the marks imply, copies no more than it says, and changes no value."""

import copy
import inspect
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import globaltensor as flow
from globaltensor import on_placement

P0, P1, P2 = (flow.placement("cpu", [rank]) for rank in range(3))
S0, B = flow.sbp.split(0), flow.sbp.broadcast


class Net(nn.Module):
    """Three layers, and whatever ``forward`` a test gives."""

    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))
        self.steps = forward

    def forward(self, *args, **kwargs):
        return self.steps(self, *args, **kwargs)


def on_three_ranks(test):
    def run(**kwargs):
        torch.manual_seed(0)
        flow.simulate(lambda: test(**kwargs), 3)

    run.__signature__ = inspect.signature(test)
    return run


def homes(plan):
    return [plan.placements[f"{name}.weight"] for name in "abc"]


def routes(plan):
    return [(copy.source, copy.target) for copy in plan.copies]


def assert_same(actual, expected):
    torch.testing.assert_close(torch.from_numpy(actual.numpy()), expected.detach())


def assert_same_step(plan, model, *args):
    """Compare with torch itself: the result, every gradient and every buffer."""
    results = []
    for module in (plan, model):
        module.zero_grad()
        torch.manual_seed(1)
        results.append(module(*args))
        results[-1].sin().sum().backward()
    assert_same(*results)
    for name, expected in model.named_parameters():
        actual = plan.get_parameter(name)
        assert actual.placement == plan.placements[name]
        if expected.grad is None:
            assert actual.grad is None
        else:
            assert_same(actual.grad, expected.grad)
    for name, expected in model.named_buffers():
        assert_same(plan.get_buffer(name), expected)


def chain(m, x):
    return m.c(on_placement(m.b(on_placement(m.a(x), P0).relu()), P1))


def skip(m, x):
    first = on_placement(m.a(x), P0)
    second = on_placement(m.b(first) * first, P1)
    return on_placement(m.c(second) + first.contiguous(), P2)


def shared_input(m, x):
    x = on_placement(x, P2)
    return m.c(on_placement(m.b(on_placement(m.a(x), P0)) + x, P1))


def explicit(m, x):
    return m.c(m.b(flow.to_global(m.a(x), P1)).to_global(sbp=S0))


def with_factories(m, x):
    h = on_placement(m.a(x + torch.arange(4)), P0)
    out = torch.zeros(len(x), 4)
    out[:, :2] = m.b(h + torch.randn(h.shape))[:, 2:]
    return on_placement(out + flow.ones(4, placement=out.placement, sbp=B), P1)


def with_side_computation(m, x):
    h = on_placement(m.a(x), P0)
    return on_placement(m.b(h) / h.abs().max().item(), P0)


def in_place(m, x):
    h = on_placement(m.a(x), P0)
    h += m.b(h.clone())
    return on_placement(m.c(h.relu_()), P1)


def checkpointed(m, x):
    return on_placement(checkpoint(m.b, on_placement(m.a(x), P0), use_reentrant=False), P1)


def tied_with_a_copy(m, x):
    h = on_placement(m.a(x), P0)
    return on_placement(m.b(h) @ on_placement(m.a.weight, P0), P1)


CASES = {
    "no marks": (lambda m, x: m.c(m.b(m.a(x))), {}, [P2, P2, P2], []),
    "inputs spread": (lambda m, x: m.c(m.b(m.a(x))), {"inputs": P0}, [P0, P0, P0], []),
    "result spreads": (lambda m, x: m.b(m.a(x)), {"result": P1}, [P1, P1, P2], []),
    "fixed": (lambda m, x: m.b(on_placement(m.a(x), P1, fixed=True)), {}, [P1, P1, P2], []),
    "chain": (chain, {}, [P0, P1, P2], [(P0, P1), (P1, P2)]),
    "chain to a result": (chain, {"result": P1}, [P0, P1, P1], [(P0, P1)]),
    "marked result": (lambda m, x: on_placement(m.a(x), P0), {}, [P0, P2, P2], []),
    "moved result": (
        lambda m, x: on_placement(m.a(x), P0),
        {"result": P1},
        [P0, P2, P2],
        [(P0, P1)],
    ),
    "skip": (skip, {}, [P0, P1, P2], [(P0, P1), (P0, P2), (P1, P2)]),
    "shared input": (shared_input, {}, [P0, P1, P2], [(P2, P0), (P2, P1), (P0, P1), (P1, P2)]),
    "explicit": (explicit, {}, [P2, P1, P1], [(P2, P1)]),
    "factories": (with_factories, {}, [P0, P1, P2], [(P0, P1)]),
    "side computation": (with_side_computation, {}, [P0, P0, P2], []),
    "in place": (in_place, {}, [P0, P1, P1], [(P0, P1)]),
    "checkpoint": (checkpointed, {}, [P0, P1, P2], [(P0, P1)]),
    "tied": (tied_with_a_copy, {}, [P0, P1, P2], [(P0, P1), (P0, P1)]),
}


@pytest.mark.parametrize("case", CASES)
@on_three_ranks
def test_placements_copies_and_values(case):
    forward, pins, expected_homes, expected_routes = CASES[case]
    model, x = Net(forward), torch.randn(5, 4)
    plan = flow.plan(model, (x,), default=P2, **pins)
    assert (homes(plan), routes(plan)) == (expected_homes, expected_routes)
    again = flow.plan(plan, x, default=P2, **pins)
    assert (again.placements, again.copies) == (plan.placements, plan.copies)

    on_input = flow.to_global(x, P2 if case == "shared input" else expected_homes[0], B)
    if case != "side computation":  # item() sends the number to every rank
        with flow.record() as graph:
            output = again(on_input)
        assert graph.bytes == sum(copy.bytes for copy in plan.copies)
        assert output.placement == pins.get("result", output.placement)

    report = flow.check(plan, x)
    assert report.ok, report
    if case not in ("explicit", "factories"):  # these two cannot run on local tensors
        assert_same_step(plan, model, torch.randn(3, 4))


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.25, batch_first=True)
        self.norm, self.head, self.probe = nn.BatchNorm1d(4), nn.Linear(4, 2), nn.Linear(4, 4)
        self.scale = torch.tensor([1.0, 2.0])

    def forward(self, tokens):
        h = on_placement(self.block(self.embed(tokens)), P0).reshape(tokens.numel(), 4)
        h = h + torch.randn_like(h) if self.training else self.probe(h)
        return on_placement(self.head(self.norm(h)) * self.scale, P1)


@on_three_ranks
def test_other_shapes_modes_and_branches_give_the_plain_answer():
    model = Stages().double()
    plan = flow.plan(model, torch.randint(9, (2, 3)), default=P2)
    assert plan.placements["norm.running_mean"] == P1
    assert plan.placements["probe.weight"] == P2
    assert_same_step(plan, model, torch.randint(9, (4, 2)))
    model.eval()
    assert_same_step(plan, model, torch.randint(9, (1, 5)))
    assert not plan.training
    assert plan.train().norm.training
    assert not model.training


@on_three_ranks
def test_training_follows_the_plain_module():
    model, x = Net(chain), torch.randn(5, 4)
    plan = flow.plan(model, x, default=P2)
    assert list(plan.state_dict()) == list(model.state_dict())
    for module in (plan, model):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()
    for actual, expected in zip(plan.parameters(), model.parameters(), strict=True):
        assert_same(actual, expected)


def test_planning_changes_neither_the_module_nor_the_generator():
    model, tokens = Stages(), torch.randint(9, (2, 3))
    before = copy.deepcopy(model.state_dict())

    def program():
        state = torch.get_rng_state()
        plan = flow.plan(model, tokens, default=P0)
        assert torch.equal(torch.get_rng_state(), state)
        plan(tokens).sum().backward()

    flow.simulate(program)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())


def test_stages_of_several_ranks_keep_their_splits():
    first, second = flow.placement("cpu", [0, 1]), flow.placement("cpu", [2, 3])

    def program():
        model = Net(lambda m, x: m.b(on_placement(m.a(x), first)))
        flow.to_global(model, first, B)
        flow.to_global(model.b, sbp=S0)
        x = flow.randn(5, 4, placement=first, sbp=S0, requires_grad=True)
        plan = flow.plan(model, x, default=second)
        assert (plan.b.weight.placement, plan.b.weight.sbp) == (second, (S0,))
        assert model.b.weight.placement == first
        report = flow.check(plan, x)
        assert report.ok, report

    flow.simulate(program, 4)


@on_three_ranks
def test_a_module_on_meta_is_planned_without_data():
    first, second = flow.placement("meta", [0]), flow.placement("meta", [1])
    model = Net(lambda m, x: m.b(on_placement(m.a(x), first) + torch.ones(4))).to("meta")
    x = torch.empty(10**10, 4, device="meta")
    plan = flow.plan(model, x, default=second)
    assert [copy.bytes for copy in plan.copies] == [x.nbytes]
    assert plan(x).placement == second


@on_three_ranks
def test_pins_for_each_argument_and_result():
    model = Net(lambda m, x, scale, more: (m.a(x) * scale, {"y": m.b(more["y"])}))
    args = torch.randn(2, 4), 3, {"y": torch.randn(2, 4)}
    plan = flow.plan(model, args, default=P2, inputs=[P0, None, None], result=[None, P1])
    assert homes(plan) == [P0, P1, P2]
    first, second = plan(args[0], scale=5, more=args[2])
    assert (first.placement, second["y"].placement) == (P0, P1)
    assert_same(first, model.a(args[0]) * 5)


def two_stages(m, x):
    h = on_placement(m.a(x), P0)
    return on_placement(m.b(h), P1)


@on_three_ranks
def test_a_weight_tied_across_stages_names_both_marks():
    model, line = Net(two_stages), two_stages.__code__.co_firstlineno
    model.b.weight = model.a.weight
    with pytest.raises(ValueError, match=r"depend on a\.weight") as caught:
        flow.plan(model, torch.randn(2, 4), default=P0)
    assert f"cpu [0]: on_placement at {__file__}:{line + 1}" in str(caught.value)
    assert f"cpu [1]: on_placement at {__file__}:{line + 2}" in str(caught.value)


@on_three_ranks
def test_a_weight_tied_within_a_stage_stays_tied():
    model, x = Net(lambda m, x: two_stages(m, m.c(x))), torch.randn(2, 4)
    model.c.weight = model.a.weight
    plan = flow.plan(model, x, default=P2)
    assert plan.c.weight is plan.a.weight
    assert homes(plan) == [P0, P1, P0]
    assert_same_step(plan, model, x)


@pytest.mark.parametrize(
    ("forward", "options", "error", "text"),
    [
        (two_stages, {"inputs": P1}, ValueError, "argument inputs of plan"),
        (lambda m, x: on_placement(x, P0, fixed=True), {"result": P1}, ValueError, "fixed=True"),
        (lambda m, x: on_placement(two_stages(m, x) + x, P1), {}, ValueError, r"on inputs\[0\]"),
        (lambda m, x: m.a(x).to_local(), {}, ValueError, "cannot follow to_local"),
        (lambda m, x: on_placement(x, flow.placement("cpu", [3])), {}, ValueError, "must exist"),
        (lambda m, x: on_placement(x, "cpu"), {}, TypeError, "must be a placement"),
        (lambda m, x: on_placement([x], P0), {}, TypeError, "one tensor"),
        (lambda m, x: on_placement(x, [P0, P1, P2][flow.env.get_rank()]), {}, ValueError, "same"),
        (lambda m, x: x[3 * flow.env.get_rank()], {}, ValueError, "rank 1: IndexError"),
        (two_stages, {"default": 0}, TypeError, "default must be a placement"),
        (two_stages, {"inputs": [P0, P0]}, ValueError, "2 entries"),
        (two_stages, {"result": [P0]}, ValueError, "no tuple"),
    ],
)
@on_three_ranks
def test_every_rank_gets_the_error(forward, options, error, text):
    with pytest.raises(error, match=text):
        flow.plan(Net(forward), torch.randn(2, 4), **{"default": P0, **options})


def writes_the_copy(m, x):
    h = on_placement(x * 2, P0)
    on_placement(h.view(-1).add_(1), P1)
    return on_placement(h + 1, P0)


def writes_the_source(m, x):
    h = x * 2
    view = on_placement(on_placement(h, P0).view(-1), P1)
    h.add_(1)
    return view


@pytest.mark.parametrize("forward", [writes_the_copy, writes_the_source, lambda m, x: x.add_(1)])
@on_three_ranks
def test_a_write_that_a_copy_would_hide_is_refused(forward):
    plan = flow.plan(Net(forward), torch.ones(2, 4), default=P0)
    with pytest.raises(RuntimeError, match="in place"):
        plan(torch.ones(2, 4))


@on_three_ranks
def test_a_write_to_a_copy_of_an_outside_tensor_is_refused():
    total = flow.zeros(4, placement=P0, sbp=B)
    model = Net(lambda m, x: on_placement(total.add_(x), P1))
    plan = flow.plan(model, torch.ones(4), default=P1)
    assert total.tolist() == [0] * 4
    with pytest.raises(RuntimeError, match="in place"):
        plan(torch.ones(4))


@on_three_ranks
def test_a_mark_outside_a_plan():
    local = torch.ones(2)
    assert on_placement(local, P1) is local
    moved = on_placement(flow.to_global(local, P0, B), P1)
    assert (moved.placement, moved.tolist()) == (P1, [1, 1])


@on_three_ranks
def test_a_plan_has_the_attributes_of_its_module():
    module, x = Net(lambda net, x: net.a(x) * net.scale), torch.ones(2, 4)
    module.scale = 1.0
    plan = flow.plan(module, x, default=P0)
    plan.scale += 2
    assert_same(plan(x), module(x) * 3)


@on_three_ranks
def test_forward_may_differentiate_its_input():
    module = Net(lambda net, x: torch.autograd.grad(net.a(x).sum(), x)[0])
    x = torch.ones(2, 4, requires_grad=True)
    assert_same(flow.plan(module, x, default=P0)(x), module(x))


def warned(model, args, **options):
    """Return the plan, and the text of each warning that it gave under Python's own filter."""
    with warnings.catch_warnings(record=True, action="default") as caught:
        plan, line = flow.plan(model, args, **options), inspect.currentframe().f_lineno
    assert all(
        (x.category, x.filename, x.lineno) == (RuntimeWarning, __file__, line) for x in caught
    )
    texts = [str(x.message) for x in caught]
    assert texts == repr(plan).split("\nwarning: ")[1:]
    return plan, texts


def residual(m, x):
    return m.b(on_placement(m.a(x), P0)) + x


def drops_the_mark(m, x):
    on_placement(h := m.a(x), P0)
    return m.b(h)


def shares_through_a_write(m, x):
    h, table = m.a(x), torch.arange(4.0).cos()
    h += table
    return m.b(on_placement(h, P0)) * table


def shares_with_an_earlier_stage(m, x):
    return m.c(on_placement(m.b(on_placement(m.a(x), P0)), P1)) + x


def fills_a_buffer(m, x):
    out = torch.zeros(2, 4)
    out[:] = m.b(on_placement(m.a(x), P0))
    return on_placement(out, P0)


def returns_a_moved_value(m, x):
    h = on_placement(on_placement(m.a(x), P0), P1)
    return h, m.b(h)


@pytest.mark.parametrize(
    ("forward", "parts"),
    [
        (residual, ["is on cpu [0]", "cpu [2], which gets no work", "use inputs[0]. Pass it"]),
        (lambda m, x: on_placement(m.a(x), P0).relu() + x, ["which gets no work"]),
        (lambda m, x: (residual(m, x), m.c(torch.ones(4))), ["default, cpu [2]. Both"]),
        (drops_the_mark, ["is dropped: use it in place of its operand."]),
        (shares_through_a_write, ["use the result of cos at"]),
        (shares_with_an_earlier_stage, ["is on cpu [0]", "inputs[0]"]),
        (
            lambda m, x: m.b(on_placement(on_placement(m.a(x), P0).view(8), P1).view(2, 4)),
            ["The stage on cpu [1] gets no work", "Mark the last value"],
        ),
    ],
)
@on_three_ranks
def test_a_mark_that_gives_no_stage_is_warned_of(forward, parts):
    _, (text,) = warned(Net(forward), torch.ones(2, 4), default=P2)
    assert all(part in text for part in [f"mark at {__file__}:", *parts]), text


@on_three_ranks
def test_a_pinned_input_may_pull_a_stage_back():
    model, x = Net(lambda m, x, y: m.b(on_placement(m.a(x), P0)) - y), torch.ones(2, 4)
    _, (text,) = warned(model, (x, x), default=P2, inputs=P0)
    assert "use inputs[1]." in text
    assert warned(model, (x, x), default=P2, inputs=[P0, P1])[1] == []


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (residual, {"result": P0}),
        (residual, {"default": P0}),
        (lambda m, x: on_placement(residual(m, x), P0), {}),
        (lambda m, x: m.b(on_placement(on_placement(m.a(x), P0).relu(), P1)), {}),
        (lambda m, x: m.a(on_placement(x.flatten(), P0).view(2, 4)), {}),
        (lambda m, x: on_placement(on_placement(m.a(x), P0), P1), {}),
        (lambda m, x: on_placement(m.a(x), P0).view_as(x), {}),
        (lambda m, x: m.a(x) @ on_placement(m.a.weight, P0), {}),
        (fills_a_buffer, {}),
        (returns_a_moved_value, {}),
    ],
)
@on_three_ranks
def test_a_plan_that_does_as_the_marks_say_gives_no_warning(forward, options):
    assert warned(Net(forward), torch.ones(2, 4), **{"default": P2, **options})[1] == []


def test_every_simulated_rank_shows_the_warning():
    with warnings.catch_warnings(record=True, action="default") as caught:
        flow.simulate(lambda: flow.plan(Net(residual), torch.ones(4), default=P1) and None, 2)
    assert len(caught) == 2


def test_a_llama_gets_its_stages_once_its_rotary_tables_are_marked():
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, use_cache=False)
    tokens, last = torch.arange(10).view(2, 5), "model.layers.1.mlp.up_proj.weight"

    def program():
        torch.manual_seed(0)
        llama = transformers.LlamaForCausalLM(config)
        llama.register_forward_hook(lambda _, args, output: output.logits)
        llama.model.layers[0].register_forward_hook(lambda _, args, h: on_placement(h, P0))
        plan, (text,) = warned(llama, tokens, default=P1)
        assert plan.placements[last] == P0
        for part in (f"model.layers.0 at {__file__}:", "[1], which gets no", "model.rotary_emb"):
            assert part in text

        llama.model.rotary_emb.register_forward_hook(
            lambda _, args, tables: tuple(on_placement(table, P0) for table in tables)
        )
        plan, texts = warned(llama, tokens, default=P1)
        assert (plan.placements[last], texts) == (P1, [])
        assert_same_step(plan, llama, tokens)

    flow.simulate(program, 2)
