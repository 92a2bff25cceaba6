"""Every signature of every rule gives the unsplit result, and sends nothing."""

import pytest
import torch
import torch.nn.functional as F
from layouts import GRID, assert_same, on_ranks, plain, sbp_of, spread, traffic
from torch.utils.flop_counter import FlopCounterMode

import globaltensor as flow
from globaltensor._rules.rule import Rule
from globaltensor._rules.table import RULES, rule_for
from globaltensor._tensor import piecewise
from globaltensor._tensor.operands import substitute, tensors_in
from globaltensor._tools.signatures import example_call
from globaltensor._values.sbp import short_name


def data_like(meta, generator):
    if meta.dtype == torch.int64:
        return torch.randint(4, meta.shape, generator=generator)
    if meta.dtype == torch.bool:
        return torch.rand(meta.shape, generator=generator) < 0.5
    return torch.rand(meta.shape, dtype=meta.dtype, generator=generator) * 0.8 + 0.1


def check_signatures(key):
    rule, call, size = RULES[key], example_call(key), flow.env.get_world_size()
    generator = torch.Generator().manual_seed(0)
    wholes = [data_like(meta, generator) for meta in tensors_in(rule.example)]
    expected = tensors_in([call.op(*substitute(rule.example, {}, wholes)[0])])
    signatures = rule.signatures(call)
    assert signatures
    for signature in signatures:
        if signature.granule % size:
            continue
        names = map(short_name, signature.inputs)
        operands = [spread(*pair) for pair in zip(wholes, names, strict=True)]
        with traffic() as sent:
            results = tensors_in([call.op(*substitute(rule.example, {}, operands)[0])])
        assert sent == [], signature
        assert list(map(sbp_of, results)) == list(map(short_name, signature.outputs)), signature
        if "empty" in key:
            assert [plain(x).shape for x in results] == [x.shape for x in expected]
        else:
            assert_same(results, expected)


@pytest.mark.parametrize("world_size", [2, 5])  # 5 ranks make pieces uneven or empty
@pytest.mark.parametrize("key", RULES)
def test_every_signature(key, world_size):
    flow.simulate(lambda: check_signatures(key), world_size)


@pytest.mark.parametrize(
    ("key", "wrong"),
    [
        ("hardswish", {"linear": ("self",)}),
        ("add.Tensor", {"linear": ("self",)}),
        ("cumsum", {"equation": "...->..."}),
    ],
)
def test_a_wrong_rule_would_be_noticed(key, wrong, monkeypatch):
    monkeypatch.setitem(RULES, key, Rule(**{**vars(RULES[key]), **wrong}))
    monkeypatch.setattr(piecewise, "_decisions", {})
    rule_for.cache_clear()
    try:
        with pytest.raises(AssertionError, match="not close"):
            flow.simulate(lambda: check_signatures(key))
    finally:
        rule_for.cache_clear()


def attention(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options)


def classes(x, count):
    return (x.detach().abs() * 100).long() % count


