"""Work along a split dimension gives torch's results, and sends no more than a part."""

import math

import pytest
import torch
import torch.nn.functional as F
from layouts import GRID, assert_same, on_ranks, sbp_of, spread, traffic

import globaltensor as flow

SHAPE = 4, 203
LABELS = torch.tensor([0, 202, -100, 102])
PLACES = torch.tensor([[0, 202], [101, 102], [67, 68], [5, 6]])
FEW, ROWS = torch.tensor([202, 0, 102]), torch.arange(4)
MASK = torch.arange(203) % 70 == 1
WEIGHTS = torch.linspace(1, 2, 203, dtype=torch.float64)


def written(write):
    def run(x):
        write(target := x.clone(), x[:, 7:10] * 2)
        return target

    return run


ALONG_COLUMNS = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cross entropy": lambda x: F.cross_entropy(x, LABELS),
    "weighted, smoothed": lambda x: F.cross_entropy(x, LABELS, WEIGHTS, label_smoothing=0.2),
    "an ignored class": lambda x: F.cross_entropy(
        x, LABELS.abs(), ignore_index=102, reduction="none"
    ),
    "soft targets": lambda x: F.cross_entropy(x, x.detach().sigmoid(), reduction="sum"),
    "classes of pixels": lambda x: F.cross_entropy(x.t()[None], LABELS[None]),
    "one sample": lambda x: F.cross_entropy(x.sum(0), LABELS[1]),
    "gather": lambda x: x.gather(1, PLACES),
    "max and min": lambda x: (*x.max(1), *x.min(-1, keepdim=True), *x.detach().aminmax(dim=1)),
    "argmax of ties": lambda x: (x.round().argmax(1), x.round().argmin(), x.argmax(keepdim=True)),
    "topk": lambda x: (*x.topk(2), *x.topk(1, 1, largest=False)),
    "index_select": lambda x: x.index_select(1, FEW),
    "indices": lambda x: (x[:, FEW - 203], x[ROWS, PLACES[:, 0]], x[..., [3, 200]]),
    "a mask": lambda x: x[:, MASK],
    "index_copy_": written(lambda x, new: x.index_copy_(1, FEW, new)),
    "index_add_": written(lambda x, new: x.index_add_(1, FEW % 2, new, alpha=3)),
    "index_fill_": written(lambda x, new: x.index_fill_(1, FEW - 203, 3)),
    "scatter_": written(lambda x, new: x.scatter_(1, PLACES, new[:, :2]).scatter_(1, FEW[None], 1)),
    "scatter_add_": written(lambda x, new: x.scatter_add_(1, PLACES % 2, new[:, :2])),
    "writing by indices": written(lambda x, new: x.__setitem__((..., FEW), new)),
    "writing by a mask": written(lambda x, new: x.__setitem__((..., MASK), new)),
    "filling by a mask": written(lambda x, new: x.__setitem__(x > 0, 0)),
    "writing a slice": written(lambda x, new: x[:, 100:103].copy_(new)),
    "writing a long slice": written(lambda x, new: x[:, 1:].mul_(2)),
    "a shift": lambda x: x[:, 1:] - x[:, :-1],
    "split": lambda x: x.split([1, 0, 202], 1),
    "cat": lambda x: torch.cat([x[:, :1], x, x[:, :0]], -1),
    "pad": lambda x: F.pad(x, [2, 1, 1, 0], value=3),
}


def compare(function, sbp, ranks=None):
    """Return the bytes that forward and backward sent."""
    generator = torch.Generator().manual_seed(0)
    whole = torch.randn(SHAPE, dtype=torch.float64, generator=generator).requires_grad_()
    ours = spread(whole, sbp, ranks)

    def run(x):
        results = [results] if torch.is_tensor(results := function(x)) else results
        if losses := [y.sin().sum() for y in results if y.requires_grad]:
            torch.autograd.backward(losses)
        return results

    with flow.record() as graph, flow.global_mode(ours.placement):
        actual = run(ours)
    assert_same([*actual, ours.grad], [*run(whole), whole.grad])
    return graph.bytes


