"""``graph.warnings()`` names traffic that a program could do without, and nothing else."""

import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import globaltensor as flow

S0, S1, B = flow.sbp.split(0), flow.sbp.split(1), flow.sbp.broadcast
BOTH = flow.placement("cpu", [0, 1])


def eye(sbp=S0, size=4, **options):
    """Gathering one of size 4 sends 64 bytes."""
    return flow.eye(size, placement=BOTH, sbp=sbp, **options)


def gather(x):
    return x.to_global(sbp=B)


def recorded(fn):
    def program():
        with flow.record() as graph:
            fn()
        return graph

    first, second = flow.simulate(program, 2)
    assert first.warnings() == second.warnings()
    return first


def line_of(fn, offset=0):
    return f"{__file__}:{fn.__code__.co_firstlineno + offset}"


class Calling(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def test_fallbacks_are_merged_by_line_and_the_largest_comes_first():
    def invert(x):
        return torch.linalg.inv(x).to_global(sbp=S0)

    def program():
        torch.linalg.inv(eye(size=6))
        torch.linalg.inv(eye(B))  # nothing moves
        nn.Sequential(*(Calling(invert) for _ in range(3)))(eye())

    graph = recorded(program)
    many, one = graph.warnings()
    assert many.startswith(f"{line_of(invert, 1)}: linalg_inv_ex in 0 fell back")
    assert ": 192 bytes in 3 such cases on this line. Give the operator a rule" in many
    assert one.startswith(f"{line_of(program, 1)}: ")
    assert ": 144 bytes. " in one
    (own,) = graph["2"].warnings()
    assert " in 2 fell back" in own
    assert ": 64 bytes. " in own
    assert graph.logical().warnings() == []


def test_a_fallback_that_sends_nothing_is_not_named():
    def program():
        torch.linalg.inv(eye(B)).unique()

    graph = recorded(program)
    assert any(op.fallback for op in graph.ops)
    assert graph.warnings() == []


def test_a_weight_that_an_operator_gathers_is_named_once():
    def program():
        model = nn.Sequential(nn.LayerNorm(4, bias=False))
        flow.to_global(flow.to_global(model, BOTH, B), sbp=S0)
        model(eye(requires_grad=True)).sum().backward()

    (warning,) = recorded(program).warnings()
    assert warning.startswith(f"{line_of(program, 3)}: native_layer_norm in 0 made an implicit")
    assert "all-gather of 0.weight (S0 -> B): 32 bytes in 2 such cases" in warning


def written_through_a_view(x):
    x[:, 0].add_(1)
    return x


def written_through_its_piece(x):
    x.to_local().add_(1)
    return x


@pytest.mark.parametrize(
    ("again", "is_repeat"),
    [
        (lambda x: x, True),
        (lambda x: x.detach(), True),
        (lambda x: x.t(), True),
        (lambda x: x.view(16), True),
        (lambda x: x.to_global(sbp=S1), True),
        (lambda x: x[:, :2], False),
        (lambda x: x[:, :1].expand(4, 4), False),
        (lambda x: x + 1, False),
        (lambda x: x.add_(1), False),
        (lambda x: x.to_global(sbp=S1).add_(1), False),
        (written_through_a_view, False),
        (written_through_its_piece, False),
    ],
)
def test_what_counts_as_the_same_value(again, is_repeat):
    def program():
        x = eye()
        x.cumsum(0)
        gather(again(x))

    warnings = recorded(program).warnings()
    assert len(warnings) == is_repeat
    for warning in warnings:
        assert warning.startswith(f"{line_of(gather, 1)}: to_global repeated the all-gather")
        assert f"that cumsum made at {line_of(program, 2)}: 64 bytes. " in warning


def test_what_counts_as_the_same_layout():
    def program(sbp):
        x = flow.ones(4, 4, 4, placement=BOTH, sbp=S0)
        x.to_global(sbp=S1), x.transpose(1, 2).to_global(sbp=sbp)

    assert recorded(lambda: program(S1)).warnings() == []
    assert len(recorded(lambda: program(flow.sbp.split(2))).warnings()) == 1


def test_backward_may_repeat_a_transfer_of_forward():
    def program(convert):
        nn.functional.layer_norm(convert(eye(requires_grad=True)), (4, 4)).sum().backward()

    (warning,) = recorded(lambda: program(lambda x: x)).warnings()
    assert "in backward repeated the all-gather of input float32[4, 4]" in warning
    assert recorded(lambda: program(gather)).warnings() == []


def test_a_gradient_that_is_sent_twice_has_its_own_way_out():
    def program():
        first, second = (flow.placement("cpu", [rank]) for rank in range(2))
        a, b = (flow.ones(4, placement=first, sbp=B, requires_grad=True) for _ in range(2))
        (a.to_global(second) + b.to_global(second)).square().sum().backward()

    (warning,) = recorded(program).warnings()
    assert "before forward converts them" in warning


def test_a_module_is_blamed_for_repeating_another():
    def program():
        model = nn.Sequential(*(Calling(lambda x: (gather(x), x)[1]) for _ in range(2)))
        model(eye())

    graph = pickle.loads(pickle.dumps(recorded(program)))
    (warning,) = graph.warnings()
    assert (graph["0"].warnings(), graph["1"].warnings()) == ([], [warning])


def test_gathering_again_to_save_memory_is_no_repeat():
    def program():
        weight = nn.Parameter(eye())
        sharded = flow.shard(flow.to_global(nn.Linear(4, 4, bias=False), BOTH, flow.sbp.broadcast))
        for _ in range(2):
            sharded(eye())
        layer = Calling(lambda x: gather(x).sin())
        checkpoint(layer, weight, use_reentrant=False).sum().backward()

    graph = recorded(program)
    assert [x.kind for x in graph.transfers].count("all-gather") == 4
    assert graph.warnings() == []


@pytest.mark.parametrize(
    ("batch", "layouts", "convert"),
    [
        (S0, (B, B), lambda weight: weight),
        (B, (S0, S1), lambda weight: weight),
        (S0, (S0, S0), gather),
    ],
    ids=["data parallel", "megatron", "explicit gathers"],
)
def test_training_by_the_book_gives_no_warning(batch, layouts, convert):
    def program():
        x, (up, down) = eye(batch), (nn.Parameter(eye(sbp)) for sbp in layouts)
        optimizer = torch.optim.AdamW([up, down])
        for _ in range(2):
            optimizer.zero_grad()
            y = (x @ convert(up).T).relu() @ convert(down).T
            loss = y.to_global(sbp=batch).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()

    graph = recorded(program)
    assert graph.bytes
    assert graph.warnings() == []
