"""The cells of recurrent layers, which torch composes on the CPU and fuses on CUDA.

Forward hands its gates to backward in a *workspace*.
"""

from typing import Any

import torch

from globaltensor._ops.registry import restates
from globaltensor._ops.restatements.precision import rounding_once
from globaltensor._torch_private import Operator

aten = torch.ops.aten
_before_sigmoid, _before_tanh = aten.sigmoid_backward, aten.tanh_backward


def _plus(x: Any, addend: Any) -> Any:
    return x if addend is None else x + addend


@restates(aten._thnn_fused_lstm_cell.default)
@rounding_once
def _lstm(
    op: Operator, of_x: Any, of_state: Any, memory: Any, x_bias: Any = None, state_bias: Any = None
) -> Any:
    write, keep, new, show = (_plus(of_x, x_bias) + _plus(of_state, state_bias)).chunk(4, 1)
    gates = write, keep, new, show = write.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    memory = keep * memory + write * new
    return show * memory.tanh(), memory, torch.cat(gates, 1)


@restates(aten._thnn_fused_lstm_cell_backward_impl.default)
@rounding_once
def _lstm_backward(
    op: Operator, for_state: Any, for_memory: Any, old: Any, memory: Any, gates: Any, has_bias: bool
) -> Any:
    (write, keep, new, show), shown = gates.chunk(4, 1), memory.tanh()
    for_state = torch.zeros_like(memory) if for_state is None else for_state
    for_memory = _plus(_before_tanh(for_state * show, shown), for_memory)
    parts = [
        _before_sigmoid(for_memory * new, write),
        _before_sigmoid(for_memory * old, keep),
        _before_tanh(for_memory * write, new),
        _before_sigmoid(for_state * shown, show),
    ]
    for_gates = torch.cat(parts, 1)
    return for_gates, for_memory * keep, for_gates.sum(0) if has_bias else None


@restates(aten._thnn_fused_gru_cell.default)
@rounding_once
def _gru(
    op: Operator, of_x: Any, of_state: Any, state: Any, x_bias: Any = None, state_bias: Any = None
) -> Any:
    *x_gates, offered = _plus(of_x, x_bias).chunk(3, 1)
    *state_gates, recalled = _plus(of_state, state_bias).chunk(3, 1)
    recall, keep = ((a + b).sigmoid() for a, b in zip(x_gates, state_gates, strict=True))
    new = (offered + recall * recalled).tanh()
    return new + keep * (state - new), torch.cat([recall, keep, new, state, recalled], 1)


@restates(aten._thnn_fused_gru_cell_backward.default)
@rounding_once
def _gru_backward(op: Operator, grad: Any, workspace: Any, has_bias: bool) -> Any:
    recall, keep, new, state, recalled = workspace.chunk(5, 1)
    for_new = _before_tanh(grad * (1 - keep), new)
    gates = _before_sigmoid(for_new * recalled, recall), _before_sigmoid(grad * (state - new), keep)
    sides = [torch.cat([*gates, last], 1) for last in (for_new, for_new * recall)]
    return *sides, grad * keep, *(side.sum(0) if has_bias else None for side in sides)