@pytest.mark.parametrize("name", ALONG_COLUMNS)
def test_it_sends_a_fraction_of_what_a_gather_would(name):
    sent = flow.simulate(lambda: compare(ALONG_COLUMNS[name], "S1", [0, 1, 3]), 4)
    assert sent[0] < 2 * 8 * math.prod(SHAPE) / 4
    assert len(set(sent)) == 1


@pytest.mark.parametrize("name", ALONG_COLUMNS)
@on_ranks(4)
def test_it_is_right_on_a_grid(name):
    for sbp in "S1,S1", "P,S1", "S1,S0":
        compare(ALONG_COLUMNS[name], sbp, GRID)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(2)
def test_rows_with_infinities_and_nan(dtype):
    inf, nan = math.inf, math.nan
    rows = [
        [-inf] * 4,
        [0, -inf, -inf, -inf],
        [1, 2, inf, inf],
        [1, nan, 3, nan],
        [-9e3, 0, 9e3, 1],
    ]
    whole = torch.tensor(rows, dtype=dtype).repeat_interleave(4, 1)
    functions = (
        torch.softmax,
        torch.log_softmax,
        torch.ops.aten._safe_softmax,
        torch.max,
        torch.argmin,
    )
    for function in functions:
        assert_same(function(spread(whole, "S1"), 1), function(whole, 1))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, at: F.nll_loss(x, at.expand(4)), IndexError),
        (lambda x, at: x[:, at], IndexError),
        (lambda x, at: x.index_fill_(1, at, 0), IndexError),
        (lambda x, at: x.gather(1, -at[None] + 202), RuntimeError),
    ],
)
@on_ranks(2)
def test_an_index_that_no_rank_holds_raises_on_each_and_writes_nothing(function, error):
    x = spread(torch.ones(SHAPE), "S1")
    with pytest.raises(error, match="out of bounds"):
        function(x, spread(torch.tensor([203]), "B"))
    assert_same(x, torch.ones(SHAPE))


@pytest.mark.parametrize(
    "function", [torch.softmax, torch.log_softmax, lambda x, n: F.pad(x, [n] * 4)]
)
@on_ranks(2)
def test_results_have_the_strides_of_torch(function):
    whole = torch.ones(2, 12, 12, 12)
    ours, theirs = (x.permute(0, 3, 1, 2) for x in (spread(whole, "S1"), whole))
    assert (sbp_of(y := function(ours, 2)), y.stride()) == ("S2", function(theirs, 2).stride())


@pytest.mark.parametrize("rows", [slice(4), torch.arange(4)])
@on_ranks(2)
def test_a_few_rows_of_a_whole_table_send_only_their_own_gradient(rows):
    table = spread(torch.ones(64, 2, requires_grad=True), "B")
    batch = spread(torch.ones(4, 2), "S0")
    rows = spread(rows, "S0") if torch.is_tensor(rows) else rows
    with traffic() as sent:
        (table[rows] * batch).sum().backward()
    assert max(math.prod(shape) for _, shape, _ in sent) == batch.numel()


@on_ranks(2)
def test_a_slice_stays_split_if_every_rank_gets_some_of_it():
    x = spread(torch.arange(8.0), "S0")
    with traffic() as sent:
        middle = x[2:6]
    assert (sbp_of(middle), sent, sbp_of(x[2:3])) == ("S0", [], "B")
    middle += 10
    x *= 2
    assert middle.tolist() == [24, 26, 28, 30]


@on_ranks(2)
def test_rows_that_a_split_batch_looks_up_have_one_sum_for_their_gradient():
    table, ids = spread(torch.ones(3, 2, requires_grad=True), "B"), torch.arange(40).view(4, 10) % 3
    with traffic() as sent:
        table[spread(ids, "S0")].sum(1).sin().sum().backward()
    assert sent == [("P->B", (3, 2), False)]
    assert_same(table.grad, ids.flatten().bincount()[:, None].expand(3, 2) * math.cos(10))
