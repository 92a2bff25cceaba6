"""``on_placement``, as it behaves outside a plan."""

from typing import TypeVar

import torch

from globaltensor._naming import public
from globaltensor._tensor.interception import seen_by_modes
from globaltensor._tensor.tensor import GlobalTensor, to_global
from globaltensor._tools.plain import layout_of, moved
from globaltensor._values.placement import Placement

Result = TypeVar("Result", bound=torch.Tensor)


@public("globaltensor.on_placement")
def on_placement(x: Result, placement: Placement, fixed: bool = False) -> Result:
    """Tell :func:`plan` that ``x`` is computed on ``placement``."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"on_placement marks one tensor, not a {type(x).__name__}.")
    check_is_placement("placement", placement)
    return mark(x, placement, fixed)  # type: ignore[return-value]


@seen_by_modes
def mark(tensor: torch.Tensor, placement: Placement, fixed: bool) -> torch.Tensor:
    return copied_to(tensor, placement) if isinstance(tensor, GlobalTensor) else tensor


def copied_to(tensor: torch.Tensor, placement: Placement, copy: bool = False) -> torch.Tensor:
    sbp = moved(layout_of(tensor), placement).sbp
    return to_global(tensor, placement, sbp, copy=copy)


def check_is_placement(name: str, value: object) -> None:
    if not isinstance(value, Placement):
        raise TypeError(
            f'{name} must be a placement, such as placement("cpu", [0]), not {value!r}.'
        )