IMAGE, HEADS = (5, 4, 6, 6), (3, 4, 5, 6)
# A function, then a shape and an SBP for each argument. Sizes are uneven where a rule allows it.
COMMON_WORK = {
    "pointwise": (lambda x, b: F.gelu(x * b - 1), [(5, 4), "S0", (4,), "B"]),
    "linear by batch": (F.linear, [(3, 5, 4), "S0", (6, 4), "B", (6,), "B"]),
    "linear by sequence": (F.linear, [(3, 5, 4), "S1", (6, 4), "B", (6,), "B"]),
    "linear by outputs": (F.linear, [(3, 5, 4), "B", (7, 4), "S0", (7,), "S0"]),
    "linear by inputs": (F.linear, [(5, 7), "S1", (4, 7), "S1", (4,), "B"]),
    "matmul by heads": (torch.matmul, [(2, 3, 4, 5), "S1", (2, 3, 5, 4), "S1"]),
    "matmul that broadcasts": (torch.matmul, [(3, 2, 4, 5), "S0", (1, 1, 5, 4), "B"]),
    "convolution by batch": (F.conv2d, [IMAGE, "S0", (3, 4, 3, 3), "B", (3,), "B"]),
    "convolution by outputs": (F.conv2d, [IMAGE, "B", (3, 4, 3, 3), "S0", (3,), "S0"]),
    "convolution by inputs": (F.conv2d, [IMAGE, "S1", (3, 4, 3, 3), "S1", (3,), "B"]),
    "pooling": (lambda x: F.avg_pool2d(F.max_pool2d(x, 2), 3), [IMAGE, "S0"]),
    "adaptive pooling": (lambda x: F.adaptive_avg_pool2d(x, 1).flatten(1), [IMAGE, "S0"]),
    "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), [IMAGE, "S0"]),
    "sums and means": (lambda x: x.sum(1).mean() + x.mean(0), [(5, 4), "S0"]),
    "variance": (lambda x: x.var(0) + x.std(), [(5, 4), "S0"]),
    "extremes": (lambda x: x.amax(0) + x.min() + x.logsumexp(0), [(5, 4), "S0"]),
    "max with indices": (lambda x: x.max(1).values, [(5, 4), "S0"]),
    "norm": (torch.linalg.vector_norm, [(5, 4), "S0"]),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(1), [(5, 4), "S0"]),
    "layer norm": (lambda x, w: F.layer_norm(x, (4,), w, w), [(3, 5, 4), "S1", (4,), "B"]),
    "rms norm": (lambda x, w: F.rms_norm(x, (4,), w), [(3, 5, 4), "S0", (4,), "B"]),
    "attention by batch": (attention, [HEADS, "S0"] * 3),
    "attention by heads": (lambda *x: attention(*x, is_causal=True), [HEADS, "S1"] * 3),
    "attention with dropout": (lambda *x: attention(*x, dropout_p=0.3), [HEADS, "S1"] * 3),
    "grouped attention": (
        lambda *x: attention(*x, enable_gqa=True),
        [HEADS, "S1", *[(3, 2, 5, 6), "S1"] * 2],
    ),
    "attention with a learned bias": (
        lambda q, k, v, bias: attention(q, k, v, attn_mask=bias),
        [*[HEADS, "S1"] * 2, (3, 4, 5, 2), "S1", (1, 4, 5, 5), "S1"],
    ),
    "more activations": (
        lambda x, slope: F.glu(F.prelu(F.logsigmoid(x), slope)),
        [(5, 4), "S0", (4,), "B"],
    ),
    "image layers": (
        lambda x, w: F.interpolate(F.pad(F.group_norm(x, 2, w, w), [1] * 4, "reflect"), [9, 9]),
        [IMAGE, "S0", (4,), "B"],
    ),
    "dropout": (F.dropout, [(5, 4), "S0"]),
    "embedding by batch": (lambda x, w: F.embedding(classes(x, 7), w), [(5,), "S0", (7, 4), "B"]),
    "embedding by rows": (lambda x, w: F.embedding(classes(x, 7), w), [(5,), "B", (7, 4), "S0"]),
    "cross entropy": (
        lambda x, w: F.cross_entropy(x, classes(x[:, 0], 4), w.detach().abs(), ignore_index=1),
        [(5, 4), "S0", (4,), "B"],
    ),
    "regression losses": (
        lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y) + F.huber_loss(x, y, reduction="sum"),
        [(5, 4), "S0"] * 2,
    ),
    "binary losses": (
        lambda x, y: (
            F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid())
            + F.binary_cross_entropy_with_logits(x, y)
        ),
        [(5, 4), "S0"] * 2,
    ),
    "shapes": (
        lambda x: torch.cat(x.view(5, 2, 3).transpose(1, 2).flip(1).split(2, 1), 1)[:, 1:].double(),
        [(5, 6), "S0"],
    ),
}


@pytest.mark.parametrize("name", COMMON_WORK)
@on_ranks(2)
def test_common_work_gathers_no_operand_forward_or_backward(name):
    function, operands = COMMON_WORK[name]
    torch.manual_seed(0)
    wholes = [torch.randn(shape, requires_grad=True) for shape in operands[::2]]
    ours = [spread(*pair) for pair in zip(wholes, operands[1::2], strict=True)]

    def run(inputs):
        torch.manual_seed(1)
        result = function(*inputs)
        result.sin().sum().backward()
        return result

    expected = run(wholes)
    with traffic() as sent:
        actual = run(ours)
    # Two-stage reductions gather one result per rank.
    assert [entry for entry in sent if entry[0][0] == "S" and entry[1][0] != 2] == []
    assert_same(actual, expected, rtol=1e-4, atol=1e-5)
    for x, whole in zip(ours, wholes, strict=True):
        assert_same(x.grad, whole.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [torch.add, torch.sub, torch.mul, torch.matmul])
@on_ranks(2)
def test_a_shortcut_on_one_rank_matches_the_dispatcher_on_another(function):
    a, b = torch.arange(9.0).view(3, 3), torch.arange(9.0).view(3, 3).t()
    x, y = spread(a, "S0"), spread(b, "B" if function is torch.matmul else "S0")
    x.requires_grad_(flow.env.get_rank() == 0)
    assert_same(function(x, y), function(a, b))


