"""An error message stays short however many ranks it is about."""

import numpy as np
import pytest
import torch
from backends import common_error, simulated

import globaltensor as flow
from globaltensor._values.errors import LayoutError
from globaltensor._world.errors import name_ranks, per_rank

B, MANY = flow.sbp.broadcast, list(range(10**5))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: flow.ones(2, placement=flow.placement("cpu", MANY), sbp=B),
        lambda: flow.ones(2, placement=MANY, sbp=B),
        lambda: flow.placement("cpu", [*MANY, 5]),
        lambda: flow.placement("cpu", [*MANY, -1]),
        lambda: flow.placement("cpu", [MANY, MANY[1:]]),
        lambda: flow.placement("cpu", [*MANY, 0.5]),
    ],
)
def test_a_bad_placement(mistake):
    with pytest.raises((TypeError, ValueError), match=r"\.\.\.") as caught:
        mistake()
    assert len(str(caught.value)) < 300


def test_placements_that_differ_in_the_middle_are_still_told_apart():
    def program():
        ranks = np.arange(20)
        ranks[[9, 10]] = ranks[[10, 9]] if flow.env.get_rank() else ranks[[9, 10]]
        flow.to_global(torch.ones(1), flow.placement("cpu", ranks), flow.sbp.split(0))

    text = common_error(simulated(program, 20), LayoutError)
    assert "rank 0: S0 on cpu [0, 1, ..., 19] (20 ranks)\n" in text
    assert "ranks 1-19: S0 on cpu [0, 1, ..., 19] (20 ranks, checksum " in text


def test_lists_of_ranks_and_of_their_values():
    assert name_ranks(range(0, 1024, 2)) == "ranks 0, 2, 4, ..., 1022 (512 in all)"
    lines = per_rank("rule", {rank: str(rank) for rank in range(1024)}, "way out").splitlines()
    assert lines[-3:] == ["  rank 15: 15", "  ranks 16-1023: not shown", "way out"]


def test_the_repr_of_a_placement_lists_every_rank():
    placement = flow.placement("cpu", range(100))
    assert eval(repr(placement), {"placement": flow.placement}) == placement
