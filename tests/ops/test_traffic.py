"""Everyday work gives torch's values and gradients, and gathers no operand."""

import pytest
import torch
import torch.nn.functional as F
from layouts import assert_same, on_ranks, spread, traffic

import globaltensor as flow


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
        lambda x: torch.cat(x.view(5, 2, 3).transpose(1, 2).flip(1).split(2, 1), 1)[:, 1:],
        [(5, 6), "S0"],
    ),
    "recurrent cells": (
        lambda x, w: torch.gru_cell(x, torch.lstm_cell(x, (x, x), w, w)[0], w[:12], w[4:]),
        [(5, 4), "S0", (16, 4), "B"],
    ),
    "casts": (lambda x: x.float().double(), [(5, 4), "S0"]),
    "group norm of a transpose": (lambda x: F.group_norm(x.transpose(1, 2), 2), [IMAGE, "S0"]),
    "grouped convolution": (lambda *x: F.conv2d(*x, groups=2), [IMAGE, "S0", (4, 2, 3, 3), "B"]),
}
# A reduction in two stages gathers one result from each of the two ranks.
STAGED = {
    "extremes": [("amax", (2, 4)), ("min", (2, 1)), ("logsumexp", (2, 4))],
    "norm": [("linalg_vector_norm", (2, 1))],
}


@pytest.mark.parametrize("name", COMMON_WORK)
@on_ranks(2)
def test_common_work_gathers_no_operand_forward_or_backward(name):
    function, operands = COMMON_WORK[name]
    torch.manual_seed(0)
    wholes = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in operands[::2]]
    ours = [spread(*pair) for pair in zip(wholes, operands[1::2], strict=True)]

    def run(inputs):
        torch.manual_seed(1)
        result = function(*inputs)
        result.sin().sum().backward()
        return result

    expected = run(wholes)
    with flow.record() as graph:
        actual = run(ours)
    moved = [each for each in graph.transfers if each.source.sbp != (flow.sbp.partial_sum,)]
    assert [(each.cause, each.source.shape) for each in moved] == STAGED.get(name, [])
    assert_same(actual, expected)
    assert_same([x.grad for x in ours], [x.grad for x in wholes])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on_ranks(2)
def test_attention_keeps_its_precision(dtype):
    torch.manual_seed(0)
    whole = (torch.randn(3, 4, 64) + 40).to(dtype)
    assert_same(attention(*[spread(whole, "S0")] * 3), attention(whole, whole, whole))


@on_ranks(2)
def test_a_bias_that_is_split_by_itself_does_not_gather_the_input():
    weight, bias = spread(torch.ones(2, 16), "B"), spread(torch.ones(2), "S0")
    with traffic() as sent:
        F.linear(spread(torch.ones(4, 3, 16), "S0"), *map(torch.nn.Parameter, (weight, bias)))
    assert [shape for _, shape, _ in sent] == [(4, 3, 2)]


@on_ranks(2)
def test_a_summed_cross_entropy_sends_nothing():
    scores, target = torch.randn(5, 4, requires_grad=True), torch.arange(5) % 4
    ours = spread(scores, "S0"), spread(target, "S0")
    with traffic() as sent:
        F.cross_entropy(*ours, reduction="sum").backward()
    F.cross_entropy(scores, target, reduction="sum").backward()
    assert sent == []
    assert_same(ours[0].grad, scores.grad)
