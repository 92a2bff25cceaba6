"""Fused optimizers and ``GradScaler``, which take the parameters of all stages in one call."""

from typing import Any

import torch

from globaltensor._ops.registry import add_rule, restates
from globaltensor._ops.restatements.compositions import one_by_one
from globaltensor._ops.restatements.operands import Named
from globaltensor._rules.rule import Pieces, Rule
from globaltensor._rules.tables.optimizers import unscale
from globaltensor._state.wrapper import Wrapper
from globaltensor._torch_private import Operator, overloads
from globaltensor._values.arguments import substitute, tensors_in

aten = torch.ops.aten
_FUSED = aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_


def _in_one_memory_order(pieces: Pieces, op: Operator, *lists: Any, **options: Any) -> None:
    """A fused kernel walks through raw memory, but each piece has strides of its own."""
    given = tensors_in(lists)
    dense = [x.contiguous() for x in given]
    op(*substitute(lists, {}, dense)[0], **options)
    for piece, written in zip(given, dense, strict=True):
        if written is not piece:
            piece.copy_(written)


add_rule(
    Rule([op for each in _FUSED for op in overloads(each)], "...->...", kernel=_in_one_memory_order)
)
restates(*_FUSED, when=lambda call: len(call["self"]) > 1)(one_by_one)


def _counts_elsewhere(call: Named) -> bool:
    if len(call["self"]) != 1 or not isinstance(parameter := call["self"][0], Wrapper):
        return False
    placement = parameter._state.spec.layout.placement
    return any(getattr(step, "placement", None) != placement for step in call["state_steps"])


@restates(aten._fused_adagrad_.default, when=_counts_elsewhere)
def _with_copy_of_step(op: Operator, parameters: Any, *lists: Any, **options: Any) -> None:
    """It claims to write the count of steps, which would then have to go back to all ranks."""
    *others, steps = lists
    copies = [parameters[0].new_empty((), dtype=step.dtype).copy_(step) for step in steps]
    op(parameters, *others, copies, **options)


def _unscales_global_gradients(call: Named) -> bool:
    gradients, *scalars = call.values()
    is_valid = all(x.dtype == torch.float32 and x.numel() == 1 for x in scalars)
    return is_valid and all(isinstance(x, Wrapper) and x.is_floating_point() for x in gradients)


@restates(aten._amp_foreach_non_finite_check_and_unscale_.default, when=_unscales_global_gradients)
def _unscale_and_agree(op: Operator, gradients: Any, found_inf: Any, factor: Any) -> None:
    """Findings of one layout add up where they are, so only one number for each is sent."""
    findings: dict[Any, Any] = {}
    factor = factor.view(())
    for gradient in gradients:
        found = unscale(gradient, factor)
        layout = found._state.spec.layout
        findings[layout] = findings[layout] + found if layout in findings else found
    for found in findings.values():
        found_inf.masked_fill_(found != 0, 1)
