"""Layers that torch would flatten give its values, strides and errors, and gather no operand."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layouts import GRID, assert_same, on, on_ranks, spread

import globaltensor as flow

Q, K = (2, 3, 4, 5), (2, 3, 6, 5)


def einsum(equation):
    return partial(torch.einsum, equation)


def compare(function, operands, ranks=None, **tolerances):
    """Check results and gradients, and return the transfers that are no sums of partial values.

    An operand is a shape, for random numbers that get a gradient, or a tensor. Its SBP follows it.
    """
    torch.manual_seed(0)
    wholes = [
        x if torch.is_tensor(x) else torch.randn(x, dtype=torch.float64, requires_grad=True)
        for x in operands[::2]
    ]
    ours = [spread(*pair, ranks) for pair in zip(wholes, operands[1::2], strict=True)]

    def run(inputs):
        torch.manual_seed(1)
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        sum(x.sin().sum() for x in results if x is not None).backward()
        return [x for x in results if x is not None]

    expected = run(wholes)
    with flow.record() as graph:
        actual = run(ours)
    assert_same(actual, expected, **tolerances)
    assert [x.stride() for x in actual] == [x.stride() for x in expected]
    assert_same(
        *([x.grad for x in side if x.requires_grad] for side in (ours, wholes)), **tolerances
    )
    return [
        (each.cause, each.source.shape)
        for each in graph.transfers
        if flow.sbp.partial_sum not in each.source.sbp
    ]


def assert_same_error(function, operands):
    with pytest.raises((RuntimeError, ValueError, AssertionError)) as expected:
        function(*operands[::2])
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        function(*map(spread, operands[::2], operands[1::2]))


CONTRACTIONS = {
    "heads": (einsum("bhqd,bhkd->bhqk"), [Q, "S1", K, "S1"]),
    "a result that torch permutes": (einsum("bhqd,bhkd->kbqh"), [Q, "S1", K, "S1"]),
    "an ellipsis that broadcasts": (einsum("...qd, ...kd"), [Q, "S1", (3, 6, 5), "S0"]),
    "a sum over heads": (einsum("bhqd,hdo->bqo"), [Q, "S1", (3, 5, 2), "S0"]),
    "a letter of one operand": (einsum("bhqd,bikd->bqk"), [Q, "S2", K, "B"]),
    "a sum that broadcasts": (einsum("bhqd,hd->bq"), [Q, "S2", (1, 5), "B"]),
    "no sum": (einsum("bhqd,h->dbhq"), [Q, "S1", (3,), "S0"]),
    "three operands": (einsum("bhqd,de,bhke->bhqk"), [Q, "S1", (5, 5), "B", K, "S1"]),
    "sublists": (
        lambda q, k: torch.einsum(q, [..., 0, 1], k, [..., 2, 1], [..., 2, 0]),
        [Q, "S1", K, "S1"],
    ),
    "tensordot": (partial(torch.tensordot, dims=1), [Q, "S1", (5, 2, 1), "B"]),
    "tensordot by lists": (partial(torch.tensordot, dims=([1, -1], [1, 3])), [Q, "S3", K, "S3"]),
    "a batch times a vector": (torch.matmul, [Q, "S2", (5,), "B"]),
    "a vector times a batch": (torch.matmul, [(4,), "B", Q, "S1"]),
}


@pytest.mark.parametrize("name", CONTRACTIONS)
@on_ranks(2)
def test_a_contraction_gathers_nothing(name):
    assert compare(*CONTRACTIONS[name]) == []


@on_ranks(5)
def test_a_contraction_on_a_grid_gathers_nothing():
    assert compare(einsum("bhqd,bhkd->bhqk"), [Q, "S0,S1", K, "S0,S1"], GRID) == []


@pytest.mark.parametrize(
    "function",
    [einsum("ab,cb"), einsum("ab,ab->ab"), *(partial(torch.tensordot, dims=n) for n in (0, 2))],
)
@on_ranks(2)
def test_a_contraction_under_autocast_has_torchs_dtype(function):
    x = torch.ones(3, 4)
    with torch.autocast("cpu"):
        assert_same(function(spread(x, "S0"), spread(x, "B")), function(x, x))


@pytest.mark.parametrize(
    "function",
    [einsum("ab,bc"), einsum("ab,ab->c"), einsum("a,ab"), partial(torch.tensordot, dims=1)],
)
@on_ranks(2)
def test_an_invalid_contraction_gets_torchs_error(function):
    assert_same_error(function, [torch.ones(3, 4), "S0"] * 2)


TABLE, IDS = (11, 3), torch.tensor([[3, 10, 5, 6], [3, 3, 0, 7], [9, 9, 9, 9]])
# The second bag is empty, and the last has only padding.
OFFSETS = torch.tensor([0, 3, 3, 8, 12])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(("of_ids", "of_table"), [("B", "S0"), ("B", "S1"), ("S0", "B")])
@pytest.mark.parametrize("has_offsets", [False, True])
@on_ranks(3)
def test_an_embedding_bag_sends_only_indices_and_pooled_rows(mode, of_ids, of_table, has_offsets):
    bag = partial(F.embedding_bag, mode=mode, padding_idx=-2, include_last_offset=True)
    operands = [IDS.flatten() if has_offsets else IDS, of_ids, TABLE, of_table]
    moved = compare(bag, [*operands, *[OFFSETS, "B"] * has_offsets], [2, 0])
    if has_offsets and of_ids == "S0":
        assert moved == [("embedding_bag", (12,))]
    else:
        assert {cause for cause, _ in moved} == (
            {"amin"} if (mode, of_table) == ("max", "S0") else set()
        )


@on_ranks(4)
def test_weighted_bags_of_a_split_batch_leave_a_split_table_in_place():
    def bag(ids, table, scales, other):
        return F.embedding_bag(ids, table, mode="sum", per_sample_weights=scales) * other

    operands = [IDS, "S0,B", TABLE, "S0,S1", (3, 4), "S0,B", (3, 3), "S0,B"]
    assert TABLE not in [shape for _, shape in compare(bag, operands, GRID)]


@on_ranks(2)
def test_the_first_maximum_of_a_bag_gets_the_gradient_and_only_a_first_nan_wins():
    table = torch.tensor([[-1, torch.nan, -2], [-3, 1, -2], [-1, 2, torch.nan]], requires_grad=True)
    ids, ours = torch.tensor([[2, 0, 1], [1, 0, 2]]), spread(table, "S0")
    results = [F.embedding_bag(*x, mode="max") for x in ((spread(ids, "B"), ours), (ids, table))]
    for result in results:
        result.sum().backward()
    assert_same([results[0], ours.grad], [results[1], table.grad])


@on_ranks(2)
def test_a_narrow_bag_is_summed_in_float32_where_its_rows_are():
    ids, table = torch.zeros(300, dtype=torch.int64), torch.ones(4, 2, dtype=torch.bfloat16)
    operands = spread(ids, "B"), spread(table, "S0"), spread(ids[:1], "B")
    with flow.record() as graph:
        total = F.embedding_bag(*operands, mode="sum")
    assert graph.bytes == 0
    assert_same(total, table[:1] * 300, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ids", "offsets", "words"),
    [([11], [0], "idx"), ([1, 2], [1], "has to be 0"), ([1, 2], [0, 2, 1], "must not decrease")],
)
@on_ranks(2)
def test_bad_indices_or_offsets_are_refused(ids, offsets, words):
    ids, offsets = (spread(torch.tensor(x), "B") for x in (ids, offsets))
    with pytest.raises(RuntimeError, match=words):
        F.embedding_bag(ids, spread(torch.ones(TABLE), "S0"), offsets)


# A function, the groups, and the shapes of the input, the weight and the bias.
CONVOLUTIONS = {
    "depthwise and uneven": (F.conv2d, 5, (2, 5, 4, 4), (5, 1, 3, 3), (5,)),
    "depthwise with an empty piece": (F.conv1d, 2, (2, 2, 4), (2, 1, 3), (2,)),
    "one group for each rank": (F.conv1d, 3, (2, 6, 4), (9, 2, 3), (9,)),
    "a multiplier": (F.conv3d, 6, (2, 6, 3, 3, 3), (12, 1, 2, 2, 2), (12,)),
    "transposed": (F.conv_transpose2d, 6, (2, 12, 2, 2), (12, 3, 2, 2), (18,)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@on_ranks(3)
def test_a_convolution_split_by_groups_gathers_nothing(name):
    function, groups, x, weight, bias = CONVOLUTIONS[name]
    assert compare(partial(function, groups=groups), [x, "S1", weight, "S0", bias, "S0"]) == []


@on_ranks(4)
def test_a_convolution_does_not_cut_through_a_group():
    operands = [(2, 4, 3), "S1,S1", (8, 2, 3), "S0,S0", (8,), "S0,S0"]
    assert compare(partial(F.conv1d, groups=2), operands, GRID) != []


def through(module, call):
    """Return a function that passes its operands to ``call``, after the module or a global copy."""
    module = module.double()
    ours = flow.to_global(copy.deepcopy(module), **on("B"))
    return lambda *x: call(ours if getattr(x[0], "is_global", False) else module, *x)


PADDING = torch.arange(4) > torch.tensor([[3], [1], [2]])
FUTURE = torch.ones(4, 4, dtype=torch.bool).triu(1)
# Options of the module, a call, and its operands. The batch of 3 is split unevenly.
ATTENTIONS = {
    "masks and dropout": (
        {"dropout": 0.3, "batch_first": True},
        lambda layer, x, padding, future: layer(x, x, x, padding, False, future, is_causal=True),
        [(3, 4, 6), "S0", PADDING, "S0", FUTURE, "B"],
    ),
    "a causal hint": (
        {"bias": False},
        lambda layer, x, future: layer(x, x, x, None, False, future, is_causal=True),
        [(4, 3, 6), "S1", FUTURE, "B"],
    ),
    "weights of each head": (
        {"dropout": 0.3},
        lambda layer, x, y, mask: layer(x, y, y, attn_mask=mask, average_attn_weights=False),
        [(5, 3, 6), "S1", (4, 3, 6), "S1", torch.arange(120.0).double().sin().view(6, 5, 4), "B"],
    ),
    "other widths and extra keys": (
        {"kdim": 5, "vdim": 2, "add_bias_kv": True, "add_zero_attn": True},
        lambda layer, *x: layer(*x),
        [(5, 3, 6), "S1", (4, 3, 5), "S1", (4, 3, 2), "S1", PADDING, "S0"],
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
@on_ranks(2)
def test_multihead_attention_keeps_a_split_batch(name):
    options, call, operands = ATTENTIONS[name]
    torch.manual_seed(0)
    assert compare(through(torch.nn.MultiheadAttention(6, 2, **options), call), operands) == []


@pytest.mark.parametrize("is_training", [False, True])
@on_ranks(2)
def test_a_transformer_keeps_a_split_batch(is_training):
    torch.manual_seed(0)
    model = torch.nn.Transformer(6, 2, 1, 1, 4, batch_first=True).train(is_training)
    function = through(
        model, lambda model, x, y, padding: model(x, y, src_key_padding_mask=padding)
    )
    moved = compare(function, [(3, 4, 6), "S0", (3, 5, 6), "S0", PADDING, "S0"])
    # Outside training, the encoder asks whether all of the padding is at the end.
    assert [shape for _, shape in moved if all(shape)] == ([] if is_training else [PADDING.shape])


@pytest.mark.parametrize("mask", [FUTURE[:1], FUTURE.long(), FUTURE.float()])
@on_ranks(2)
def test_a_mask_that_does_not_fit_is_refused_as_torch_does(mask):
    layer = torch.nn.MultiheadAttention(6, 2)
    function = through(layer, lambda layer, x, mask: layer(x, x, x, attn_mask=mask))
    assert_same_error(function, [torch.ones(4, 3, 6).double(), "S1", mask, "B"])


# The second expert gets no token, and the third has tokens on both ranks.
ENDS = torch.tensor([3, 3, 12], dtype=torch.int32)


def experts(tokens, up, down, ends):
    tokens, up, down = (x.float() for x in (tokens, up, down))
    hidden = F.grouped_mm(tokens, up.mT, offs=ends).tanh()
    return F.grouped_mm(hidden, down.mT, offs=ends).double()


@pytest.mark.parametrize("sbps", ["B S1 S2", "B S0 S0", "S0 B B"])
@on_ranks(2)
def test_grouped_products_gather_nothing(sbps):
    of_tokens, of_up, of_down = sbps.split()
    operands = [(12, 4), of_tokens, (3, 12, 4), of_up, (3, 4, 12), of_down, ENDS, "B"]
    assert compare(experts, operands, rtol=1e-4, atol=1e-4) == []


@on_ranks(2)
def test_split_tokens_go_to_split_experts_whose_gradient_is_not_sent():
    shapes = (12, 4), (3, 12, 4), (3, 4, 12)
    operands = [spread(torch.ones(shape, requires_grad=True), "S0") for shape in shapes]
    ends = spread(ENDS, "B")
    with flow.record() as graph:
        (experts(*operands, ends) * operands[0]).sum().backward()
    assert {len(each.source.shape) for each in graph.transfers} == {2}


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [(torch.ones(12, 5), ENDS), (torch.ones(12, 4), ENDS[1:]), (torch.ones(12, 4), ENDS.long())],
)
@on_ranks(2)
def test_an_invalid_grouped_product_gets_torchs_error(tokens, ends):
    operands = [tokens, "S0", torch.ones(3, 4, 4), "B", ends, "B"]
    assert_same_error(lambda x, w, ends: F.grouped_mm(x[:, :4], w, offs=ends), operands)
