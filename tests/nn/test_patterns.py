"""A dict of SBPs: which pattern a tensor gets, and the work of finding that out."""

import torch
from layouts import on, on_ranks, sbp_of

import globaltensor as flow
from globaltensor._nn import modules

S0, S1, B = flow.sbp.split(0), flow.sbp.split(1), flow.sbp.broadcast


def layers(count):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count)))
    return flow.to_global(model, **on("B"))


@on_ranks(2)
def test_the_last_pattern_that_matches_any_name_of_a_tensor_wins():
    model = layers(12)
    model[11].weight = model[0].weight
    patterns = {"*": S0, "1?.weight": S1, "[23].*": B, "1.bias": B, "10.weight": B}
    flow.to_global(model, sbp=patterns)
    changed = {name: sbp_of(x) for name, x in model.named_parameters() if sbp_of(x) != "S0"}
    whole = ["1.bias", "2.weight", "2.bias", "3.weight", "3.bias", "10.weight"]
    assert changed == {"0.weight": "S1"} | dict.fromkeys(whole, "B")


@on_ranks(1)
def test_a_pattern_is_tried_only_on_names_that_begin_as_it_does(monkeypatch):
    tried, match = [], modules.fnmatchcase
    monkeypatch.setattr(modules, "fnmatchcase", lambda *pair: tried.append(pair) or match(*pair))
    model = layers(50)
    flow.to_global(model, sbp={name: S0 for name, _ in model.named_parameters()})
    flow.to_global(model, sbp={f"{at}.*": B for at in range(50)})
    assert len(tried) == 2 * 100
