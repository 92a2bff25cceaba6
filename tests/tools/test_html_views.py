"""Graphs and reports have the same cells in text and in HTML."""

import re
from xml.etree import ElementTree

import pytest

import globaltensor as flow

NAME = "<b>&\x1b"


def model_and_input():
    everyone = flow.placement.all("cpu")
    model = flow.nn.Sequential()
    model.add_module(NAME, flow.nn.Linear(2, 2))
    x = flow.ones(4, 2, placement=everyone, sbp=flow.sbp.split(0))
    return model.to_global(everyone, flow.sbp.broadcast), x


def graph():
    model, x = model_and_input()
    with flow.record(model) as recorded:
        model(x).sum().backward()
    return recorded


@pytest.mark.parametrize(
    "make", [graph, lambda: graph().logical(), lambda: flow.check(*model_and_input())]
)
def test_html_has_the_cells_of_the_text(make):
    shown = flow.simulate(make)[0]
    page = ElementTree.fromstring(shown._repr_html_())
    assert list(page.itertext()) == re.split(r"\s{2,}|\n", repr(shown))
    assert any("<b>&\\x1b" in (cell.text or "") for cell in page.iter("td"))
