"""Where backward sums a partial gradient. Nobody asked for a layout there, so we are free to wait.

A gradient stays partial while it meets others, so that one sum serves them all. The terms of a
split batch go on like that to their leaf. Those that arise from a split weight, or from reading a
split dimension, are *due*: they are summed before they grow, and before the next product, or else
every weight further back would have a sum of its own to pay.
"""

import math
from collections.abc import Sequence

import torch

from globaltensor._rules.call import Call
from globaltensor._rules.notation import Signature
from globaltensor._rules.rule import Rule
from globaltensor._rules.tables import indexing, products
from globaltensor._torch_private import schema
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import Sbp, broadcast, partial_sum, split_dim
from globaltensor._values.spec import Spec


def signatures_in_backward(
    rule: Rule | None, call: Call, signatures: list[Signature], inputs: Sequence[Spec]
) -> list[Signature]:
    if call.op is torch.ops.aten.new_zeros.default:
        return [_split_only_alike(each, call) for each in signatures]
    due = [at for at, spec in enumerate(inputs) if spec.is_due]
    if due and (rule in products.RULES or _grows(call, due)):
        return [each for each in signatures if all(each.inputs[at] != partial_sum for at in due)]
    terms = [at for at, spec in enumerate(inputs) if spec.layout.partial_axes]
    if terms and _grows(call, terms):  # a small sum must not turn a large operand into terms
        return [each for each in signatures if each.inputs.count(partial_sum) <= len(terms)]
    is_cast = call.op is torch.ops.aten._to_copy.default
    if is_cast and not due and all(x.dtype.is_floating_point for x in call.inputs + call.outputs):
        return [*signatures, Signature((partial_sum,), (partial_sum,))]
    return signatures


def _split_only_alike(signature: Signature, call: Call) -> Signature:
    """The zeros into which backward scatters a gradient may have other dimensions than it has."""
    dim = split_dim(signature.outputs[0])
    is_alike = dim is None or call.inputs[0].shape[dim] == call.outputs[0].shape[dim]
    return signature if is_alike else signature._replace(outputs=(broadcast,))


def _grows(call: Call, operands: Sequence[int]) -> bool:
    size = sum(math.prod(call.inputs[at].shape) for at in operands)
    return not schema(call.op).is_view and any(math.prod(x.shape) > size for x in call.outputs)


def is_due(
    result: Layout, rule: Rule | None, inputs: Sequence[Spec], layouts: Sequence[Layout]
) -> bool:
    def makes_due(spec: Spec, sbp: Sbp) -> bool:
        if split_dim(sbp) is None:
            return spec.is_due and sbp == partial_sum
        return spec.is_weight or isinstance(rule, indexing.Read)

    pairs = zip(inputs, layouts, strict=True)
    return any(makes_due(x, used.sbp[axis]) for x, used in pairs for axis in result.partial_axes)
