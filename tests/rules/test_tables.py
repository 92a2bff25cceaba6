"""Every signature of every built-in rule gives the unsplit result, and sends nothing."""

import re

import pytest
import torch
from layouts import assert_same, plain, sbp_of, spread

import globaltensor as flow
from globaltensor._ops import dispatch, registry
from globaltensor._rules.call import like
from globaltensor._rules.equations import along_dim
from globaltensor._rules.notation import tensor_arguments
from globaltensor._rules.rule import Rule
from globaltensor._rules.tables import RULES
from globaltensor._values.arguments import operands, substitute, tensors_in
from globaltensor._values.sbp import short_name

aten = torch.ops.aten
DECLARED = {str(op): (rule, op) for rule in RULES for op in rule.ops}
# tests/cuda checks these.
ONLY_ON_CUDA = re.compile(r"(flash|efficient|cudnn)_attention(_backward)?\.")
WIDE = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def data_like(meta, generator):
    if meta.dtype == torch.int64:
        return torch.randint(4, meta.shape, generator=generator)
    if meta.dtype == torch.bool:
        return torch.rand(meta.shape, generator=generator) < 0.5
    return torch.rand(meta.shape, dtype=WIDE[meta.dtype], generator=generator) * 0.8 + 0.1


def check_signatures(rule, call):
    def result_for(tensors):
        args, kwargs = substitute(call.args, call.kwargs, tensors)
        args = [WIDE.get(arg, arg) if isinstance(arg, torch.dtype) else arg for arg in args]
        torch.manual_seed(0)
        # Under autograd, torch would take a composite such as linear apart.
        with torch.inference_mode():
            return tensors_in([call.op(*args, **kwargs)])

    generator = torch.Generator().manual_seed(0)
    wholes = [data_like(meta, generator) for meta in operands(call.args, call.kwargs)]
    expected = result_for(wholes)
    for signature in rule.signatures(call):
        if signature.granule % flow.env.get_world_size() or signature.most_pieces:
            continue
        ours = list(map(spread, wholes, map(short_name, signature.inputs)))
        with flow.record() as graph:
            results = result_for(ours)
        assert graph.transfers == [], signature
        assert list(map(sbp_of, results)) == list(map(short_name, signature.outputs)), signature
        if "empty" in str(call.op):
            assert [plain(x).shape for x in results] == [x.shape for x in expected]
        else:
            assert_same(results, expected)


@pytest.mark.parametrize("world_size", [2, 5])  # 5 ranks make pieces uneven or empty
@pytest.mark.parametrize("name", DECLARED)
def test_every_signature_of_every_example(name, world_size):
    rule, op = DECLARED[name]
    calls = rule.example_calls(op)
    assert rule.signatures(calls[0])
    for call in calls:
        assert registry.entry_of(call.op).rules[0] is rule
        assert rule.covers(call)
        if not ONLY_ON_CUDA.search(name):
            flow.simulate(lambda call=call: check_signatures(rule, call), world_size)


@pytest.mark.parametrize("name", DECLARED)
def test_linearity_is_claimed_of_arguments_that_exist(name):
    rule, op = DECLARED[name]
    claimed = {name for claim in rule.linear for name in claim.summands}
    assert claimed <= set(tensor_arguments(rule.example_calls(op)[0].op))


X = like(4, 6)


@pytest.mark.parametrize(
    "wrong",
    [
        Rule(aten.hardswish, "...->...", linear="self", examples=[(X,)]),
        Rule(aten.add.Tensor, "...->...", linear="self", examples=[(X, X)]),
        Rule(aten.cumsum, "...->...", examples=[(X, 1)]),
        Rule(aten.cumprod, along_dim, linear="self", examples=[(X, 1)]),
    ],
)
@pytest.mark.usefixtures("own_registry")
def test_a_wrong_rule_would_be_noticed(wrong):
    dispatch.add_rule(wrong)
    with pytest.raises(AssertionError, match="not close"):
        flow.simulate(lambda: check_signatures(wrong, *wrong.example_calls(*wrong.ops)))
