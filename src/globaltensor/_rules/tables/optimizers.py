"""What optimizers and ``GradScaler`` do to one parameter."""

import torch

from globaltensor._rules.call import like
from globaltensor._rules.rule import Rule
from globaltensor._torch_private import define_operator

aten = torch.ops.aten


def _unscale(gradient: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    found = gradient.new_zeros((), dtype=torch.float32)
    aten._amp_foreach_non_finite_check_and_unscale_([gradient], found, factor.float())
    return found


# Scales a gradient in place. The result is zero only if all of its items were finite.
unscale = define_operator("unscale(Tensor(a!) self, Tensor factor) -> Tensor", _unscale)

RULES = [Rule(unscale, "...,->", examples=[(like(4, 6), like())])]
