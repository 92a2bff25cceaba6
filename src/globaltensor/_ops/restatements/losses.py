"""Losses that are reduced over a split."""

from typing import Any

import torch

from globaltensor._ops.registry import restates
from globaltensor._ops.restatements.operands import (
    Named,
    has_split_operand,
    is_partial,
    is_split,
    summed_up,
)
from globaltensor._ops.restatements.precision import rounding_once
from globaltensor._rules.equations import MEAN, NO_REDUCTION, SUM
from globaltensor._torch_private import Operator
from globaltensor._values.arguments import by_name

aten = torch.ops.aten


def _averages_split_targets(call: Named) -> bool:
    return call["reduction"] == MEAN and (is_split(call["self"]) or is_split(call["target"]))


@restates(
    aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, when=_averages_split_targets
)
@rounding_once
def _nll_loss(op: Operator, x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Any:
    total, total_weight = op(x, target, weight, SUM, ignored)
    total_weight = summed_up(total_weight, op)
    return total / total_weight, total_weight


@restates(
    aten.nll_loss_backward.default,
    aten.nll_loss2d_backward.default,
    when=lambda call: call["reduction"] != MEAN and is_partial(call["total_weight"]),
)
def _nll_loss_backward(op: Operator, *args: Any) -> Any:
    """Only a mean reads the total weight."""
    *others, total_weight = args
    return op(*others, torch.ones_like(total_weight))


def _reduces_split_losses(call: Named) -> bool:
    return call["reduction"] != NO_REDUCTION and has_split_operand(call)


_LOSSES = "mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"


@restates(
    *(getattr(aten, name).default for name in (*_LOSSES, "binary_cross_entropy_with_logits")),
    when=_reduces_split_losses,
)
def _elementwise_loss(op: Operator, *args: Any) -> Any:
    call = by_name(op, args, {})
    losses = op(**{**call, "reduction": NO_REDUCTION})
    return losses.mean() if call["reduction"] == MEAN else losses.sum()


@restates(
    *(getattr(aten, f"{name}_backward").default for name in _LOSSES), when=_reduces_split_losses
)
@rounding_once
def _elementwise_loss_backward(op: Operator, grad: Any, x: Any, *rest: Any) -> Any:
    call = by_name(op, (grad, x, *rest), {})
    grad = grad / x.numel() if call["reduction"] == MEAN else grad
    return op(**{**call, "grad_output": grad, "reduction": NO_REDUCTION})
