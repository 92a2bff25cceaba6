"""Calls at the edges of what a restatement or a rule's kernel can take give torch's results."""

import pytest
import torch
import torch.nn.functional as F
from layouts import assert_same, on_ranks, spread

X = torch.arange(12.0, dtype=torch.float64).view(4, 3)
IMAGE = torch.arange(32.0, dtype=torch.float64).view(2, 4, 2, 2)
# A function, then a value and an SBP for each argument.
EDGES = {
    "a mean whose sum overflows": (torch.mean, [torch.full((4, 3), 6e4).half(), "S0"]),
    "a maximum with an empty piece": (torch.max, [-X[1:2], "S0"]),
    "a count of non-zeros": (lambda x: torch.linalg.vector_norm(x, 0), [X, "S0"]),
    "integers with fractional factors": (
        lambda *x: torch.addmm(*x, beta=2.5, alpha=1.5),
        [X[0].long(), "B", X.long(), "S1", X[:3].long(), "S0"],
    ),
    "a cast of a partial sum": (lambda x: x.long(), [X + 0.6, "P"]),
    "groups split by input channels": (
        lambda *x: F.conv2d(*x, groups=2),
        [IMAGE, "S1", IMAGE.view(4, 2, 2, 2), "S1"],
    ),
    "groups split by output channels": (
        lambda *x: F.conv2d(*x, groups=2),
        [IMAGE, "B", IMAGE.view(4, 2, 2, 2), "S0"],
    ),
}


@pytest.mark.parametrize("name", EDGES)
@on_ranks(2)
def test_an_edge_gives_the_result_of_torch(name):
    function, operands = EDGES[name]
    wholes, sbps = operands[::2], operands[1::2]
    assert_same(function(*map(spread, wholes, sbps)), function(*wholes))


@pytest.mark.parametrize("index", [-1, 4])
@on_ranks(2)
def test_an_index_that_no_rank_holds_is_out_of_range(index):
    with pytest.raises(IndexError, match="out of range"):
        F.embedding(spread(torch.tensor([index]), "B"), spread(X, "S0"))
