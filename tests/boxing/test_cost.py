"""The closed form gives what the plans send."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import layout_pairs, seeded, shapes

import globaltensor as flow
from globaltensor._boxing.cells import Plan, plans_of_groups
from globaltensor._boxing.cost import elements_sent
from globaltensor._boxing.loads import count_elements_sent, loads
from globaltensor._values.box import volume
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import short_name

P = flow.sbp.partial_sum
SBPS = flow.sbp.split(0), flow.sbp.split(1), flow.sbp.broadcast, P
BY_NAME = {short_name(sbp): sbp for sbp in (*SBPS, flow.sbp.split(2))}


@pytest.mark.parametrize(
    ("grid", "shape"),
    [
        *product([(1,), (2,), (5,)], [(10, 20), (7, 3), (1, 1), (0, 4)]),
        ((1, 2), (4, 6)),
        ((2, 1, 2), (8, 16)),
        ((3, 3), (9, 18)),
        ((2, 2, 2), (8, 16)),
    ],
    ids=str,
)
def test_it_is_exact_on_one_axis_and_on_even_grids(grid, shape):
    placement = flow.placement("cpu", np.arange(np.prod(grid)).reshape(grid))
    for source, target in product(product(SBPS, repeat=len(grid)), repeat=2):
        if P not in target or source == target:
            sent = count_elements_sent(Layout(placement, source), Layout(placement, target), shape)
            assert elements_sent(source, target, grid, shape) == sent, (source, target)


@seeded(300)
@given(st.data())
def test_each_ranks_load_adds_up_to_what_the_plans_send(data):
    shape = data.draw(shapes())
    source, target = (
        Layout(flow.placement("cpu", ranks), tuple(map(BY_NAME.get, names)))
        for ranks, names in data.draw(layout_pairs(len(shape)))
    )
    if shape and data.draw(st.booleans()):  # a window of a larger tensor
        whole, part = (shape[0] + 3, *shape[1:]), (range(2, 2 + shape[0]), *map(range, shape[1:]))
        source = source._replace(window=(whole, part))
    messages = [x for plan in plans_of_groups(source, target, shape) for x in plan.messages()]
    total = sum(volume(message.box) for message in messages)
    assert count_elements_sent(source, target, shape) == total
    if total:
        found = loads(source, target, shape, itemsize=1)
        assert found.sent.sum() == total
        assert {rank for x in messages for rank in (x.sender, x.receiver)} <= set(found.ranks.flat)


def test_counting_needs_no_plan_within_a_placement(monkeypatch):
    monkeypatch.setattr(Plan, "__init__", None)
    everyone = flow.placement("cpu", range(4096))
    rows, columns = (Layout(everyone, (sbp,)) for sbp in SBPS[:2])
    assert count_elements_sent(rows, columns, (8192, 4096)) == 8192 * 4095
