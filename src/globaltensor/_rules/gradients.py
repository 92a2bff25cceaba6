"""Where backward sums a partial gradient. Nobody asked for a layout there, so we are free to wait.

A gradient stays partial while it meets others and is cast, so that one sum serves them all. Data
parallelism's terms go on like that to their leaf. Tensor parallelism's arise behind a split weight,
and the next product sums them, or every weight further back would have a sum of its own to pay.
"""

from collections.abc import Collection, Sequence

import torch

from globaltensor._rules.call import Call
from globaltensor._rules.notation import Signature
from globaltensor._rules.rule import Rule
from globaltensor._rules.tables import products
from globaltensor._values.layout import Layout
from globaltensor._values.sbp import partial_sum, split_dim
from globaltensor._values.spec import Spec


def signatures_in_backward(
    rule: Rule | None,
    call: Call,
    signatures: list[Signature],
    inputs: Sequence[Spec],
    summed: Collection[int],
) -> list[Signature]:
    due = [at for at, spec in enumerate(inputs) if spec.is_behind_weight or at in summed]
    if rule in products.RULES:
        return [each for each in signatures if all(each.inputs[at] != partial_sum for at in due)]
    is_cast = call.op is torch.ops.aten._to_copy.default
    if is_cast and not due and all(x.dtype.is_floating_point for x in call.inputs + call.outputs):
        return [*signatures, Signature((partial_sum,), (partial_sum,))]
    return signatures


def is_behind_weight(
    result: Layout, inputs: Sequence[Spec], layouts: Sequence[Layout], by_autograd: bool
) -> bool:
    return any(
        (spec.is_behind_weight and layout.sbp[axis] == partial_sum)
        or (by_autograd and spec.is_weight and split_dim(layout.sbp[axis]) is not None)
        for spec, layout in zip(inputs, layouts, strict=True)
        for axis in result.partial_axes
    )
