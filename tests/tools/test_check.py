"""flow.check passes programs that are right, names what is wrong in others, and changes nothing."""

import math
import random
from collections import UserDict

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import globaltensor as flow

S0, S1 = flow.sbp.split(0), flow.sbp.split(1)
B, P = flow.sbp.broadcast, flow.sbp.partial_sum
PAIR = flow.placement("cpu", [0, 1])


def verdict(program, ranks=2):
    """Run ``program`` on every rank and return its report, which must not depend on the rank."""

    def seeded():
        torch.manual_seed(flow.env.get_rank())
        return program()

    reports = flow.simulate(seeded, ranks)
    assert len({str(report) for report in reports}) == 1
    return reports[0]


def randn(*shape, sbp=B, on=PAIR, grad=True):
    return flow.randn(*shape, placement=on, sbp=sbp, requires_grad=grad)


def network(on=PAIR):
    nn = flow.nn
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(), nn.Linear(6, 3)
    return nn.Sequential(*layers).to_global(on, [B] * on.ranks.ndim)


@pytest.mark.parametrize(
    ("ranks", "grid", "sbp"),
    [(1, [0], S0), (2, [0, 1], S0), (3, [2, 1], S1), (4, [[0, 1], [2, 3]], (S0, P))],
)
def test_a_model_with_dropout_and_batch_norm_passes(ranks, grid, sbp):
    on = flow.placement("cpu", grid)
    report = verdict(lambda: flow.check(network(on), randn(7, 4, sbp=sbp, on=on)), ranks)
    assert report.ok, report
    assert {"output", "inputs[0].grad", "0.bias.grad", "1.running_var afterwards"} <= {
        *report.errors
    }


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("in_closure", [False, True])
def test_everything_is_left_as_it_was(in_closure, fails):
    def forward_hook(module, args, output):
        module.calls += 1
        module.total = module.total + output.detach().sum()
        args[0].detach().mul_(random.random())
        if fails:
            raise KeyError("on purpose")

    def program():
        model, x = network(), randn(7, 4, sbp=S0, grad=False)
        model(x).sum().backward()
        model.calls = 0
        model.register_buffer("total", flow.zeros((), placement=PAIR, sbp=B))
        model.register_forward_hook(forward_hook)

        def state():
            tensors = [x, *model.state_dict(keep_vars=True).values()]
            tensors += [p.grad for p in model.parameters()]
            generators = torch.get_rng_state().tolist(), random.getstate()
            return [(id(t), t.tolist()) for t in tensors], generators, model.calls

        before = state()
        with pytest.raises(KeyError) if fails else torch.no_grad():
            flow.check((lambda x: model(x)) if in_closure else model, x)
        assert state() == before

    flow.simulate(program)


def test_existing_gradients_are_neither_counted_nor_changed():
    def program():
        model, x = network(), randn(7, 4, sbp=S0)
        model(x).square().sum().backward()
        before = [t.grad.tolist() for t in (x, *model.parameters())]
        report = flow.check(model, x)
        assert [t.grad.tolist() for t in (x, *model.parameters())] == before
        return report

    assert verdict(program).ok


def by_hand(finish):
    def program():
        x, w, b = randn(3, 4, sbp=S1), randn(4, 5, sbp=S0), randn(5)
        return flow.check(lambda x: finish(x.to_local() @ w.to_local(), b), x)

    return verdict(program)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, b: y.to_global(PAIR, P) + b,
        lambda y, b: (y + b.to_local() / flow.env.get_world_size()).to_global(PAIR, P),
        lambda y, b: (y + b.to_local() * (flow.env.get_rank() == 0)).to_global(PAIR, P),
    ],
)
def test_right_hand_written_code_passes(finish):
    report = by_hand(finish)
    assert report.ok, report
    assert set(report.errors) == {"output", "inputs[0].grad", "w.grad", "b.grad"}


@pytest.mark.parametrize(
    ("finish", "wrong"),
    [
        (lambda y, b: y.to_global(PAIR, B) + b, {"output", "inputs[0].grad", "w.grad"}),
        (lambda y, b: (y + b.to_local()).to_global(PAIR, P), {"output", "b.grad"}),
        (lambda y, b: y.relu().to_global(PAIR, P), {"output", "inputs[0].grad", "w.grad"}),
        (lambda y, b: y.to_global(PAIR, S0), {"output"}),
        (lambda y, b: y, {"output", "inputs[0].grad", "w.grad"}),
    ],
    ids=["P declared B", "bias on every rank", "relu of terms", "P declared S", "P left local"],
)
def test_hand_written_mistakes_are_named(finish, wrong):
    report = by_hand(finish)
    assert not report
    assert set(report.failures) == wrong


