"""Random operators that read an operand, and use up as many random numbers whatever it holds."""

import torch

from globaltensor._rules.call import Call, like
from globaltensor._rules.notation import Signature
from globaltensor._rules.rule import RandomRule
from globaltensor._values.sbp import broadcast, partial_sum

aten = torch.ops.aten
X, ROW, COLUMN = like(4, 6), like(6), like(4, 1)


class RefillRule(RandomRule):
    """The target's values are not read, so it keeps any layout. Its first term gets the result."""

    def signatures(self, call: Call) -> list[Signature]:
        return [*super().signatures(call), Signature((partial_sum, broadcast), (partial_sum,))]


RULES = [
    RandomRule(aten.bernoulli.default, "...->...", examples=[(X,)]),
    RefillRule(aten.bernoulli_.Tensor, "...->...", examples=[(X, X), (X, ROW)]),
    RandomRule(aten.normal.Tensor_Tensor, "...->...", examples=[(X, X), (COLUMN, ROW)]),
    RandomRule(aten.normal.Tensor_float, "...->...", examples=[(X, 2.0)]),
    RandomRule(aten.normal.float_Tensor, "...->...", examples=[(2.0, X)]),
]