@on_ranks(2)
def test_a_dispatch_mode_sees_a_first_call_once():
    a, b = torch.ones(13, 17), torch.ones(17, 19)
    counts = []
    for x, y in (a, b), (spread(a, "S0"), spread(b, "B")):
        with FlopCounterMode(display=False) as counter:
            x @ y
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@on_ranks(2)
def test_a_number_that_fails_does_not_change_the_layout_for_others():
    x = spread(torch.arange(23, dtype=torch.int32), "S0")
    with pytest.raises(RuntimeError, match="overflow"):
        x.masked_fill(x > 3, 1e30)
    assert sbp_of(x.masked_fill(x > 3, 2.0)) == "S0"


@on_ranks(3)
def test_an_idle_rank_matches_those_that_could_take_the_shortcut():
    whole = torch.tensor([1j, 2j])
    z = spread(whole, "S0")
    assert_same([z.conj() * z, z.conj().imag + z.real], [whole.conj() * whole, -whole.imag])
    z + z
    torch.set_default_dtype(torch.float64)
    assert_same(z + z, whole + whole)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on_ranks(2)
def test_attention_keeps_its_precision(dtype):
    torch.manual_seed(0)
    whole = (torch.randn(3, 4, 64) + 40).to(dtype)
    assert_same(attention(*[spread(whole, "S0")] * 3), attention(whole, whole, whole))


@on_ranks(2)
def test_a_summed_cross_entropy_sends_nothing():
    scores, target = torch.randn(5, 4, requires_grad=True), torch.arange(5) % 4
    ours = spread(scores, "S0"), spread(target, "S0")
    with traffic() as sent:
        F.cross_entropy(*ours, reduction="sum").backward()
    F.cross_entropy(scores, target, reduction="sum").backward()
    assert sent == []
    assert_same(ours[0].grad, scores.grad)


@on_ranks(4)
def test_each_axis_of_a_grid_gets_its_own_signature():
    a, b = torch.arange(30.0).view(5, 6), torch.arange(18.0).view(6, 3)
    x, w = spread(a, "S0,S1", GRID), spread(b, "B,S0", GRID)
    with traffic() as sent:
        y = x @ w
    assert (sbp_of(y), sent) == ("S0,P", [])
    assert_same(y, a @ b)


@on_ranks(2)
def test_an_activation_moves_rather_than_a_smaller_weight():
    x, w = spread(torch.ones(64, 4), "S0"), torch.nn.Parameter(spread(torch.ones(2, 4), "S0"))
    with traffic() as sent:
        x @ w.t()
    assert sent == [("S0->B", (64, 4), False)]


@on_ranks(2)
def test_a_partial_branch_is_reduced_where_it_meets_a_whole_one():
    residual, branch = spread(torch.ones(4), "B"), spread(torch.ones(4), "P")
    with traffic() as sent:
        y = residual + branch
    assert (sbp_of(y), sent) == ("B", [("P->B", (4,), False)])


@pytest.mark.parametrize("divisor", [0, 0.0, float("inf"), torch.tensor([0.0, 2.0])])
@on_ranks(2)
def test_a_partial_sum_is_added_up_before_a_division_that_is_not_linear(divisor):
    whole = torch.tensor([3.0, -5.0])
    ours = spread(divisor, "B") if isinstance(divisor, torch.Tensor) else divisor
    assert_same(spread(whole, "P") / ours, whole / divisor)
    assert sbp_of(spread(whole, "P") / 4) == "P"


@pytest.mark.parametrize(
    ("op", "start"),
    [
        (torch.ops.aten.mm.default, "mm(self="),
        (flow.matmul, "matmul(a="),
        (F.conv2d, "convolution(input="),
        (torch.Tensor.add_, "add(self="),
        (torch.Tensor.__add__, "add(self="),
        (
            F.linear,
            "linear(input=<3x4x6>, weight=<5x6>)\n  S0, B -> S0\n  S1, B -> S1\n  S2, S1 -> P",
        ),
        (torch.index_put, "index_put has no rule"),
        (F.interpolate, "interpolate is made of other operators"),
        (torch.tanh, "tanh(self="),
        ("native_batch_norm", "native_batch_norm is made of other operators"),
    ],
)
def test_signatures_finds_the_operator(op, start, capsys):
    flow.signatures(op)
    assert capsys.readouterr().out.startswith(start)


@pytest.mark.parametrize(
    ("op", "error"), [("no such", ValueError), ("", ValueError), (3, TypeError)]
)
def test_signatures_refuses_what_is_no_operator(op, error):
    with pytest.raises(error, match="operator"):
        flow.signatures(op)