def test_a_mistake_in_backward_alone_is_found():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor(), None

    def program(factor):
        w = randn(4, sbp=S0)
        return flow.check(lambda: Scale.apply(w, factor).sin())

    assert verdict(lambda: program(lambda: 1)).ok
    assert set(verdict(lambda: program(flow.env.get_world_size)).failures) == {"w.grad"}


@pytest.mark.parametrize(("grid", "sbp"), [([0, 1, 2, 3], B), ([[0, 1], [2, 3]], (S0, B))])
def test_copies_that_drifted_apart_are_found(grid, sbp):
    def program():
        x = randn(4, 2, sbp=sbp, on=flow.placement("cpu", grid), grad=False)
        x.to_local().add_(flow.env.get_rank() == 3)
        return flow.check(torch.neg, x)

    report = verdict(program, 4)
    assert set(report.failures) == {"inputs[0]", "output"}
    assert report.errors["output"] == pytest.approx(1)
    assert "3 differ" in report.failures["output"]


def test_code_may_read_layouts_and_call_global_factories():
    def forward(x, w):
        y = x @ w
        assert (y.is_global, y.placement, y.sbp) == (True, PAIR, (P,))
        assert y.to_local().is_local
        y = y.global_to_global(sbp=S0)
        noise = flow.randn(*y.shape, placement=y.placement, sbp=y.sbp)
        scale = flow.tensor([1.0, 2.0, 3.0], placement=w.placement, sbp=B)
        pieces = flow.to_local({"y": y * scale + noise})
        return flow.to_global(pieces, PAIR, y.sbp), y.sum().item()

    report = verdict(lambda: flow.check(forward, randn(5, 4, sbp=S1), randn(4, 3, sbp=S0)))
    assert report.ok, report
    assert {"output[0]['y']", "output[1]"} <= set(report.errors)


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("is_outside", [False, True])
def test_local_tensors_read_on_trust_are_verified(step, is_outside):
    def program():
        x, mask = randn(4, 3, sbp=S0), torch.ones(3) + step * flow.env.get_rank()

        def forward(x):
            with flow.global_mode(PAIR):
                return (x * mask + torch.arange(3) + torch.rand(3)).sum()

        if not is_outside:
            return flow.check(forward, x)
        with flow.global_mode(PAIR):
            return flow.check(lambda x: x * mask + torch.rand(3), x)

    report = verdict(program)
    assert report.ok == (step == 0), report
    assert ("global_mode" in report.failures.get("mask", "")) == (step == 1)


def test_a_pipeline_with_a_checkpoint_passes():
    def program():
        first, last = flow.placement("cpu", [1]), flow.placement("cpu", [2, 0])
        stages = [network(first), flow.nn.Linear(3, 2).to_global(last, B)]

        def forward(x):
            hidden = stages[0](x).to_global(last, S0)
            return checkpoint(stages[1], hidden, use_reentrant=False).square().mean()

        return flow.check(forward, randn(5, 4, on=first))

    report = verdict(program, 4)
    assert report.ok, report
    assert "stages[1].weight.grad" in report.errors


def test_a_local_output_counts_as_broadcast_where_it_is_not_empty():
    def program(sbp):
        x = randn(4, 2, sbp=S0, on=flow.placement("cpu", [2, 1]))
        return flow.check(lambda x: x.sum(0).to_global(sbp=sbp).to_local(), x)

    assert verdict(lambda: program(B), 3).errors.keys() == {"output", "inputs[0].grad"}
    assert verdict(lambda: program(B), 3).ok
    assert "rank 1 and rank 2" in verdict(lambda: program(P), 3).failures["output"]


def test_a_tensor_that_has_no_name_is_checked_too():
    class Holder:
        def __init__(self):
            self.w = randn(4, sbp=S0)

        def __call__(self):
            return self.w.to_local().mean().to_global(PAIR, P)

    assert set(verdict(lambda: flow.check(Holder())).failures) == {"output", "tensor 1 (4,).grad"}


def test_local_inputs_and_parameters():
    def program(seed):
        torch.manual_seed(seed)
        w, x = torch.randn(3, requires_grad=True), torch.randn(4, 3)
        return flow.check(lambda x: flow.to_global(x * w, PAIR, B).to_global(sbp=S0).sin(), x)

    assert set(verdict(lambda: program(0)).errors) == {"output", "w.grad"}
    assert verdict(lambda: program(0)).ok
    assert "local" in verdict(lambda: program(flow.env.get_rank())).failures["inputs[0]"]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_reference_module_is_matched_by_name(shift):
    def program():
        torch.manual_seed(0)
        plain, model = torch.nn.Linear(4, 3), flow.nn.Linear(4, 3)
        model.load_state_dict({"weight": plain.weight + shift, "bias": plain.bias})
        report = flow.check(
            model.to_global(PAIR, B).to_global(sbp=S0), randn(5, 4), reference=plain
        )
        assert plain.weight.grad is None
        return report

    report = verdict(program)
    assert set(report.errors) == {"output", "inputs[0].grad", "weight.grad", "bias.grad"}
    assert set(report.failures) == ({"output", "inputs[0].grad"} if shift else set())


