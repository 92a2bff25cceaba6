"""Tensors as text."""

import re

import torch

from globaltensor._state.state import Cause
from globaltensor._state.wrapper import Wrapper, state_of
from globaltensor._torch_private import outside_transforms, without_torch_function

_WIDTH = 80
_STALE = "<not yet fetched since its base was written>"
_INDENT = " " * len("tensor(")


def describe(tensor: torch.Tensor) -> str:
    with without_torch_function(), outside_transforms():
        if not isinstance(tensor, Wrapper):
            return _joined(repr(tensor.detach())[:-1], _autograd_details(tensor))
        state = tensor._state
        if state.world.is_halted():
            opening = f"tensor(size={state.spec.shape}, piece_of_rank_{state.world.rank}="
            is_stale = state.mirror is not None and state.mirror.is_stale()
            piece = _STALE if is_stale else _values(state.piece).removeprefix("tensor(")
            values = opening + piece
        else:
            values = _values(state_of(tensor).gather(Cause("print")))
        layout = state.spec.layout
        details = [f"placement={layout.placement}", f"sbp={layout.sbp}", f"dtype={tensor.dtype}"]
        return _joined(values, details + _autograd_details(tensor))


def _values(tensor: torch.Tensor) -> str:
    return re.sub(r",\s+(dtype=torch\.\w+|device='[\w:]+')", "", repr(tensor)[:-1])


def _autograd_details(tensor: torch.Tensor) -> list[str]:
    if tensor.grad_fn is not None:
        return [f"grad_fn=<{type(tensor.grad_fn).__name__}>"]
    return ["requires_grad=True"] if tensor.requires_grad else []


def _joined(text: str, details: list[str]) -> str:
    for detail in details:
        fits = len(text.rpartition("\n")[2]) + len(detail) + 3 <= _WIDTH
        text += f", {detail}" if fits else f",\n{_INDENT}{detail}"
    return text + ")"