def test_a_gradient_that_the_reference_lacks_is_not_passed_off_as_compared():
    def program():
        w = randn(3)
        value = torch.from_numpy(w.numpy())
        return flow.check(lambda x: x * w, randn(3), reference=lambda x: x * value)

    report = verdict(program)
    assert report.ok
    assert "w.grad" not in report.errors
    assert "not compared" in str(report)


@pytest.mark.parametrize(
    ("got", "wanted", "options", "ok"),
    [
        ([1.0, math.nan], [1.0, math.nan], {}, True),
        ([1.0, math.nan], [1.0, 2.0], {}, False),
        ([1.0, 2.0], [1.0, math.nan], {}, False),
        ([math.inf, 1.0], [math.inf, 1.0], {}, True),
        ([-math.inf, 1.0], [math.inf, 1.0], {}, False),
        ([2e-20, 1e-20], [1e-20, 1e-20], {}, False),
        ([-1e9, 1.0, 1.1], [-1e9, 1.0, 1.0], {}, False),
        ([1.01, 1.0], [1.0, 1.0], {}, False),
        ([1.01, 1.0], [1.0, 1.0], {"rtol": 0.1}, True),
        ([0.01, 0.0], [0.0, 0.0], {"atol": 0.1}, True),
        ([2**60, 1], [2**60 + 1, 1], {}, False),
        ([1, 2], [1.0, 2.0], {}, False),
        ([1j, 1], [1j, 1], {}, True),
        ([1j, 1], [-1j, 1], {}, False),
        ([True, False], [True, True], {}, False),
        ([], [], {}, True),
    ],
)
def test_what_counts_as_equal(got, wanted, options, ok):
    def program():
        x = flow.tensor(got, placement=PAIR, sbp=S0)
        return flow.check(torch.clone, x, reference=lambda x: torch.tensor(wanted), **options)

    assert verdict(program).ok == ok


def test_a_reference_in_numpy_compares_values_only():
    def program():
        w = randn(3, sbp=S0)
        return flow.check(lambda x: x * w, randn(3), reference=lambda x: x.numpy() * w.numpy())

    report = verdict(program)
    assert (report.ok, set(report.errors)) == (True, {"output"})
    assert "not differentiable" in str(report)


def test_outputs_that_only_one_run_has_fail():
    report = verdict(lambda: flow.check(lambda x: (x, x), randn(2), reference=lambda x: x))
    assert set(report.failures) == {"output[0]", "output[1]", "output"}


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: flow.check(randn(2)), TypeError, "function or a module"),
        (lambda: flow.check(abs, randn(2), reference=1), TypeError, "reference"),
        (lambda: flow.check(abs, randn(2), rtol=math.nan), ValueError, "rtol"),
        (lambda: flow.check(lambda: None), ValueError, "nothing to compare"),
        (lambda: flow.check(abs, randn(2, on=flow.placement("meta", [0]))), ValueError, "meta"),
        (lambda: flow.check(lambda x: x.to_local().view(2), randn(4, sbp=S0)), RuntimeError, "ref"),
        (lambda: flow.check(lambda: [1] * (1 + flow.env.get_rank())), ValueError, "same values"),
    ],
)
def test_every_rank_gets_the_error(call, error, text):
    def program():
        with pytest.raises(error, match=text):
            call()
        return flow.ones(2, placement=PAIR, sbp=S0).tolist()

    assert flow.simulate(program) == [[1, 1]] * 2


def test_what_cannot_be_judged_is_named():
    def program(x, w, u):
        return x * w * 1e6, x * u * 1e-3 * (1 + flow.env.get_world_size()), object()

    def run():
        return flow.check(program, randn(4, grad=False), randn(4), randn(4))

    lines = {line.split()[0]: line for line in str(verdict(run)).splitlines()}
    assert "not compared" in lines["output[2]"]
    assert "too small to judge" in lines["inputs[2].grad"]


def test_a_mistake_inside_a_user_dict_is_found():
    def program(x):
        return UserDict(total=x.to_local().sum().to_global(PAIR, B))

    assert "output['total']" in verdict(lambda: flow.check(program, randn(4, sbp=S0))).failures
